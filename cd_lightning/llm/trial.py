"""One short forward pass that shows what modules give, beside the model's own hidden states."""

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
Seen = dict[nn.Module, list[Tensor | None]]
"""By module, its first tensor in each call."""


class StopPassError(Exception):
    """Ends a forward pass early."""


@dataclass(frozen=True)
class Trial:
    """What some modules took and gave, and what `output_hidden_states` gave, if anything."""

    inputs: Seen
    outputs: Seen
    hidden_states: list[Tensor]


def trial_ids(config: Any) -> tuple[int, ...]:
    """Ordinary tokens, since the special ones lie at the ends of a vocabulary."""
    size = text_config(config).vocab_size
    return tuple((size // 3 + step) % size for step in range(TRIAL_LENGTH))


def run_trial(tower: Any, watched: Iterable[nn.Module]) -> Trial:
    """Sends the trial prompt through the whole tower."""
    inputs: Seen = defaultdict(list)
    outputs: Seen = defaultdict(list)

    def before(module: nn.Module, placed: Any, named: dict[str, Any]) -> None:
        inputs[module].append(_first(placed or list(named.values())))

    def after(module: nn.Module, _: Any, output: Any) -> None:
        outputs[module].append(_first(output))

    with _left_as_found(tower), ExitStack() as hooks:
        for module in set(watched):
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        output = _call(tower, tower, output_hidden_states=True, return_dict=True)
    return Trial(inputs, outputs, list(getattr(output, "hidden_states", None) or ()))


def tokens_under(wrapper: Any, tower: Any, module: nn.Module) -> int:
    """How many tokens a module gives when the trial prompt goes through a wrapper."""
    counts = []

    def count(_: nn.Module, __: Any, output: Any) -> None:
        values = _first(output)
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


def _first(given: Any) -> Tensor | None:
    """A copy, since the model may go on to change it in place."""
    values = given[0] if isinstance(given, tuple | list) and given else given
    return values.clone() if isinstance(values, Tensor) else None


@contextmanager
def _left_as_found(tower: Any) -> Iterator[None]:
    """Removes the hooks that transformers leaves when it is asked for hidden states."""
    before = {module: (set(module._forward_hooks), set(vars(module))) for module in tower.modules()}
    try:
        yield
    finally:
        for module, (hooks, names) in before.items():
            for key in module._forward_hooks.keys() - hooks:
                del module._forward_hooks[key]
            if isinstance(module, transformers.PreTrainedModel):
                for name in vars(module).keys() - names:  # Its note that they are there.
                    delattr(module, name)
