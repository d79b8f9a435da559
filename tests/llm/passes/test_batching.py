from types import SimpleNamespace

import pytest
import torch

from cd_lightning.config.errors import InputError
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import batch_size, batching, checks, strategies
from cd_lightning.llm.requests import Request
from tests import tiny
from tests.extracting import PROMPTS, branching_prompts
from tests.oracles import plain_states, relative_error

MANY = branching_prompts(0, count=150)


@pytest.fixture
def on_batch(on_load):
    """Installs a function that is called before each forward pass, with its number of tokens."""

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
    room = iter([10_000] * 5 + [300] * 4)  # For each pass in turn, and then 100 tokens.
    sizes = []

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
    def fail_if_large(tokens):
        if tokens > 100:
            raise IndexError

    on_batch(fail_if_large)
    found = extract(llama, MANY)
    assert relative_error(found.states, plain_states(tiny.model(), MANY)) < 1e-4
    assert found.notices == ["slow_path"]


def test_a_plain_pass_that_fails_is_reported_with_its_error(extract, tmp_path):
    with pytest.raises(InputError, match=r"plain forward pass failed .* IndexError"):
        extract(tiny.save(tmp_path / "llm", "gpt2", n_positions=8), PROMPTS)


@pytest.fixture
def timed_batches(extract, on_batch, llama, monkeypatch):
    """Extracts `MANY` on a made-up clock, and returns the tokens of each batch in turn.

    `seconds_for(sizes)` gives the time of the last batch of `sizes`, or raises.
    """
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(strategies, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(batch_size, "CPU_BATCH_TOKENS", 256)
    monkeypatch.setattr(batch_size, "EFFICIENT_TOKENS", 8)
    monkeypatch.setattr(checks, "UNCHECKED_TOKENS", 1e9)  # Its passes are no batches.

    def run(seconds_for):
        sizes = []

        def take_time(tokens):
            if sizes or tokens == 256:  # The trial and the self-check come first, and are smaller.
                sizes.append(tokens)
                clock.now += seconds_for(sizes)

        on_batch(take_time)
        found = extract(llama, MANY)
        assert relative_error(found.states, plain_states(tiny.model(), MANY)) < 1e-4
        assert found.notices == []
        return sizes

    return run


def test_after_a_slow_batch_the_others_keep_to_the_time_limit(timed_batches):
    limit = batch_size.BATCH_SECONDS
    tokens_in_the_limit = 50
    first, *others = timed_batches(lambda sizes: limit * sizes[-1] / tokens_in_the_limit)
    assert first > tokens_in_the_limit
    assert tokens_in_the_limit / 2 <= max(others) <= tokens_in_the_limit
    distinct_prefixes = {prompt[: end + 1] for prompt in MANY for end in range(len(prompt))}
    assert first + sum(others) == len(distinct_prefixes)  # No token was computed twice.


def test_batches_grow_again_once_they_are_quick(timed_batches):
    def only_the_first_is_slow(sizes):
        return 10 * batch_size.BATCH_SECONDS if len(sizes) == 1 else 0

    first, second, *others = timed_batches(only_the_first_is_slow)
    assert second < first / 10
    assert max(others) >= first / 2


def test_quick_batches_never_grow_back_to_a_size_that_ran_out_of_memory(timed_batches):
    def only_the_first_runs_out(sizes):
        if len(sizes) == 1:
            exhaust("cpu")
        return 0

    first, *others = timed_batches(only_the_first_runs_out)
    assert len(others) > 3
    assert max(others) < first


def test_a_model_that_is_large_for_its_cpu_starts_with_smaller_batches(monkeypatch):
    def first_batch_tokens():
        batcher = batching.Batcher(strategies.Passes(LoadedLlm(tiny.model().model)), causal=True)
        return next(batcher.batches([Request(prompt) for prompt in MANY])).tokens

    on_a_usual_cpu = first_batch_tokens()
    monkeypatch.setattr(batch_size, "THREAD_FLOP", 1.0)
    assert first_batch_tokens() < on_a_usual_cpu / 4


@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_batchs_states_and_a_shard_take_a_small_part_of_the_budget(
    family, pooling, extract, tmp_path, monkeypatch
):
    budget = 64_000
    batches = batching.Batcher.batches
    batch_bytes = []

    def watched(self, prompts):
        for batch in batches(self, prompts):
            batch_bytes.append(sum(each.nbytes for each in batch.states.values()))
            yield batch

    monkeypatch.setattr(batching.Batcher, "batches", watched)
    found = extract(tiny.save(tmp_path / "llm", family), MANY, memory=budget, pooling=pooling)
    expected = plain_states(tiny.model(family), MANY, pooling=pooling)
    assert relative_error(found.states, expected) < 1e-4
    assert budget / 25 < max(batch_bytes) < budget / 10
    shards = tmp_path.glob("cache/states/*/*/*")
    assert max(path.stat().st_size for path in shards) < budget / 10
