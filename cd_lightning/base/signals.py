"""SIGTERM, with which a scheduler such as SLURM ends a job."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

TERMINATED = 128 + signal.SIGTERM  # The exit status that a shell gives for it.


class Terminated(SystemExit):
    """Unwinds the program, so that states that wait in memory are stored."""


def terminate(*_: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not cut the storing short.
    raise Terminated(TERMINATED)


@contextmanager
def handling_sigterm(handler: Any) -> Iterator[None]:
    with ExitStack() as restore:
        if handler is not None and threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler))
        yield
