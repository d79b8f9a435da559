"""The probes as a safetensors file, for use outside this package."""

import json

import safetensors.torch
from torch import Tensor

from cd_lightning.reporting.settings import Settings

FORMAT = 1
_DESCRIBED = ("llm", "revision", "probe", "site", "pooling", "template", "chat_template", "classes")


def exported(tensors: dict[str, Tensor], settings: Settings) -> bytes:
    """One entry of metadata, since safetensors writes several in a different order each time."""
    facts = {"format": FORMAT, **{name: getattr(settings, name) for name in _DESCRIBED}}
    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {"cd_lightning": json.dumps(facts)})
