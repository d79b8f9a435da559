"""Where the LLM uses the concept: moves test rows' states between the labels, layer by layer."""

from collections import ChainMap
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import normalize

from cd_lightning.config.errors import Notice
from cd_lightning.data.examples import Example
from cd_lightning.data.split import draw_units, linked_rows, sample, stratum_quotas, unit_numbers
from cd_lightning.datamodule import data_of
from cd_lightning.experiments.edits.directions import LabelStates, label_states, labels_and_groups
from cd_lightning.experiments.edits.effects import EditedAnswers, Effects, effects
from cd_lightning.experiments.edits.record import MEANS
from cd_lightning.experiments.edits.scores import EditedRow, edited_scores
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.runs.answers import answer_templates
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.states import StateLoader
from cd_lightning.stats.arrays import Array, Integers
from cd_lightning.stats.warnings import ENOUGH_UNITS
from cd_lightning.store.keys import request_for

MOST_EDITED = 300  # Each row costs two passes from every layer on.


class DirectionEdits(Callback):
    """Finds the directions between the labels, and with `--data.answers` edits each layer.

    It needs no probes, so it runs before they are trained, while their memory is still free.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._files: dict[str, bytes] = {}
        self._effects: Effects | None = None
        self._notices: list[Notice] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = data_of(trainer)
        settings = data.plan.settings
        if not settings.classes or settings.site != "residual":
            return
        loader = data.extract()
        with data.stopping_at_once():
            states = label_states(loader)
            self._files = {MEANS: states.to_safetensors()}
            if settings.answers:
                self._effects, self._notices = edit_along(states, loader)

    def added_to(self, run: RunRecord) -> RunRecord:
        run = replace(run, files=run.files | self._files).with_warnings(self._notices)
        if self._effects is None:
            return run
        return run.with_part(self._effects.use, self._effects.curves)


def edit_along(states: LabelStates, loader: StateLoader) -> tuple[Effects, list[Notice]]:
    """Edits test rows at each layer towards another label. All ranks must call it together."""
    plan = loader.plan
    seed = plan.settings.seed
    tested = sorted(plan.split.test, key=lambda row: row.id)
    tested = rows_to_edit(tested, states.within_groups is not None, seed)
    labels, groups = labels_and_groups(tested)
    others = _other_labels(labels, seed)
    towards = {row.id: int(other) for row, other in zip(tested, others, strict=True)}
    scores, notices = _edited_scores(loader, tested, states, towards)
    units = unit_numbers(plan.split.test, plan.prompts)
    edited, at_random = np.split(scores[:, 1:], 2, axis=1)
    rows = EditedAnswers(
        plain=scores[:, 0],
        edited=edited,
        at_random=at_random,
        labels=labels,
        others=others,
        units=np.array([units[row.id] for row in tested]),
        groups=None if states.within_groups is None else groups,
    )
    answers = [own[0] for own in answer_templates(plan.loaded)]
    found = effects(rows, answers, seed)
    if found.lack:
        message = (
            f"Without edits, {found.lack}. So edits cannot show a use of the concept. Try other "
            "--data.answers, or a --data.template that leads up to them."
        )
        notices.append(Notice("no_behaviour", message))
    return found, notices


def rows_to_edit(rows: list[Example], has_twins: bool, seed: int) -> list[Example]:
    """A seeded, stratified sample of at most `MOST_EDITED` rows, in their order.

    A tenth of it is spread evenly over the labels, so that a rare one has rows for the gap. Twins
    stay together, unless their groups are so large that few would be drawn.
    """
    if len(rows) <= MOST_EDITED:
        return rows
    labels = {row.stratum for row in rows}
    least = MOST_EDITED // (10 * len(labels))
    quotas = stratum_quotas(rows, MOST_EDITED - least * len(labels))
    quotas.update(dict.fromkeys(labels, least))
    units = linked_rows(rows, {row.id: row.id for row in rows})
    if not has_twins or len(rows) / len(units) > MOST_EDITED / ENOUGH_UNITS:
        units = [[row] for row in rows]
    chosen = draw_units(units, quotas, seed)
    return sample([row for row in rows if row.id in chosen], MOST_EDITED, seed)


def _edited_scores(
    loader: StateLoader, tested: list[Example], states: LabelStates, towards: dict[int, int]
) -> tuple[Array, list[Notice]]:
    """The answers' scores for all ranks' `tested` rows, by id: [rows, 1 + 2 × layers, answers]."""
    plan = loader.plan
    group = loader.group
    batch = loader.test_batch(tested)
    _, layers, _, width = states.means.shape
    generator = torch.Generator().manual_seed(plan.settings.seed)
    random = normalize(torch.randn(layers, width, generator=generator), dim=1)
    rows = []
    for at, row in enumerate(batch.ids):
        ids, read, _ = request_for(plan.keys[row], plan.extractor.llm.settings)
        shifts = partial(_shifts, batch, at, states, towards[row], random)
        rows.append(
            EditedRow(ids, tuple(read.tokens(len(ids))), plan.tokenized[row].answer_ids, shifts)
        )
    classes = len(plan.task.classes)
    found = edited_scores(plan.extractor, rows, 2 * layers, classes, group, plan.context.progress)
    own = {row: scores.numpy() for row, scores in zip(batch.ids, found.tensors, strict=True)}
    by_id = ChainMap(*group.gather(lambda: own))
    return np.stack([by_id[row] for row in sorted(by_id)]), found.notices


def _shifts(batch: StateBatch, at: int, states: LabelStates, other: int, random: Tensor) -> Tensor:
    """One row's two edits at each layer: [2, layers, width].

    The first moves the state along the labels' direction until it is level with the `other` label's
    mean. The second moves it as far in a `random` direction.
    """
    state = batch.states[ALL, at : at + 1][:, 0].float()
    means = states.means[batch.parts[at]]
    poles = states.poles[batch.parts[at]]
    direction = normalize(poles[:, other] - poles[:, batch.labels[at]], dim=1, eps=1e-30)
    lengths = ((means[:, other] - state) * direction).sum(1, keepdim=True)
    return torch.stack([lengths * direction, lengths * random])


def _other_labels(labels: Integers, seed: int) -> Integers:
    """For each row, another label that the test rows have."""
    present, places = np.unique(labels, return_inverse=True)
    steps = np.random.RandomState(seed).randint(1, len(present), len(labels))
    return np.asarray(present[(places + steps) % len(present)])
