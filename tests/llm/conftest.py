from dataclasses import dataclass

import pytest
import torch

from cd_lightning.base.team import Team
from cd_lightning.llm import loading
from cd_lightning.llm.architecture import text_config
from cd_lightning.llm.cache import StateCache, StateSpec
from cd_lightning.llm.extraction import Extractor
from cd_lightning.llm.options import LlmOptions
from cd_lightning.llm.origin import StoredLlm
from cd_lightning.llm.supply import Extraction, supply_states
from tests.llm.test_passes import branching_prompts

PROMPTS = branching_prompts(0)


@dataclass
class Extracted:
    states: torch.Tensor
    done: Extraction
    notices: list


@pytest.fixture
def extract(tmp_path):
    """Takes a model's folder through the cache. Gives states as [prompts, layers, width]."""

    def run(folder, prompts=PROMPTS, device="cpu", device_map=None, memory=1e9, **settings):
        root = tmp_path / "cache"
        origin = StoredLlm(LlmOptions(root, str(folder), device_map=device_map))
        usual = {"dtype": "float32", "quantization": None, "site": "mlp_input", "pooling": "last"}
        spec = StateSpec(
            weights=origin.fingerprint(),
            layers=text_config(origin.config).num_hidden_layers,
            **usual | settings,
        )
        cache, width = StateCache(root, spec), origin.site_width(spec.site)
        extractor = Extractor(origin, cache, width, torch.device(device), memory)
        supply = supply_states(extractor, prompts, Team())
        states = cache.states(prompts)[:, :].transpose(0, 1)
        return Extracted(states, supply.extraction, [notice.code for notice in supply.notices])

    return run


@pytest.fixture
def on_load(monkeypatch):
    """Hands each LLM to a function of the test's, just after it is loaded."""

    def install(watch):
        load = loading.load_llm

        def watched(*arguments):
            llm = load(*arguments)
            watch(llm)
            return llm

        monkeypatch.setattr(loading, "load_llm", watched)

    return install
