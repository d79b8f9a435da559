"""Where the LLM uses the concept: moves test rows' states between the labels, layer by layer."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from cd_lightning.analysis.arrays import Array, Integers
from cd_lightning.analysis.effects import EditedAnswers, Effects, effects
from cd_lightning.analysis.use import use_in_words
from cd_lightning.config.errors import Notice
from cd_lightning.data.split import unit_numbers
from cd_lightning.interventions.directions import LabelStates, label_states, labels_and_groups
from cd_lightning.interventions.edited_scores import EditedRow, score_edits, store_of_scores
from cd_lightning.planning.loader import StateLoader
from cd_lightning.planning.plan import Plan
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.runs.record import RunRecord
from cd_lightning.store import inventory
from cd_lightning.store.keys import request_for
from cd_lightning.store.redoing import gather_checked


@dataclass(frozen=True)
class DirectionFindings:
    """The directions between a run's labels, and in a run with answers what edits along them do."""

    means_file: bytes
    effects: Effects | None = None
    notices: tuple[Notice, ...] = ()

    def added_to(self, run: RunRecord) -> RunRecord:
        new = [each for each in self.notices if each not in run.warnings]
        run = replace(run, means_file=self.means_file, warnings=run.warnings + new)
        if self.effects is None:
            return run
        run = replace(run, use=self.effects.use).with_curves(self.effects.curves.values())
        verdict = run.significance.verdict
        if verdict is None:
            return run
        use = use_in_words(run.shown_use, run.n_layers, run.settings)
        verdict = replace(verdict, sentence=f"{verdict.sentence} {use}")
        return replace(run, significance=replace(run.significance, verdict=verdict))


def has_directions(plan: Plan) -> bool:
    """Whether a run has classes and reads the residual stream, where an edit would carry on."""
    return bool(plan.settings.classes) and plan.settings.site == "residual"


def follow_directions(loader: StateLoader) -> DirectionFindings:
    """Finds the directions, and with answers edits every test row at every layer along them.

    All ranks must call it together.
    """
    plan = loader.plan
    states = label_states(loader)
    if plan.answers is None:
        return DirectionFindings(states.to_safetensors())
    seed = plan.settings.seed
    tested = sorted(plan.split.test, key=lambda row: row.id)
    labels, groups = labels_and_groups(tested)
    others = _other_labels(labels, seed)
    towards = {row.id: int(other) for row, other in zip(tested, others, strict=True)}
    scores, notices = _edited_scores(loader, states, towards)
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
    found = effects(rows, plan.answers.texts, seed)
    if found.lack:
        message = (
            f"Without edits, {found.lack}. So there is no use of the concept to explain. Try other "
            "--data.answers, or a --data.template that leads up to them."
        )
        notices.append(Notice("no_behaviour", message))
    return DirectionFindings(states.to_safetensors(), found, tuple(notices))


def _edited_scores(
    loader: StateLoader, states: LabelStates, towards: dict[int, int]
) -> tuple[Array, list[Notice]]:
    """The answers' scores for all ranks' test rows, by id: [rows, 1 + 2 × layers, answers]."""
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
    classes = len(plan.answers.texts)
    store = store_of_scores(plan.extractor, 2 * layers, classes)
    work = partial(score_edits, plan.extractor.llm, rows, classes, store, group.advance)
    is_shown = loader.progress and group.rank == 0
    with tqdm(total=len(towards), desc="Edits", unit=" rows", disable=not is_shown) as bar:
        found = gather_checked(
            group,
            plan.extractor.llm,
            [store],
            lambda: (batch.ids, *work()),
            lambda done: bar.update(done - bar.n),
        )
    inventory.note_use(store.folder, plan.settings.llm)
    ids_by_rank, scores_by_rank, notices_by_rank = zip(*found, strict=True)
    order = np.argsort(list(chain(*ids_by_rank)))
    scores = torch.cat(scores_by_rank).numpy()[order]
    notices = {notice.code: notice for notice in chain(*notices_by_rank)}
    return scores, list(notices.values())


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
