"""Hands each rank its share of a plan's rows, with their states."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.split import unit_numbers
from cd_lightning.planning.plan import Plan
from cd_lightning.planning.planner import plan_fit
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.runs.record import Rank
from cd_lightning.store.division import readers
from cd_lightning.store.extraction import Extractor
from cd_lightning.store.keys import Key

GATHER_BYTES = 2**23


class StateLoader:
    """Loads this rank's share of the hidden states, after computing those that the cache lacks.

    All ranks must create it together. `companions` are later runs that read the same prompts at
    another place, and whose states are computed in the same pass.
    """

    def __init__(
        self,
        plan: Plan,
        group: ProcessGroup,
        progress: bool,
        companions: Sequence[DataSettings] = (),
    ) -> None:
        self.plan = plan
        self.group = group
        self.progress = progress
        others = partial(self._planned, companions)
        self.coverage = plan.source.provide(list(plan.keys.values()), group, progress, others)
        if plan.own_answers is not None:  # The LLM has stayed loaded since it answered.
            plan.extractor.llm.release()
        self.notices = [*plan.notices, *self.coverage.notices]

    def train_batch(self) -> StateBatch:
        return self.batch_of(self.plan.split.fitted)

    def repeat_batches(self) -> Iterator[StateBatch]:
        """The test rows of each further split."""
        for part, rows in enumerate(self.plan.split.repeats, 1):
            yield self._to_score(rows, {row.id: part for row in rows})

    def test_batch(self) -> StateBatch:
        folds = self.plan.split.folds
        rows = self.plan.split.test
        return self._to_score(rows, {row.id: folds.get(row.id, -1) + 1 for row in rows})

    def _to_score(self, rows: Sequence[Example], parts: dict[int, int]) -> StateBatch:
        """This rank's share of some test rows, with their units and parts.

        `parts` has, by row id, the part of the design that did not train on the row.
        """
        batch = self.batch_of(rows)
        units = unit_numbers(rows, self.plan.prompts)
        batch.units = torch.tensor([units[each] for each in batch.ids], dtype=torch.long)
        batch.parts = torch.tensor([parts[each] for each in batch.ids], dtype=torch.long)
        return batch

    def by_layer(self, rows: Sequence[Example]) -> Iterator[NDArray[np.float64]]:
        """Yields each layer's states of a few rows, [rows, width], gathered on every rank."""
        own = self.batch_of(rows).states
        layers = self.plan.source.n_layers
        places = {row.id: at for at, row in enumerate(chain(*self._shares(rows)))}
        order = [places[row.id] for row in rows]
        step = max(1, GATHER_BYTES // (4 * len(rows) * self.coverage.width))
        for first in range(0, layers, step):
            read = partial(own.__getitem__, (slice(first, first + step), ALL))
            for states in torch.cat(self.group.gather(read), dim=1):
                yield states[order].double().numpy()

    def ranks(self) -> list[Rank]:
        devices = self.group.gather(lambda: str(self.plan.source.device))
        split = self.plan.split
        train, test = (map(len, self._shares(part)) for part in (split.train, split.test))
        return list(map(Rank, devices, self.coverage.computed, train, test))

    def _planned(self, runs: Sequence[DataSettings]) -> Iterator[tuple[Extractor, list[Key]]]:
        """Yields the extractor and the keys of each companion run that can be planned."""
        for settings in runs:
            try:
                other = plan_fit(settings, self.plan.source.device)
            except InputError:  # The companion run will report the error itself.
                continue
            yield other.extractor, list(other.keys.values())

    def batch_of(self, rows: Sequence[Example]) -> StateBatch:
        """This rank's share of these rows."""
        plan = self.plan
        own = self._shares(rows)[self.group.rank]
        width = self.coverage.width
        states = plan.source.read([plan.keys[row.id] for row in own], width)
        labels = torch.from_numpy(plan.task.array([row.label for row in own]))
        budget = plan.memory_budget(len(own), width, self.group.size)
        return StateBatch(states, labels, budget, [row.id for row in own])

    def _shares(self, rows: Sequence[Example]) -> list[list[Example]]:
        """Each rank's rows. Every row goes to exactly one, in the order of the cache's shards."""
        rows = sorted(rows, key=lambda row: self.plan.source.order(self.plan.keys[row.id]))
        places = {row_id: place for place, row_id in enumerate(self.plan.prompts)}
        ranks = readers(self.coverage.held[:, [places[row.id] for row in rows]])
        shares: list[list[Example]] = [[] for _ in self.coverage.held]
        for row, rank in zip(rows, ranks, strict=True):
            shares[rank].append(row)
        return shares
