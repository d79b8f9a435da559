"""Reads and edits any sites of a model during a forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from cd_lightning.llm.architecture import is_read_at_input
from cd_lightning.llm.layout import LoadedLlm, not_once_error
from cd_lightning.llm.trial import StopPassError

Visit = Callable[[str, int, Tensor], Tensor]
"""Takes a site, a layer and the values there, [tokens, width]. Returns the values to go on with."""


class SiteHooks:
    """Hooks on the first `layers` layers of a model, or on all of them."""

    def __init__(self, llm: LoadedLlm, layers: int | None = None) -> None:
        self._llm = llm
        self._layers = layers

    def prepare(self, sites: Iterable[str]) -> dict[str, list[nn.Module]]:
        """Finds the sites' modules. The first use of a site may take a trial pass of the model."""
        return {site: self._llm.modules(site, self._layers) for site in sites}

    @contextmanager
    def visiting(
        self, sites: Iterable[str], visit: Visit, shape: Sequence[int], wrapped: bool = False
    ) -> Iterator[None]:
        """Calls `visit` at each site of every layer, during one forward pass inside the context.

        The pass is stopped after the last visit. `shape` is that of the token ids, [rows, length].
        `wrapped` says that the pass goes through the model's PEFT wrapper.
        """
        modules = self.prepare(sites)
        n_visited = dict.fromkeys(modules, 0)
        virtual_tokens = self._llm.virtual_tokens if wrapped else 0

        def unfinished() -> list[str]:
            return [site for site, count in n_visited.items() if count < len(modules[site])]

        def visited(site: str, layer: int, given: Any) -> Any:
            values = first_tensor(given)
            if layer != n_visited[site] or not isinstance(values, Tensor):
                raise not_once_error(site)
            n_visited[site] += 1
            part = self._llm.prompt_part(values, shape, virtual_tokens)
            flat = values[part].reshape(-1, values.shape[-1])
            changed = visit(site, layer, flat)
            if not unfinished():
                raise StopPassError
            if changed is flat:
                return given
            whole = values.clone()
            whole[part] = changed.view(whole[part].shape)
            return whole if given is values else (whole, *given[1:])

        def on_input(site: str, layer: int, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if args:
                return visited(site, layer, args), kwargs
            values = visited(site, layer, list(kwargs.values()))
            return (), dict(zip(kwargs, values, strict=True))

        def on_output(site: str, layer: int, _: Any, __: Any, output: Any) -> Any:
            return visited(site, layer, output)

        with ExitStack() as hooks, suppress(StopPassError):
            for site in n_visited:
                for layer, module in enumerate(modules[site]):
                    if is_read_at_input(site):
                        before = partial(on_input, site, layer)
                        hook = module.register_forward_pre_hook(before, with_kwargs=True)
                    else:
                        hook = module.register_forward_hook(partial(on_output, site, layer))
                    hooks.enter_context(hook)
            yield
        if missed := unfinished():
            raise not_once_error(missed[0])


def first_tensor(given: Any) -> Any:
    """The main tensor of a module's input or output: itself, or the first item of a tuple."""
    return given[0] if isinstance(given, tuple | list) else given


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
