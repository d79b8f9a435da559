"""Studies of any size, from a few real runs that are stored under other names and settings."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from cd_lightning.config.errors import Notice
from cd_lightning.experiments.paper.published import TABLE_5
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.files import claim_version, write_run
from cd_lightning.runs.severity import warning_kinds
from tests.planted import planted, probed

RISE = (0, 0.3, 1.5, 2.5, 2.6, 2.4)
PAPERS_MODELS = {
    "google/gemma-2b": 2.5e9,
    "google/gemma-7b": 8.5e9,
    "meta-llama/Llama-2-7b-chat-hf": 6.6e9,
    "meta-llama/Llama-2-13b-chat-hf": 12.9e9,
    "Qwen/Qwen1.5-0.5B": 0.46e9,
    "Qwen/Qwen1.5-1.8B": 1.5e9,
    "Qwen/Qwen1.5-4B": 3.6e9,
    "Qwen/Qwen1.5-7B": 7.1e9,
    "Qwen/Qwen1.5-14B": 13.4e9,
}


@cache
def classified(signal=RISE, **flags):
    return probed(*planted(signal, rows=300), **flags)


@cache
def regressed():
    """Of two targets, the first can be read from layer 1, and the second, less well, from 3."""
    random = np.random.default_rng(0)
    targets = random.normal(size=(300, 2))
    states = random.normal(size=(300, 5, 8))
    states[:, 1:, 0] += 4 * targets[:, :1]
    states[:, 3:, 1] += targets[:, 1:]
    return probed(states, pd.DataFrame(targets, columns=["north", "east"]), task="regression")


def store(llm="m", dataset="cities", run=None, variant=None, size=None, warnings=(), **settings):
    """Writes a copy of a run to the folder logs. `warnings` are codes, or whole notices."""
    run = run or classified()
    prints = replace(run.provenance.fingerprints, weights=llm)
    copy = replace(
        run,
        settings=replace(run.settings, llm=llm, dataset=dataset, **settings),
        provenance=replace(run.provenance, fingerprints=prints),
        n_parameters=size and int(size),
        n_truncated=int("max_tokens" in settings),
        warnings=[Notice(w, f"About {w}.") if isinstance(w, str) else w for w in warnings],
    )
    folder = Path("logs", f"version_{claim_version(Path('logs'))}")
    write_run(folder, copy, {})
    CellNames(variant=variant).write(folder)
    return folder


def deep(layers):
    """A run whose labels can be read from a third of its layers on."""
    return classified(tuple(np.interp(np.arange(layers) / layers, [0.2, 0.5], [0, 2.5])))


def store_large_study():
    """Models of 24 to 40 layers on nine datasets, with variants and every kind of warning."""
    codes = list(warning_kinds())
    for number, llm in enumerate(PAPERS_MODELS):
        run = deep((24, 32, 40)[number % 3])
        for dataset in TABLE_5:
            said = "Something is amiss. Run `fit` with --data.limit 9. Or do not."
            warnings = [Notice(codes.pop(), said)] if codes else []
            own = {"max_tokens": 256} if dataset == "imdb" else {}
            store(llm, dataset, run, size=PAPERS_MODELS[llm], warnings=warnings, **own)
    store(llm, run=run, size=PAPERS_MODELS[llm], noise=True)
    store(llm, run=run, size=PAPERS_MODELS[llm], site="residual")
    assert not codes
