"""Makes a run's plan: reads the rows, tokenizes their prompts, and splits them."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, names, settings_from
from cd_lightning.config.settings import PAPERS_TEST_SIZE, DataSettings, InMemory, RecordedSettings
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.examples import Example, data_fingerprint, fingerprint
from cd_lightning.data.loading import LabelledRows, load_rows
from cd_lightning.data.split import (
    PromptsById,
    Split,
    fold_numbers,
    folds_if_few,
    split,
    user_split,
)
from cd_lightning.experiments import experiments
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.prompts import Prompts
from cd_lightning.runs.answers import single_answers
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.given_llm import plan_states
from cd_lightning.runs.plan import Context, DraftPlan, Plan, Prompt
from cd_lightning.runs.record import Fingerprints
from cd_lightning.runs.settings import extended
from cd_lightning.store.given_states import GivenStates
from cd_lightning.store.keys import key_of, keys_fingerprint, request_for
from cd_lightning.store.sources import LlmStates
from cd_lightning.tasks import task_for

FIRST_ROWS = 3


class NotStoredError(Exception):
    """The LLM would have to respond, and the run's context forbids that."""


def plan_fit(given: DataSettings, context: Context, trained: CheckpointInfo | None = None) -> Plan:
    """The plan of `fit`. All ranks must call it together.

    `trained` are probes whose run is being planned again.
    """
    draft = context.group.on_each(lambda: draft_fit(given, context), in_turns=True)
    return finished(replace(draft, trained=trained))


def draft_fit(given: DataSettings, context: Context) -> DraftPlan:
    """Reads the rows, and only then finds the LLM, so that a mistake waits for no download."""
    loaded = rows_to_fit(given, context.in_memory)
    if not given.generates:
        check_splittable(loaded)
    return replace(drafted(given, loaded, context), splitter=split_rows)


def finished(draft: DraftPlan) -> Plan:
    """Takes the experiments' steps, and splits the rows. All ranks must call it together."""
    for experiment in experiments():
        if experiment.step:
            draft = experiment.step(draft)
    group = draft.context.group
    plan = group.on_each(lambda: _plan_of(draft))
    group.check_same(plan.facts)
    return plan


def rows_to_fit(
    given: DataSettings, in_memory: InMemory, whole_groups: bool = False
) -> LabelledRows:
    """The dataset's rows with their labels."""
    kind = task_for(given).label_kind
    return load_rows(given, kind, in_memory.table, to_split=True, whole_groups=whole_groups)


def check_splittable(loaded: LabelledRows) -> None:
    """Refuses rows that are too few to split, before the LLM is looked for."""
    if loaded.settings.split_column is None:
        split_rows(loaded, {row.id: row.texts for row in loaded.rows})


def split_rows(loaded: LabelledRows, prompts: PromptsById) -> Split:
    rows = loaded.rows
    data = loaded.settings
    if data.split_column is not None:
        return user_split(loaded.row_log, rows, prompts, loaded.classes)
    if data.leaves_folds_open and (folds := folds_if_few(rows, data.seed, prompts)):
        return Split(rows, rows, folds)
    if isinstance(data.folds, int):
        folds = fold_numbers(rows, data.folds, data.seed, prompts, "--data.folds", loaded.classes)
        return Split(rows, rows, folds)
    test_size = data.test_size or PAPERS_TEST_SIZE
    first, *others = (
        split(rows, test_size, seed, prompts, loaded.classes) for seed in data.split_seeds
    )
    return replace(first, repeats=[each.test for each in others])


def drafted(
    given: DataSettings,
    loaded: LabelledRows,
    context: Context,
    answers: Sequence[Texts] | None = None,
    weights_seed: int | None = None,
    keeps_cut_off: bool = False,
) -> DraftPlan:
    """The rows whose prompts can be read, with those prompts and the source of their states.

    Trained probes bring each row's `answers`, and the seed of their run's random weights.
    `keeps_cut_off` is for a caller that will read rows whole where a cut has taken their span.
    """
    own = context.in_memory
    if own.states is not None:
        ids = [row.id for row in loaded.rows]
        states = GivenStates(own.states, ids, context.device, given.cache_dir)
        return DraftPlan(context, given, loaded, states, states.keys, {}, [])
    if given.answers:
        answers = single_answers(loaded)
    extractor, prompts = plan_states(
        loaded.settings if weights_seed is None else replace(loaded.settings, seed=weights_seed),
        loaded.template,
        loaded.texts(),
        context.device,
        own,
        context.weights is not None,
        loaded.marks(),
        answers,
    )
    spans = _without_cut_pairs(loaded, prompts) if loaded.are_pairs else prompts.spans
    tokenized = {}
    cut_off = set()
    for at, (row, span) in enumerate(zip(loaded.rows, spans, strict=True)):
        if isinstance(span, str):  # It says why the row cannot be read.
            if not (keeps_cut_off and prompts.cut[at]):
                loaded.row_log.leave_out(span, [row.id])
                continue
            cut_off.add(row.id)
        tokenized[row.id] = Prompt(
            ids=prompts.ids[at],
            span=None if isinstance(span, str) else span,
            texts=prompts.texts[at],
            is_cut=prompts.cut[at],
            answers=answers[at] if answers else (),
            answer_ids=prompts.answers[at] if answers else (),
        )
    rows = [row for row in loaded.rows if row.id in tokenized]
    if not rows:
        raise InputError(
            f"{loaded.row_log.table.name} has only rows {spans[0]}. Check --data.span, "
            "--data.template and any --data.answers, or raise --data.max_tokens."
        )
    if lost := {row.stratum for row in loaded.rows} - {row.stratum for row in rows}:
        raise InputError(
            f'No row with the label "{shown(loaded.classes[min(lost)])}" has its span in its '
            "prompt, and room for any answer. Check --data.span, or raise --data.max_tokens."
        )
    token_ids = {row: prompt.ids for row, prompt in tokenized.items()}
    notices = [*extractor.llm.notices, *prompts.notices]
    source = LlmStates(extractor)
    draft = DraftPlan(context, given, loaded, source, token_ids, tokenized, notices, cut_off)
    return draft.with_rows(rows)


