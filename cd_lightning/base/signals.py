"""Handles SIGTERM, with which a scheduler such as SLURM ends a job, and names exit statuses."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

TERMINATED = 128 + signal.SIGTERM  # The exit status that a shell reports after SIGTERM.
INTERRUPTED = 128 + signal.SIGINT  # The same after Ctrl-C.


class Terminated(SystemExit):
    """Unwinds the program after SIGTERM, so that hidden states still in memory are stored."""


def terminate(*_: Any) -> None:
    """A SIGTERM handler that raises `Terminated`."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal must not interrupt the storing.
    raise Terminated(TERMINATED)


@contextmanager
def handling_sigterm(handler: Any) -> Iterator[None]:
    """Installs a SIGTERM handler for a block, unless it is None or this is not the main thread."""
    with ExitStack() as restore:
        if handler is not None and threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, handler)
            restore.callback(signal.signal, signal.SIGTERM, previous)
        yield


def unwinding_handler() -> Any:
    """The present SIGTERM handler, or `terminate` for the default, which would not unwind."""
    handler = signal.getsignal(signal.SIGTERM)
    return terminate if handler == signal.SIG_DFL else handler
