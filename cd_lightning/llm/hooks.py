"""Reads and edits any sites of a model during a forward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

from torch import Tensor

from cd_lightning.config.errors import InputError
from cd_lightning.llm.architecture import HEAD, site_modules

Visit = Callable[[str, int, Tensor], Tensor]
"""From a site, a layer and its values, [tokens, width], to those that the model goes on with."""


class _LastSiteReachedError(Exception):
    """Ends a forward pass early."""


class SiteHooks:
    """Hooks on the first `layers` layers of a model, or on all of them."""

    def __init__(self, llm: Any, layers: int | None = None) -> None:
        self._modules = cache(lambda site: site_modules(llm, site)[:layers])

    @contextmanager
    def visiting(self, sites: Iterable[str], visit: Visit) -> Iterator[None]:
        """Shows `visit` each site in every layer of one forward pass, and ends that at the last."""
        seen = dict.fromkeys(sites, 0)

        def unfinished() -> list[str]:
            return [site for site, count in seen.items() if count < len(self._modules(site))]

        def visited(site: str, layer: int, given: Any) -> Any:
            values = given[0] if isinstance(given, tuple | list) else given
            if layer != seen[site] or not isinstance(values, Tensor):
                raise _unusable(site)
            seen[site] += 1
            flat = values.reshape(-1, values.shape[-1])
            changed = visit(site, layer, flat)
            if not unfinished():
                raise _LastSiteReachedError
            if changed is flat:
                return given
            changed = changed.view(values.shape)
            return changed if given is values else (changed, *given[1:])

        def on_input(site: str, layer: int, _: Any, placed: Any, named: dict[str, Any]) -> Any:
            if placed:
                return visited(site, layer, placed), named
            return (), dict(zip(named, visited(site, layer, list(named.values())), strict=True))

        def on_output(site: str, layer: int, _: Any, __: Any, output: Any) -> Any:
            return visited(site, layer, output)

        with ExitStack() as hooks, suppress(_LastSiteReachedError):
            for site in seen:
                for layer, module in enumerate(self._modules(site)):
                    if site in ("mlp_input", HEAD):
                        before = partial(on_input, site, layer)
                        hook = module.register_forward_pre_hook(before, with_kwargs=True)
                    else:
                        hook = module.register_forward_hook(partial(on_output, site, layer))
                    hooks.enter_context(hook)
            yield
        if missed := unfinished():
            raise _unusable(missed[0])


def _unusable(site: str) -> InputError:
    return InputError(
        f"The site {site} does not run once in every layer. "
        "Choose another --data.site, such as residual."
    )
