"""Hands each rank its share of a plan's rows, with their states."""

from collections.abc import Callable, Iterator, Sequence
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
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.runs.plan import Plan, plan_fit
from cd_lightning.runs.record import Rank
from cd_lightning.store.coverage import fill_cache
from cd_lightning.store.division import readers
from cd_lightning.store.extraction import Extractor
from cd_lightning.store.keys import Key

GATHER_BYTES = 2**23


class StateLoader:
    """Loads this rank's share of the hidden states, after computing those that the cache lacks.

    Collective: every rank must create it at the same point. `companions` are later runs that
    read the same prompts elsewhere, whose states are computed in the same pass.
    """

    def __init__(
        self,
        plan: Plan,
        group: ProcessGroup,
        progress: bool,
        companions: Sequence[DataSettings] = (),
    ) -> None:
        self.plan, self.group, self.progress = plan, group, progress
        others = partial(self._planned, companions)
        self.coverage = fill_cache(
            plan.extractor, list(plan.keys.values()), group, progress, others
        )
        self.notices = [*plan.notices, *self.coverage.notices]

    def train_batch(self) -> StateBatch:
        batch = self.batch_of(self.plan.split.fitted)
        repeats = enumerate(self.plan.split.repeats, 1)
        batch.held_out = self.test_batch()
        batch.repeats = [self._to_score(rows, lambda _, k=k: k) for k, rows in repeats]  # type: ignore[misc]
        return batch

    def test_batch(self) -> StateBatch:
        folds = self.plan.split.folds
        return self._to_score(self.plan.split.test, lambda row: folds.get(row, -1) + 1)

    def _to_score(self, rows: Sequence[Example], part_of: Callable[[int], int]) -> StateBatch:
        batch = self.batch_of(rows)
        units = unit_numbers(rows, self.plan.prompts)
        batch.units = torch.tensor([units[each] for each in batch.ids], dtype=torch.long)
        batch.parts = torch.tensor(list(map(part_of, batch.ids)), dtype=torch.long)
        return batch

    def by_layer(self, rows: Sequence[Example]) -> Iterator[NDArray[np.float64]]:
        """On all ranks, each layer's states of a few rows: [rows, width]."""
        own = self.batch_of(rows).states
        layers = self.plan.cache.spec.layers
        places = {row.id: at for at, row in enumerate(chain(*self._shares(rows)))}
        order = [places[row.id] for row in rows]
        step = max(1, GATHER_BYTES // (4 * len(rows) * self.coverage.width))
        for first in range(0, layers, step):
            read = partial(own.__getitem__, (slice(first, first + step), ALL))
            for states in torch.cat(self.group.gather(read), dim=1):
                yield states[order].double().numpy()

    def ranks(self) -> list[Rank]:
        devices = self.group.gather(lambda: str(self.plan.extractor.llm.device))
        split = self.plan.split
        train, test = (map(len, self._shares(part)) for part in (split.train, split.test))
        return list(map(Rank, devices, self.coverage.computed, train, test))

    def _planned(self, runs: Sequence[DataSettings]) -> Iterator[tuple[Extractor, list[Key]]]:
        for settings in runs:
            try:
                other = plan_fit(settings, self.plan.extractor.llm.device)
            except InputError:  # Its own run will say what is wrong.
                continue
            yield other.extractor, list(other.keys.values())

    def batch_of(self, rows: Sequence[Example]) -> StateBatch:
        """This rank's share of these rows."""
        plan = self.plan
        own = self._shares(rows)[self.group.rank]
        width = self.coverage.width
        states = plan.cache.states([plan.keys[row.id] for row in own], width)
        labels = plan.task.tensor([row.label for row in own])
        budget = plan.memory_budget(len(own), width, self.group.size)
        return StateBatch(states, labels, budget, [row.id for row in own])

    def _shares(self, rows: Sequence[Example]) -> list[list[Example]]:
        """Each rank's rows. Every row goes to exactly one, in the order of the cache's shards."""
        rows = sorted(rows, key=lambda row: self.plan.keys[row.id])
        places = {row_id: place for place, row_id in enumerate(self.plan.prompts)}
        ranks = readers(self.coverage.held[:, [places[row.id] for row in rows]])
        shares: list[list[Example]] = [[] for _ in self.coverage.held]
        for row, rank in zip(rows, ranks, strict=True):
            shares[rank].append(row)
        return shares
