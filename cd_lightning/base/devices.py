"""Devices: choosing one where no Trainer does, and sending to it."""

import torch

from cd_lightning.base.errors import InputError


def find_device(given: str | torch.device | None) -> torch.device:
    if given is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {given} here. Pass cpu as the device.") from error


def sent(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting for a CUDA device, which takes its own copy of the source at once."""
    return values.to(device, non_blocking=device.type == "cuda")
