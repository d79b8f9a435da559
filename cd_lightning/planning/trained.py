"""Plans for probes that are already trained: `test` and `predict`."""

import math
from dataclasses import replace
from typing import Any

import torch

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, differences, names, values
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.examples import fingerprint
from cd_lightning.data.loading import LabelledRows, TrainedDataset, load_rows
from cd_lightning.data.overlap import Overlap, overlap
from cd_lightning.data.spellings import match_labels
from cd_lightning.data.split import Split
from cd_lightning.data.table import WORD
from cd_lightning.llm.in_memory import IN_MEMORY_WEIGHTS
from cd_lightning.llm.prompts import Prompts
from cd_lightning.planning.own_answers import graded, ungraded
from cd_lightning.planning.pending import PendingPlan, PlanDraft, then
from cd_lightning.planning.plan import Plan
from cd_lightning.planning.planner import (
    draft_fit,
    plan_of_prompts,
    plan_of_responses,
    with_prompts,
)
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.store.extraction import REREAD, Extractor
from cd_lightning.store.responses import Responses
from cd_lightning.store.sources import LlmStates
from cd_lightning.tasks import task_for


def draft_test(
    given: DataSettings, device: torch.device, in_memory: InMemory, trained: CheckpointInfo
) -> PlanDraft:
    """Plans `test`: the run's own test rows, or another dataset's unseen rows."""
    if not trained.is_own(given.dataset, given.subset):
        return _draft_transfer(_inherited(given, trained, in_memory), device, in_memory, trained)
    return then(draft_own_rows(given, device, in_memory, trained), _only_test_rows)


def draft_own_rows(
    given: DataSettings, device: torch.device, in_memory: InMemory, trained: CheckpointInfo
) -> PlanDraft:
    """Plans the run's own rows again, and refuses them unless they are split as they were."""
    given = _inherited(given, trained, in_memory)
    if trained.example_answers:  # They decide where the prompts end, though edits belong to `fit`.
        given = replace(given, answers=trained.settings.answers, answers_are_endings=True)

    def checked(plan: Plan) -> Plan:
        if _has_the_split(plan, trained):
            return replace(plan, notices=plan.notices + _check_llm(plan, trained))
        if given.seed == trained.settings.seed:  # Another seed gives other random weights too.
            _check_llm(plan, trained)
        cure = "Restore the file, and leave out the flags that choose rows."
        if plan.own_answers is not None:
            cure += (
                " Use the run's cache too, since another machine may answer a near tie otherwise."
            )
        raise InputError(
            f"{given.dataset} no longer gives the run's rows and split. {cure} To score it as "
            "another dataset, pass a copy."
        )

    return then(draft_fit(given, device, in_memory, grades=trained.own_grades), checked)


def _only_test_rows(plan: Plan) -> Plan:
    return replace(
        plan,
        settings=replace(plan.settings, answers=None),
        answers=None,
        split=replace(plan.split, train=[], repeats=[]),
        prompts={row.id: plan.prompts[row.id] for row in plan.split.test},
        keys={row.id: plan.keys[row.id] for row in plan.split.test},
    )


def _has_the_split(plan: Plan, trained: CheckpointInfo) -> bool:
    if plan.fingerprints.split == trained.fingerprints.split:
        return True
    # Formats 1 and 2 hashed a long sentence again for each of its words.
    parts = (plan.split.train, *plan.split.test_parts())
    return fingerprint(*parts, longest=math.inf) == trained.fingerprints.split


def draft_predict(
    given: DataSettings, device: torch.device, in_memory: InMemory, trained: CheckpointInfo
) -> PlanDraft:
    """Plans `predict`: all rows of a dataset, which needs no labels and no references."""
    given = _inherited(given, trained, in_memory)
    # It makes the prompts as they were made in training, though no such column is read.
    given = replace(given, reference_column=trained.settings.reference_column)
    rows, extractor, prompts = _other_rows(given, device, in_memory, trained, labelled=False)

    def checked(plan: Plan) -> Plan:
        notices = plan.notices + _check_llm(plan, trained)
        return replace(plan, table=rows.row_log.table, notices=notices)

    def finish(responses: Responses) -> Plan:
        answers = ungraded(rows, prompts, responses)
        return checked(plan_of_responses(given, answers, extractor, to_split=False))

    if rows.settings.reads_response:
        return PendingPlan(extractor, prompts.ids, finish)
    return checked(plan_of_prompts(given, rows, extractor, prompts, Split([], rows.rows)))


