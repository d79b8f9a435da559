"""Weights load as they were saved, or are refused."""

import copy
import io
import json

import pytest
import sentencepiece
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file

from benchmarks.shrinking import own_hidden_states, tiny_model
from cd_lightning import InputError, hidden_states
from cd_lightning.data import geography
from tests import tiny
from tests.llm.test_loading import set_config
from tests.oracles import plain_states, relative_error
from tests.run_folders import results

TEXTS = geography.statements().texts("statement")[:6]
IDS = tiny.tokenizer()(TEXTS)["input_ids"]
LORA = {"init_lora_weights": False, "target_modules": ["q_proj", "up_proj"]}


def states(folder, **flags):
    return hidden_states(TEXTS, llm=folder, progress=False, **flags)


def change_weights(file, change):
    save_file(change(load_file(file)), file, {"format": "pt"})


def tuned_states(tuned):
    seen = []
    for name, module in tuned.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_pre_hook(lambda _, given: seen.append(given[0][0, -1]))
    with torch.no_grad():
        for ids in IDS:
            tuned(input_ids=torch.tensor([ids]))
    return torch.stack(seen).view(len(IDS), 3, -1)


def saved_adapter(tmp_path, config, auto=transformers.AutoModelForCausalLM, **options):
    base = auto.from_pretrained(tiny.save(tmp_path / "base"), **options)
    tuned = get_peft_model(base, config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    return tuned


@pytest.mark.parametrize(
    "extra",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.2.self_attn.q_proj.lora_A.default.weight",
        "model.layers.3.input_layernorm.weight",
    ],
)
def test_saved_weights_that_the_model_has_no_place_for_are_refused(extra, tmp_path):
    folder = tmp_path / "llm"
    tiny.save(folder)
    change_weights(folder / "model.safetensors", lambda old: old | {extra: torch.ones(32)})
    with pytest.raises(InputError, match=f"no place in the model, such as .*{extra[6:]}"):
        states(folder)


def test_a_second_head_and_an_old_buffer_do_no_harm(tmp_path):
    folder = tmp_path / "llm"
    tiny.save(folder)
    names = ("v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq")
    change_weights(folder / "model.safetensors", lambda w: w | {n: torch.ones(4) for n in names})
    assert relative_error(states(folder), tiny.states(TEXTS)) < 1e-4


def test_a_quantization_that_transformers_would_skip_is_refused(tmp_path):
    folder = tmp_path / "llm"
    tiny.save(folder)
    set_config(folder, quantization_config={"quant_method": "unheard_of"})
    with pytest.raises(InputError, match="quantized with unheard_of"):
        states(folder)


def test_tied_embeddings_may_be_saved_under_the_heads_name(tmp_path):
    folder = tmp_path / "llm"
    tiny.save(folder, tie_word_embeddings=True)
    names = {"model.embed_tokens.weight": "lm_head.weight"}
    change_weights(folder / "model.safetensors", lambda w: {names.get(k, k): w[k] for k in w})
    expected = plain_states(tiny.model(tie_word_embeddings=True), IDS)
    assert relative_error(states(folder), expected) < 1e-4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tokenizer_may_be_a_sentencepiece_model_alone(tmp_path):
    config = transformers.DebertaV2Config(
        vocab_size=200, hidden_size=32, num_hidden_layers=2, num_attention_heads=4
    )
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(tmp_path / "llm")
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(geography.statements().texts("statement")),
        model_writer=trained,
        vocab_size=150,
        minloglevel=2,
        **{"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3},
        **{"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
    )
    (tmp_path / "llm/spm.model").write_bytes(trained.getvalue())
    ids = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode(TEXTS[0])
    expected = model(torch.tensor([[1, *ids, 2]])).last_hidden_state.mean(1).detach()
    assert relative_error(states(tmp_path / "llm", site="residual")[0, -1:], expected) < 1e-4


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LoraConfig(**LORA), {}),
        (LoraConfig(**LORA, task_type="CAUSAL_LM", use_dora=True), {}),
        (LoraConfig(**LORA, modules_to_save=["post_attention_layernorm"]), {}),
        (LoraConfig(**LORA), {"auto": transformers.AutoModel}),
        (
            LoraConfig(**LORA, task_type="SEQ_CLS"),
            {"auto": transformers.AutoModelForSequenceClassification, "num_labels": 5},
        ),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), {}),
    ],
)
def test_an_adapters_folder_gives_the_tuned_models_states(config, options, tmp_path):
    tuned = saved_adapter(tmp_path, config, **options)
    expected = tuned_states(tuned)
    assert relative_error(states(tmp_path / "base"), expected) > 0.01
    assert relative_error(states(tmp_path / "adapter"), expected) < 1e-4


def test_probes_of_an_adapter_are_tested_on_it_and_not_on_a_later_one(fit, command, tmp_path):
    saved_adapter(tmp_path, LoraConfig(**LORA))
    run = fit("--data.limit", 60, llm=tmp_path / "adapter")
    assert results(command("test", "--ckpt_path", run))["auc"] == results(run)["auc"]
    file = tmp_path / "adapter/adapter_model.safetensors"
    change_weights(file, lambda old: {name: 2 * each for name, each in old.items()})
    with pytest.raises(SystemExit, match="differs in its weights"):
        command("test", "--ckpt_path", run)


@pytest.mark.parametrize(
    "change",
    [
        lambda old: dict(list(old.items())[1:]),
        lambda old: {name.replace("model.model", "model.other"): old[name] for name in old},
        lambda old: {name: each[:-1].contiguous() for name, each in old.items()},
    ],
)
def test_an_adapter_that_loads_only_in_part_is_refused(change, tmp_path):
    saved_adapter(tmp_path, LoraConfig(**LORA))
    change_weights(tmp_path / "adapter/adapter_model.safetensors", change)
    with pytest.raises(InputError, match="does not fit"):
        states(tmp_path / "adapter")


def test_an_adapter_whose_model_has_moved_says_where_it_looked(tmp_path):
    saved_adapter(tmp_path, LoraConfig(**LORA))
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "./x"}))
    with pytest.raises(InputError, match=r"holds an adapter for \./x, by its adapter_config"):
        states(tmp_path / "adapter")


def test_a_text_tower_is_read_without_the_library_that_the_images_need(tmp_path):
    model = tiny_model("gemma3n_text")
    folder = tmp_path / "llm"
    tiny.tokenizer().save_pretrained(folder)
    transformers.Gemma3nConfig(text_config=copy.deepcopy(model.config)).save_pretrained(folder)
    weights = {f"model.language_model.{k}": v for k, v in model.model.state_dict().items()}
    save_file(weights | {"model.vision_tower.x": torch.ones(1)}, folder / "model.safetensors")
    expected = torch.stack([own_hidden_states(model, ids)[1:4, -1] for ids in IDS])
    assert relative_error(states(folder, site="residual")[:, :3], expected) < 1e-4
