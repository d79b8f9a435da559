"""All that is settled before the weights load: rows, prompts, the split, and the cache's key."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cd_lightning.base.devices import budget_bytes
from cd_lightning.base.files import SCRATCH
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.errors import Notice
from cd_lightning.config.fields import Tag, settings_from, values
from cd_lightning.config.settings import DataSettings, ProbeSettings, RecordedSettings, Settings
from cd_lightning.data.examples import Example
from cd_lightning.data.imbalance import is_imbalanced
from cd_lightning.data.overlap import Overlap, hash_training_rows
from cd_lightning.data.row_log import RowReport
from cd_lightning.data.sources import locate
from cd_lightning.data.split import Split
from cd_lightning.data.table import Table
from cd_lightning.llm.base import Llm
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.planning.answers import Answers
from cd_lightning.planning.own_answers import OwnAnswers
from cd_lightning.probes.budget import MemoryBudget, Workload, allot
from cd_lightning.runs.checkpoints import CheckpointInfo, RowLength
from cd_lightning.runs.record import Fingerprints, facts
from cd_lightning.store.extraction import Extractor
from cd_lightning.store.sources import CachedSource, StateSource
from cd_lightning.tasks import Task, task_for


@dataclass(frozen=True)
class Plan:
    """What a run will read, and from where. Probes that are already trained get only test rows.

    Attributes:
        given: The settings as they were given. `settings` has them resolved.
        prompts: By row id, the prompt's token ids, or the hash of states that the user gave. Rows
            with the same value stay on one side of a split.
        keys: By row id, the key of the row's states in the `source`.
        train_rows: The rows that the probes are or were trained on, if they are at hand.
        first_rows: The first few rows as they were read, to be shown and never stored.
        tokens: By row id, the prompt's tokens, or a word's own. Empty if there is no LLM.
        changed_texts: By row id, the texts that were cut or given noise before the LLM got them.
        table: The rows' table, if it is needed again: `predict` copies its columns.
        overlap: For another dataset, what its rows share with the probes' training rows.
        own_answers: The LLM's own responses, in a run with a reference column.
    """

    given: DataSettings
    settings: RecordedSettings
    source: StateSource[Any]
    split: Split
    prompts: Mapping[int, Any]
    keys: Mapping[int, Any]
    rows: RowReport
    fingerprints: Fingerprints
    notices: list[Notice]
    train_rows: list[Example]
    first_rows: list[str]
    tokens: dict[int, TokenIds] = field(default_factory=dict)
    changed_texts: dict[int, str] = field(default_factory=dict)
    n_truncated: int = 0
    table: Table | None = None
    overlap: Overlap | None = None
    has_texts: bool = True
    answers: Answers | None = None
    own_answers: OwnAnswers | None = None

    @property
    def task(self) -> Task:
        return task_for(self.settings)

    @property
    def extractor(self) -> Extractor:
        """The LLM with its cache, in a run that must have one."""
        assert isinstance(self.source, CachedSource)
        return self.source.extractor

    @property
    def llm(self) -> Llm | None:
        """None in a run that was given its states."""
        return self.extractor.llm if isinstance(self.source, CachedSource) else None

    @property
    def facts(self) -> dict[str, object]:
        """All that decides the states and the split."""
        return facts(self.settings, self.fingerprints)

    def resolved(self, probes: ProbeSettings) -> ProbeSettings:
        """The probes' settings with the defaults that this task and these labels have."""
        # A user's split, or large groups, can leave the training rows imbalanced on their own.
        in_training = Counter(row.stratum for row in self.split.train).values()
        are_imbalanced = is_imbalanced(self.rows.class_counts) or is_imbalanced(in_training)
        return self.task.with_defaults(probes).for_labels(are_imbalanced)

    def metric(self, probes: ProbeSettings) -> str:
        """The name of the curve that the headline reads."""
        if probes.metric == "auto" and self.settings.reference_column:
            return self.task.ranking_metric  # The LLM's confidence has no threshold to compare by.
        if probes.metric == "auto":
            return self.task.default_metric(self.rows.class_counts)
        return probes.metric

    def memory_budget(
        self, rows: int, width: int, ranks: int, workload: Workload | None = None
    ) -> MemoryBudget:
        """How a rank with `rows` rows may use its memory."""
        device = self.source.device
        shape = (self.source.n_layers, rows, width)
        budget = budget_bytes(self.given.memory_gb, device)
        scratch = self.given.cache_dir / SCRATCH
        return allot(budget, shape, ranks, scratch, workload, on_cpu=device.type == "cpu")

    def check_room(self, workload: Workload, group: ProcessGroup) -> None:
        """Refuses a disk that is too small for the states and for what training spills.

        All ranks must call it together.
        """
        rows = math.ceil(len(self.split.fitted) / group.size)
        budget = self.memory_budget(rows, self.source.width, group.size, workload)
        self.source.check_room(list(self.keys.values()), group, budget.spill_bytes)

    def untrained(self, probes: ProbeSettings) -> CheckpointInfo:
        """What a checkpoint says of the probes of this plan, before their training."""
        llm = self.given.llm
        folder = os.path.expanduser(llm)
        labels = self.task.summarize(self.task.array([row.label for row in self.split.train]))
        return CheckpointInfo(
            settings=settings_from(Settings, self.settings, probes),
            fingerprints=self.fingerprints,
            row_flags=values(self.given, Tag.ROWS, but=Tag.NAME),
            llm_location=os.path.realpath(folder) if os.path.isdir(folder) else llm,
            dataset_location=locate(self.given.dataset),
            class_counts=labels.class_counts,
            target_means=labels.target_means,
            n_train=len(self.split.train),
            seen=hash_training_rows(self.split.train, self.prompts),
            state_scale=[],
            outcome=TrainingSummary([], [], [], [], None, 0, 0),
            metric=self.metric(probes),
            example_answers=self.answers.example if self.answers else [],
            longest=self.longest(self.split.train),
            own_grades=self._own_grades(),
        )

    def length(self, row: Example) -> RowLength:
        return RowLength(len(self.prompts[row.id]), len(row.text))

    def longest(self, rows: Sequence[Example]) -> RowLength:
        """The most tokens and the most characters that any of these rows has."""
        lengths = list(map(self.length, rows))
        tokens = max(each.tokens for each in lengths)
        return RowLength(tokens, max(each.characters for each in lengths))

    def _own_grades(self) -> dict[int, bool] | None:
        """By row id, the grades of a user's function, which a later run cannot call."""
        answers = self.own_answers
        if answers is None or answers.summary is None or answers.summary.grader != "function":
            return None
        return {row.id: answers.is_right(row) for row in answers.rows.rows}
