"""Tells rounding from a fault, where two passes of an LLM give different values.

Most states lie within a fixed tolerance. But rounding adds up in a deep model, and some magnify it,
as Pythia's attention does a thousandfold. The plain pass suffers from that as much as any other, so
a larger error is measured against how far that pass moves when it rounds otherwise.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.llm.layout import LoadedLlm

# The relative error of a state that needs no further look.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A relative error above this is a fault, however much the model magnifies rounding.
CEILING = {torch.float64: 1e-4, torch.float32: 1e-2, torch.float16: 0.5, torch.bfloat16: 0.5}
# Rounding errors vary from pass to pass, so an error may be SLACK times the largest of a few. In 16
# bits there is less room between rounding and a fault.
MOST_TRIES = 6
SLACK = {torch.float64: 10, torch.float32: 10, torch.float16: 4, torch.bfloat16: 4}


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """found, expected: [layers, width] -> each layer's relative error: [layers]."""
    errors: Tensor = (found.float() - expected).norm(dim=-1)
    sizes: Tensor = expected.float().norm(dim=-1)
    return errors / sizes.clamp(min=1e-30)


def is_rounding(
    llm: LoadedLlm,
    errors: Tensor,
    allowed: Tensor | float,
    errors_of_plain_pass: Callable[[], Tensor],
    ceiling: float | None = None,
) -> bool:
    """Whether errors against the plain pass are small, or no more than that pass's own rounding.

    Args:
        errors: [layers]. One that is not a number is a fault.
        allowed: The errors that pass without a further look.
        errors_of_plain_pass: Runs the plain pass again, and gives its errors against the first.
            It is called while the LLM rounds otherwise, and only if an error is above `allowed`.
        ceiling: What no magnified rounding may reach. By default that of relative errors.
    """
    dtype = llm.tower.dtype
    ceiling = ceiling or CEILING[dtype]
    unexplained = ~(errors <= allowed)
    if not (errors[unexplained] <= ceiling).all():
        return False
    for seed in range(MOST_TRIES):
        if not unexplained.any():
            break
        with _rounding_otherwise(llm.layers[0], seed):
            own_errors = errors_of_plain_pass()
        unexplained &= ~(errors <= SLACK[dtype] * own_errors.cummax(0).values)
    return not unexplained.any()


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
