import weakref

import pytest
import torch
import transformers

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm.passes import batch_size, batching
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.llm.weights import loading
from cd_lightning.store import extraction
from tests import tiny
from tests.extracting import PROMPTS
from tests.oracles import plain_states, quantized_model, relative_error
from tests.run_folders import plan_of, results
from tests.tables import labelled

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "factor": 4.0,
    "original_max_position_embeddings": 12,
}


def test_prompts_past_a_rope_switch_stay_exact_and_get_a_warning(extract, tmp_path):
    changes = {"rope_parameters": LONGROPE, "max_position_embeddings": 48}
    found = extract(tiny.save(tmp_path / "llm", **changes))
    assert relative_error(found.states, plain_states(tiny.model(**changes), PROMPTS)) < 1e-4
    assert found.notices == ["slow_path"]


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_quantized_states_equal_the_quantized_plain_pass(
    quantization, extract, tmp_path, caplog, device
):
    folder = tiny.save(
        tmp_path / "llm", hidden_size=64, intermediate_size=128, initializer_range=0.5
    )
    states = extract(folder, quantization=quantization, device=device).states
    assert "will be cast" not in caplog.text
    quantized = quantized_model(folder, quantization, device)
    assert relative_error(states, plain_states(quantized, PROMPTS)) < 1e-4
    unquantized = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert relative_error(states, plain_states(unquantized, PROMPTS)) > 1e-3


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_model_that_was_saved_in_nf4_is_not_recorded_as_int8(tmp_path):
    folder = tiny.save(tmp_path / "llm", hidden_size=64, intermediate_size=128)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(folder, quantization_config=config, device_map={"": "cpu"}).save_pretrained("nf4")
    tiny.tokenizer().save_pretrained("nf4")
    for asked, recorded, notices in (("int8", None, ["quantization"]), ("nf4", "nf4", [])):
        llm = SavedLlm(DataSettings(llm="nf4", quantization=asked), torch.device("cpu"))
        assert (llm.settings.quantization, [n.code for n in llm.notices]) == (recorded, notices)
        with llm.loaded() as loaded:
            assert type(loaded.layers[0].mlp.up_proj).__name__ == "Linear4bit"


def test_experts_that_quantization_leaves_alone_are_told_of(tmp_path):
    folder = tiny.save(tmp_path / "llm", "mixtral", hidden_size=64)
    llm = SavedLlm(DataSettings(llm=folder, quantization="nf4"), torch.device("cpu"))
    with llm.loaded() as loaded:
        left = sum(each.numel() for n, each in loaded.tower.named_parameters() if "experts" in n)
    whole = tiny.model("mixtral", hidden_size=64).model.num_parameters()
    assert f"they hold {left / whole:.0%} of its weights" in llm.notices[0].message


def test_a_run_prints_its_rate_and_what_prefixes_saved(fit, llama, capsys):
    flags = ["--data.dataset", labelled(["a", "b"] * 10), "--data.template", "All begin so: {text}"]
    found = results(fit(*flags))["extraction"]
    prompts = set(plan_of(llm=llama, dataset=flags[1], template=flags[3]).prompts.values())
    beginnings = {each[:end] for each in prompts for end in range(1, len(each) + 1)}
    saving = 1 - len(beginnings) / sum(map(len, prompts))
    assert found["prefix_saving"] == pytest.approx(saving)
    assert found["tokens_per_second"] > len(beginnings) / found["seconds"]
    line = (
        f"{found['tokens_per_second']:,.0f} tokens a second, and shared prefixes saved {saving:.0%}"
    )
    assert line in capsys.readouterr().out
    assert results(fit(*flags))["extraction"]["tokens_per_second"] is None
    assert "tokens a second" not in capsys.readouterr().out


