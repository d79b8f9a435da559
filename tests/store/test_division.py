import numpy as np
import pytest

from cd_lightning.store.coverage import readers, shares_to_compute
from tests.extracting import branching_prompts


def prefixes(prompts):
    return len({prompt[: end + 1] for prompt in prompts for end in range(len(prompt))})


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
@pytest.mark.parametrize("count", [0, 1, 5, 400])
def test_every_prompt_is_computed_once_and_prefixes_stay_shared(ranks, count):
    prompts = branching_prompts(ranks, count)
    shares = shares_to_compute(prompts, ranks)
    assert len(shares) == ranks
    assert sorted(prompt for share in shares for prompt in share) == sorted(prompts)
    longest = max(map(len, prompts), default=0)
    assert max(map(prefixes, shares)) <= prefixes(prompts) / ranks + 2 * longest


@pytest.mark.parametrize("seed", range(5))
def test_every_row_is_read_by_a_rank_that_has_it(seed):
    rng = np.random.default_rng(seed)
    held = rng.random((4, 101)) < 0.3
    held[rng.integers(3, size=101), np.arange(101)] = True
    held[3] = False
    assert held[readers(held), np.arange(101)].all()
    assert sorted(np.bincount(readers(np.ones_like(held)))) == [25, 25, 25, 26]
