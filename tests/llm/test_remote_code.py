import json
import sys
import uuid
from pathlib import Path

import pytest

from cd_lightning.cli import main
from tests import tiny
from tests.run_folders import assert_equals_sklearn, faults, results

SMALL = ("--data.limit", 40)
TRUST = ("--data.trust_remote_code", "true")
CODE = """
import pathlib
import transformers
from .extra import GAIN

pathlib.Path("ran").touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda _, i, o: GAIN * o)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The folder of a Llama with code of its own. The name is unique, as Python caches modules."""
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.setattr(sys, "path", sys.path[:])
    folder = Path(tiny.save(tmp_path / f"own_{uuid.uuid4().hex}"))
    (folder / "own.py").write_text(CODE)
    (folder / "extra.py").write_text("GAIN = 1")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnLM"}
    edit_config(folder, model_type="own", auto_map=classes)
    yield str(folder)
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_models_own_code_runs_only_if_allowed(own, fit, llama_truth, tmp_path):
    with pytest.raises(SystemExit, match=r"needs Python code .* --data.trust_remote_code true"):
        fit(llm=own)
    assert not (tmp_path / "ran").exists()
    folder = fit(*TRUST, llm=own)
    assert (tmp_path / "ran").exists()
    assert_equals_sklearn(folder, *llama_truth)
    with pytest.raises(SystemExit, match="needs Python code"):
        main(["fit", "--ckpt_path", str(folder)])


def test_changed_code_is_another_model(own, fit):
    first = results(fit(*SMALL, *TRUST, llm=own))
    assert results(fit(*SMALL, *TRUST, llm=own))["extraction"]["computed"] == 0
    Path(own, "extra.py").write_text("GAIN = 3")
    second = results(fit(*SMALL, *TRUST, llm=own))
    assert second["extraction"]["computed"] == 40
    assert second["state_scale"] != pytest.approx(first["state_scale"], rel=0.01)


def test_a_known_type_runs_without_its_code_only_on_request(own, fit, tmp_path):
    edit_config(own, model_type="llama")
    with pytest.raises(SystemExit, match=r"may be another model.* --data.trust_remote_code false"):
        fit(*SMALL, llm=own)
    declined = fit(*SMALL, "--data.trust_remote_code=false", llm=own)
    assert faults(declined) == ["own_code_unused"]
    assert not (tmp_path / "ran").exists()
    assert results(fit(*SMALL, *TRUST, llm=own))["extraction"]["computed"] == 40
