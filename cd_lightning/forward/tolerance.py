"""Compares a fast pass with the plain one, and tells rounding from a fault.

Most values lie within a fixed tolerance. But rounding adds up in a deep model, and some magnify it,
as Pythia's attention does a thousandfold. The plain pass suffers from that as much as any other, so
a larger error is measured against how far that pass moves when it rounds otherwise.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.forward.near_ties import OppositeTies
from cd_lightning.llm.architecture import has_experts
from cd_lightning.llm.layout import LoadedLlm

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ByDtype = tuple[float, float, float, float]
"""A number for each of the `DTYPES`."""
# Rounding errors vary from pass to pass, so an error may be SLACK times the largest of a few. In 16
# bits there is less room between rounding and a fault.
MOST_TRIES = 6
SLACK = (10, 10, 4, 4)


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """found, expected: [layers, width] -> each layer's relative error: [layers]."""
    errors: Tensor = (found.float() - expected).norm(dim=-1)
    sizes: Tensor = expected.float().norm(dim=-1)
    return errors / sizes.clamp(min=1e-30)


@dataclass(frozen=True)
class Tolerance:
    """How far some values may lie from those of the plain pass.

    Attributes:
        allowed: The errors that pass without a further look.
        ceiling: An error above this is a fault, however much the model magnifies rounding.
        distance: From the found and the expected values to the errors: one, or one for each layer.
        tie_slack: In a mixture of experts, `allowed` grows by so many times what the plain pass
            moves when its routers break their near ties the other way.
    """

    allowed: ByDtype
    ceiling: ByDtype = (1e-4, 1e-2, 0.5, 0.5)
    distance: Callable[[Tensor, Tensor], Tensor] = relative_errors
    tie_slack: float = 0

    def excess(
        self, llm: LoadedLlm, found: Tensor, expected: Tensor, plain: Callable[[], Tensor]
    ) -> float | None:
        """The largest error if it is a fault, as NaN is, or None if all errors are rounding.

        `plain` computes the `expected` values again. It is called only for errors above `allowed`.
        """
        at = DTYPES.index(llm.tower.dtype)
        errors = self.distance(found, expected)

        def own_errors() -> Tensor:
            """How far the plain pass now moves, in each layer or an earlier one."""
            return self.distance(plain(), expected).cummax(0).values

        unexplained = ~(errors <= self.allowed[at])
        if unexplained.any() and self.tie_slack and has_experts(llm.text):
            with OppositeTies(tie_margin(llm)):
                unexplained = ~(errors <= self.allowed[at] + self.tie_slack * own_errors())
        if (errors[unexplained] <= self.ceiling[at]).all():
            for seed in range(MOST_TRIES):
                if unexplained.any():
                    with _rounding_otherwise(llm.layers[0], seed):
                        unexplained &= ~(errors <= SLACK[at] * own_errors())
        return float(errors.max()) if unexplained.any() else None


def _mean_difference(found: Tensor, expected: Tensor) -> Tensor:
    """found: [tokens]; expected: [2, tokens], of which the further one counts -> [1]."""
    return (found - expected).abs().amax(0).mean(0, keepdim=True)


# The states of the self-check's sample.
OF_SAMPLE = Tolerance((1e-4, 1e-4, 1e-2, 5e-2))
# The states of real batches. The worst of many rows rounds further off than that of a few.
OF_BATCH = Tolerance((1e-3, 1e-3, 3e-2, 0.15), tie_slack=3)
# A response's log-probabilities, against the plain pass's for its tokens and for the likeliest.
OF_RESPONSE = Tolerance((1e-3, 1e-3, 0.1, 0.5), (1e-3, 0.1, 1, 1), _mean_difference)
# Cached states, which another device may have computed: in 32 bits or more, and in fewer. In fewer,
# a near tie in a router can move some layers far, so the median layer counts.
OF_CACHE = Tolerance((2e-3,) * 4, distance=lambda *pair: relative_errors(*pair).max()[None])
OF_COARSE_CACHE = Tolerance(
    (0.1,) * 4, distance=lambda *pair: relative_errors(*pair).median()[None]
)


def tie_margin(llm: LoadedLlm) -> float:
    """The relative difference up to which two of a router's scores count as tied."""
    return OF_SAMPLE.allowed[DTYPES.index(llm.tower.dtype)]


@contextmanager
def _rounding_otherwise(first_layer: nn.Module, seed: int) -> Iterator[None]:
    """Moves some of the first layer's input by its last bit, so that all later sums round anew."""
    generator = torch.Generator().manual_seed(seed)

    def nudged(values: Any) -> Any:
        if not (isinstance(values, Tensor) and values.is_floating_point()):
            return values
        signs = torch.randint(-1, 2, values.shape, generator=generator, device="cpu").to(values)
        return values + values * signs * torch.finfo(values.dtype).eps / 2

    def on_input(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if args:
            return (nudged(args[0]), *args[1:]), kwargs
        name = next(iter(kwargs))
        return args, kwargs | {name: nudged(kwargs[name])}

    with first_layer.register_forward_pre_hook(on_input, with_kwargs=True):
        yield
