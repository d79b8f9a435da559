"""The control with untrained weights."""

import pytest
import torch

from cd_lightning import hidden_states, load
from tests import tiny
from tests.first_letters import QUIET, TEXTS
from tests.tables import facts, write_csv


def test_random_weights_are_seeded_and_never_the_trained_ones(llama, fit, command, tmp_path):
    def drawn(seed, llm=llama, **options):
        return hidden_states(TEXTS[:8], llm=llm, random_weights=True, seed=seed, **options, **QUIET)

    state = torch.get_rng_state()
    first = drawn(5)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, drawn(5, cache_dir="another"))
    for other in (drawn(6), hidden_states(TEXTS[:8], llm=llama, **QUIET)):
        assert (first - other).norm() > first.norm() / 2
    bare = tiny.save(tmp_path / "bare")
    (tmp_path / "bare/model.safetensors").unlink()
    assert torch.equal(first, drawn(5, bare))
    run = fit("--data.random_weights=true", "--data.seed=5", "--data.limit=60")
    other = ["--data.dataset", write_csv("b.csv", ["text", "label", "city"], facts(20))]
    assert "with random weights" in load(command("test", "--ckpt_path", run, *other)).title
    with pytest.raises(SystemExit, match=r"trained with --data\.random_weights True"):
        command("test", "--ckpt_path", run, *other, "--data.random_weights=false")
