"""A device map changes no state, also with an adapter, with quantization, and with the head."""

import accelerate.utils
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig
from transformers.integrations import accelerate as placing

from cd_lightning import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.store.extraction import without_casting_notes
from tests import tiny
from tests.llm.test_weights import IDS, LORA, saved_adapter, states, tuned_states
from tests.oracles import plain_states, quantized_model, relative_error
from tests.store.test_extraction import spread

CPU = torch.device("cpu")
OFFLOADING = spread("cpu", "cpu", "disk", "disk")
WITH_THE_HEAD = {f"model.{name}": place for name, place in OFFLOADING.items()} | {"lm_head": "cpu"}


@pytest.fixture
def offloaded(on_load):
    """The names of the weights that the LLM has offloaded, once it is loaded."""
    names = []
    on_load(lambda llm: names.extend(name for name, each in llm.named_parameters() if each.is_meta))
    return names


def leave_room(monkeypatch, room):
    """Makes `auto` find only so many bytes of memory."""
    for library in (accelerate.utils, placing):
        monkeypatch.setattr(library, "get_max_memory", lambda *_: {"cpu": room})


@pytest.mark.parametrize(
    ("config", "device_map"),
    [
        (LoraConfig(**LORA), OFFLOADING),
        (LoraConfig(**LORA), WITH_THE_HEAD),
        (LoraConfig(**LORA), "auto"),
        (LoraConfig(**LORA, use_dora=True), OFFLOADING),
        (LoraConfig(**LORA, modules_to_save=["post_attention_layernorm"]), OFFLOADING),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), OFFLOADING),
    ],
)
def test_an_adapter_is_spread_with_its_model(config, device_map, offloaded, tmp_path, monkeypatch):
    tuned = saved_adapter(tmp_path, config)
    for name, weight in tuned.named_parameters():
        if "modules_to_save" in name or "magnitude" in name:
            weight.data *= 2
    tuned.save_pretrained(tmp_path / "adapter")
    leave_room(monkeypatch, 0.8 * tuned.get_memory_footprint())
    files = set(tmp_path.rglob("*.safetensors"))
    found = states(tmp_path / "adapter", device_map=device_map)
    assert relative_error(found, tuned_states(tuned)) < 1e-4
    assert any("layers.2" in name for name in offloaded)
    assert files == {each for each in tmp_path.rglob("*.safetensors") if "cache" not in each.parts}


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
@pytest.mark.parametrize(
    ("family", "device_map"),
    [
        ("llama", OFFLOADING),
        ("llama", "auto"),
        ("gpt2", {"wte": "cpu", "wpe": "cpu", "h": "disk", "ln_f": "cpu"}),
    ],
)
def test_offloaded_layers_are_quantized_as_the_others_are(
    family, device_map, quantization, offloaded, tmp_path, monkeypatch
):
    folder = tiny.save(tmp_path / "llm", family)
    with without_casting_notes():
        expected = plain_states(quantized_model(folder, quantization), IDS)
    with SavedLlm(DataSettings(llm=folder, quantization=quantization), CPU).loaded() as whole:
        leave_room(monkeypatch, 0.8 * whole.tower.get_memory_footprint())
    found = states(folder, quantization=quantization, device_map=device_map)
    assert offloaded
    assert relative_error(found, expected) < 1e-4
    assert relative_error(found, plain_states(tiny.model(family), IDS)) > 1e-3


def test_a_quantized_model_beneath_an_adapter_cannot_be_offloaded(tmp_path):
    saved_adapter(tmp_path, LoraConfig(**LORA))
    with pytest.raises(InputError, match=r"offloads a part .* Use more GPUs"):
        states(tmp_path / "adapter", quantization="nf4", device_map=OFFLOADING)


def test_a_mapping_with_the_heads_names_may_leave_out_a_head_that_shares_its_weights(tmp_path):
    folder = tiny.save(tmp_path / "llm", tie_word_embeddings=True)
    settings = DataSettings(llm=folder, device_map={"model": "cpu"})
    with SavedLlm(settings, CPU, with_head=True).loaded() as llm:
        assert llm.tower.lm_head.weight is llm.tower.model.embed_tokens.weight


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("first", ["cpu", "disk"])
def test_one_mapping_serves_runs_with_and_without_the_head(first, is_tied, tmp_path):
    folder = tiny.save(tmp_path / "llm", tie_word_embeddings=is_tied)
    settings = DataSettings(llm=folder, device_map=spread(first, "cpu", "disk", "disk"))
    ids = torch.tensor(IDS[:1])
    with SavedLlm(settings, CPU, with_head=True).loaded() as llm, torch.no_grad():
        assert llm.tower.lm_head.weight.is_meta == (first == "disk")
        expected = tiny.model(tie_word_embeddings=is_tied)(ids).logits
        assert relative_error(llm.tower(ids).logits, expected) < 1e-4
