"""Ranks that work side by side for any length of time, and stop together if one fails or dies."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from cd_lightning.base.errors import EchoedError, InputError, described

BEAT_SECONDS = 0.25
SILENCE = timedelta(minutes=10)  # After this long without a beat, a rank's machine counts as gone.
LOST = (
    "Another rank died, or cannot be reached. Look at its output, and then run the same command "
    "again: the states computed so far are in the cache."
)

Value = TypeVar("Value")


class _StoppedError(BaseException):
    """Unwinds a rank's work when another has failed. No `except Exception` may swallow it."""


class Team:
    """This process's view of all ranks. With more than one, torch.distributed must be set up.

    While the ranks work, a thread of each joins a tiny collective a few times a second. So no
    collective waits for the work itself, and a dead rank is noticed at once.
    """

    def __init__(self, rank: int = 0, size: int = 1, leads_machine: bool = True) -> None:
        self.rank, self.size, self.leads_machine = rank, size, leads_machine
        self._progress, self._stop = 0, False
        self._show: Callable[[int], object] = _ignore

    def gather(
        self, work: Callable[[], Value], show: Callable[[int], object] | None = None
    ) -> list[Value]:
        """Every rank's result of `work`. `show` is told the sum of all ranks' `advance`."""
        self._progress, self._stop, self._show = 0, False, show or _ignore
        if self.size == 1:
            return [work()]
        group = dist.new_group(backend="gloo", timeout=SILENCE)
        finished, failed, lost = threading.Event(), threading.Event(), threading.Event()
        heart = threading.Thread(
            target=self._beat, args=(group, finished, failed, lost), daemon=True
        )
        heart.start()
        value = failure = None
        try:
            value = work()
        except _StoppedError:
            pass
        except Exception as error:
            failure = error
            failed.set()
        finished.set()
        heart.join()
        if lost.is_set():
            raise failure or InputError(LOST)
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, (value, failure and _worded(failure, self.rank)), group)
        dist.destroy_process_group(group)
        if failure is not None and not isinstance(failure, InputError):
            raise failure
        for _, message in outcomes:
            if message is not None:
                raise (InputError if self.leads_machine else EchoedError)(message) from failure
        return [cast("Value", value) for value, _ in outcomes]

    def advance(self, count: int) -> None:
        """Counts progress within `gather`, and is where work stops after another rank's failure."""
        self._progress += count
        if self.size == 1:
            self._show(self._progress)
        elif self._stop:
            raise _StoppedError

    def check_same(self, facts: dict[str, object]) -> None:
        everyones = self.gather(lambda: facts)
        if differing := [
            key for key in facts if any(each[key] != facts[key] for each in everyones)
        ]:
            raise (InputError if self.leads_machine else EchoedError)(
                f"The ranks differ in: {', '.join(differing)}. "
                "Give every machine the same flags, model and data."
            )

    def _beat(
        self, group: Any, finished: threading.Event, failed: threading.Event, lost: threading.Event
    ) -> None:
        while True:
            done = finished.wait(BEAT_SECONDS)
            totals = torch.tensor([done, failed.is_set(), self._progress])
            try:
                dist.all_reduce(totals, group=group)
            except RuntimeError:
                lost.set()
                self._stop = True
                return
            all_done, failures, progress = totals.tolist()
            self._stop = failures > 0
            self._show(progress)
            if all_done == self.size:
                return


def _worded(failure: Exception, rank: int) -> str:
    if isinstance(failure, InputError):
        return f"{failure}" if rank == 0 else f"On rank {rank}: {failure}"
    return f"Rank {rank} failed with {described(failure)}. Its output says more."


def _ignore(_: int) -> None:
    """For work whose progress nobody watches."""
