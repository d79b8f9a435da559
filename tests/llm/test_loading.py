import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.llm.weights import loading
from cd_lightning.llm.weights.placement import Placement
from cd_lightning.llm.weights.source import find_source
from tests import tiny

CPU = Placement(torch.device("cpu"), "float32")
COMMIT = "a" * 40


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    """Points the Hub's client at the loopback server."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    # transformers keeps one client, with the address that held when it was made.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    return server


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "acme/llm is gated. Accept its terms .*hf auth login"),
        (401, "RepoNotFound", "neither a folder nor a model .* Check the spelling"),
        (404, "RevisionNotFound", 'no revision "v2"'),
        (404, "EntryNotFound", "has no config.json"),
        (403, "", r"refused acme/llm \(HTTP 403\)"),
        (404, "", "has no acme/llm at revision v2"),
    ],
)
def test_the_hubs_refusals_are_told_apart(hub, status, code, message):
    hub.otherwise = (status, {"X-Error-Code": code}, b"")
    with pytest.raises(InputError, match=message):
        find_source("acme/llm", "v2")


def test_a_sharded_model_is_downloaded_at_one_commit_and_then_works_offline(
    hub, tmp_path, monkeypatch
):
    tiny.model().save_pretrained(tmp_path / "llm", max_shard_size="50KB")
    hub.otherwise = (404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b"")
    for path in (tmp_path / "llm").iterdir():
        body = path.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        revision = "main" if path.name == "config.json" else COMMIT
        hub.routes[f"/acme/llm/resolve/{revision}/{path.name}"] = (200, headers, body)
    files = find_source("acme/llm").weight_files()
    assert len(files) > 1
    hub.routes.clear()
    for status in (401, 403, 429, 503):
        hub.otherwise = (status, {"Retry-After": "30"}, b"")
        hub.requests.clear()
        assert find_source("acme/llm").weight_files() == files
        assert len(hub.requests) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = find_source("acme/llm")
    assert (source.commit, source.weight_files()) == (COMMIT, files)
    llm = loading.load_llm(source, CPU).tower
    assert torch.equal(
        llm.layers[2].mlp.up_proj.weight, tiny.model().model.layers[2].mlp.up_proj.weight
    )
    with pytest.raises(InputError, match=r"not on this machine, and .* cannot be reached"):
        find_source("acme/other")


def test_a_hub_that_does_not_answer_is_asked_only_once(hub):
    hub.otherwise = None
    with pytest.raises(InputError, match="cannot be reached"):
        find_source("acme/llm")
    assert hub.requests.count("/acme/llm/resolve/main/config.json") == 1


@pytest.mark.parametrize("name", ["./llm", "models/acme/llm", "~/no such llm"])
def test_a_missing_folder_is_not_looked_for_on_the_hub(name, hub):
    with pytest.raises(InputError, match="There is no folder"):
        find_source(name)
    assert not hub.requests


def set_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot load the configuration"),
        (lambda f: set_config(f, model_type="unheard_of"), "Cannot load the configuration"),
        (lambda f: set_config(f, hidden_size="wide"), "Cannot load the configuration"),
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: (f / "model.safetensors").write_text("pointer"), "Cannot load the weights"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "tokenizer"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "Cannot load the tokenizer"),
        (lambda f: set_config(f, num_hidden_layers=4), "do not fit its config.json"),
        (lambda f: set_config(f, intermediate_size=64), "do not fit its config.json"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "not hold a whole adapter"),
        (lambda f: transformers.ViTConfig().save_pretrained(f), "no layers that read text"),
    ],
)
def test_a_faulty_folder_is_refused(spoil, message, llama, tmp_path):
    def load(folder):
        source = find_source(str(folder))
        loading.load_config(source)
        loading.load_tokenizer(source)
        source.weight_files()
        loading.load_llm(source, CPU)

    folder = Path(shutil.copytree(llama, tmp_path / "llm"))
    spoil(folder)
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize("family", ["gemma", "gpt2", "qwen2"])
def test_the_empty_tokenizer_that_transformers_makes_up_is_refused(family, tmp_path):
    tiny.model(family).save_pretrained(tmp_path / "llm")
    with pytest.raises(InputError, match="tokenizer"):
        loading.load_tokenizer(find_source(str(tmp_path / "llm")))


@pytest.mark.parametrize(
    ("saved", "on_a_gpu", "on_an_old_gpu"),
    [
        ({"dtype": "float16"}, "float16", "float16"),
        ({"torch_dtype": "float16"}, "float16", "float16"),  # As transformers 4 wrote it.
        ({"dtype": "bfloat16"}, "bfloat16", "float16"),
        ({"dtype": "float32"}, "float32", "float32"),
        ({}, "float32", "float32"),
        ({"model_type": "gemma3", "text_config": {"dtype": "bfloat16"}}, "bfloat16", "float16"),
    ],
)
def test_auto_is_float32_on_a_cpu_and_the_checkpoints_dtype_on_a_gpu(
    saved, on_a_gpu, on_an_old_gpu, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | saved))
    settings = DataSettings(llm=tmp_path)
    assert SavedLlm(settings, torch.device("cpu"), tiny.tokenizer()).settings.dtype == "float32"
    for has_bfloat16, expected in {True: on_a_gpu, False: on_an_old_gpu}.items():
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda has=has_bfloat16, **_: has)
        assert SavedLlm(settings, torch.device("cuda"), tiny.tokenizer()).settings.dtype == expected
