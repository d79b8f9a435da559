"""The one device of work that has no Trainer to choose it."""

import torch

from cd_lightning.base.errors import InputError


def find_device(given: str | torch.device | None) -> torch.device:
    if given is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {given} here. Pass cpu as the device.") from error
