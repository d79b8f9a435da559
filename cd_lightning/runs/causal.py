"""Where the LLM uses the concept: moves test rows' states between the labels, layer by layer.

Collective: every rank must call these functions at the same point.
"""

import hashlib
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from cd_lightning.analysis.effects import effects
from cd_lightning.analysis.significance import Units
from cd_lightning.base.records import Causal
from cd_lightning.config.errors import Notice
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.runs.loader import StateLoader
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.scores import Scores
from cd_lightning.store import inventory
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.edits import EditedRow, score_edits
from cd_lightning.store.keys import request_for


def class_means(loader: StateLoader) -> Tensor:
    """[parts, layers, classes, width], of the rows that each part of the design trains on."""
    split, classes = loader.plan.split, len(loader.plan.task.classes)
    batch, parts = loader.batch_of(split.train), 1 + len(set(split.folds.values()))

    def own() -> tuple[Tensor, Tensor]:
        layers, _, width = batch.states.shape
        folds = torch.tensor(
            [split.folds.get(each, -1) + 1 for each in batch.ids], dtype=torch.long
        )
        cells = folds * classes + batch.labels
        sums = torch.zeros(layers, parts * classes, width, dtype=torch.float64)
        for block in batch.blocks():
            sums.index_add_(1, cells[block], batch.states[ALL, block].double())
        return sums, cells.bincount(minlength=parts * classes)[None, :, None]

    by_rank = zip(*loader.group.gather(own), strict=True)
    totals = (torch.stack(each).sum(0).unflatten(1, (parts, classes)) for each in by_rank)
    # Part 0 has all rows, and any other all but those of its fold.
    is_fold = (torch.arange(parts) > 0)[:, None, None]
    sums, counts = (each.sum(1, keepdim=True) - each * is_fold for each in totals)
    means: Tensor = (sums / counts).transpose(0, 1).float()
    return means


def causal_depth(loader: StateLoader, means: Tensor, scores: Scores) -> tuple[Causal, list[Notice]]:
    plan, batch, seed = loader.plan, loader.test_batch(), loader.plan.settings.seed
    assert plan.answers is not None
    answers, labels = plan.answers, scores.labels.numpy()
    others = _other_labels(labels, seed)
    towards = dict(zip(scores.ids, others.tolist(), strict=True))
    generator = torch.Generator().manual_seed(seed)
    random = normalize(torch.randn(means.shape[1], means.shape[3], generator=generator), dim=1)
    rows = []
    for at, row in enumerate(batch.ids):
        ids, read, _ = request_for(plan.keys[row], plan.settings)
        shifts = partial(_shifts, batch, at, means[batch.parts[at]], towards[row], random)
        rows.append(EditedRow(row, ids, tuple(read.tokens(len(ids))), shifts))
    cache, group = _cache_of_scores(plan), loader.group
    is_shown = loader.progress and group.rank == 0
    with tqdm(total=len(labels), desc="Edits", unit=" rows", disable=not is_shown) as bar:
        work = partial(score_edits, plan.extractor.llm, rows, answers.tokens, cache, group.advance)
        found = group.gather(lambda: (batch.ids, *work()), lambda done: bar.update(done - bar.n))
    inventory.note_use(cache.folder, plan.settings.llm)
    order = np.argsort([row for ids, *_ in found for row in ids])
    whole = torch.cat([own for _, own, _ in found]).numpy()[order]
    causal, behaves = effects(
        whole, labels, others, Units(scores.units.numpy()), seed, answers.texts
    )
    notices = list({each.code: each for *_, own in found for each in own}.values())
    if not behaves:
        message = (
            f"Without edits, the LLM gives its label's answer on {causal.own_accuracy:.0%} of the "
            "test rows, which is not significantly above chance. So there is no use of the concept "
            "to explain. Try other --data.answers, or a --data.template that leads up to them."
        )
        notices.append(Notice("no_behaviour", message))
    return causal, notices


def _shifts(batch: StateBatch, at: int, means: Tensor, other: int, random: Tensor) -> Tensor:
    """[2, layers, width]: to bring a row level with the other label, and as far at random."""
    states = batch.states[ALL, at : at + 1][:, 0].float()
    direction = normalize(means[:, other] - means[:, batch.labels[at]], dim=1, eps=1e-30)
    lengths = ((means[:, other] - states) * direction).sum(1, keepdim=True)
    return torch.stack([lengths * direction, lengths * random])


def _other_labels(labels: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """For each row, another label that the test rows have."""
    present, places = np.unique(labels, return_inverse=True)
    steps = np.random.RandomState(seed).randint(1, len(present), len(labels))
    return np.asarray(present[(places + steps) % len(present)])


def _cache_of_scores(plan: Plan) -> StateCache:
    """One for exactly these rows, states and answers."""
    assert plan.answers is not None
    facts = [
        asdict(plan.fingerprints),
        plan.cache.spec.key(),
        plan.answers.tokens,
        plan.settings.seed,
    ]
    name = hashlib.sha256(repr(facts).encode()).hexdigest()
    settings = replace(plan.cache.spec.settings, site="answers under edits", dtype="float64")
    return StateCache(plan.cache.root, StateSpec(name, 1 + 2 * plan.cache.spec.layers, settings))
