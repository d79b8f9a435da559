"""Ranks that work side by side for any length of time, and stop together if one fails or dies."""

import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from cd_lightning.config.errors import EchoedError, InputError, LostRankError, described

BEAT_SECONDS = 0.25
SILENCE = timedelta(minutes=10)  # After this long without a heartbeat, a rank counts as lost.
_GLOO_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # One for each world of ranks.

Value = TypeVar("Value")


class _StoppedError(BaseException):
    """Unwinds a rank's work when another has failed. No `except Exception` may swallow it."""


class ProcessGroup:
    """This process's view of all ranks. With more than one, torch.distributed must be set up.

    While the ranks work, a heartbeat thread of each joins a tiny collective a few times a second.
    So no collective waits for the work itself, and a dead rank is noticed at once.

    `leads_machine` is true for local rank 0. The other ranks raise a shared error as an
    `EchoedError`, so that each machine prints it once.
    """

    def __init__(self, rank: int = 0, size: int = 1, leads_machine: bool = True) -> None:
        self.rank = rank
        self.size = size
        self.leads_machine = leads_machine
        self._error = InputError if leads_machine else EchoedError

    @classmethod
    def of(cls, trainer: Any) -> Self:
        """The ranks of a Lightning Trainer, or this process alone if `trainer` is None."""
        if trainer is None:
            return cls()
        return cls(trainer.global_rank, trainer.world_size, trainer.local_rank == 0)

    def gather(
        self, work: Callable[[], Value], show: Callable[[int], object] = lambda _: None
    ) -> list[Value]:
        """Runs `work` on this rank, and returns the results of all ranks.

        `show` is called with the total progress that the ranks have passed to `advance`.
        """
        self._progress = 0
        self._show = show
        self._stop = self._failed = self._lost = False
        if self.size == 1:
            return [work()]
        if dist.group.WORLD not in _GLOO_GROUPS:
            _GLOO_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=SILENCE)
        gloo = _GLOO_GROUPS[dist.group.WORLD]
        finished = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=(gloo, finished), daemon=True)
        heartbeat.start()
        value = failure = None
        try:
            value = work()
        except _StoppedError:
            pass
        except Exception as error:
            failure = error
            self._failed = True
        finished.set()
        heartbeat.join()
        if self._lost:
            raise failure or LostRankError()
        outcomes: list[Any] = [None] * self.size
        own_message = None if failure is None else _failure_message(failure, self.rank)
        dist.all_gather_object(outcomes, (value, own_message), gloo)
        if failure is not None and not isinstance(failure, InputError):
            raise failure
        if messages := [message for _, message in outcomes if message is not None]:
            raise self._error(messages[0]) from failure
        return [value for value, _ in outcomes]

    def on_each(self, work: Callable[[], Value], in_turns: bool = False) -> Value:
        """Runs `work` on every rank, and returns this rank's result. An error stops them all.

        With `in_turns`, one rank of each machine goes first. The others then find done what it has
        downloaded, hashed or stored.
        """
        results = []
        is_first = self.leads_machine or not in_turns
        self.gather(lambda: results.append(work()) if is_first else None)
        if in_turns:
            self.gather(lambda: None if is_first else results.append(work()))
        return results[0]

    def on_first(self, work: Callable[[], object]) -> None:
        """Runs `work` on rank 0 alone. An error there stops all ranks."""
        self.on_each(lambda: work() if self.rank == 0 else None)

    def add_up(self, values: torch.Tensor) -> torch.Tensor:
        """The sum of a tensor over all ranks, which may overwrite it."""
        if self.size > 1:
            values = values.contiguous()
            dist.all_reduce(values)
        return values

    def advance(self, count: int) -> None:
        """Counts progress within `gather`. If another rank has failed, the work stops here."""
        self._progress += count
        if self.size == 1:
            self._show(self._progress)
        elif self._stop:
            raise _StoppedError

    def check_same(self, facts: Mapping[str, object]) -> None:
        """Raises on every rank unless all ranks have the same `facts`."""
        by_rank = self.gather(lambda: facts)
        differing = [name for name in facts if any(each[name] != facts[name] for each in by_rank)]
        if differing:
            raise self._error(
                f"The ranks differ in: {', '.join(differing)}. "
                "Give every machine the same flags, model and data."
            )

    def _beat(self, gloo: Any, finished: threading.Event) -> None:
        """Shares this rank's progress and failure with the others until all have finished."""
        finished_ranks = 0
        while finished_ranks < self.size:
            is_finished = finished.wait(BEAT_SECONDS)
            totals = torch.tensor([is_finished, self._failed, self._progress])
            try:
                dist.all_reduce(totals, group=gloo)
            except RuntimeError:
                self._lost = self._stop = True
                return
            finished_ranks, failures, progress = totals.tolist()
            self._stop = failures > 0
            self._show(progress)


def _failure_message(failure: Exception, rank: int) -> str:
    if isinstance(failure, InputError):
        return f"{failure}" if rank == 0 else f"On rank {rank}: {failure}"
    return f"Rank {rank} failed with {described(failure)}. Its output says more."
