from dataclasses import dataclass

import pytest
import torch

from cd_lightning.base.team import Team
from cd_lightning.llm import loading, preflight
from cd_lightning.llm.architecture import text_config
from cd_lightning.llm.cache import StateCache, StateSpec
from cd_lightning.llm.extraction import Extractor
from cd_lightning.llm.fingerprint import weights_fingerprint
from cd_lightning.llm.source import find_source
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
        root, source = tmp_path / "cache", find_source(str(folder))
        config = loading.load_config(source)
        usual = {"dtype": "float32", "quantization": None, "site": "mlp_input", "pooling": "last"}
        spec = StateSpec(
            weights=weights_fingerprint(source, config, root),
            layers=text_config(config).num_hidden_layers,
            **usual | settings,
        )
        cache, width = StateCache(root, spec), preflight.site_width(source, config, spec.site)
        extractor = Extractor(
            source, config, cache, width, torch.device(device), device_map, memory
        )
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
