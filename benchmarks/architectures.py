"""Tries every text architecture in transformers, as a tiny random model, against its own pass.

    python -m benchmarks.architectures [MODEL_TYPE ...]

It prints each outcome and the lists of docs/reference/models.md, and fails if a state is wrong.
"""

import logging
import multiprocessing
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

from benchmarks.shrinking import model_types, own_hidden_states, tiny_model
from cd_lightning import InputError, hidden_states
from cd_lightning.llm.architecture import site_modules, text_tower
from tests import tiny
from tests.oracles import relative_error

TEXTS = [
    f"The city of {city} is{rest}"
    for city in ("Paris", "Rio de Janeiro", "Oslo")
    for rest in (".", " in France.", " in Peru, which is far from the city of Rome.")
]
TOLERANCE = 1e-3
HEADINGS = {
    ("right", "right"): "Both sites",
    ("refused", "right"): "Only `residual`",
    ("right", "refused"): "Only `mlp_input`",
    ("refused", "refused"): "Refused",
    ("untried", "untried"): "Untried",
}


def outcomes(model_type: str) -> list[str]:
    """The outcomes for `mlp_input` and `residual`, which begin right, refused, wrong or untried."""
    try:
        model = tiny_model(model_type)
    except Exception as error:
        return [f"untried {error!r:.100}", "untried"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_pretrained(folder)
        except Exception as error:
            return [f"untried {error!r:.100}", "untried"]
        return [_outcome(model, folder, site) for site in ("mlp_input", "residual")]


def _outcome(model: Any, folder: str, site: str) -> str:
    flags = {"tokenizer": tiny.tokenizer(), "cache_dir": f"{folder}/cache", "progress": False}
    try:
        found = hidden_states(TEXTS, llm=folder, site=site, pooling="mean", device="cpu", **flags)
    except InputError as error:
        return f"refused {error!s:.150}"
    prompts = tiny.tokenizer()(TEXTS)["input_ids"]
    if site == "mlp_input":
        error = relative_error(found, torch.stack([_inputs(model, ids) for ids in prompts]))
    else:
        # The last of a model's own states is normed, and most models list their embeddings first.
        # A diffusion model reports those of its decoder, and only its encoder those that are read.
        source = model.model.encoder if "diffusion" in model.config.model_type else model
        own = torch.stack([own_hidden_states(source, ids).mean(1) for ids in prompts])
        stretches = [own[:, first : first + found.shape[1] - 1] for first in (0, 1)]
        fitting = [each for each in stretches if each.shape == found[:, :-1].shape]
        error = min((relative_error(found[:, :-1], each) for each in fitting), default=1)
    return "right" if error < TOLERANCE else f"wrong by {error:.1e}"


def _inputs(model: Any, ids: list[int]) -> torch.Tensor:
    """The mean input of each feed-forward block, as the whole model runs one prompt."""
    seen = []

    def keep(_: Any, placed: Any, named: Any) -> None:
        values = (placed or list(named.values()))[0]
        seen.append(values.reshape(-1, values.shape[-1])[: len(ids)].mean(0))

    blocks = site_modules(text_tower(model, model.config), "mlp_input")
    hooks = [each.register_forward_pre_hook(keep, with_kwargs=True) for each in blocks]
    own_hidden_states(model, ids)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen)


def main(names: list[str]) -> None:
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tiny.tokenizer()
    outcomes("llama")  # Imports what all will need.
    groups = defaultdict(list)
    for name in names or model_types():
        # A process each, since a model that would not shrink may take all memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                found = process.submit(outcomes, name).result()
            except Exception as error:
                found = [f"wrong, raised {error!r:.200}"]
        print(f"{name}: {' | '.join(found)}", flush=True)
        groups[HEADINGS.get(tuple(each.split()[0] for each in found))].append(name)
    for heading in HEADINGS.values():
        print(f"\n## {heading} ({len(groups[heading])})\n")
        print(textwrap.fill(", ".join(groups[heading]), 110, break_on_hyphens=False))
    if groups[None]:
        sys.exit(f"Wrong: {', '.join(groups[None])}")


if __name__ == "__main__":
    main(sys.argv[1:])
