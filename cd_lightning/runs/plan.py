"""All that is settled before the weights load: rows, prompts, the split, and the cache's key."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from cd_lightning.base.devices import CPU, budget_bytes
from cd_lightning.base.files import SCRATCH
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, picked, values
from cd_lightning.config.settings import (
    DataSettings,
    InMemory,
    ProbeSettings,
    RecordedSettings,
    Settings,
)
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.examples import Example, fingerprint
from cd_lightning.data.imbalance import is_imbalanced
from cd_lightning.data.loading import LabelledRows, load_rows
from cd_lightning.data.overlap import Overlap, remember
from cd_lightning.data.pairs import PAIR
from cd_lightning.data.row_log import RowReport
from cd_lightning.data.sources import locate
from cd_lightning.data.split import PromptsById, Split, fold_numbers, split, user_split
from cd_lightning.data.table import Table
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.prompts import Prompts
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.probes.budget import MemoryBudget, Workload, allot
from cd_lightning.probes.tasks import Task, task_for
from cd_lightning.runs.answers import Answers, answer_texts, filled_answers
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.record import Fingerprints, facts
from cd_lightning.store.cache import StateCache
from cd_lightning.store.coverage import check_room
from cd_lightning.store.extraction import Extractor, plan_states
from cd_lightning.store.given_states import plan_given
from cd_lightning.store.keys import Key, key_of, keys_fingerprint, request_for

FIRST_ROWS = 3


@dataclass(frozen=True)
class Plan:
    """What a run will read, and from where. Probes that are already trained get only test rows.

    Attributes:
        given: The settings as they were given, where `settings` has them as resolved.
        prompts: By the rows' ids, as are the `keys` of their states.
        train_rows: Those that the probes are or were trained on, if they are at hand.
        tokens: By id, the prompt's, or for a word its own. Empty if states stand in for the LLM.
        changed_texts: By id, the texts that the LLM got otherwise: cut, or with noise.
        first_rows: The first few as they were read, to be shown and never stored.
        table: The source, if it is needed again: `predict` copies its columns.
        overlap: With the rows that the probes were trained on, if these are another dataset's.
    """

    given: DataSettings
    settings: RecordedSettings
    extractor: Extractor
    split: Split
    prompts: dict[int, TokenIds]
    keys: dict[int, Key]
    rows: RowReport
    fingerprints: Fingerprints
    notices: list[Notice]
    train_rows: list[Example]
    tokens: dict[int, TokenIds]
    changed_texts: dict[int, str]
    n_truncated: int
    first_rows: list[str]
    table: Table | None = None
    overlap: Overlap | None = None
    has_texts: bool = True
    answers: Answers | None = None

    @property
    def cache(self) -> StateCache:
        return self.extractor.cache

    @property
    def task(self) -> Task:
        return task_for(self.settings)

    @property
    def facts(self) -> dict[str, object]:
        """All that decides the states and the split."""
        return facts(self.settings, self.fingerprints)

    def resolved(self, probes: ProbeSettings) -> ProbeSettings:
        """The probes' settings with the defaults that this task and these labels have."""
        # A user's split, or large groups, can leave the training rows imbalanced on their own.
        in_training = Counter(row.stratum for row in self.split.train).values()
        are_imbalanced = is_imbalanced(self.rows.class_counts) or is_imbalanced(in_training)
        return probes.for_task(self.settings).for_labels(are_imbalanced)

    def metric(self, probes: ProbeSettings) -> str:
        """The name of the curve that the headline reads."""
        if probes.metric == "auto":
            return self.task.default_metric(self.rows.class_counts)
        return probes.metric

    def memory_budget(
        self, rows: int, width: int, ranks: int, workload: Workload | None = None
    ) -> MemoryBudget:
        """How a rank with that many rows may use its memory."""
        device, shape = self.extractor.llm.device, (self.cache.spec.layers, rows, width)
        budget = budget_bytes(self.given.memory_gb, device)
        scratch = self.cache.root / SCRATCH
        return allot(budget, shape, ranks, scratch, workload, on_cpu=device.type == "cpu")

    def check_room(self, workload: Workload, group: ProcessGroup) -> None:
        """Refuses a disk too small for the states and what training spills. Collective."""
        rows = math.ceil(len(self.split.fitted) / group.size)
        width = self.cache.width
        spill = self.memory_budget(rows, width or self.extractor.width, group.size, workload)
        check_room(self.extractor, list(self.keys.values()), group, spill.spill_bytes)

    def untrained(self, probes: ProbeSettings) -> CheckpointInfo:
        """What a checkpoint says of the probes of this plan, before their training."""
        counts = Counter(row.stratum for row in self.split.train)
        llm = self.given.llm
        folder = os.path.expanduser(llm)
        labels = [row.label for row in self.split.train]
        return CheckpointInfo(
            settings=picked(Settings, self.settings, probes),
            fingerprints=self.fingerprints,
            row_flags=values(self.given, Tag.ROWS, but=Tag.NAME),
            llm_location=os.path.realpath(folder) if os.path.isdir(folder) else llm,
            dataset_location=locate(self.given.dataset),
            class_counts=[counts[label] for label in range(len(self.settings.classes or ()))],
            target_means=self.task.tensor(labels).mean(0).tolist()
            if self.settings.is_regression
            else [],
            n_train=len(labels),
            seen=remember(self.split.train, self.prompts),
            state_scale=[],
            outcome=TrainingSummary([], [], [], [], None, 0, 0),
            metric=self.metric(probes),
            example_answers=self.answers.example if self.answers else [],
        )


