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
# torch has a type of error for CUDA's allocator alone. The others are known only by their words.
_SIGNS = ("can't allocate memory", "cannot allocate memory", "out of memory", "alloc_failed")


def find_device(given: str | torch.device | None) -> torch.device:
    if given is None:
        return torch.accelerator.current_accelerator(check_available=True) or CPU
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {given} here. Pass cpu as the device.") from error


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies from the CPU. CUDA does so without waiting only from pinned memory."""
    if device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def to_host(values: torch.Tensor) -> tuple[torch.Tensor, Callable[[], None]]:
    """Starts a copy to the CPU. Call the function that comes with it before reading it."""
    if not values.is_cuda:
        return values.cpu(), lambda: None
    copy = values.to(CPU, non_blocking=True)
    return copy, torch.cuda.current_stream(values.device).record_event().synchronize


def large_empty(
    shape: tuple[int, ...], device: torch.device = CPU, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """NumPy asks Linux for huge pages, which fill three times as fast as torch's."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def reuse_freed_memory() -> None:
    """Spares each layer of a pass the page faults of its temporary tensors.

    glibc gives a freed block back to the system unless it has seen a larger one freed, of up to
    32 MiB (mallopt(3), on the dynamic mmap threshold). So it is shown one, which sets no option.
    """
    torch.empty(2**25 - 2**13, dtype=torch.uint8, device=CPU)


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype of parameters and sums."""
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
    """cuDNN builds a plan for each new shape, and prompts come in hundreds. Other kernels don't."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def budget_bytes(gigabytes: float | None, device: torch.device = CPU) -> float:
    """The memory to use. A CPU's default is fixed: a job's limit may lie far below what is free."""
    if device.type != "cuda":
        return DEFAULT_BYTES if gigabytes is None else gigabytes * 1e9
    free, _ = torch.cuda.mem_get_info(device)
    return free / 2 if gigabytes is None else min(gigabytes * 1e9, 0.8 * free)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)


def release_memory(collect: bool = True) -> None:
    """Gives free memory back. To `collect` frees a dropped model too, and takes a moment."""
    if collect:
        gc.collect()
    # glibc keeps what was freed, and the next phase's large tensors would come on top of that.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.get_device_module(accelerator).empty_cache()
