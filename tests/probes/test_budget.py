import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from cd_lightning.probes import features, row_space
from cd_lightning.probes.budget import Workload, allot, over_budget
from tests.probes.test_training import start

SCRATCH = Path("scratch")
LARGEST = (40, 5536, 5120)  # The paper's: Llama-2-13B on the training rows of STSA.


def peak_bytes(work):
    """By torch's own record of every allocation."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as record:
        work()
    events = [each for each in record.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize(
    ("shape", "megabytes", "in_row_space"),
    [
        ((4, 60, 400), 6, False),
        ((8, 120, 400), 13, False),
        ((4, 2000, 100), 4, False),
        ((3, 150, 400), 7, True),
    ],
)
def test_training_stays_within_its_budget_and_uses_a_good_part_of_it(
    shape, megabytes, in_row_space, monkeypatch, tmp_path
):
    for module in (features, row_space):  # So that torch records their memory.
        monkeypatch.setattr(module, "large_empty", lambda shape, _: torch.empty(shape))
    torch.manual_seed(0)
    states = 30 * torch.randn(shape)
    labels = torch.randint(2, [shape[1]])
    budget = allot(megabytes * 1e6, shape, 1, tmp_path)
    assert budget.least_bytes <= megabytes * 1e6
    if in_row_space:
        states[..., 0] *= 1e4  # The worst case: it takes products in float64.
    else:
        budget = replace(budget, row_space_bytes=0)

    def train():
        _, training = start(states, labels, budget=budget)
        training._loss.features.product_dtype = torch.float64  # The worst case.
        training.iterate()
        assert training.finished == in_row_space
        for _ in range(21):  # Past the refit of the preconditioner.
            training.iterate()

    assert megabytes * 1e6 / 3 < peak_bytes(train) <= megabytes * 1e6


def test_the_papers_largest_case_runs_in_a_gigabyte_and_needs_no_disk_in_eleven():
    tight = allot(1e9, LARGEST, 1, SCRATCH, Workload(logits=2))
    assert over_budget(1, tight.least_bytes) == []
    roomy = allot(11e9, LARGEST, 1, SCRATCH, Workload(logits=2))
    assert roomy.spill is None
    assert roomy.held_rows >= LARGEST[1]


def test_eight_ranks_share_its_preconditioner_and_so_need_no_disk_by_default():
    layers, rows, width = LARGEST
    assert allot(4e9, (layers, rows // 8, width), 8, SCRATCH).spill is None
    assert allot(4e9, (layers, rows // 8, width), 1, SCRATCH).spill == SCRATCH


def test_the_budget_that_the_warning_names_is_enough():
    least = allot(1, LARGEST, 1, SCRATCH).least_bytes
    (warning,) = over_budget(0.001, least)
    named = float(re.search(r"at least ([\d.]+),", warning.message)[1])
    assert over_budget(named, least) == []
