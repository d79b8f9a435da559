"""Reads and edits any sites of a model during a forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from cd_lightning.llm.architecture import is_read_at_input
from cd_lightning.llm.layout import LoadedLlm, not_once
from cd_lightning.llm.trial import StopPassError

Visit = Callable[[str, int, Tensor], Tensor]
"""From a site, a layer and its values, [tokens, width], to those that the model goes on with."""


class SiteHooks:
    """Hooks on the first `layers` layers of a model, or on all of them."""

    def __init__(self, llm: LoadedLlm, layers: int | None = None) -> None:
        self._llm, self._layers = llm, layers

    def prepare(self, sites: Iterable[str]) -> dict[str, list[nn.Module]]:
        """Finds the sites' modules, which the first time takes a plain pass of the model."""
        return {site: self._llm.modules(site, self._layers) for site in sites}

    @contextmanager
    def visiting(
        self, sites: Iterable[str], visit: Visit, shape: Sequence[int], wrapped: bool = False
    ) -> Iterator[None]:
        """Shows `visit` each site in every layer of one forward pass, and ends that at the last.

        `shape` is that of the token ids. A `wrapped` pass goes through the model's wrapper.
        """
        modules = self.prepare(sites)
        seen, ahead = dict.fromkeys(modules, 0), self._llm.virtual_tokens if wrapped else 0

        def unfinished() -> list[str]:
            return [site for site, count in seen.items() if count < len(modules[site])]

        def visited(site: str, layer: int, given: Any) -> Any:
            values = first_tensor(given)
            if layer != seen[site] or not isinstance(values, Tensor):
                raise not_once(site)
            seen[site] += 1
            part = self._llm.prompt_part(values, shape, ahead)
            flat = values[part].reshape(-1, values.shape[-1])
            changed = visit(site, layer, flat)
            if not unfinished():
                raise StopPassError
            if changed is flat:
                return given
            whole = values.clone()
            whole[part] = changed.view(whole[part].shape)
            return whole if given is values else (whole, *given[1:])

        def on_input(site: str, layer: int, _: Any, placed: Any, named: dict[str, Any]) -> Any:
            if placed:
                return visited(site, layer, placed), named
            return (), dict(zip(named, visited(site, layer, list(named.values())), strict=True))

        def on_output(site: str, layer: int, _: Any, __: Any, output: Any) -> Any:
            return visited(site, layer, output)

        with ExitStack() as hooks, suppress(StopPassError):
            for site in seen:
                for layer, module in enumerate(modules[site]):
                    if is_read_at_input(site):
                        before = partial(on_input, site, layer)
                        hook = module.register_forward_pre_hook(before, with_kwargs=True)
                    else:
                        hook = module.register_forward_hook(partial(on_output, site, layer))
                    hooks.enter_context(hook)
            yield
        if missed := unfinished():
            raise not_once(missed[0])


def first_tensor(given: Any) -> Any:
    """A module's values, which it may take or give alone, or ahead of others."""
    return given[0] if isinstance(given, tuple | list) else given


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The module's hooks still run. A device map's own replacement is put back afterwards."""
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before is not None:
            module.forward = before
