"""A device's memory: whether it ran out, and giving it back."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Only CUDA's allocator raises an error of its own kind.
_SIGNS = ("can't allocate memory", "cannot allocate memory", "out of memory", "alloc_failed")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # As in malloc.h.


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Spares a forward pass a tenth of its time, which goes to faulting in the same pages anew.

    Afterwards glibc has the thresholds at which its own adjustment would have ended.
    """
    _glibc("mallopt", _MMAP_THRESHOLD, 2**25)
    _glibc("mallopt", _TRIM_THRESHOLD, 2**29)
    try:
        yield
    finally:
        _glibc("mallopt", _TRIM_THRESHOLD, 2**26)


def release_memory() -> None:
    gc.collect()
    # glibc keeps what was freed, and the next phase's large tensors would come on top of that.
    _glibc("malloc_trim", 0)
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.get_device_module(accelerator).empty_cache()


def _glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), function):
        getattr(libc, function)(*arguments)
