"""Devices: choosing one, its memory, and keeping its arithmetic exact."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from cd_lightning.config.errors import InputError

CPU = torch.device("cpu")
WITHOUT_FLOAT64 = ("mps",)  # Apple's GPUs.
DEFAULT_BYTES = 4e9
# torch has an error type only for CUDA's allocator. Other allocators are recognized by the message.
_OUT_OF_MEMORY_PHRASES = (
    "can't allocate memory",
    "cannot allocate memory",
    "out of memory",
    "alloc_failed",
)


def find_device(given: str | torch.device | None) -> torch.device:
    """The given device, or by default the accelerator if there is one, or else the CPU."""
    if given is None:
        return torch.accelerator.current_accelerator(check_available=True) or CPU
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {given} here. Pass cpu as the device.") from error


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor to a device. From a CPU to CUDA it is pinned first, so as not to block."""
    if values.is_cpu and device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def to_host(values: torch.Tensor) -> tuple[torch.Tensor, Callable[[], None]]:
    """Starts a copy to the CPU. Returns the copy, and a function to call before reading it."""
    if not values.is_cuda:
        return values.cpu(), lambda: None
    copy = values.to(CPU, non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()
    return copy, copied.synchronize


def large_empty(
    shape: tuple[int, ...], device: torch.device = CPU, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """An uninitialized tensor that is quick to fill when it is large.

    On the CPU NumPy allocates it, since NumPy asks Linux for huge pages, which fill three times as
    fast as torch's memory.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def reuse_freed_memory() -> None:
    """Makes glibc reuse freed blocks, so that a pass's temporary tensors cause no page faults.

    glibc gives a freed block back to the system unless it has seen a larger one freed, of up to
    32 MiB (mallopt(3), on the dynamic mmap threshold). Allocating and freeing one such block
    raises that threshold without setting any option.
    """
    torch.empty(2**25 - 2**13, dtype=torch.uint8, device=CPU)


def widest_float(device: torch.device) -> torch.dtype:
    """The most precise float dtype that a device has. Parameters and sums use it."""
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


@contextmanager
def exact_products() -> Iterator[None]:
    """Suspends TF32 and bfloat16 shortcuts, which Lightning's tips lead many users to turn on."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def exact_inference(device: torch.device) -> Iterator[None]:
    """Runs a model without gradients, and without the autocast or shortcuts of its caller."""
    can_autocast = torch.amp.is_autocast_available(device.type)
    no_autocast = torch.autocast(device.type, enabled=False) if can_autocast else nullcontext()
    with torch.no_grad(), exact_products(), no_autocast:
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turns off cuDNN's attention kernel.

    Unlike the other kernels it builds a plan for each new shape, and prompts come in hundreds of
    shapes.
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def budget_bytes(gigabytes: float | None, device: torch.device = CPU) -> float:
    """The bytes of memory to use on a device, given the user's limit in gigabytes, if any.

    On CUDA the default is half of the free memory. Elsewhere it is fixed, since a job's limit may
    lie far below what is free.
    """
    if device.type != "cuda":
        return DEFAULT_BYTES if gigabytes is None else gigabytes * 1e9
    free, _ = torch.cuda.mem_get_info(device)
    return free / 2 if gigabytes is None else min(gigabytes * 1e9, 0.8 * free)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    message = str(error).lower()
    return any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES)


def release_memory(collect: bool = True) -> None:
    """Gives freed memory back to the system and to the accelerator.

    `collect` runs the garbage collector first, which frees a dropped model too but takes a moment.
    """
    if collect:
        gc.collect()
    # glibc keeps what was freed, and the next phase's large tensors would come on top of that.
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.get_device_module(accelerator).empty_cache()
