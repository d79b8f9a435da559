"""Where the LLM uses the concept: moves test rows' states between the labels, layer by layer."""

import hashlib
from dataclasses import replace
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
from cd_lightning.data.split import unit_numbers
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.runs.directions import LabelStates, labels_and_groups
from cd_lightning.runs.loader import StateLoader
from cd_lightning.runs.plan import Plan
from cd_lightning.store import inventory
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.edits import EditedRow, score_edits
from cd_lightning.store.keys import request_for


def causal_depth(loader: StateLoader, states: LabelStates) -> tuple[Causal, list[Notice]]:
    """Edits every test row at every layer. Collective: all ranks must call it at the same point."""
    plan, seed = loader.plan, loader.plan.settings.seed
    assert plan.answers is not None
    tested = sorted(plan.split.test, key=lambda row: row.id)
    labels, groups = labels_and_groups(tested)
    others = _other_labels(labels, seed)
    towards = {row.id: int(other) for row, other in zip(tested, others, strict=True)}
    scores, notices = _edited_scores(loader, states, towards)
    units = unit_numbers(plan.split.test, plan.prompts)
    causal, lack = effects(
        scores,
        labels,
        others,
        Units(np.array([units[row.id] for row in tested])),
        seed,
        plan.answers.texts,
        groups=None if states.within_groups is None else groups,
    )
    if lack:
        message = (
            f"Without edits, {lack}. So there is no use of the concept to explain. Try other "
            "--data.answers, or a --data.template that leads up to them."
        )
        notices.append(Notice("no_behaviour", message))
    return causal, notices


def _edited_scores(
    loader: StateLoader, states: LabelStates, towards: dict[int, int]
) -> tuple[NDArray[np.float64], list[Notice]]:
    """All ranks' test rows in the order of their ids: [rows, 1 + 2 × layers, answers]."""
    plan = loader.plan
    group = loader.group
    batch = loader.test_batch()
    assert plan.answers is not None
    _, layers, _, width = states.means.shape
    generator = torch.Generator().manual_seed(plan.settings.seed)
    random = normalize(torch.randn(layers, width, generator=generator), dim=1)
    rows = []
    for at, row in enumerate(batch.ids):
        ids, read, _ = request_for(plan.keys[row], plan.settings)
        shifts = partial(_shifts, batch, at, states, towards[row], random)
        rows.append(EditedRow(ids, tuple(read.tokens(len(ids))), plan.answers.tokens[row], shifts))
    cache = _cache_of_scores(plan)
    classes = len(plan.answers.texts)
    work = partial(score_edits, plan.extractor.llm, rows, classes, cache, group.advance)
    is_shown = loader.progress and group.rank == 0
    with tqdm(total=len(towards), desc="Edits", unit=" rows", disable=not is_shown) as bar:
        found = group.gather(lambda: (batch.ids, *work()), lambda done: bar.update(done - bar.n))
    inventory.note_use(cache.folder, plan.settings.llm)
    order = np.argsort([row for ids, *_ in found for row in ids])
    scores = torch.cat([own for _, own, _ in found]).numpy()[order]
    return scores, list({each.code: each for *_, own in found for each in own}.values())


def _shifts(batch: StateBatch, at: int, states: LabelStates, other: int, random: Tensor) -> Tensor:
    """[2, layers, width]: to bring a row level with the other label, and as far at random."""
    state = batch.states[ALL, at : at + 1][:, 0].float()
    means, poles = states.means[batch.parts[at]], states.poles[batch.parts[at]]
    direction = normalize(poles[:, other] - poles[:, batch.labels[at]], dim=1, eps=1e-30)
    lengths = ((means[:, other] - state) * direction).sum(1, keepdim=True)
    return torch.stack([lengths * direction, lengths * random])


def _other_labels(labels: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """For each row, another label that the test rows have."""
    present, places = np.unique(labels, return_inverse=True)
    steps = np.random.RandomState(seed).randint(1, len(present), len(labels))
    return np.asarray(present[(places + steps) % len(present)])


def _cache_of_scores(plan: Plan) -> StateCache:
    """The cache for this LLM, with its head, and so many answers."""
    assert plan.answers is not None
    facts = [plan.cache.spec.key(), plan.extractor.llm.head_fingerprint(), len(plan.answers.texts)]
    name = hashlib.sha256(repr(facts).encode()).hexdigest()
    settings = replace(plan.cache.spec.settings, site="answers under edits", dtype="float64")
    return StateCache(plan.cache.root, StateSpec(name, 1 + 2 * plan.cache.spec.layers, settings))
