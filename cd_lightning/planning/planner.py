"""Makes the plan of `fit`: reads the rows, tokenizes their prompts, and splits them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from cd_lightning.base.devices import CPU
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, settings_from, values
from cd_lightning.config.settings import DataSettings, InMemory, RecordedSettings
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.examples import Example, data_fingerprint, fingerprint
from cd_lightning.data.loading import LabelledRows, load_rows
from cd_lightning.data.split import PromptsById, Split, fold_numbers, split, user_split
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.prompts import Prompts
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.planning.answers import Answers, answer_texts, filled_answers
from cd_lightning.planning.own_answers import OwnAnswers, by_function, by_row_id, graded
from cd_lightning.planning.pending import PendingPlan, PlanDraft, finished
from cd_lightning.planning.plan import Plan
from cd_lightning.runs.record import Fingerprints
from cd_lightning.store.extraction import Extractor, plan_states
from cd_lightning.store.given_states import GivenStates
from cd_lightning.store.keys import key_of, keys_fingerprint, request_for
from cd_lightning.store.responses import Responses
from cd_lightning.store.sources import LlmStates, StateSource
from cd_lightning.tasks import task_for

FIRST_ROWS = 3
FIRST_RESPONSES = 5


def plan_fit(
    given: DataSettings,
    device: torch.device = CPU,
    in_memory: InMemory | None = None,
    dry_run: bool = False,
) -> Plan:
    """The plan of `fit`, made by this process alone."""
    return finished(draft_fit(given, device, in_memory or InMemory(), dry_run))


def draft_fit(
    given: DataSettings,
    device: torch.device,
    in_memory: InMemory,
    dry_run: bool = False,
    grades: Mapping[int, bool] | None = None,
) -> PlanDraft:
    """Plans `fit` as far as it goes without running the LLM.

    The rows come first, so that a mistake there waits for no download. A `dry_run` neither
    downloads nor hashes the weights. `grades`, by row id, stand in for the grading of responses.
    """
    rows = rows_to_fit(given, in_memory)
    if not given.reference_column:
        check_splittable(rows)
        return plan_rows(given, rows, device, in_memory, dry_run)
    grade = by_function(rows, in_memory.grade) if in_memory.grade else None
    if grades is not None:
        grade = by_row_id(grades)
    rows, extractor, prompts = with_prompts(rows, rows.settings, device, in_memory, dry_run)

    def finish(responses: Responses) -> Plan:
        answers = graded(rows, prompts, responses, grade)
        answers.check_both_grades()
        return plan_of_responses(given, answers, extractor, to_split=True)

    return PendingPlan(extractor, prompts.ids, finish)


def plan_of_responses(
    given: DataSettings, answers: OwnAnswers, extractor: Extractor, to_split: bool
) -> Plan:
    """The plan for rows that the LLM has answered. Unless `to_split`, all are test rows."""
    rows, prompts = answers.to_read()
    asked = {row.id: answers.prompts.ids[answers.places[row.id]] for row in rows.rows}
    parts = _split(rows, asked) if to_split else Split([], rows.rows)
    plan = plan_of_prompts(given, rows, extractor, prompts, parts)
    first_rows = plan.first_rows
    if first_rows:
        distinct = {asked[row.id]: row for row in reversed(rows.rows) if row.id in plan.prompts}
        first = sorted(distinct.values(), key=lambda row: row.id)[:FIRST_RESPONSES]
        first_rows = [*answers.described(first), first_rows[-1]]
    return replace(
        plan,
        prompts={row: asked[row] for row in plan.prompts},
        notices=plan.notices + answers.notices,
        first_rows=first_rows,
        own_answers=answers,
    )


def rows_to_fit(
    given: DataSettings, in_memory: InMemory, whole_groups: bool = False
) -> LabelledRows:
    """The dataset's rows with their labels."""
    kind = task_for(given).label_kind
    return load_rows(given, kind, in_memory.table, to_split=True, whole_groups=whole_groups)


