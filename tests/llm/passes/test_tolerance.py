"""A model that magnifies rounding, as Pythia does, keeps the fast paths. Faults are still found."""

import pytest
import torch

from cd_lightning import InputError
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import checks, tolerance, tree
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.requests import Request
from tests import tiny
from tests.extracting import PROMPTS
from tests.llm.generation import test_generation
from tests.llm.passes.test_passes import leaking
from tests.llm.passes.test_self_check import notices_of
from tests.oracles import plain_states, relative_error


def magnify_rounding(layers, size=1e-3):
    """Gives each layer's output an error that, like rounding, hangs on its last bits."""

    def with_error(_, __, output):
        return output * (1 + size * (1e12 * output.double()).sin().float())

    for layer in layers:
        layer.register_forward_hook(with_error)


def magnifying(size=1e-3):
    model = tiny.model()
    magnify_rounding(model.model.layers, size)
    return model


def test_shared_prefixes_are_kept_and_are_as_exact_as_the_plain_pass(monkeypatch):
    monkeypatch.setattr(checks, "SHARE", 1)
    batcher = Batcher(Passes(LoadedLlm(magnifying().model)), causal=True)
    requests = list(map(Request, PROMPTS))
    found = {}
    for batch in batcher.batches(requests):
        found |= batch.states
    assert batcher.notices == []
    states = torch.stack([found[each] for each in requests])
    plain = plain_states(magnifying(), PROMPTS)
    exact = plain_states(tiny.model(), PROMPTS)
    assert relative_error(states, plain) > 3e-4
    assert relative_error(states, exact) < 3 * relative_error(plain, exact)


def test_a_leak_between_prompts_is_still_found(monkeypatch):
    monkeypatch.setattr(tree, "Keys", leaking)
    assert "prefix sharing was off" in notices_of(magnifying())[0]


@pytest.mark.parametrize(("model", "error"), [(tiny.model, 1e-3), (lambda: magnifying(0.02), 0.02)])
def test_an_error_is_a_fault_beyond_the_models_own_rounding_or_the_ceiling(
    model, error, monkeypatch
):
    usual = Passes.tree

    def slightly_off(passes, requests, batch_tokens):
        plain = {}
        for batch in passes.plain(requests):
            plain |= batch.states
        for batch in usual(passes, requests, batch_tokens):
            batch.states.update({each: plain[each] * (1 + error) for each in batch.requests})
            yield batch

    monkeypatch.setattr(Passes, "tree", slightly_off)
    assert f"prefix sharing was off by {error:.1e}" in notices_of(model())[0]


def test_responses_are_still_generated_in_batches(monkeypatch):
    def notices():
        made = test_generation.generator(magnifying(1e-2))
        list(made.batches(test_generation.prompts()))
        return [each.code for each in made.notices]

    assert notices() == []
    monkeypatch.setattr(tolerance, "MOST_TRIES", 0)
    assert notices() == ["slow_path"]


def test_its_own_cached_states_are_no_drift(llama, extract, on_load, monkeypatch):
    on_load(lambda llm: magnify_rounding(llm.layers, 3e-3))
    extract(llama, PROMPTS[:10])
    assert extract(llama, PROMPTS[:15]).done.computed == 5
    monkeypatch.setattr(tolerance, "MOST_TRIES", 0)
    with pytest.raises(InputError, match="other states"):
        extract(llama)
