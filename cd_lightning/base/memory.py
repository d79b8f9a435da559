"""A device's memory: whether it ran out, and giving it back."""

import ctypes
import gc
import sys

import torch

# Only CUDA's allocator raises an error of its own kind.
_SIGNS = ("can't allocate memory", "cannot allocate memory", "out of memory", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)


def keep_freed_memory() -> None:
    """Spares a forward pass a tenth of its time, which goes to faulting in fresh pages.

    glibc hands freed blocks back to the system, until it has seen one of this size freed.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def release_memory() -> None:
    gc.collect()
    # glibc keeps what was freed, and the next phase's large tensors would come on top of that.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.get_device_module(accelerator).empty_cache()
