"""Products are right, and by a fast kernel, for every layout and on each maker's CPU."""

import pytest
import torch

from cd_lightning.base import products

pytestmark = pytest.mark.skipif(not products.has_onednn(), reason="needs an x86 processor")

LAYOUTS = {
    "by rows": lambda rows, width: torch.randn(rows, width),
    "by columns": lambda rows, width: torch.randn(width, rows).T,
    "some columns": lambda rows, width: torch.randn(rows, 2 * width)[:, :width],
    "some rows, by columns": lambda rows, width: torch.randn(width, 2 * rows).T[:rows],
    "every other column": lambda rows, width: torch.randn(rows, 2 * width)[:, ::2],
}


@pytest.fixture(params=["Intel Xeon 2.00GHz", "AMD EPYC 9B14"])
def kernels(request, monkeypatch, capfd):
    """Pretends to be such a CPU. Gives the names of oneDNN's kernels so far, from its own log."""
    cpu = {"cpu_name": request.param, "avx512_f": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)

    def names():
        lines = capfd.readouterr().out.splitlines()
        return [line.split(",exec,cpu,")[1].split(",")[1] for line in lines if ",exec,cpu," in line]

    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        yield names


def reference_kernels(names):
    """Those that oneDNN falls back to, which are a thousand times slower."""
    return [name for name in names if name.startswith("ref")]


def test_no_layout_gets_a_reference_kernel(kernels):
    for make_left in LAYOUTS.values():
        for make_right in LAYOUTS.values():
            left = make_left(100, 256)
            right = make_right(200, 256)
            found = products.inner_products(left[None], right[None])[0]
            expected = left.double() @ right.double().T
            torch.testing.assert_close(found.double(), expected, atol=1e-3, rtol=0)
    names = kernels()
    assert names
    assert not reference_kernels(names)


def test_a_triangle_of_products_is_right_and_gets_no_reference_kernel(kernels):
    vectors = torch.randn(301, 256)
    found = products.add_gram(torch.ones(301, 301), vectors)
    expected = 1 + vectors.double() @ vectors.double().T
    assert (found.tril() - expected.tril()).norm() < 1e-5 * expected.norm()
    assert not reference_kernels(kernels())
