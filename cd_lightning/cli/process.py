"""Speeds up a process that is the command line's own. A notebook's is left alone."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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
    """Has glibc keep what a forward pass frees, which would else fault the same pages in anew."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**29)
