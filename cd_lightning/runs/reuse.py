"""Plans for probes that are already trained: `test` and `predict`."""

import math
from dataclasses import replace

import torch

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, differences, values
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.examples import fingerprint
from cd_lightning.data.loading import DatasetHints, LabelledRows, LabelReader, load_rows
from cd_lightning.data.overlap import Overlap, overlap
from cd_lightning.data.spellings import correspond
from cd_lightning.data.split import Split
from cd_lightning.data.table import WORD
from cd_lightning.llm.in_memory import IN_MEMORY_WEIGHTS
from cd_lightning.llm.prompts import Prompts
from cd_lightning.probes.tasks import task_for
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.plan import Plan, assembled, plan_fit, with_prompts
from cd_lightning.store.extraction import REREAD, Extractor


def plan_test(
    given: DataSettings, device: torch.device, in_memory: InMemory, trained: CheckpointInfo
) -> Plan:
    """The plan of `test`: the run's own test rows, or another dataset's unseen rows."""
    given = _inherited(given, trained)
    if not trained.is_own(given.dataset, given.subset):
        return _plan_transfer(given, device, in_memory, trained)
    if trained.example_answers:  # They decide where the prompts end, though edits belong to `fit`.
        given = replace(given, answers=trained.settings.answers, answers_are_endings=True)
    plan = plan_fit(given, device, in_memory)
    if not _has_the_split(plan, trained):
        if given.seed == trained.settings.seed:  # Another seed gives other random weights too.
            _check_llm(plan, trained)
        raise InputError(
            f"{given.dataset} no longer gives the run's rows and split. Restore the file, and "
            "leave out the flags that choose rows. To score it as another dataset, pass a copy."
        )
    return replace(
        plan,
        settings=replace(plan.settings, answers=None),
        answers=None,
        split=replace(plan.split, train=[], repeats=[]),
        prompts={row.id: plan.prompts[row.id] for row in plan.split.test},
        keys={row.id: plan.keys[row.id] for row in plan.split.test},
        notices=plan.notices + _check_llm(plan, trained),
    )


def _has_the_split(plan: Plan, trained: CheckpointInfo) -> bool:
    if plan.fingerprints.split == trained.fingerprints.split:
        return True
    # Formats 1 and 2 hashed a long sentence again for each of its words.
    parts = (plan.split.train, *plan.split.test_parts())
    return fingerprint(*parts, longest=math.inf) == trained.fingerprints.split


def plan_predict(
    given: DataSettings, device: torch.device, in_memory: InMemory, trained: CheckpointInfo
) -> Plan:
    """The plan of `predict`: all rows of a dataset, which needs no labels."""
    given = _inherited(given, trained)
    rows, extractor, prompts = _other_rows(given, device, in_memory, trained, None)
    plan = assembled(given, rows, extractor, prompts, Split([], rows.rows))
    return replace(plan, table=rows.row_log.table, notices=plan.notices + _check_llm(plan, trained))


def _plan_transfer(
    given: DataSettings, device: torch.device, in_memory: InMemory, trained: CheckpointInfo
) -> Plan:
    """Another dataset's rows, less those that share a prompt or a group with the training rows."""
    read_labels = task_for(trained.settings).read_labels
    rows, extractor, prompts = _other_rows(given, device, in_memory, trained, read_labels)
    by_id = {row.id: ids for row, ids in zip(rows.rows, prompts.ids, strict=True)}
    met = overlap(trained.seen, rows.rows, by_id)
    _check_some_unseen(met, len(by_id), given.dataset)
    notices = _overlap_notices(len(by_id), met, trained)
    rows.row_log.leave_out("seen in training", by_id.keys() - met.unseen, by_choice=True)
    kept = [at for at, row in enumerate(rows.rows) if row.id in met.unseen]
    rows = replace(rows, rows=[rows.rows[at] for at in kept])
    plan = assembled(given, rows, extractor, prompts.only(kept), Split([], rows.rows))
    return replace(plan, overlap=met, notices=plan.notices + _check_llm(plan, trained) + notices)


