"""Plans for probes that are already trained: `test` and `predict`.

All ranks must call the public functions together.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, differences, values
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.loading import load_rows
from cd_lightning.data.overlap import Overlap, overlap
from cd_lightning.data.sources import TrainedDataset
from cd_lightning.data.spellings import match_labels
from cd_lightning.data.table import WORD
from cd_lightning.llm.in_memory import IN_MEMORY_WEIGHTS
from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.fitting import gathered_scores
from cd_lightning.runs.migrations import earlier_fingerprint
from cd_lightning.runs.plan import Context, DraftPlan, Plan
from cd_lightning.runs.planning import drafted, finished, plan_fit
from cd_lightning.runs.record import Transfer
from cd_lightning.stats.scores import Scores
from cd_lightning.store.extraction import REREAD
from cd_lightning.store.sources import LlmStates
from cd_lightning.tasks import task_for

# The settings that a run resolves if they are not given. `test` and `predict` then follow the run.
_OPEN = ("template", "occurrence", "pooling", "special_tokens")
# Keys of a plan's `extras` in `predict`: the window that was asked for, and a step's `Scan`.
WINDOW = "window"
SCAN = "scan"


class Scan(Protocol):
    """Scores some rows of `predict` by their tokens, in place of their pooled states."""

    @property
    def rows(self) -> Collection[int]: ...

    def logits(self, plan: Plan, stack: ProbeStack, layer: int) -> Mapping[int, float]:
        """Runs the LLM, and gives the rows' logits by id. All ranks must call it together."""


def plan_test(given: DataSettings, context: Context, trained: CheckpointInfo) -> Plan:
    """Plans `test`: the run's own test rows, or another dataset's unseen rows."""
    if not trained.is_own(given.dataset, given.subset):
        draft = partial(_draft_as_the_run, given, context, trained, is_labelled=True)
        return _plan_other_rows(lambda: _without_seen_rows(draft(), trained), context, trained)
    plan = plan_own_rows(given, context, trained)
    return replace(
        plan,
        settings=replace(plan.settings, answers=None),
        split=replace(plan.split, train=[], repeats=[]),
        prompts={row.id: plan.prompts[row.id] for row in plan.split.test},
        keys={row.id: plan.keys[row.id] for row in plan.split.test},
    )


def plan_predict(
    given: DataSettings,
    context: Context,
    trained: CheckpointInfo,
    layer: int,
    window: int | None = None,
) -> Plan:
    """Plans `predict`: all rows of a dataset, which needs no labels.

    No states are read for the rows that a step has given to a `Scan`. The layers above `layer` are
    left out, unless every rank's cache has them anyway.
    """
    plan = plan_unlabelled(given, context, trained, trained.is_mean_of_tokens, {WINDOW: window})
    if scan := plan.extras.get(SCAN):
        rows = [row for row in plan.split.test if row.id not in scan.rows]
        plan = replace(
            plan,
            split=replace(plan.split, test=rows),
            keys={row.id: plan.keys[row.id] for row in rows},
            first_rows=plan.first_rows[:-1],  # The last says where a row's states are read.
        )
    cache = plan.extractor.cache
    if all(context.group.gather(lambda: all(cache.holds(plan.keys.values())))):
        return plan
    return replace(plan, source=LlmStates(plan.extractor.down_to(layer)))


def plan_unlabelled(
    given: DataSettings,
    context: Context,
    trained: CheckpointInfo,
    keeps_cut_off: bool,
    extras: Mapping[str, Any],
) -> Plan:
    """Plans all rows of a dataset. Its classes end in any positive label that was named."""
    classes = trained.classes_with_positive(given.positive_label)
    given = replace(given, positive_label=None)
    # A response needs its question to be asked whole.
    keeps_cut_off = keeps_cut_off and not trained.settings.reads_response

    def draft() -> DraftPlan:
        found = _draft_as_the_run(given, context, trained, False, keeps_cut_off)
        return replace(found, extras=extras)

    plan = _plan_other_rows(draft, context, trained)
    return replace(plan, settings=replace(plan.settings, classes=classes or None))


