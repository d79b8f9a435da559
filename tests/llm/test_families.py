"""Every family, from its saved folder to the cache, against its own plain forward pass."""

import pytest
import torch
import transformers

from cd_lightning import hidden_states
from cd_lightning.llm.architecture import is_encoder
from cd_lightning.llm.weights import loading
from cd_lightning.llm.weights.placement import Placement
from cd_lightning.llm.weights.source import find_source
from tests import tiny
from tests.extracting import PROMPTS
from tests.oracles import plain_states, relative_error


@pytest.fixture(scope="module", params=[*tiny.FAMILIES, *tiny.MULTIMODAL])
def family(request, tmp_path_factory):
    """A family's name, the folder of its tiny model, and its usual site."""
    name = request.param
    folder = tiny.save(tmp_path_factory.mktemp(name), name)
    return name, folder, "residual" if name == "mamba" else "mlp_input"


def test_the_prompts_lie_on_both_sides_of_a_window_that_matters():
    assert sum(len(prompt) <= tiny.WINDOW for prompt in PROMPTS) > 5
    assert sum(len(prompt) > tiny.WINDOW for prompt in PROMPTS) > 5
    narrow, wide = (tiny.model("mistral", sliding_window=each) for each in (tiny.WINDOW, 99))
    assert relative_error(plain_states(narrow, PROMPTS), plain_states(wide, PROMPTS)) > 0.1


@pytest.mark.parametrize("other", [False, True], ids=["usual", "mean of the residual"])
def test_states_equal_the_plain_forward_pass(family, other, extract, device):
    name, folder, site = family
    pooling = "last"
    if other:
        site = "residual"
        pooling = "mean"
    found = extract(folder, device=device, site=site, pooling=pooling)
    expected = plain_states(tiny.model(name), PROMPTS, site, pooling)
    assert relative_error(found.states, expected) < 1e-4
    assert found.notices == (["slow_path"] if name in tiny.CANNOT_SHARE else [])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_run_and_the_self_check_tells_rounding_from_a_leak(family, dtype, extract):
    name, folder, site = family
    found = extract(folder, site=site, dtype=dtype)
    assert found.states.dtype == getattr(torch, dtype)
    assert found.notices == (["slow_path"] if name in tiny.CANNOT_SHARE else [])
    options = {"dtype": found.states.dtype, "attn_implementation": tiny.attention(name)}
    model = tiny.auto_class(name).from_pretrained(folder, **options)
    expected = plain_states(model, PROMPTS, site)
    errors = sorted(map(relative_error, found.states, expected))
    # At a near tie, any other rounding sends a token to another expert.
    assert errors[-3 if name == "mixtral" else -1] < 0.05


def test_an_encoder_is_known_by_its_config(family):
    name, folder, _ = family
    model = tiny.model(name)
    both = [(5, 6, 7), (5, 6, 8)]
    first_tokens = []
    if name in tiny.ENCODERS:
        model = model.encoder if name == "t5" else model.base_model
    for prompt in both:
        first_tokens.append(model(input_ids=torch.tensor([prompt]))[0][0, 0])
    looks_ahead = not torch.allclose(*first_tokens, atol=1e-5)
    assert is_encoder(loading.load_config(find_source(folder))) == looks_ahead


def test_only_the_text_tower_is_kept(family):
    _, folder, _ = family
    llm = loading.load_llm(find_source(folder), Placement("cpu", "float32")).tower
    names = " ".join(name for name, _ in llm.named_modules())
    assert not [word for word in ("vision", "lm_head", "cls", "EncDec") if word in names]


def test_t5s_encoder_saved_alone_is_read_too(extract, tmp_path):
    whole = tiny.save(tmp_path / "whole", "t5")
    transformers.T5EncoderModel.from_pretrained(whole).save_pretrained(tmp_path / "half")
    expected = plain_states(tiny.model("t5"), PROMPTS)
    assert relative_error(extract(tmp_path / "half").states, expected) < 1e-4


def test_a_model_that_looks_ahead_unannounced_is_caught_by_the_self_check(
    extract, tmp_path, monkeypatch
):
    monkeypatch.setattr("cd_lightning.llm.base.is_encoder", lambda _: False)
    found = extract(tiny.save(tmp_path / "llm", "bert"))
    assert found.notices == ["slow_path"]
    assert relative_error(found.states, plain_states(tiny.model("bert"), PROMPTS)) < 1e-4


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_gemma_2_keeps_its_soft_cap_where_transformers_would_attend_by_sdpa(
    is_in_memory, monkeypatch
):
    folder = tiny.save("llm", "gemma2")
    texts = ["The city of Paris is in France", "The city of Oslo is not"]
    expected = plain_states(tiny.model("gemma2"), tiny.tokenizer()(texts)["input_ids"])
    # As in transformers 5.17, which takes SDPA for Gemma 2, and drops the cap there.
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", True)
    sdpa = transformers.AttentionInterface()["sdpa"]
    without_cap = lambda *tensors, softcap, **options: sdpa(*tensors, **options)  # noqa: E731
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", without_cap)
    model = tiny.auto_class("gemma2").from_pretrained(folder)
    flags = {"llm": model if is_in_memory else folder, "tokenizer": tiny.tokenizer()}

    with monkeypatch.context() as earlier_release:  # It leaves wrong states in the cache.
        earlier_release.setattr("cd_lightning.llm.architecture.soft_cap", lambda _: None)
        assert relative_error(hidden_states(texts, **flags), expected) > 1e-2
    assert relative_error(hidden_states(texts, **flags), expected) < 1e-4
    assert model.config._attn_implementation == "sdpa"