def check_splittable(rows: LabelledRows) -> None:
    """Refuses rows that are too few to split, before the LLM is looked for."""
    if rows.settings.split_column is None:
        _split(rows, {row.id: row.texts for row in rows.rows})


def plan_rows(
    given: DataSettings,
    rows: LabelledRows,
    device: torch.device,
    in_memory: InMemory,
    dry_run: bool = False,
) -> Plan:
    """The plan for training probes on rows that are already read."""
    if in_memory.states is None:
        plan = plan_with_llm(given, rows, device, in_memory, _split, dry_run)
    else:
        plan = _plan_with_states(given, rows, device, in_memory)
    return replace(plan, notices=plan.notices + _contradictions(rows, plan.keys))


def plan_with_llm(
    given: DataSettings,
    rows: LabelledRows,
    device: torch.device,
    own: InMemory,
    splitter: Callable[[LabelledRows, PromptsById], Split],
    dry_run: bool = False,
) -> Plan:
    """The plan for rows that an LLM is to read, with any answers, as `splitter` splits them."""
    templates = answer_texts(rows) if given.answers else []
    filled = filled_answers(rows, templates) if templates else None
    kept, extractor, prompts = with_prompts(rows, rows.settings, device, own, dry_run, filled)
    ids = [row.id for row in kept.rows]
    parts = splitter(kept, dict(zip(ids, prompts.ids, strict=True)))
    plan = plan_of_prompts(given, kept, extractor, prompts, parts)
    if filled is None:
        return plan
    example = filled[rows.rows.index(kept.rows[0])]
    tokens = dict(zip(ids, prompts.answers, strict=True))
    return replace(plan, answers=Answers(templates, list(example), tokens))


def _plan_with_states(
    given: DataSettings, rows: LabelledRows, device: torch.device, own: InMemory
) -> Plan:
    source = GivenStates(rows.settings, own.states, [row.id for row in rows.rows], device)
    plan = _plan(given, rows, source, _split(rows, source.keys), source.keys, source.keys)
    of_states = hashlib.sha256(b"".join(plan.keys.values())).hexdigest()
    fingerprints = replace(plan.fingerprints, prompts=of_states)
    return replace(plan, fingerprints=fingerprints, has_texts=own.has_texts)


def with_prompts(
    rows: LabelledRows,
    settings: DataSettings,
    device: torch.device,
    in_memory: InMemory | None,
    dry_run: bool = False,
    answers: Sequence[Texts] | None = None,
) -> tuple[LabelledRows, Extractor, Prompts]:
    """The rows whose prompts can be read, the extractor of their states, and their prompts."""
    extractor, prompts = plan_states(
        settings, rows.template, rows.texts(), device, in_memory, dry_run, rows.marks(), answers
    )
    if rows.are_pairs:
        prompts = _without_cut_pairs(rows, prompts)
    for row, span in zip(rows.rows, prompts.spans, strict=True):
        if isinstance(span, str):  # It says why the row cannot be read.
            rows.row_log.leave_out(span, [row.id])
    kept = [at for at, span in enumerate(prompts.spans) if not isinstance(span, str)]
    if not kept:
        raise InputError(
            f"{rows.row_log.table.name} has only rows {prompts.spans[0]}. Check --data.span, "
            "--data.template and any --data.answers, or raise --data.max_tokens."
        )
    left = replace(rows, rows=[rows.rows[at] for at in kept])
    if lost := {row.stratum for row in rows.rows} - {row.stratum for row in left.rows}:
        raise InputError(
            f'No row with the label "{shown(rows.classes[min(lost)])}" has its span in its prompt, '
            "and room for any answer. Check --data.span, or raise --data.max_tokens."
        )
    return left, extractor, prompts.only(kept)


def _without_cut_pairs(rows: LabelledRows, prompts: Prompts) -> Prompts:
    """Marks as unreadable the contrast pairs whose two prompts are the same once they are cut."""
    labels = defaultdict(set)
    for row, ids, is_cut in zip(rows.rows, prompts.ids, prompts.cut, strict=True):
        if is_cut:
            labels[ids].add(row.label)
    spans = [
        "whose pair was cut before it differs" if len(labels.get(ids, ())) > 1 else span
        for ids, span in zip(prompts.ids, prompts.spans, strict=True)
    ]
    return replace(prompts, spans=spans)