def down_to(plan: Plan, layer: int, group: ProcessGroup) -> Plan:
    """The plan without the layers above `layer`, unless every rank's cache has them anyway."""
    cache = plan.extractor.cache
    if all(group.gather(lambda: all(cache.holds(plan.keys.values())))):
        return plan
    return replace(plan, source=LlmStates(plan.extractor.down_to(layer)))


def _draft_transfer(
    given: DataSettings, device: torch.device, in_memory: InMemory, trained: CheckpointInfo
) -> PlanDraft:
    """Another dataset's rows, less those that share a prompt or a group with the training rows."""
    given = _graded_as_the_run(given, trained)
    rows, extractor, prompts = _other_rows(given, device, in_memory, trained, labelled=True)
    if trained.own_grades is not None and given.reference_column and not rows.settings.label_column:
        raise InputError(
            "The run's responses were graded by a function of yours, which `test` cannot call. "
            "Probe these rows with the same grade=, and pass that run's responses.csv."
        )
    by_id = {row.id: ids for row, ids in zip(rows.rows, prompts.ids, strict=True)}
    shared = overlap(trained.seen, rows.rows, by_id)
    _check_some_unseen(shared, len(by_id), given.dataset)
    notices = _overlap_notices(len(by_id), shared, trained)
    rows.row_log.leave_out("seen in training", by_id.keys() - shared.unseen, by_choice=True)
    kept = [at for at, row in enumerate(rows.rows) if row.id in shared.unseen]
    rows = replace(rows, rows=[rows.rows[at] for at in kept])
    prompts = prompts.only(kept)

    def checked(plan: Plan) -> Plan:
        all_notices = plan.notices + _check_llm(plan, trained) + notices
        return replace(plan, overlap=shared, notices=all_notices)

    def finish(responses: Responses) -> Plan:
        answers = graded(rows, prompts, responses, None)
        return checked(plan_of_responses(given, answers, extractor, to_split=False))

    if given.reference_column:
        return PendingPlan(extractor, prompts.ids, finish)
    return checked(plan_of_prompts(given, rows, extractor, prompts, Split([], rows.rows)))


def _graded_as_the_run(given: DataSettings, trained: CheckpointInfo) -> DataSettings:
    """Another dataset is answered and graded as the run's was, unless its labels are named."""
    run = trained.settings
    if given.reference_column or (given.label_column and not run.reads_response):
        return given
    return replace(given, reference_column=run.reference_column)


def _inherited(given: DataSettings, trained: CheckpointInfo, in_memory: InMemory) -> DataSettings:
    """Fills the open settings from the run, and refuses any that its probes cannot work with."""
    run = trained.settings
    left_open = [name for name in names(given, Tag.OPEN) if not getattr(given, name)]
    given = replace(given, **{name: getattr(run, name) for name in left_open})
    if given.task not in (None, run.task):
        raise InputError(f"The probes were trained for {run.task}. Leave out --data.task.")
    # Edits belong to `fit`, and the fingerprint shows whether the LLM's own code ran then.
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


def _other_rows(
    given: DataSettings,
    device: torch.device,
    in_memory: InMemory,
    trained: CheckpointInfo,
    labelled: bool,
) -> tuple[LabelledRows, Extractor, Prompts]:
    """Reads and tokenizes a dataset for trained probes, the way that their run read its own."""
    run = trained.settings
    refits = names(given, Tag.REFITS)
    for flag in refits:
        if getattr(given, flag) not in (None, getattr(run, flag)):  # The run's own are inherited.
            raise InputError(f"--data.{flag} belongs to `fit`: these probes are trained.")
    no_refits: dict[str, Any] = dict.fromkeys(refits)
    given = replace(given, **no_refits)
    hints = TrainedDataset(
        run.classes or [], run.text_column, run.label_columns, run.group_column, run.chat_template
    )
    rows = load_rows(given, task_for(run).label_kind, in_memory.table, hints, labelled=labelled)
    as_run = replace(rows.settings, seed=run.seed)  # Random weights are those of the run's seed.
    answers = [tuple(trained.example_answers)] * len(rows.rows) if trained.example_answers else None
    return with_prompts(rows, as_run, device, in_memory, answers=answers)


def _check_llm(plan: Plan, trained: CheckpointInfo) -> list[Notice]:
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
    message = f"The states are not made as in training, where {' and '.join(changes)}."
    return [Notice("other_settings", message)] if changes else []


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