def _without_cut_pairs(loaded: LabelledRows, prompts: Prompts) -> list[range | str | None]:
    """The prompts' spans, with a refusal for each contrast pair that cutting has made alike."""
    labels = defaultdict(set)
    for row, ids, is_cut in zip(loaded.rows, prompts.ids, prompts.cut, strict=True):
        if is_cut:
            labels[ids].add(row.label)
    return [
        "whose pair was cut before it differs" if len(labels.get(ids, ())) > 1 else span
        for ids, span in zip(prompts.ids, prompts.spans, strict=True)
    ]


def _plan_of(draft: DraftPlan) -> Plan:
    loaded = draft.loaded
    prompts = {row.id: draft.prompts[row.id] for row in loaded.rows}
    if draft.splitter:
        parts = draft.splitter(loaded, prompts)
    else:
        parts = Split([], loaded.rows, draft.held_out_by)
    used = sorted({*parts.train, *parts.test}, key=lambda row: row.id)
    prompts = {row.id: prompts[row.id] for row in used}
    first_rows = list(draft.described or loaded.described(used[:FIRST_ROWS]))
    if (llm := draft.llm) is None:
        keys = prompts
        tokenizer = ""
        of_keys = hashlib.sha256(b"".join(keys.values())).hexdigest()
    else:
        keys = {row: key_of(draft.tokenized[row].ids, draft.tokenized[row].span) for row in prompts}
        tokenizer = llm.tokenizer_fingerprint()
        of_keys = keys_fingerprint(keys.values())
        ids, read, _ = request_for(keys[used[0].id], llm.settings)
        first_rows.append(f"probed at [[ ]]: {llm.prompt_preview(ids, read.tokens(len(ids)))}")
    notices = [*loaded.row_log.all_notices(), *draft.notices]
    if draft.splitter is split_rows:
        notices += _contradictions(loaded, keys)
    return Plan(
        **vars(replace(draft, prompts=prompts, notices=notices)),
        settings=replace(resolved_settings(draft), **_split_settings(draft, parts)),
        split=parts,
        keys=keys,
        rows=loaded.row_log.report(used, len(loaded.classes) if draft.is_labelled else 0),
        fingerprints=Fingerprints(
            weights=draft.source.weights,
            tokenizer=tokenizer,
            data=data_fingerprint(used),
            split=fingerprint(parts.train, *parts.test_parts()),
            prompts=of_keys,
        ),
        train_rows=parts.train,
        first_rows=[] if is_confidential(draft.given.dataset) else first_rows,
    )


def resolved_settings(draft: DraftPlan) -> RecordedSettings:
    """The settings with all that the rows and the LLM have decided."""
    settings = draft.loaded.settings
    of_states = names(settings, Tag.STATES)
    found = {name: each for name, each in draft.source.resolved.items() if name in of_states}
    found |= {"task": task_for(settings).name, "classes": draft.loaded.classes or None}
    return settings_from(extended(RecordedSettings), settings, **found)


def _split_settings(draft: DraftPlan, parts: Split) -> dict[str, Any]:
    """`folds` and `test_size` as they came out. Each is None where it played no part."""
    data = draft.loaded.settings
    if draft.held_out_by and draft.trained:
        return {"folds": draft.trained.settings.folds, "test_size": None}
    is_drawn = draft.splitter is split_rows and not (parts.folds or data.split_column)
    test_size = (data.test_size or PAPERS_TEST_SIZE) if is_drawn else None
    return {"folds": parts.n_folds or None, "test_size": test_size}


def _contradictions(loaded: LabelledRows, prompts: Mapping[int, Hashable]) -> list[Notice]:
    """The warning that some rows have the same prompt and different labels, if any have."""
    alike: defaultdict[Hashable, list[Example]] = defaultdict(list)
    for row in loaded.rows:
        if row.id in prompts:
            alike[prompts[row.id]].append(row)
    conflicts = [rows for rows in alike.values() if len({row.label for row in rows}) > 1]
    if not conflicts:
        return []
    n_rows = sum(map(len, conflicts))
    example = loaded.row_log.table.place(conflicts[0][0].id)
    message = (
        f"The same prompt has different labels in {counted(n_rows, 'row')}, such as {example}. "
        "No probe can get them all right. If another column tells them apart, name it in "
        "--data.template."
    )
    return [Notice("conflicting_labels", message)]
