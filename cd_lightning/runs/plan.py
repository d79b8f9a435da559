"""All that is settled before any states are computed: rows, prompts, the split and the cache."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, Self

import torch

from cd_lightning.base.devices import CPU, budget_bytes, find_device
from cd_lightning.base.files import SCRATCH
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.errors import Notice
from cd_lightning.config.fields import Tag, settings_from, values
from cd_lightning.config.settings import (
    DataSettings,
    InMemory,
    ProbeSettings,
    RecordedSettings,
    Settings,
)
from cd_lightning.data.examples import Example
from cd_lightning.data.imbalance import is_imbalanced
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.overlap import hash_training_rows
from cd_lightning.data.row_log import RowReport
from cd_lightning.data.sources import locate
from cd_lightning.data.split import PromptsById, Split
from cd_lightning.llm.base import Llm
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.generation.endings import Response
from cd_lightning.llm.prompts import AnswerIds
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.probes.budget import MemoryBudget, Workload, allot
from cd_lightning.runs.checkpoints import CheckpointInfo, RowLength
from cd_lightning.runs.record import Fingerprints, facts
from cd_lightning.runs.settings import extended
from cd_lightning.stats.scores import Labels, Scores
from cd_lightning.store.extraction import Extractor
from cd_lightning.store.keys import Key
from cd_lightning.store.sources import CachedSource, StateSource
from cd_lightning.tasks import Task, task_for


@dataclass(frozen=True)
class Context:
    """Where and how a run is made, beyond its settings.

    Attributes:
        devices: How many of this machine's devices the ranks use.
        logs: The folder of the runs' folders, for what a run that stops early can save.
        only_stored: Whether to raise `NotStoredError` rather than let the LLM respond.
        weights: For a dry run, which does not download or hash the weights: their fingerprint, or
            "" if that is not known.
    """

    device: torch.device = CPU
    in_memory: InMemory = field(default_factory=InMemory)
    group: ProcessGroup = field(default_factory=ProcessGroup)
    progress: bool = False
    devices: int = 1
    logs: Path | None = None
    only_stored: bool = False
    weights: str | None = None

    @classmethod
    def of(cls, trainer: Any, in_memory: InMemory) -> Self:
        """The context of a Lightning Trainer's rank, or without one, of a GPU if there is one."""
        if trainer is None:
            return cls(find_device(None), in_memory, progress=True)
        logger = trainer.logger
        return cls(
            device=trainer.strategy.root_device,
            in_memory=in_memory,
            group=ProcessGroup.of(trainer),
            progress=trainer.progress_bar_callback is not None,
            devices=trainer.num_devices,
            logs=Path(logger.log_dir).parent if logger and logger.log_dir else None,
        )

    @property
    def shows_progress(self) -> bool:
        """Whether this rank is the one that shows it."""
        return self.progress and self.group.rank == 0


@dataclass(frozen=True)
class Prompt:
    """One row's prompt.

    Attributes:
        span: The positions that are read, or None for the whole prompt.
        texts: The row's texts as they went into the prompt, after any cut or noise.
        answers: In a run with answers, the text that would follow for each class. `answer_ids` has
            their tokens.
    """

    ids: TokenIds
    span: range | None
    texts: Texts
    is_cut: bool
    answers: Texts
    answer_ids: AnswerIds

    @property
    def tokens(self) -> range:
        """The positions of the span's tokens."""
        return self.span or range(len(self.ids))


@dataclass(frozen=True)
class DraftPlan:
    """A run's rows with their prompts, before they are split. An experiment's step changes it.

    Attributes:
        given: The settings as they were given. Those of `loaded` name the columns that were found.
        prompts: By row id, the prompt's token ids, or the hash of states that the user gave. Rows
            with the same value stay on one side of a split.
        tokenized: By row id, what the LLM reads. Empty if there is no LLM.
        cut_off: The ids of rows that a cut has made unreadable, if they were kept all the same.
        splitter: Divides the rows. Without one, all are test rows.
        trained: In `test` and `predict`, the probes that the rows are for.
        held_out_by: By row id, the fold of those probes that held out the row's group or prompt.
        is_labelled: False for the rows of `predict`.
        responses: By row id, the LLM's own responses, once it has given any.
        described: Lines that show the first few rows, in place of the usual ones.
        remarks: Lines to show after those.
        extras: By name, what a step leaves for later in the run.
        kept: By name, plain values that a step leaves for later runs, in the checkpoint.
    """

    context: Context
    given: DataSettings
    loaded: LabelledRows
    source: StateSource[Any]
    prompts: Mapping[int, Any]
    tokenized: Mapping[int, Prompt]
    notices: list[Notice]
    cut_off: Collection[int] = ()
    splitter: Callable[[LabelledRows, PromptsById], Split] | None = None
    trained: CheckpointInfo | None = None
    held_out_by: dict[int, int] = field(default_factory=dict)
    is_labelled: bool = True
    responses: Mapping[int, Response] = field(default_factory=dict)
    described: Sequence[str] = ()
    remarks: Sequence[str] = ()
    extras: Mapping[str, Any] = field(default_factory=dict)
    kept: Mapping[str, Any] = field(default_factory=dict)

    def with_rows(self, rows: list[Example]) -> Self:
        """The draft with fewer rows, or with other labels."""
        return replace(self, loaded=replace(self.loaded, rows=rows))

    def length(self, row: Example) -> RowLength:
        is_mean = self.source.resolved.get("pooling") == "mean"
        averaged = len(self.tokenized[row.id].tokens) if is_mean else 0
        return RowLength(len(self.prompts[row.id]), len(row.text), averaged)

    @property
    def extractor(self) -> Extractor:
        """The LLM with its cache, in a run that must have one."""
        assert isinstance(self.source, CachedSource)
        return self.source.extractor

    @property
    def llm(self) -> Llm | None:
        """None in a run that was given its states."""
        return self.extractor.llm if isinstance(self.source, CachedSource) else None