def test_only_missing_prompts_are_computed_and_each_once(extract, llama):
    extract(llama, PROMPTS[:-10])
    found = extract(llama, PROMPTS + PROMPTS)
    assert (found.done.prompts, found.done.computed) == (2 * len(PROMPTS), 10)
    assert relative_error(found.states, plain_states(tiny.model(), PROMPTS + PROMPTS)) < 1e-4


def test_the_llm_is_freed_and_a_warm_run_does_not_load_it(extract, llama, on_load):
    loaded = []
    on_load(lambda llm: loaded.append([weakref.ref(each) for each in llm.parameters()]))
    cold = extract(llama)
    assert not any(parameter() is not None for parameter in loaded[0])
    warm = extract(llama)
    assert (len(loaded), warm.done.computed, warm.done.tokens) == (1, 0, 0)
    assert torch.equal(cold.states, warm.states)


def test_an_interrupted_run_keeps_what_it_computed(extract, llama, monkeypatch):
    batches, finished = batching.Batcher.batches, []

    def interrupted(self, prompts):
        if len(prompts) == 1:  # The check against the cache.
            yield from batches(self, prompts)
            return
        first = next(batches(self, prompts))
        finished.extend(first.states)
        yield first
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(batch_size, "CPU_BATCH_TOKENS", 50)
        patch.setattr(batching.Batcher, "batches", interrupted)
        with pytest.raises(KeyboardInterrupt):
            extract(llama)
    assert 0 < extract(llama).done.computed == len(PROMPTS) - len(finished) < len(PROMPTS)


def test_an_overflow_names_the_dtype_and_is_not_cached(extract, tmp_path):
    model = tiny.model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path / "llm")
    with pytest.raises(InputError, match=r"not finite in float16. Pass --data.dtype bfloat16"):
        extract(tmp_path / "llm", dtype="float16")
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_weights_that_change_as_they_load_are_not_cached_as_the_old_ones(
    extract, tmp_path, monkeypatch
):
    folder = tiny.save(tmp_path / "llm")
    load = loading.load_llm
    monkeypatch.setattr(
        loading, "load_llm", lambda *given: tiny.save(folder, seed=1) and load(*given)
    )
    with pytest.raises(InputError, match="changed while the run started"):
        extract(folder)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def spread(*places):
    """A device map of a Llama: its embeddings, and then each layer."""
    layers = {f"layers.{number}": place for number, place in enumerate(places[1:])}
    return {"embed_tokens": places[0], "rotary_emb": places[0], **layers, "norm": places[-1]}


@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize(
    "places",
    [
        ("cpu", "cpu", "disk", "disk"),
        ("disk", "disk", "cpu", "disk"),
        pytest.param((0, 0, "cpu", "disk"), marks=pytest.mark.gpu),
        pytest.param((0, 0, 1, 1), marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_device_map_spreads_the_llm_and_keeps_its_states(
    family, places, pooling, extract, on_load, tmp_path
):
    if any(isinstance(each, int) and each >= torch.cuda.device_count() for each in places):
        pytest.skip("needs more CUDA devices")
    device_map = spread(*places)
    devices = set()
    if family == "lfm2":
        device_map["embedding_norm"] = device_map.pop("norm")
    on_load(lambda llm: devices.update(each.device for each in llm.parameters()))
    found = extract(tiny.save(tmp_path / "llm", family), device_map=device_map, pooling=pooling)
    assert len(devices) == 2
    expected = plain_states(tiny.model(family), PROMPTS, pooling=pooling)
    assert relative_error(found.states, expected) < 1e-4
    assert found.notices == ([] if family == "llama" else ["slow_path"])
    assert not list(tmp_path.glob("cache/scratch/*"))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_value_that_is_not_finite_stops_the_run(value, dtype, extract, llama, on_load):
    def spoil(_, __, output):
        output[..., 17] = value

    on_load(lambda llm: llm.layers[2].post_attention_layernorm.register_forward_hook(spoil))
    with pytest.raises(InputError, match=f"not finite in {dtype}"):
        extract(llama, dtype=dtype)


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
