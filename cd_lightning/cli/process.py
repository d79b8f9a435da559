"""Process-wide settings of the command line. The Python API leaves its process alone."""

import ctypes
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cd_lightning.base.signals import terminate

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # As in malloc.h.


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pauses the garbage collector, which takes a quarter of the time of Lightning's import."""
    if "lightning" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory, so that each forward pass does not page-fault anew."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**29)


def terminate_ranks(*_: Any) -> None:
    """Handles SIGTERM, and passes it on to the ranks that this process has started."""
    import psutil

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.terminate()
    terminate()