def plan_fit(
    given: DataSettings,
    device: torch.device = CPU,
    in_memory: InMemory | None = None,
    dry_run: bool = False,
) -> Plan:
    """The plan of `fit`. The rows come first, so that a mistake there waits for no download."""
    table = in_memory.table if in_memory else None
    rows = load_rows(given, task_for(given).read_labels, table, to_split=True)
    if rows.settings.split_column is None:
        _split(rows, {row.id: row.texts for row in rows.rows})
    templates = answer_texts(rows) if given.answers else []
    answers = filled_answers(rows, templates) if templates else None
    answers_by_id = dict(zip((row.id for row in rows.rows), answers or (), strict=False))
    rows, extractor, prompts = with_prompts(
        rows, rows.settings, device, in_memory, dry_run, answers
    )
    by_id = {row.id: ids for row, ids in zip(rows.rows, prompts.ids, strict=True)}
    plan = assembled(given, rows, extractor, prompts, _split(rows, by_id))
    plan = replace(plan, notices=plan.notices + _contradictions(rows, plan.keys))
    if in_memory and in_memory.states is not None:
        plan = replace(plan, tokens={}, has_texts=in_memory.has_texts)
    if templates:
        example = answers_by_id[rows.rows[0].id]
        tokens = dict(zip(by_id, prompts.answers, strict=True))
        plan = replace(plan, answers=Answers(templates, list(example), tokens))
    return plan


def with_prompts(
    rows: LabelledRows,
    settings: DataSettings,
    device: torch.device,
    in_memory: InMemory | None,
    dry_run: bool = False,
    answers: Sequence[Texts] | None = None,
) -> tuple[LabelledRows, Extractor, Prompts]:
    """The rows whose prompts can be read, the way to their states, and those prompts."""
    if in_memory and in_memory.states is not None:
        return rows, *plan_given(settings, in_memory.states, rows.rows, device)
    extractor, prompts = plan_states(
        settings, rows.template, rows.texts(), device, in_memory, dry_run, rows.marks(), answers
    )
    if rows.settings.group_column == rows.row_log.table.group_column == PAIR:
        prompts = _without_cut_pairs(rows, prompts)
    for row, span in zip(rows.rows, prompts.spans, strict=True):
        rows.row_log.leave_out(str(span), [row.id] * isinstance(span, str))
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
    """Marks the pairs that a cut has made alike, as when it takes both answers after a prompt."""
    labels = defaultdict(set)
    for row, ids, is_cut in zip(rows.rows, prompts.ids, prompts.cut, strict=True):
        if is_cut:
            labels[ids].add(row.label)
    spans = [
        "whose pair was cut before it differs" if len(labels.get(ids, ())) > 1 else span
        for ids, span in zip(prompts.ids, prompts.spans, strict=True)
    ]
    return replace(prompts, spans=spans)


