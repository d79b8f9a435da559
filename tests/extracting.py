"""Prompts that branch, and fixtures that take them through a model's folder and the cache."""

import random
from dataclasses import dataclass

import pytest
import torch

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import ExtractionSummary
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.llm.weights import loading
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.coverage import fill_cache
from cd_lightning.store.extraction import Extractor
from tests import tiny


def branching_prompts(seed, count=30):
    """They fork at every depth, some are prefixes of others, and they hold the pad token, 0."""
    rng = random.Random(seed)
    prompts = [()]
    for _ in range(count):
        stem = rng.choice(prompts)
        stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        prompts.append(stem + tuple(rng.randrange(6) for _ in range(rng.randint(1, 9))))
    return list(dict.fromkeys(prompts[1:]))


PROMPTS = branching_prompts(0)


@dataclass
class Extracted:
    states: torch.Tensor
    done: ExtractionSummary
    notices: list


@pytest.fixture
def extract(tmp_path):
    """Takes a model's folder through the cache. Gives states as [prompts, layers, width]."""

    def run(folder, prompts=PROMPTS, device="cpu", device_map=None, memory=1e9, **settings):
        root = tmp_path / "cache"
        settings = {"dtype": "float32", "pooling": "last", **settings}
        given = DataSettings(llm=folder, cache_dir=root, device_map=device_map, **settings)
        llm = SavedLlm(given, torch.device(device), tiny.tokenizer())
        cache = StateCache(root, StateSpec(llm.fingerprint, llm.n_layers, llm.settings))
        extractor = Extractor(llm, cache, llm.site_width(), memory / 1e9)
        found = fill_cache(extractor, prompts, ProcessGroup())
        states = cache.read(prompts)[:, :].transpose(0, 1)
        return Extracted(states, found.extraction, [notice.code for notice in found.notices])

    return run


@pytest.fixture
def on_load(monkeypatch):
    """Hands each LLM to a function of the test's, just after it is loaded."""

    def install(watch):
        load = loading.load_llm

        def watched(*arguments):
            llm = load(*arguments)
            watch(llm.tower)
            return llm

        monkeypatch.setattr(loading, "load_llm", watched)

    return install
