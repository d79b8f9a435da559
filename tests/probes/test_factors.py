import pytest
import torch

from cd_lightning.probes.factors import Factors


@pytest.mark.parametrize("on_disk", [False, True])
def test_factors_that_share_a_square_do_not_disturb_each_other(on_disk, tmp_path, device):
    torch.manual_seed(0)
    factors = Factors(6, device, tmp_path if on_disk else None)
    values = torch.randn(6, 2)
    hessians = {}
    for key in "abcabbdca":
        rows = torch.randn(30, 6) * torch.logspace(-1, 1, 6)
        hessians[key] = rows.T @ rows
        factors.factor(key, hessians[key].tril().to(device))
        for name, hessian in hessians.items():
            found = factors.solve(name, values.to(device)).cpu()
            assert hessian @ found == pytest.approx(values, abs=1e-3)