def plan_of_prompts(
    given: DataSettings, rows: LabelledRows, extractor: Extractor, prompts: Prompts, parts: Split
) -> Plan:
    """The plan for rows whose `prompts` an LLM is to read, split into these `parts`."""
    llm = extractor.llm
    keys = {}
    by_id = {}
    tokens = {}
    changed_texts = {}
    for at, row in enumerate(rows.rows):
        by_id[row.id] = prompts.ids[at]
        keys[row.id] = key_of(prompts.ids[at], prompts.spans[at])
        tokens[row.id] = _own_tokens(row, prompts.ids[at], prompts.spans[at])
        if prompts.texts[at] != row.texts:
            changed_texts[row.id] = "\n".join(prompts.texts[at])
    plan = _plan(given, rows, LlmStates(extractor), parts, by_id, keys)
    first_rows = plan.first_rows
    if first_rows:
        ids, read, _ = request_for(next(iter(plan.keys.values())), llm.settings)
        first_rows = [
            *first_rows,
            f"read at [[ ]]: {llm.prompt_preview(ids, read.tokens(len(ids)))}",
        ]
    return replace(
        plan,
        fingerprints=replace(
            plan.fingerprints,
            tokenizer=llm.tokenizer_fingerprint(),
            prompts=keys_fingerprint(plan.keys.values()),
        ),
        notices=[*plan.notices, *llm.notices, *prompts.notices],
        first_rows=first_rows,
        tokens=tokens,
        changed_texts=changed_texts,
        n_truncated=prompts.n_cut,
    )


def _plan(
    given: DataSettings,
    rows: LabelledRows,
    source: StateSource[Any],
    parts: Split,
    prompts: Mapping[int, Any],
    keys: Mapping[int, Any],
) -> Plan:
    """Builds the part of a plan that does not depend on the source of its states."""
    used = sorted({*parts.train, *parts.test}, key=lambda row: row.id)
    resolved = values(source.settings, Tag.STATES) | {
        "template": rows.settings.template,
        "task": task_for(rows.settings).name,
        "classes": rows.classes or None,
    }
    is_labelled = bool(rows.settings.label_column or used[0].references)
    return Plan(
        given=given,
        settings=settings_from(RecordedSettings, rows.settings, **resolved),
        source=source,
        split=parts,
        prompts={row.id: prompts[row.id] for row in used},
        keys={row.id: keys[row.id] for row in used},
        rows=rows.row_log.report(used, len(rows.classes) if is_labelled else 0),
        fingerprints=Fingerprints(
            weights=source.weights,
            tokenizer="",
            data=data_fingerprint(used),
            split=fingerprint(parts.train, *parts.test_parts()),
            prompts="",
        ),
        notices=rows.row_log.all_notices(),
        train_rows=parts.train,
        first_rows=[] if is_confidential(given.dataset) else rows.described(used[:FIRST_ROWS]),
    )


def _own_tokens(row: Example, prompt: TokenIds, span: range | str | None) -> TokenIds:
    if row.word is not None and isinstance(span, range):
        return prompt[span.start : span.stop]
    return prompt


def _split(loaded: LabelledRows, prompts: PromptsById) -> Split:
    rows = loaded.rows
    data = loaded.settings
    if data.split_column is not None:
        return user_split(loaded.row_log, rows, prompts, loaded.classes)
    if data.folds is not None:
        folds = fold_numbers(rows, data.folds, data.seed, prompts, "--data.folds", loaded.classes)
        return Split(rows, rows, folds)
    first, *others = (
        split(rows, data.test_size, seed, prompts, loaded.classes) for seed in split_seeds(data)
    )
    return replace(first, repeats=[each.test for each in others])


def split_seeds(settings: RecordedSettings) -> list[int]:
    return [(settings.seed + step) % 2**32 for step in range(settings.repeats or 1)]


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
