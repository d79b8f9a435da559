"""Small tools for calling a model, and for hooking into its forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from cd_lightning.base.devices import exact_inference


class StopPassError(Exception):
    """Ends a forward pass early."""


def plain_pass(model: Any, ids: Sequence[int], device: torch.device, **options: Any) -> Any:
    """The model's own output for one prompt."""
    row = torch.tensor([ids], device=device)
    with exact_inference(device):
        return model(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False, **options)


def first_tensor(given: Any) -> Any:
    """The main tensor of a module's input or output: itself, or the first item of a tuple."""
    return given[0] if isinstance(given, tuple | list) and given else given


def hook_inputs(module: nn.Module, change: Callable[[Any], Any]) -> RemovableHandle:
    """Passes a module's inputs through `change`, which returns as many, before each call.

    The inputs are the positional arguments, or the keywords' values if there are none.
    """

    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if args:
            return change(args), kwargs
        values = change(list(kwargs.values()))
        return (), dict(zip(kwargs, values, strict=True))

    return module.register_forward_pre_hook(hook, with_kwargs=True)


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replaces a module's `forward` while the context lasts. The module's hooks still run.

    An earlier replacement, such as a device map's, is put back afterwards.
    """
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before is not None:
            module.forward = before
