"""Plans for probes that are already trained: `test` and `predict`."""

from dataclasses import asdict, replace

import torch

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.words import counted, shown
from cd_lightning.data.loading import Known, load_rows
from cd_lightning.data.options import DataOptions
from cd_lightning.data.overlap import Overlap, overlap
from cd_lightning.data.spellings import correspond
from cd_lightning.data.split import Split
from cd_lightning.llm.fingerprint import IN_MEMORY
from cd_lightning.llm.options import LlmOptions
from cd_lightning.pipeline.checkpoints import Trained
from cd_lightning.pipeline.planning import Plan, assembled, plan_fit, tokenized

# With any of these changed, a probe's weights mean nothing. The others only shift the states.
_BINDING = ("site", "pooling", "quantization", "random_weights")
_SHIFTING = ("template", "noise", "chat_template", "max_tokens", "dtype")


def plan_test(llm: LlmOptions, data: DataOptions, device: torch.device, trained: Trained) -> Plan:
    """The run's own test rows, or all rows of another dataset."""
    llm, data = _inherited(llm, data, trained)
    if not trained.is_own(data.dataset, data.subset):
        plan = _plan_others(llm, data, device, trained, labelled=True)
        met = overlap(trained.seen, plan.split.test, plan.prompts)
        return replace(
            plan, overlap=met, notices=plan.notices + _overlap_notices(plan, met, trained)
        )
    plan = plan_fit(llm, data, device)
    notices = _check_llm(plan, trained)
    if plan.fingerprints.split != trained.fingerprints.split:
        raise InputError(
            f"{data.dataset} no longer gives the run's rows and split. Restore the file, and leave "
            "out the flags that choose rows. To score it as another dataset, pass a copy."
        )
    return replace(
        plan,
        split=replace(plan.split, train=[]),
        prompts={row.id: plan.prompts[row.id] for row in plan.split.test},
        notices=plan.notices + notices,
    )


def plan_predict(
    llm: LlmOptions, data: DataOptions, device: torch.device, trained: Trained
) -> Plan:
    return _plan_others(*_inherited(llm, data, trained), device, trained, labelled=False)


def _inherited(
    llm: LlmOptions, data: DataOptions, trained: Trained
) -> tuple[LlmOptions, DataOptions]:
    run = trained.settings
    llm = replace(llm, pooling=llm.pooling or run.pooling, seed=run.seed)  # type: ignore[arg-type]
    for name in _BINDING:
        if getattr(llm, name) != getattr(run, name):
            raise InputError(
                f"The probes were trained with --data.{name} {getattr(run, name)}, and cannot read "
                f"the states of {getattr(llm, name)}. Leave the flag out, or run `fit` with it."
            )
    if trained.fingerprints.weights.startswith(IN_MEMORY):
        raise InputError(
            "The probes were trained on a model in memory, which no files can be matched with. "
            "Save the model and probe its folder, or apply `result.weight` to `hidden_states`."
        )
    if (label := data.positive_label) and correspond([label], run.classes).get(label) != 1:
        raise InputError("--data.positive_label is settled by the run. Leave it out.")
    return llm, replace(data, template=data.template or run.template)


def _plan_others(
    llm: LlmOptions, data: DataOptions, device: torch.device, trained: Trained, labelled: bool
) -> Plan:
    run = trained.settings
    if data.folds is not None:
        raise InputError("--data.folds belongs to `fit`: these probes are trained.")
    known = Known(run.classes, run.text_column, run.label_column, run.group_column)
    loaded = load_rows(data, known, labelled)
    states, prompts = tokenized(llm, loaded, device)
    plan = assembled(loaded, states, Split([], loaded.rows), prompts)
    table = None if labelled else loaded.ledger.table
    return replace(plan, table=table, notices=plan.notices + _check_llm(plan, trained))


def _check_llm(plan: Plan, trained: Trained) -> list[Notice]:
    for part in ("weights", "tokenizer"):
        if getattr(plan.fingerprints, part) != getattr(trained.fingerprints, part):
            raise InputError(
                f"{plan.settings.llm} is another LLM than the one that the probes were trained on, "
                f"{trained.settings.llm}: it differs in its {part}. Pass that model as it was, or "
                "run `fit` with this one."
            )
    now, then = asdict(plan.settings), asdict(trained.settings)
    changes = [
        f"--data.{name} was {shown(str(then[name]))!r}"
        for name in _SHIFTING
        if now[name] != then[name]
    ]
    message = f"The states are not made as in training, where {' and '.join(changes)}."
    return [Notice("other_settings", message)] if changes else []


def _overlap_notices(plan: Plan, met: Overlap, trained: Trained) -> list[Notice]:
    notices, rows = [], len(plan.split.test)
    if seen := rows - len(met.unseen):
        rest = f"The other {len(met.unseen):,} are scored apart, as unseen." if met.unseen else ""
        message = (
            f"{seen:,} of {counted(rows, 'row')} share a prompt or a group with the training rows, "
            f"so the scores and points are not those of new rows. {rest}"
        )
        notices.append(Notice("seen_in_training", message.strip()))
    if trained.seen.groups and met.groups is None:
        message = (
            f'The run was split by "{shown(str(trained.settings.group_column))}", but these rows '
            "have no groups, so shared ones go uncounted. Name them with --data.group_column."
        )
        notices.append(Notice("groups_unknown", message))
    return notices