@dataclass(frozen=True, kw_only=True)
class Plan(DraftPlan):
    """What a run will read, and from where. Probes that are already trained get only test rows.

    Attributes:
        settings: The settings with all that was left open resolved.
        keys: By row id, the key of the row's states in the `source`.
        train_rows: The rows that the probes are or were trained on, if they are at hand.
        first_rows: The first few rows as they were read, to be shown and never stored.
    """

    settings: RecordedSettings
    split: Split
    keys: Mapping[int, Any]
    rows: RowReport
    fingerprints: Fingerprints
    train_rows: list[Example]
    first_rows: list[str]

    @cached_property
    def text_scores(self) -> dict[str, Scores]:
        """The text baselines that have been fitted, so that none is fitted twice."""
        return {}

    @property
    def task(self) -> Task:
        return task_for(self.settings)

    @property
    def facts(self) -> dict[str, object]:
        """All that decides the states and the split."""
        return facts(self.settings, self.fingerprints)

    @property
    def sign(self) -> int:
        """-1 if trained probes' logits are of the other label than the plan's positive one."""
        is_reversed = self.trained and self.trained.settings.classes != self.settings.classes
        return -1 if is_reversed else 1

    @property
    def cache_keys(self) -> Sequence[Key]:
        """The keys of all states that the LLM must give, in a run that has one."""
        assert isinstance(self.source, CachedSource)
        return self.source.cache_keys(list(self.keys.values()))

    @property
    def n_truncated(self) -> int:
        prompts = (self.tokenized.get(row.id) for row in self.loaded.rows)
        return sum(prompt.is_cut for prompt in prompts if prompt)

    def labels_of(self, rows: Sequence[Example]) -> Labels:
        return self.task.array([row.label for row in rows])

    def resolved(self, probes: ProbeSettings) -> ProbeSettings:
        """The probes' settings with the defaults that this task and these labels have."""
        # A user's split, or large groups, can leave the training rows imbalanced on their own.
        in_training = Counter(row.stratum for row in self.split.train).values()
        are_imbalanced = is_imbalanced(self.rows.class_counts) or is_imbalanced(in_training)
        return self.task.with_defaults(probes).for_labels(are_imbalanced)

    def metric(self, probes: ProbeSettings) -> str:
        """The name of the curve that the headline reads."""
        if probes.metric != "auto":
            return probes.metric
        if self.settings.is_judged_by_rank:
            return self.task.ranking_metric
        return self.task.default_metric(self.rows.class_counts)

    def memory_budget(
        self, shape: tuple[int, ...], workload: Workload | None = None
    ) -> MemoryBudget:
        """How a rank may use its memory. shape: [layers, this rank's rows, width]."""
        device = self.context.device
        budget = budget_bytes(self.given.memory_gb, device)
        scratch = self.given.cache_dir / SCRATCH
        ranks = self.context.group.size
        return allot(budget, shape, ranks, scratch, workload, device.type == "cpu")

    def untrained(self, probes: ProbeSettings) -> CheckpointInfo:
        """What a checkpoint says of the probes of this plan, before their training."""
        llm = self.given.llm
        folder = os.path.expanduser(llm)
        labels = self.task.summarize(self.labels_of(self.split.train))
        first = self.tokenized.get(self.loaded.rows[0].id)
        spans = [len(self.tokenized[row.id].tokens) for row in self.split.train if first]
        return CheckpointInfo(
            settings=settings_from(extended(Settings), self.settings, probes),
            fingerprints=self.fingerprints,
            row_flags=values(self.given, Tag.ROWS, but=Tag.NAME),
            llm_location=os.path.realpath(folder) if os.path.isdir(folder) else llm,
            dataset_location=locate(self.given.dataset),
            class_counts=labels.class_counts,
            target_means=labels.target_means,
            n_train=len(self.split.train),
            seen=hash_training_rows(self.split.train, self.prompts, self.split.folds),
            state_scale=[],
            outcome=TrainingSummary([], [], [], [], None, 0, 0),
            metric=self.metric(probes),
            example_answers=list(first.answers) if first else [],
            longest=self.longest(self.split.train),
            median_span=int(median(spans)) if spans else None,
            kept=dict(self.kept),
        )

    def longest(self, rows: Sequence[Example]) -> RowLength:
        """The greatest of each length that any of these rows has."""
        lengths = (vars(self.length(row)).values() for row in rows)
        return RowLength(*map(max, zip(*lengths, strict=True)))
