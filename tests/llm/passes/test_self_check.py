import gc
import weakref

import pytest
import torch

from cd_lightning import hidden_states
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import checks, tolerance, tree
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.requests import Request
from tests import tiny
from tests.extracting import PROMPTS
from tests.llm.passes.test_passes import leaking
from tests.oracles import plain_states, relative_error


def notices_of(model):
    """The notices of a run over `PROMPTS`. It stops at the first, to skip the slow fallback."""
    batcher = Batcher(Passes(LoadedLlm(model.model)), causal=True)
    for _ in batcher.batches(list(map(Request, PROMPTS))):
        if batcher.notices:
            break
    return [each.message for each in batcher.notices]


def with_ties(family, share):
    """A mixture whose routers tie three experts, up to a relative error that varies by batch."""
    model = tiny.model(family)
    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "feed_forward.router")):
            module.weight.data[1:] = module.weight.data[1].clone()
            usual = module.weight.data.clone()

            def round_otherwise(module, inputs, usual=usual):
                generator = torch.Generator().manual_seed(inputs[0].numel())
                errors = torch.randn(len(usual), 1, generator=generator)
                module.weight.data.copy_(usual * (1 + share * errors))

            module.register_forward_pre_hook(round_otherwise)
    return model


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_a_routers_near_tie_is_no_fault_of_a_pass(family, monkeypatch):
    assert notices_of(with_ties(family, 1e-6)) == []
    monkeypatch.setattr(checks, "has_experts", lambda _: False)
    assert "one at a time" in notices_of(with_ties(family, 1e-6))[0]


def test_a_router_that_really_depends_on_the_batch_fails_the_check():
    assert "one at a time" in notices_of(with_ties("mixtral", 0.5))[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_mask_is_still_found_in_a_mixture(dtype, monkeypatch):
    monkeypatch.setattr(tree, "Keys", leaking)
    assert "prefix sharing was off" in notices_of(with_ties("mixtral", 1e-6).to(dtype))[0]


def test_rounding_that_adds_up_over_many_layers_is_no_fault_but_a_leak_is(monkeypatch):
    deep = tiny.model(num_hidden_layers=80, initializer_range=0.02).bfloat16()
    for layer in deep.model.layers:  # Noise, like a wide model's rounding.
        layer.register_forward_hook(lambda _, __, x: x + 5e-3 * x * torch.randn_like(x))
    assert notices_of(deep) == []
    with monkeypatch.context() as patch:
        patch.setattr(tolerance, "MOST_TRIES", 0)
        assert "one at a time" in notices_of(deep)[0]
    monkeypatch.setattr(tree, "Keys", leaking)
    assert "prefix sharing was off" in notices_of(deep)[0]


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each forward pass. It uses no hook, since a hooked model is never cached."""
    sizes = []
    forward = torch.nn.Embedding.forward

    def counted(module, ids):
        sizes.append(ids.numel())
        return forward(module, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", counted)
    return sizes


def checked_call(model, texts, passes):
    """The number of passes that a call of `hidden_states` takes."""
    expected = plain_states(model, tiny.tokenizer()(texts)["input_ids"])
    passes.clear()
    found = hidden_states(texts, llm=model, tokenizer=tiny.tokenizer(), progress=False)
    assert relative_error(found, expected) < 1e-4
    return len(passes)


def test_a_second_call_tries_again_only_what_is_new(passes):
    model = tiny.model()
    calls = []
    for words in ("abcde", "fghij", [*"klmn", "o and on"], [f"{n} and on and on" for n in "pqrs"]):
        calls.append(checked_call(model, [f"The city {each}" for each in words], passes))
    # The fingerprint's pass and one batch. A longer prompt goes alone, and four get a new check.
    assert calls[1:3] == [2, 3]
    assert min(calls[0], calls[3]) > 6


def test_a_model_that_has_changed_is_checked_anew_and_none_is_kept_alive(passes):
    model = tiny.model()
    first = checked_call(model, list("abcde"), passes)
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1
    assert checked_call(model, list("fghij"), passes) == first
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
