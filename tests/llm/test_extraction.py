import weakref

import pytest
import torch
import transformers

from cd_lightning.base.errors import InputError
from cd_lightning.llm import extraction, loading
from cd_lightning.llm.cache import StateCache, StateSpec
from cd_lightning.llm.passes import Passes
from cd_lightning.llm.source import find_source
from tests import tiny
from tests.llm.test_passes import branching_prompts
from tests.oracles import plain_states, relative_error

PROMPTS = branching_prompts(0)


@pytest.fixture
def extract(tmp_path):
    def run(folder, prompts=PROMPTS, dtype="float32", quantization=None, device="cpu"):
        spec = StateSpec("any", dtype, quantization, "mlp_input", "last", 3)
        cache = StateCache(tmp_path / "cache", spec)
        source = find_source(str(folder))
        done, notices = extraction.extract(
            source, spec, cache, prompts, torch.device(device), False
        )
        return cache.read(prompts).transpose(0, 1), done, [notice.code for notice in notices]

    return run


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_self_check_falls_back_only_where_sharing_breaks(family, extract, tmp_path, device):
    states, _, notices = extract(tiny.save(tmp_path / "llm", family), device=device)
    assert relative_error(states, plain_states(tiny.model(family), PROMPTS)) < 1e-4
    assert notices == (["slow_path"] if family in ("bloom", "lfm2") else [])


@pytest.mark.parametrize(("family", "expected"), [("llama", []), ("lfm2", ["slow_path"])])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_the_self_check_tells_rounding_from_a_leak(
    family, expected, dtype, extract, tmp_path
):
    states, _, notices = extract(tiny.save(tmp_path / "llm", family), dtype=dtype)
    assert notices == expected
    assert states.dtype == getattr(torch, dtype)
    assert 1e-4 < relative_error(states, plain_states(tiny.model(family), PROMPTS)) < 0.1


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "factor": 4.0,
    "original_max_position_embeddings": 12,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 12}),
        ("gemma2", {"sliding_window": 12}),
        ("llama", {"rope_parameters": LONGROPE, "max_position_embeddings": 48}),
    ],
)
def test_prompts_past_a_window_or_a_rope_switch_stay_exact(family, changes, extract, tmp_path):
    assert min(map(len, PROMPTS)) < 12 < max(map(len, PROMPTS))
    states, _, notices = extract(tiny.save(tmp_path / "llm", family, **changes))
    assert relative_error(states, plain_states(tiny.model(family, **changes), PROMPTS)) < 1e-4
    assert notices == []


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_quantized_states_equal_the_quantized_plain_pass(quantization, extract, tmp_path, caplog):
    folder = tiny.save(
        tmp_path / "llm", hidden_size=64, intermediate_size=128, initializer_range=0.5
    )
    states, _, _ = extract(folder, quantization=quantization)
    assert "will be cast" not in caplog.text
    config = transformers.BitsAndBytesConfig(
        load_in_8bit=quantization == "int8",
        load_in_4bit=quantization == "nf4",
        bnb_4bit_quant_type="nf4",
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    quantized = load(folder, quantization_config=config, device_map="cpu")
    # On some CPUs nf4's products are in bfloat16, whatever the dtype.
    tolerance = 1e-4 if quantization == "int8" else 0.05
    assert relative_error(states, plain_states(quantized, PROMPTS)) < tolerance
    assert relative_error(states, plain_states(load(folder), PROMPTS)) > 2 * tolerance


def test_only_missing_prompts_are_computed_and_each_once(extract, llama):
    extract(llama, PROMPTS[:-10])
    states, done, _ = extract(llama, PROMPTS + PROMPTS)
    assert (done.prompts, done.computed) == (2 * len(PROMPTS), 10)
    assert relative_error(states, plain_states(tiny.model(), PROMPTS + PROMPTS)) < 1e-4


def test_the_llm_is_freed_and_a_warm_run_does_not_load_it(extract, llama, monkeypatch):
    loaded, load = [], loading.load_llm

    def watched(*arguments):
        llm = load(*arguments)
        loaded.append([weakref.ref(parameter) for parameter in llm.parameters()])
        return llm

    monkeypatch.setattr(loading, "load_llm", watched)
    cold, _, _ = extract(llama)
    assert not any(parameter() is not None for parameter in loaded[0])
    warm, done, _ = extract(llama)
    assert (len(loaded), done.computed, done.tokens) == (1, 0, 0)
    assert torch.equal(cold, warm)


def test_an_interrupted_run_keeps_what_it_computed(extract, llama, monkeypatch):
    tree, finished = Passes.tree, []

    def interrupted(self, prompts, batch_tokens):
        for batch in tree(self, prompts, batch_tokens):
            yield batch
            if len(prompts) == len(PROMPTS):
                finished.extend(batch.prompts)
                raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "CPU_BATCH_TOKENS", 50)
        patch.setattr(Passes, "tree", interrupted)
        with pytest.raises(KeyboardInterrupt):
            extract(llama)
    assert 0 < extract(llama)[1].computed == len(PROMPTS) - len(finished) < len(PROMPTS)


def test_an_overflow_names_the_dtype_and_is_not_cached(extract, tmp_path):
    model = tiny.model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path / "llm")
    with pytest.raises(InputError, match=r"not finite in float16. Pass --data.dtype bfloat16"):
        extract(tmp_path / "llm", dtype="float16")
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