def _inherited(given: DataSettings, trained: CheckpointInfo) -> DataSettings:
    """The settings with the run's where they are open, unless they would void its probes."""
    run = trained.settings
    open_ones = ("pooling", "template", "special_tokens", "occurrence")
    given = replace(given, **{n: getattr(given, n) or getattr(run, n) for n in open_ones})
    if given.is_regression and not run.is_regression:
        raise InputError("The probes were trained on classes. Leave out --data.task.")
    # Edits belong to `fit`, and the fingerprint shows whether the LLM's own code ran then.
    given = replace(given, answers=None, trust_remote_code=bool(given.trust_remote_code))
    given = replace(given, task=run.task, span=WORD if run.span == WORD else given.span)
    binding = values(given, Tag.STATES, but=Tag.PORTABLE | Tag.NAME)
    if name := next(iter(differences(binding, vars(run))), None):
        raise InputError(
            f"The probes were trained with --data.{name} {getattr(run, name)}, and cannot read "
            f"the states of {binding[name]}. Leave the flag out, or run `fit` with it."
        )
    if trained.fingerprints.weights.startswith(IN_MEMORY_WEIGHTS):
        raise InputError(
            "The probes were trained on a model in memory, which no files can be matched with. "
            "Save the model and probe its folder, or apply `result.weight` to `hidden_states`."
        )
    if (label := given.positive_label) and correspond([label], run.classes or []).get(label) != 1:
        raise InputError("--data.positive_label is settled by the run. Leave it out.")
    return given


def _other_rows(
    given: DataSettings,
    device: torch.device,
    in_memory: InMemory,
    trained: CheckpointInfo,
    read_labels: LabelReader | None,
) -> tuple[LabelledRows, Extractor, Prompts]:
    run = trained.settings
    for flag in ("folds", "repeats"):
        if getattr(given, flag) not in (None, getattr(run, flag)):  # The run's own are inherited.
            raise InputError(f"--data.{flag} belongs to `fit`: these probes are trained.")
    given = replace(given, folds=None, repeats=None)
    hints = DatasetHints(
        run.classes or [], run.text_column, run.label_columns, run.group_column, run.chat_template
    )
    rows = load_rows(given, read_labels, in_memory.table, hints)
    as_run = replace(rows.settings, seed=run.seed)  # Random weights are those of the run's seed.
    answers = [tuple(trained.example_answers)] * len(rows.rows) if trained.example_answers else None
    return with_prompts(rows, as_run, device, in_memory, answers=answers)


def _check_llm(plan: Plan, trained: CheckpointInfo) -> list[Notice]:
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


def _check_some_unseen(met: Overlap, rows: int, dataset: str) -> None:
    if met.unseen:
        return
    if met.prompts == rows:
        raise InputError(
            f"The probes were trained on every row of {dataset}, so scores there would say "
            "nothing of new rows. Pass other rows, or use `predict` for these rows' probabilities."
        )
    raise InputError(
        f"Every row of {dataset} shares a prompt or a group with the training rows, so none is "
        "new. Pass other rows, or --data.group_column none to count only shared prompts."
    )


def _overlap_notices(rows: int, met: Overlap, trained: CheckpointInfo) -> list[Notice]:
    notices = []
    if seen := rows - len(met.unseen):
        message = (
            f"{seen:,} of {counted(rows, 'row')} share a prompt or a group with the training rows, "
            f"and are left out. The scores are those of the other {len(met.unseen):,}."
        )
        notices.append(Notice("seen_in_training", message))
    if trained.seen.groups and met.groups is None:
        message = (
            f'The run was split by "{shown(str(trained.settings.group_column))}", but these rows '
            "have no groups, or only numbered ones, so shared ones go uncounted. Pass a column of "
            "their names as --data.group_column."
        )
        notices.append(Notice("groups_unknown", message))
    return notices
