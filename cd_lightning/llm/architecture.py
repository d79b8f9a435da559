"""All that depends on the architecture: its layers, the sites in them, and its length limits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from cd_lightning.base.errors import InputError

# The norm before this block has no one name, and `post_attention_layernorm` is another norm in
# Gemma 2 and OLMo 2. So the site is the block's input, whatever made it.
_FEED_FORWARD = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc1")
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")

Reader = Callable[[int, Tensor], None]
"""Takes a layer's number and its site's values: [tokens, width]."""


class _LastSiteReachedError(Exception):
    """Ends a forward pass early."""


class Sites:
    """The place where each of the first `n_layers` layers is read."""

    def __init__(self, llm: nn.Module, site: str, n_layers: int) -> None:
        self._name = site
        self._modules = [_site_in(layer, site) for layer in _layers(llm)[:n_layers]]

    @contextmanager
    def reading(self, read: Reader) -> Iterator[None]:
        """Feeds `read` during one forward pass, which it ends at the last site."""
        seen = []

        def hook_for(layer: int) -> Callable[..., None]:
            def hook(_: nn.Module, *passing: Any) -> None:
                values = passing[-1]  # A pre-hook's inputs, or a hook's outputs.
                values = values[0] if isinstance(values, tuple | list) else values
                seen.append(layer)
                read(layer, values.reshape(-1, values.shape[-1]))
                if layer == len(self._modules) - 1:
                    raise _LastSiteReachedError

            return hook

        with ExitStack() as hooks, suppress(_LastSiteReachedError):
            for layer, module in enumerate(self._modules):
                if self._name == "mlp_input":
                    hooks.enter_context(module.register_forward_pre_hook(hook_for(layer)))
                else:
                    hooks.enter_context(module.register_forward_hook(hook_for(layer)))
            yield
        if seen != list(range(len(self._modules))):
            raise InputError(
                f"The site {self._name} does not run once in every layer. "
                "Choose another --data.site, such as residual."
            )


def _layers(llm: Any) -> list[nn.Module]:
    count = llm.config.get_text_config().num_hidden_layers
    for module in getattr(llm, "language_model", llm).modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise InputError(
        f"{type(llm).__name__} has no list of {count} layers to read. Choose another --data.llm."
    )


def _site_in(layer: nn.Module, site: str) -> nn.Module:
    if site == "residual":
        return layer
    inside: dict[str, nn.Module] = {name: module for name, module in layer.named_modules() if name}
    for name in _FEED_FORWARD if site == "mlp_input" else (site,):
        if name in inside:
            return inside[name]
    raise InputError(
        f'{type(layer).__name__} has no site "{site}". --data.site takes residual, mlp_input '
        f"where the layer has an mlp, or one of: {', '.join(inside)}."
    )


def batching_horizon(config: Any) -> float:
    """The longest prompt whose states cannot depend on how it is batched.

    Past it a window hides early tokens, or RoPE is rescaled by the longest prompt of the batch.
    """
    limits = [getattr(config, name, None) for name in _WINDOWS]
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") in ("dynamic", "longrope"):
            limits += [each.get("original_max_position_embeddings"), context_length(config)]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=1e99)


def context_length(config: Any) -> int | None:
    length: int | None = getattr(config, "max_position_embeddings", None)
    return length


def extrapolates(config: Any) -> bool:
    """Whether the model runs at all past its context. A table of positions does not."""
    return bool(getattr(config, "rope_parameters", None))
