import random
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from cd_lightning.probes.budget import Workload, allot
from tests.probes.test_training import start

SCRATCH = Path("scratch")
LARGEST = (40, 5536, 5120)  # The paper's: Llama-2-13B on the training rows of STSA.


def peak_bytes(work):
    """By torch's own record of every allocation, and the bytes that `work` took from NumPy."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as record:
        outside = work()
    events = [each for each in record.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return outside + int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize(
    ("shape", "megabytes"),
    [((8, 120, 400), 6.5), ((8, 120, 400), 13), ((4, 2000, 100), 4)],
)
def test_training_stays_within_its_budget(shape, megabytes):
    torch.manual_seed(0)
    states, labels = 30 * torch.randn(shape), torch.randint(2, [shape[1]])
    budget = allot(megabytes * 1e6, shape, 1, SCRATCH)
    assert budget.least_bytes <= megabytes * 1e6

    def train():
        _, training = start(states, labels, budget=budget, test=states[:, :30])
        training._optimizer._loss.features.product_dtype = torch.float64  # The worst case.
        for _ in range(22):  # Past the refit of the preconditioner.
            training.iterate()
        return sum(
            each._held.nbytes
            for each in (training._loss.features, training._optimizer._settling._test)
        )

    assert megabytes * 1e6 / 3 < peak_bytes(train) <= megabytes * 1e6


def test_the_papers_largest_case_has_a_plan_for_any_budget_from_a_gigabyte():
    tight, roomy = (allot(each, LARGEST, 1, SCRATCH, Workload(logits=2)) for each in (1e9, 10.7e9))
    assert tight.least_bytes < 1e9
    assert (tight.spill, tight.spill_bytes) == (SCRATCH, 40 * 5121**2 * 4)
    assert roomy.spill is None
    assert roomy.held_rows >= 5536
    assert allot(4e9, (40, 692, 5120), 8, SCRATCH).spill is None


def test_what_is_allotted_never_adds_up_to_more_than_the_budget():
    rng = random.Random(0)
    for _ in range(2000):
        layers, rows, width = rng.randint(1, 80), rng.randint(0, 10**5), rng.randint(1, 8192)
        budget = 10 ** rng.uniform(5, 11)
        given = allot(budget, (layers, rows, width), 1, SCRATCH, on_cpu=rng.random() < 0.5)
        assert given.held_rows >= 0
        assert 1 <= given.hessians <= layers
        matrices = given.hessians + (0 if given.spill else layers)
        used = 4 * (given.held_rows * layers * width + matrices * (width + 1) ** 2)
        assert used + 8 * given.block_bytes <= max(budget, given.least_bytes)