def predicted_scores(stack: ProbeStack, batch: StateBatch, plan: Plan, layer: int) -> Scores:
    """One layer's scores of all rows of `predict`. Logits are of the plan's positive label."""
    scores = gathered_scores(stack, batch, plan.context.group, slice(layer, layer + 1))
    scores = replace(scores, outputs=plan.sign * scores.outputs)
    scan: Scan | None = plan.extras.get(SCAN)
    if scan is None:
        return scores
    logits = dict(zip(scores.ids, scores.outputs[0, 0], strict=True))
    logits |= scan.logits(plan, stack, layer)
    ids = sorted(logits)
    outputs = np.array([[[logits[row] for row in ids]]])
    return replace(Scores.of(outputs, np.zeros(len(ids))), ids=ids)


def plan_own_rows(given: DataSettings, context: Context, trained: CheckpointInfo) -> Plan:
    """Plans the run's own rows again, and refuses them unless they are split as they were."""
    given = context.group.on_each(lambda: _inherited(given, trained, context.in_memory))
    if trained.example_answers:  # They decide where the prompts end, though `test` scores none.
        given = replace(given, answers=trained.settings.answers, answers_are_endings=True)
    plan = plan_fit(given, context, trained)
    return context.group.on_each(lambda: _with_the_runs_split(plan, trained))


def _with_the_runs_split(plan: Plan, trained: CheckpointInfo) -> Plan:
    stored = trained.fingerprints.split
    if stored == plan.fingerprints.split or stored == earlier_fingerprint(plan.split):
        return _with_the_runs_llm(plan, trained)
    if plan.given.seed == trained.settings.seed:  # Another seed gives other random weights too.
        _with_the_runs_llm(plan, trained)
    cure = "Restore the file, and leave out the flags that choose rows."
    cure += " If the file is not Unicode, name its --data.encoding, such as cp1252."
    if plan.responses:
        cure += " Use the run's cache too, since another machine may answer a near tie otherwise."
    raise InputError(
        f"{plan.given.dataset} no longer gives the run's rows and split. {cure} To score it as "
        "another dataset, pass a copy."
    )


def _plan_other_rows(
    draft: Callable[[], DraftPlan], context: Context, trained: CheckpointInfo
) -> Plan:
    plan = finished(context.group.on_each(draft, in_turns=True))
    return context.group.on_each(lambda: _with_the_runs_llm(plan, trained))


def _draft_as_the_run(
    given: DataSettings,
    context: Context,
    trained: CheckpointInfo,
    is_labelled: bool,
    keeps_cut_off: bool = False,
) -> DraftPlan:
    """Reads and tokenizes a dataset for trained probes, the way that their run read its own."""
    run = trained.settings
    given = _inherited(given, trained, context.in_memory).beside(run, is_labelled)
    for flag in ("folds", "repeats"):
        if getattr(given, flag) not in (None, "auto", getattr(run, flag)):  # Those are inherited.
            raise InputError(f"--data.{flag} belongs to `fit`: these probes are trained.")
    given = replace(given, folds=None, repeats=None)
    hints = TrainedDataset(
        run.classes or [], run.text_column, run.label_columns, run.group_column, run.chat_template
    )
    table = context.in_memory.table
    loaded = load_rows(given, task_for(run).label_kind, table, hints, labelled=is_labelled)
    answers = (
        [tuple(trained.example_answers)] * len(loaded.rows) if trained.example_answers else None
    )
    draft = drafted(given, loaded, context, answers, run.seed, keeps_cut_off)
    return replace(draft, trained=trained, is_labelled=is_labelled)


def _without_seen_rows(draft: DraftPlan, trained: CheckpointInfo) -> DraftPlan:
    """Leaves out the rows that share a prompt or a group with the training rows of all probes."""
    rows = draft.loaded.rows
    shared = overlap(trained.seen, rows, draft.prompts)
    _check_some_unseen(shared, len(rows), draft.given.dataset)
    seen = draft.prompts.keys() - shared.unseen
    draft.loaded.row_log.leave_out("seen in training", seen, by_choice=True)
    notices = draft.notices + _overlap_notices(len(rows), shared, trained)
    draft = draft.with_rows([row for row in rows if row.id in shared.unseen])
    return replace(draft, notices=notices, held_out_by=shared.folds, extras={Transfer.key: shared})


