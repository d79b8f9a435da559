"""Reads every layer's site during a forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from cd_lightning.base.errors import InputError
from cd_lightning.llm.architecture import site_modules

Reader = Callable[[int, Tensor], None]
"""Takes a layer's number and its site's values: [tokens, width]."""
HEAD = "(the input of the LM head)"


class _LastSiteReachedError(Exception):
    """Ends a forward pass early."""


class Sites:
    """The place where each of the first `n_layers` layers is read. `HEAD` is a single place."""

    def __init__(self, llm: Any, site: str, n_layers: int) -> None:
        self._name = site
        found = [llm.get_output_embeddings()] if site == HEAD else site_modules(llm, site)
        self._modules = found[:n_layers]

    @contextmanager
    def reading(self, read: Reader) -> Iterator[None]:
        """Feeds `read` during one forward pass, which it ends at the last site."""
        seen: list[int] = []

        def take(layer: int, values: Any) -> None:
            values = values[0] if isinstance(values, tuple | list) else values
            if layer != len(seen) or not isinstance(values, Tensor):
                raise self._unusable()
            seen.append(layer)
            read(layer, values.reshape(-1, values.shape[-1]))
            if layer == len(self._modules) - 1:
                raise _LastSiteReachedError

        def take_input(layer: int, _: nn.Module, placed: Any, named: dict[str, Any]) -> None:
            take(layer, placed or list(named.values()))

        def take_output(layer: int, _: nn.Module, __: Any, output: Any) -> None:
            take(layer, output)

        with ExitStack() as hooks, suppress(_LastSiteReachedError):
            for layer, module in enumerate(self._modules):
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(take_input, layer), with_kwargs=True)
                    if self._name in ("mlp_input", HEAD)
                    else module.register_forward_hook(partial(take_output, layer))
                )
            yield
        if len(seen) != len(self._modules):
            raise self._unusable()

    def _unusable(self) -> InputError:
        return InputError(
            f"The site {self._name} does not run once in every layer. "
            "Choose another --data.site, such as residual."
        )
