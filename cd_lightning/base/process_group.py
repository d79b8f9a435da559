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
SILENCE = timedelta(minutes=10)  # After this long without a beat, a rank's machine counts as gone.
_GLOO_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # One for each world of ranks.

Value = TypeVar("Value")


class _StoppedError(BaseException):
    """Unwinds a rank's work when another has failed. No `except Exception` may swallow it."""


class ProcessGroup:
    """This process's view of all ranks. With more than one, torch.distributed must be set up.

    While the ranks work, a thread of each joins a tiny collective a few times a second. So no
    collective waits for the work itself, and a dead rank is noticed at once.
    """

    def __init__(self, rank: int = 0, size: int = 1, leads_machine: bool = True) -> None:
        self.rank, self.size, self.leads_machine = rank, size, leads_machine
        self._error = InputError if leads_machine else EchoedError

    @classmethod
    def of(cls, trainer: Any) -> Self:
        """The ranks of a Lightning Trainer, or without one this process alone."""
        if trainer is None:
            return cls()
        return cls(trainer.global_rank, trainer.world_size, trainer.local_rank == 0)

    def gather(
        self, work: Callable[[], Value], show: Callable[[int], object] = lambda _: None
    ) -> list[Value]:
        """Every rank's result of `work`. `show` is told the sum of all ranks' `advance`."""
        self._progress, self._show = 0, show
        self._stop = self._failed = self._lost = False
        if self.size == 1:
            return [work()]
        if dist.group.WORLD not in _GLOO_GROUPS:
            _GLOO_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=SILENCE)
        gloo, finished = _GLOO_GROUPS[dist.group.WORLD], threading.Event()
        heart = threading.Thread(target=self._beat, args=(gloo, finished), daemon=True)
        heart.start()
        value = failure = None
        try:
            value = work()
        except _StoppedError:
            pass
        except Exception as error:
            failure, self._failed = error, True
        finished.set()
        heart.join()
        if self._lost:
            raise failure or LostRankError()
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, (value, failure and _worded(failure, self.rank)), gloo)
        if failure is not None and not isinstance(failure, InputError):
            raise failure
        if messages := [message for _, message in outcomes if message is not None]:
            raise self._error(messages[0]) from failure
        return [value for value, _ in outcomes]

    def advance(self, count: int) -> None:
        """Counts progress within `gather`, and is where work stops after another rank's failure."""
        self._progress += count
        if self.size == 1:
            self._show(self._progress)
        elif self._stop:
            raise _StoppedError

    def check_same(self, facts: Mapping[str, object]) -> None:
        everyones = self.gather(lambda: facts)
        if differing := [k for k in facts if any(each[k] != facts[k] for each in everyones)]:
            raise self._error(
                f"The ranks differ in: {', '.join(differing)}. "
                "Give every machine the same flags, model and data."
            )

    def _beat(self, gloo: Any, finished: threading.Event) -> None:
        all_done = 0
        while all_done < self.size:
            totals = torch.tensor([finished.wait(BEAT_SECONDS), self._failed, self._progress])
            try:
                dist.all_reduce(totals, group=gloo)
            except RuntimeError:
                self._lost = self._stop = True
                return
            all_done, failures, progress = totals.tolist()
            self._stop = failures > 0
            self._show(progress)


def _worded(failure: Exception, rank: int) -> str:
    if isinstance(failure, InputError):
        return f"{failure}" if rank == 0 else f"On rank {rank}: {failure}"
    return f"Rank {rank} failed with {described(failure)}. Its output says more."
