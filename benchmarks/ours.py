"""The package's training and edits on their own, without a Trainer or a run's files."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cd_lightning.base.devices import budget_bytes, widest_float
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.experiments.edits.scores import EditedRow, edited_scores
from cd_lightning.llm.architecture import is_hybrid
from cd_lightning.llm.in_memory import InMemoryLlm
from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.budget import Workload, allot
from cd_lightning.probes.features import Features
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import Objective
from cd_lightning.probes.optimizers import build_optimizer
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.runs.given_llm import llm_settings
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.extraction import Extractor

MOST_ITERATIONS = 1000


def fold_members(rows: int, folds: int) -> Tensor:
    """Whether each fit trains on each row: [1 + folds, rows]. The first has all rows.

    Rows are held out in pairs, which keeps Cities' twins together.
    """
    held_out_by = torch.arange(rows) // 2 % max(1, folds)
    return torch.arange(-1, folds)[:, None] != held_out_by


def train(
    states: Tensor, labels: Tensor, device: torch.device, standardize: bool = False, folds: int = 0
) -> tuple[Any, Any]:
    """Weights for raw states, [fits, layers, width], and intercepts at λ = 1.

    states: [layers, rows, width]. The fits are those of `fold_members`.
    """
    layers, rows, width = states.shape
    members = fold_members(rows, folds)
    fits = len(members)
    with tempfile.TemporaryDirectory() as scratch:
        room = budget_bytes(None, device)
        on_cpu = device.type == "cpu"
        budget = allot(room, (layers, rows, width), 1, Path(scratch), Workload(fits), on_cpu)
        features = Features(StateBatch(states, labels, budget, weights=members), device)
        if standardize:
            features.rescale(each_feature=True)
        loss = Objective(features, 1, labels.expand(fits, -1).to(device), members.to(device))
        stack = ProbeStack(fits, layers, 1, width, widest_float(device)).to(device)
        optimizer = build_optimizer(stack, StackedLBFGS, 1 / rows)
        solver = stack.solver(loss, optimizer, 1 / rows)
        for _ in range(MOST_ITERATIONS):
            if solver.finished:
                break
            solver.iterate()
    if not solver.evaluation.converged.all():
        raise RuntimeError("Some probes have not converged.")
    weight, bias = (p.detach().cpu().double().numpy()[:, :, 0] for p in (stack.weight, stack.bias))
    weight = weight * stack.gain.cpu().numpy()[:, :, 0]
    return weight, bias - (weight * stack.centre.cpu().numpy()).sum(-1)


def fallbacks(model: Any, notices: Iterable[Notice]) -> list[str]:
    """The notices' messages, but for the one on padded batches, which a hybrid model must take."""
    messages = [each.message for each in notices]
    if not is_hybrid(model.config):
        return messages
    return [each for each in messages if not each.endswith("padded batches were used instead.")]


def edit(
    model: Any, tokenizer: Any, prompts: Sequence[str], shifts: Tensor, answers: Sequence[str]
) -> Any:
    """The second answer's log-odds, [prompts, kinds × layers], with the self-check and the cache.

    shifts: [prompts, kinds, layers, width], each added to the last token in turn.
    """
    ids = map(tuple, tokenizer(prompts)["input_ids"])
    tokens = tuple(map(tuple, tokenizer(answers)["input_ids"]))
    rows = [EditedRow(own, (len(own) - 1,), tokens, shifts[n].clone) for n, own in enumerate(ids)]
    order = sorted(range(len(rows)), key=lambda at: rows[at].ids)
    rows = [rows[at] for at in order]
    with tempfile.TemporaryDirectory() as folder:
        settings = llm_settings(DataSettings(answers="auto", cache_dir=folder, data_dir=folder))
        llm = InMemoryLlm(settings, model.device, InMemory(model=model, tokenizer=tokenizer))
        cache = StateCache(Path(folder), StateSpec("", llm.n_layers, llm.settings))
        edits = shifts.shape[1] * shifts.shape[2]
        extractor = Extractor(llm, cache, shifts.shape[3])
        found = edited_scores(extractor, rows, edits, len(tokens), ProcessGroup(), progress=False)
    if messages := fallbacks(model, found.notices):
        raise RuntimeError(messages[0])
    return np.diff(torch.stack(found.tensors).numpy())[np.argsort(order), 1:, 0]
