import pytest
import torch

from cd_lightning import hidden_states
from cd_lightning.base.errors import InputError
from cd_lightning.base.matmul import HAS_ONEDNN, linear
from cd_lightning.llm import extraction, products
from tests import tiny
from tests.llm.conftest import PROMPTS
from tests.oracles import plain_states, relative_error


@pytest.fixture
def calls(monkeypatch):
    """Of the faster product, which tiny models get here too."""
    if not HAS_ONEDNN:
        pytest.skip("needs an x86 processor")
    seen = []
    monkeypatch.setattr(products, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(products, "linear", lambda *given: seen.append(1) or linear(*given))
    return seen


@pytest.mark.parametrize("family", ["llama", "opt", "bloom", "bert", "t5"])
def test_the_faster_products_give_the_plain_states(family, calls, extract):
    found = extract(tiny.save("llm", family))
    assert calls
    assert relative_error(found.states, plain_states(tiny.model(family), PROMPTS)) < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_rounded_as_by_the_model_itself(dtype, calls, extract, llama):
    found, kind = extract(llama, dtype=dtype), getattr(torch, dtype)
    assert not found.notices
    error = relative_error(found.states, plain_states(tiny.model(), PROMPTS))
    assert torch.finfo(kind).eps / 4 < error < 8 * torch.finfo(kind).eps


def test_products_that_fail_the_self_check_are_done_without(calls, extract, llama, monkeypatch):
    monkeypatch.setattr(products, "linear", lambda *given: 1.01 * linear(*given))
    found = extract(llama)
    assert not found.notices  # Prefixes are still shared.
    assert relative_error(found.states, plain_states(tiny.model(), PROMPTS)) < 1e-5


def test_a_users_model_keeps_its_hooks_and_is_left_as_it_was(calls):
    model, texts = tiny.model(), [f"The city of {name}" for name in "ABCDE"]
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: 3 * out)
    found = hidden_states(texts, llm=model, tokenizer=tiny.tokenizer(), progress=False)
    assert calls
    assert relative_error(found, plain_states(model, tiny.tokenizer()(texts)["input_ids"])) < 1e-5
    assert not any("forward" in vars(each) for each in model.modules())


def test_writing_behind_the_forward_pass_loses_no_state_and_no_error(extract, llama, monkeypatch):
    monkeypatch.setattr(extraction, "BUSY_HOSTS", ())
    found = extract(llama, memory=1e4)
    assert relative_error(found.states, plain_states(tiny.model(), PROMPTS)) < 1e-5

    def refuse(*_):
        raise InputError("The disk is full.")

    monkeypatch.setattr(extraction, "check_finite", refuse)
    for memory, prompts in ((1e4, [(9, n) for n in range(9)]), (1e9, [(8, 8)])):
        with pytest.raises(InputError, match="disk is full"):
            extract(llama, prompts, memory=memory)
