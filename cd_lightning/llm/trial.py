"""A short trial pass that records modules' inputs and outputs, and the model's hidden states."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from cd_lightning.base.devices import exact_inference
from cd_lightning.llm.architecture import input_device, text_config

TRIAL_LENGTH = 7  # A prime, and so hardly any model's width or number of heads.
Recorded = dict[nn.Module, list[Tensor | None]]
"""For each module, the first tensor of its input or output in each call."""


class StopPassError(Exception):
    """Ends a forward pass early."""


@dataclass(frozen=True)
class Trial:
    """The watched modules' inputs and outputs, and the model's `output_hidden_states`, if any."""

    inputs: Recorded
    outputs: Recorded
    hidden_states: list[Tensor]


def trial_ids(config: Any) -> tuple[int, ...]:
    """A made-up prompt. Its ids avoid the ends of the vocabulary, where special tokens lie."""
    size = text_config(config).vocab_size
    return tuple((size // 3 + step) % size for step in range(TRIAL_LENGTH))


def run_trial(tower: Any, watched: Iterable[nn.Module]) -> Trial:
    """Sends the trial prompt through the whole tower."""
    inputs: Recorded = defaultdict(list)
    outputs: Recorded = defaultdict(list)

    def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        inputs[module].append(_copy_of_first_tensor(args or list(kwargs.values())))

    def after(module: nn.Module, _: Any, output: Any) -> None:
        outputs[module].append(_copy_of_first_tensor(output))

    with _removing_leftover_hooks(tower), ExitStack() as hooks:
        for module in set(watched):
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        output = _call(tower, tower, output_hidden_states=True, return_dict=True)
    return Trial(inputs, outputs, list(getattr(output, "hidden_states", None) or ()))


def count_wrapped_tokens(wrapper: Any, tower: Any, module: nn.Module) -> int:
    """How many tokens leave `module` when the trial prompt goes through a PEFT wrapper."""
    counts = []

    def count(_: nn.Module, __: Any, output: Any) -> None:
        values = _copy_of_first_tensor(output)
        counts.append(0 if values is None else values.shape[-2])
        raise StopPassError

    with module.register_forward_hook(count), suppress(StopPassError):
        _call(wrapper, tower)
    return sum(counts)


def _call(model: Any, tower: Any, **options: Any) -> Any:
    device = input_device(tower)
    ids = torch.tensor([trial_ids(tower.config)], device=device)
    with exact_inference(device):
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **options)


def _copy_of_first_tensor(given: Any) -> Tensor | None:
    """Copies a module's main input or output, since the model may change it in place later."""
    values = given[0] if isinstance(given, tuple | list) and given else given
    return values.clone() if isinstance(values, Tensor) else None


@contextmanager
def _removing_leftover_hooks(tower: Any) -> Iterator[None]:
    """Removes the hooks that transformers leaves when it is asked for hidden states."""
    before = {}
    for module in tower.modules():
        before[module] = set(module._forward_hooks), set(vars(module))
    try:
        yield
    finally:
        for module, (hooks, names) in before.items():
            for key in module._forward_hooks.keys() - hooks:
                del module._forward_hooks[key]
            if isinstance(module, transformers.PreTrainedModel):
                # transformers also sets an attribute, to note that its hooks are installed.
                for name in vars(module).keys() - names:
                    delattr(module, name)