def _inherited(given: DataSettings, trained: CheckpointInfo, in_memory: InMemory) -> DataSettings:
    """Fills the open settings from the run, and refuses any that its probes cannot work with."""
    run = trained.settings
    left_open = [name for name in _OPEN if not getattr(given, name)]
    given = replace(given, **{name: getattr(run, name) for name in left_open})
    if given.task not in (None, run.task):
        raise InputError(f"The probes were trained for {run.task}. Leave out --data.task.")
    # Answers belong to `fit`, and the fingerprint shows whether the LLM's own code ran then.
    given = replace(given, answers=None, trust_remote_code=bool(given.trust_remote_code))
    given = replace(given, task=run.task, span=WORD if run.span == WORD else given.span)
    task_for(given).check_data_settings(given)
    binding = values(given, Tag.STATES, but=Tag.PORTABLE | Tag.NAME)
    changed = differences(binding, vars(run))
    if changed:
        name = changed[0]
        raise InputError(
            f"The probes were trained with --data.{name} {getattr(run, name)}, and cannot read "
            f"the states of {binding[name]}. Leave the flag out, or run `fit` with it."
        )
    if trained.fingerprints.weights.startswith(IN_MEMORY_WEIGHTS) and in_memory.model is None:
        raise InputError(
            "The probes were trained on a model in memory, which no files can be matched with. "
            "Save the model and probe its folder, or pass it as llm to `result.predict`."
        )
    label = given.positive_label
    if label and match_labels([label], run.classes or []).get(label) != 1:
        raise InputError("--data.positive_label is settled by the run. Leave it out.")
    return given


def _with_the_runs_llm(plan: Plan, trained: CheckpointInfo) -> Plan:
    """Refuses another LLM or span than the probes were trained on, and warns of other settings."""
    if plan.fingerprints.weights == trained.fingerprints.weights + REREAD:
        raise InputError(
            "The probes were trained by a version of cd_lightning that read this architecture's "
            "residual stream at a wrong place. Run `fit` again."
        )
    if plan.settings.span != trained.settings.span:
        raise InputError(
            f"The probes were trained with --data.span {trained.settings.span}, and these rows "
            f"have the span {plan.settings.span}. Run `fit` on rows of their kind."
        )
    for part in ("weights", "tokenizer"):
        if getattr(plan.fingerprints, part) != getattr(trained.fingerprints, part):
            raise InputError(
                f"{plan.settings.llm} is another LLM than the one that the probes were trained on, "
                f"{trained.settings.llm}: it differs in its {part}. Pass that model as it was, or "
                "run `fit` with this one."
            )
    then = vars(trained.settings)
    changed = differences(values(plan.settings, Tag.PORTABLE), then)
    changes = [f"--data.{name} was {shown(str(then[name]))!r}" for name in changed]
    message = f"These rows are not read as in training. There, {' and '.join(changes)}."
    notices = [Notice("other_settings", message)] if changes else []
    return replace(plan, notices=plan.notices + notices)


def _check_some_unseen(shared: Overlap, rows: int, dataset: str) -> None:
    if shared.unseen:
        return
    if shared.prompts == rows:
        raise InputError(
            f"The probes were trained on every row of {dataset}, so scores there would say "
            "nothing of new rows. Pass other rows, or use `predict` for these rows' probabilities."
        )
    raise InputError(
        f"Every row of {dataset} shares a prompt or a group with the training rows, so none is "
        "new. Pass other rows, or --data.group_column none to count only shared prompts."
    )


def _overlap_notices(rows: int, shared: Overlap, trained: CheckpointInfo) -> list[Notice]:
    notices = []
    if seen := rows - len(shared.unseen):
        message = (
            f"{seen:,} of {counted(rows, 'row')} share a prompt or a group with the training rows, "
            f"and are left out. The scores are those of the other {len(shared.unseen):,}."
        )
        notices.append(Notice("seen_in_training", message))
    if trained.settings.group_column and trained.seen.groups and shared.groups is None:
        message = (
            f'The run was split by "{shown(str(trained.settings.group_column))}", but these rows '
            "have no groups, or only numbered ones, so shared ones go uncounted. Pass a column of "
            "their names as --data.group_column."
        )
        notices.append(Notice("groups_unknown", message))
    return notices