def assembled(
    given: DataSettings, rows: LabelledRows, extractor: Extractor, prompts: Prompts, parts: Split
) -> Plan:
    llm = extractor.llm
    used = sorted({*parts.train, *parts.test}, key=lambda row: row.id)
    by_id = {row.id: ids for row, ids in zip(rows.rows, prompts.ids, strict=True)}
    spans = {row.id: span for row, span in zip(rows.rows, prompts.spans, strict=True)}
    keys = {row.id: key_of(by_id[row.id], spans[row.id]) for row in used}
    ids, read, _ = request_for(keys[used[0].id], llm.settings)
    marked = llm.marked(ids, read.tokens(len(ids)))
    first_rows = rows.described(used[:FIRST_ROWS])
    if marked:
        first_rows.append(f"read at [[ ]]: {marked}")
    resolved = values(llm.settings, Tag.STATES) | {"template": rows.settings.template}
    return Plan(
        given=given,
        settings=picked(RecordedSettings, rows.settings, **resolved, classes=rows.classes or None),
        extractor=extractor,
        split=parts,
        prompts={row.id: by_id[row.id] for row in used},
        keys=keys,
        rows=rows.row_log.report(used, len(rows.classes) if rows.settings.label_column else 0),
        fingerprints=Fingerprints(
            weights=extractor.cache.spec.weights,
            tokenizer=llm.tokenizer_fingerprint(),
            data=fingerprint(used),
            split=fingerprint(parts.train, *parts.test_parts()),
            prompts=keys_fingerprint(keys.values()),
        ),
        notices=[*rows.row_log.all_notices(), *llm.notices, *prompts.notices],
        train_rows=parts.train,
        tokens={row.id: _own_tokens(row, by_id[row.id], spans[row.id]) for row in used},
        changed_texts={
            row.id: "\n".join(kept)
            for row, kept in zip(rows.rows, prompts.texts, strict=True)
            if kept != row.texts
        },
        n_truncated=prompts.n_cut,
        first_rows=[] if is_confidential(given.dataset) else first_rows,
    )


def _own_tokens(row: Example, prompt: TokenIds, span: range | str | None) -> TokenIds:
    if row.word is not None and isinstance(span, range):
        return prompt[span.start : span.stop]
    return prompt


def _split(loaded: LabelledRows, prompts: PromptsById) -> Split:
    rows, data = loaded.rows, loaded.settings
    if data.split_column is not None:
        return user_split(loaded.row_log, rows, prompts, loaded.classes)
    if data.folds is not None:
        return Split(
            rows,
            rows,
            fold_numbers(rows, data.folds, data.seed, prompts, "--data.folds", loaded.classes),
        )
    first, *others = (
        split(rows, data.test_size, seed, prompts, loaded.classes) for seed in split_seeds(data)
    )
    return replace(first, repeats=[each.test for each in others])


def split_seeds(settings: RecordedSettings) -> list[int]:
    return [(settings.seed + step) % 2**32 for step in range(settings.repeats or 1)]


def _contradictions(loaded: LabelledRows, prompts: dict[int, Key]) -> list[Notice]:
    alike: defaultdict[Key, list[Example]] = defaultdict(list)
    for row in (row for row in loaded.rows if row.id in prompts):
        alike[prompts[row.id]].append(row)
    torn = [rows for rows in alike.values() if len({row.label for row in rows}) > 1]
    if not torn:
        return []
    message = (
        f"The same prompt has different labels in {counted(sum(map(len, torn)), 'row')}, such as "
        f"{loaded.row_log.table.place(torn[0][0].id)}. No probe can get them all right. If another "
        "column tells them apart, name it in --data.template."
    )
    return [Notice("conflicting_labels", message)]
