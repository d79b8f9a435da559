import time

import pytest
import torch

from cd_lightning.config.errors import InputError
from cd_lightning.forward import batch_size, batching
from tests import tiny
from tests.extracting import PROMPTS, branching_prompts
from tests.oracles import plain_states, relative_error

MANY = branching_prompts(0, count=150)


@pytest.fixture
def on_batch(on_load):
    """Tells a function of the test's how many tokens each forward pass is about to take."""

    def install(watch):
        on_load(
            lambda llm: llm.get_input_embeddings().register_forward_pre_hook(
                lambda _, inputs: watch(inputs[0].numel())
            )
        )

    return install


def exhaust(device):
    torch.empty(2**50, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("family", ["llama", "bloom", "bert"])
def test_out_of_memory_the_batches_shrink_and_go_on(family, extract, on_batch, tmp_path, device):
    room, sizes = iter([10_000] * 5 + [300] * 4), []

    def run_out(tokens):
        if tokens > next(room, 100):
            exhaust(device)
        sizes.append(tokens)

    on_batch(run_out)
    found = extract(tiny.save(tmp_path / "llm", family), MANY, device)
    assert relative_error(found.states, plain_states(tiny.model(family), MANY)) < 1e-4
    assert found.notices == (["slow_path"] if family == "bloom" else [])
    assert 50 < max(sizes[-3:]) <= 100


def test_running_out_in_the_self_check_does_not_condemn_the_fast_pass(extract, on_batch, llama):
    calls = iter([False] * 4 + [True])
    on_batch(lambda _: exhaust("cpu") if next(calls, False) else None)
    assert extract(llama).notices == []


def test_a_prompt_that_does_not_fit_even_alone_names_the_cures(extract, on_batch, llama):
    on_batch(lambda tokens: exhaust("cpu") if tokens > 5 else None)
    with pytest.raises(InputError, match=r"Out of memory.*--data.max_tokens.*--data.device_map"):
        extract(llama)


def test_a_pass_that_fails_after_the_self_check_gives_way_to_the_plain_one(
    extract, on_batch, llama
):
    on_batch(lambda tokens: [][0] if tokens > 100 else None)
    found = extract(llama, MANY)
    assert relative_error(found.states, plain_states(tiny.model(), MANY)) < 1e-4
    assert found.notices == ["slow_path"]


def test_a_plain_pass_that_fails_is_worded(extract, tmp_path):
    with pytest.raises(InputError, match=r"plain forward pass failed .* IndexError"):
        extract(tiny.save(tmp_path / "llm", "gpt2", n_positions=8), PROMPTS)


def test_batches_that_take_too_long_get_smaller(extract, on_batch, llama, monkeypatch):
    monkeypatch.setattr(batch_size, "CPU_BATCH_TOKENS", 256)
    monkeypatch.setattr(batch_size, "BATCH_SECONDS", 0.1)
    sizes = []
    on_batch(
        lambda tokens: (
            sizes.append(tokens) or time.sleep(0.3 * (sizes.count(256) == 1 and tokens == 256))
        )
    )
    found = extract(llama, MANY)
    assert relative_error(found.states, plain_states(tiny.model(), MANY)) < 1e-4
    assert sizes[sizes.index(256) + 1] == batch_size.EFFICIENT_TOKENS
    assert found.done.tokens == len({p[: end + 1] for p in MANY for end in range(len(p))})


def test_batches_grow_while_they_are_quick_but_never_back_to_a_size_that_ran_out_of_memory():
    size, seen = batch_size.BatchSize(tiny.model()), []
    for seconds in (19, 1, 2, 1, 1, None, 0.1):
        size.pace(int(size), seconds) if seconds else size.halve()
        seen.append(int(size))
    assert seen == [256, 512, 512, 1024, 1024, 512, 512]


def test_a_model_that_is_large_for_its_cpu_starts_with_small_batches(monkeypatch):
    flop = 2 * tiny.model().model.num_parameters(exclude_embeddings=True)
    monkeypatch.setattr(batch_size, "THREAD_FLOP", 200 * flop / torch.get_num_threads())
    assert int(batch_size.BatchSize(tiny.model().model)) == 128


@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_batchs_states_and_a_shard_take_a_small_part_of_the_budget(
    family, pooling, extract, tmp_path, monkeypatch
):
    batches, sizes = batching.Batcher.batches, []

    def watched(self, prompts):
        for batch in batches(self, prompts):
            sizes.append(sum(each.nbytes for each in batch.states.values()))
            yield batch

    monkeypatch.setattr(batching.Batcher, "batches", watched)
    found = extract(tiny.save(tmp_path / "llm", family), MANY, memory=64_000, pooling=pooling)
    expected = plain_states(tiny.model(family), MANY, pooling=pooling)
    assert relative_error(found.states, expected) < 1e-4
    assert 3000 < max(sizes) <= 4000
    assert max(path.stat().st_size for path in tmp_path.glob("cache/states/*/*/*")) < 5000
