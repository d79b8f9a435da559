"""What a run says of its device and its dtype, and of GPUs that it leaves unused."""

import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch

from cd_lightning.base.devices import find_device
from cd_lightning.config.wording import counted
from cd_lightning.runs import terminal

if TYPE_CHECKING:
    from cd_lightning.llm.base import Llm
    from cd_lightning.runs.plan import Context

_INTRODUCED: "WeakSet[Llm]" = WeakSet()


def show_device(llm: "Llm | None", context: "Context") -> None:
    """Prints the lines once for a run, which has no `llm` if it was given its states."""
    if llm is not None:
        if llm in _INTRODUCED:
            return
        _INTRODUCED.add(llm)
    terminal.show(
        terminal.wrapped(_lines(llm, context.device, context.group.size, context.devices))
    )


def _lines(llm: "Llm | None", device: torch.device, ranks: int, devices: int) -> list[str]:
    line = f"Device: {_name(device)}"
    if ranks > 1:
        line += f", in the first of {ranks} processes"
    place = device if llm is None else llm.weights_device
    if llm is not None:
        line += f", with the LLM in {llm.settings.dtype}"
        if llm.settings.quantization:
            line += f" and {llm.settings.quantization}"
        if place is None:
            line += ", placed by --data.device_map"
        elif place.type != device.type:
            line += f" on {_name(place)}"
    gpu = find_device(None).type
    if gpu == "cpu":
        return [line, *_hidden_gpu()]
    is_in_memory = llm is not None and not llm.owns_weights
    if place is not None and place.type == "cpu":
        flag = f'pass --trainer.accelerator {gpu}, or in Python device="{gpu}"'
        cure = f'move the model there with model.to("{gpu}")' if is_in_memory else flag
        return [line, f"A GPU is present and unused. To run on it, {cure}."]
    count = torch.accelerator.device_count()
    if place is None or is_in_memory or count <= devices:
        return [line]
    unused = counted(count - devices, "more GPU")
    return [line, f"{unused} present and unused. To use all, pass --trainer.devices {count}."]


def _name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return "CPU" if device.type == "cpu" else str(device)


def _hidden_gpu() -> list[str]:
    """A line on an NVIDIA GPU that the machine has, and that torch does not see."""
    if not _has_nvidia_gpu():
        return []
    if torch.version.cuda is None:
        cause = "this torch is built without CUDA. Install a build with it, from pytorch.org"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cause = "CUDA_VISIBLE_DEVICES hides it"
    else:
        cause = (
            f"torch cannot reach it. It needs a driver for CUDA {torch.version.cuda}: compare "
            "that with what nvidia-smi prints"
        )
    return [f"A GPU is present and unused, since {cause}."]


@cache
def _has_nvidia_gpu() -> bool:
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run([program, "--list-gpus"], capture_output=True, timeout=5)
            return listing.stdout.startswith(b"GPU ")
    return False
