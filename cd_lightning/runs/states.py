"""Hands each rank its share of a plan's rows, with their states."""

import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from cd_lightning.config import VERSION
from cd_lightning.data.examples import Example
from cd_lightning.data.split import unit_numbers
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.record import Provenance, Rank
from cd_lightning.store.coverage import readers

GATHER_BYTES = 2**23
_LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "lightning",
    "torchmetrics",
    "bitsandbytes",
    "scikit-learn",
)


class StateLoader:
    """Loads this rank's share of the hidden states, after computing those that the cache lacks.

    All ranks must create it together. `companions` gives other plans that read the same prompts at
    another place, and whose states are computed in the same pass. It is called if the LLM runs.
    """

    def __init__(self, plan: Plan, companions: Callable[[], Iterable[Plan]] = list) -> None:
        self.plan = plan
        self.group = plan.context.group
        self.coverage = plan.source.provide(
            list(plan.keys.values()),
            self.group,
            plan.context.progress,
            lambda: ((each.extractor, each.cache_keys) for each in companions()),
        )
        if plan.responses:  # The LLM has stayed loaded since it responded.
            plan.extractor.llm.release()
        self.notices = [*plan.notices, *self.coverage.notices]

    def train_batch(self) -> StateBatch:
        return self.batch_of(self.plan.split.fitted)

    def repeat_batches(self) -> Iterator[StateBatch]:
        """The test rows of each further split."""
        for part, rows in enumerate(self.plan.split.repeats, 1):
            yield self._to_score(rows, {row.id: part for row in rows})

    def test_batch(self, rows: Sequence[Example] = ()) -> StateBatch:
        """The test rows, or only some `rows` of them."""
        folds = self.plan.split.folds
        rows = rows or self.plan.split.test
        return self._to_score(rows, {row.id: folds.get(row.id, -1) + 1 for row in rows})

    def _to_score(self, rows: Sequence[Example], parts: dict[int, int]) -> StateBatch:
        """This rank's share of some test rows, with their units and parts.

        `parts` has, by row id, the part of the design that did not train on the row.
        """
        batch = self.batch_of(rows)
        units = unit_numbers(rows, self.plan.prompts)
        return batch.but(
            units=torch.tensor([units[each] for each in batch.ids], dtype=torch.long),
            parts=torch.tensor([parts[each] for each in batch.ids], dtype=torch.long),
        )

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

    def provenance(self) -> Provenance:
        """What the run was made from, and by which ranks. All of them must call it together."""
        devices = self.group.gather(lambda: str(self.plan.source.device))
        split = self.plan.split
        train, test = (map(len, self._shares(part)) for part in (split.train, split.test))
        ranks = list(map(Rank, devices, self.coverage.computed, train, test))
        versions = {"cd_lightning": VERSION, "python": platform.python_version()}
        for library in _LIBRARIES:
            with suppress(PackageNotFoundError):
                versions[library] = version(library)
        return Provenance(versions, ranks, self.plan.fingerprints)

    def batch_of(self, rows: Sequence[Example]) -> StateBatch:
        """This rank's share of these rows."""
        plan = self.plan
        own = self._shares(rows)[self.group.rank]
        width = self.coverage.width
        states = plan.source.read([plan.keys[row.id] for row in own], width)
        labels = torch.from_numpy(plan.labels_of(own))
        budget = plan.memory_budget(states.shape)
        return StateBatch(states, labels, budget, [row.id for row in own])

    def _shares(self, rows: Sequence[Example]) -> list[list[Example]]:
        """Each rank's rows. Every row goes to exactly one, in the order of the cache's shards."""
        rows = sorted(rows, key=lambda row: self.plan.source.order(self.plan.keys[row.id]))
        places = {row_id: place for place, row_id in enumerate(self.plan.keys)}
        ranks = readers(self.coverage.held[:, [places[row.id] for row in rows]])
        shares: list[list[Example]] = [[] for _ in self.coverage.held]
        for row, rank in zip(rows, ranks, strict=True):
            shares[rank].append(row)
        return shares


class LabelledStates(Dataset[tuple[Tensor, Tensor]]):
    """Some of a plan's rows, each as its states, [layers, width], and its label.

    The states are read from disk as they are asked for. They are float32, as any targets are.
    """

    def __init__(self, plan: Plan, rows: Sequence[Example], width: int) -> None:
        self._states = plan.source.read([plan.keys[row.id] for row in rows], width)
        labels = torch.from_numpy(plan.labels_of(rows))
        self._labels = labels.float() if labels.is_floating_point() else labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> list[tuple[Tensor, Tensor]]:
        states = self._states[ALL, rows].transpose(0, 1).float()
        return list(zip(states, self._labels[rows], strict=True))
