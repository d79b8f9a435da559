"""Fills the cache for a plan, and hands each rank its share of the rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cd_lightning.base.errors import Notice
from cd_lightning.base.team import Team
from cd_lightning.data.examples import Example
from cd_lightning.data.split import inseparable
from cd_lightning.llm import inventory
from cd_lightning.llm.division import readers
from cd_lightning.llm.supply import supply_states
from cd_lightning.pipeline.planning import Plan
from cd_lightning.probes.budget import Allowance, Load, allot, budget_bytes
from cd_lightning.probes.rows import ALL, Rows
from cd_lightning.reporting.scores import Scores
from cd_lightning.reporting.settings import Rank

GATHER_BYTES = 2**23


class Server:
    """Every rank makes one at the same time."""

    def __init__(
        self,
        plan: Plan,
        team: Team,
        device: torch.device,
        memory_gb: float | None,
        load: Load,
        progress: bool,
    ) -> None:
        self.plan, self.team = plan, team
        self._device, self._memory_gb, self._load = device, memory_gb, load
        share = math.ceil(len(plan.split.train) / team.size)
        self.supply = supply_states(
            plan.states.extractor(device, budget_bytes(memory_gb, torch.device("cpu"))),
            list(plan.prompts.values()),
            team,
            lambda width: self._allowance(share, width).spill_bytes if share else 0,
            progress,
        )

    def shares(self, rows: Sequence[Example]) -> list[list[Example]]:
        """Each rank's rows. Every row goes to exactly one, in the order of the cache's shards."""
        rows = sorted(rows, key=lambda row: self.plan.prompts[row.id])
        places = {row_id: place for place, row_id in enumerate(self.plan.prompts)}
        ranks = readers(self.supply.held[:, [places[row.id] for row in rows]])
        shares: list[list[Example]] = [[] for _ in self.supply.held]
        for row, rank in zip(rows, ranks, strict=True):
            shares[rank].append(row)
        return shares

    def own_rows(self, rows: Sequence[Example]) -> Rows:
        """This rank's share of `rows`, with their states."""
        own, width = self.shares(rows)[self.team.rank], self.supply.width
        states = self.plan.cache.states([self.plan.prompts[row.id] for row in own], width)
        labels = torch.tensor([row.label for row in own], dtype=torch.long)
        return Rows(states, labels, self._allowance(len(own), width), [row.id for row in own])

    def by_layer(self, rows: Sequence[Example]) -> Iterator[NDArray[np.float64]]:
        """On all ranks, each layer's states of a few rows: [rows, width]."""
        own, layers = self.own_rows(rows).states, self.plan.cache.spec.layers
        places = {row.id: at for at, row in enumerate(chain(*self.shares(rows)))}
        order = [places[row.id] for row in rows]
        step = max(1, GATHER_BYTES // (4 * len(rows) * self.supply.width))
        for first in range(0, layers, step):
            read = partial(own.__getitem__, (slice(first, first + step), ALL))
            for states in torch.cat(self.team.gather(read), dim=1):
                yield states[order].double().numpy()

    def test_scores(self, own_logits: Callable[[], Tensor], with_control: bool) -> Scores:
        """Each rank scores its own test rows, and all get the whole, in the order of the ids.

        `own_logits` gives the real ones and the control's: [2, layers, classes, rows].
        """
        logits = torch.cat(self.team.gather(own_logits), dim=-1)
        rows = [row for share in self.shares(self.plan.split.test) for row in share]
        ids, order = torch.tensor([row.id for row in rows]).sort()
        labels = torch.tensor([row.label for row in rows])
        together = inseparable(self.plan.split.test, self.plan.prompts)
        unit_of = {row.id: number for number, unit in enumerate(together) for row in unit}
        units, (real, control) = (
            torch.tensor([unit_of[each] for each in ids.tolist()]),
            logits[..., order],
        )
        return Scores(ids.tolist(), labels[order], units, real, control if with_control else None)

    def ranks(self) -> list[Rank]:
        devices, split = self.team.gather(lambda: str(self._device)), self.plan.split
        train, test = (map(len, self.shares(part)) for part in (split.train, split.test))
        return list(map(Rank, devices, self.supply.computed, train, test))

    def notices(self) -> list[Notice]:
        notices = [*self.plan.notices, *self.supply.notices]
        rows = max(map(len, self.shares(self.plan.split.train)))
        least = self._allowance(rows, self.supply.width).least_bytes / 1e9
        if rows and (given := self._memory_gb) is not None and given < least:
            message = (  # Rounded up, so that the figure can be passed as it stands.
                f"--data.memory_gb is {given:g}, but these states need at least "
                f"{1.005 * least:.3g}, which is what the run used."
            )
            notices.append(Notice("over_budget", message))
        return notices

    def _allowance(self, rows: int, width: int) -> Allowance:
        return allot(
            budget_bytes(self._memory_gb, self._device),
            (self.plan.cache.spec.layers, rows, width),
            self.team.size,
            self.plan.cache.root / inventory.SCRATCH,
            self._load,
        )
