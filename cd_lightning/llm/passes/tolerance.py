"""Compares a fast pass with the plain one, and tells rounding from a fault.

Most values lie within a fixed tolerance. But rounding adds up in a deep model, and some magnify it,
as Pythia's attention does a thousandfold. The plain pass suffers from that as much as any other, so
a larger error is measured against how far that pass moves when it rounds otherwise.

In a mixture of experts, a router sends each token to the experts with the highest scores. Where two
scores are nearly equal, rounding decides, and the token's later states differ by far more than
rounding. That is not a fault of either pass. So the self-check makes both passes decide alike, and
can keep a tight tolerance. The spot check, whose batch has already run, measures the effect.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from cd_lightning.llm.architecture import has_experts
from cd_lightning.llm.hooks import hook_inputs
from cd_lightning.llm.layout import LoadedLlm

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ByDtype = tuple[float, float, float, float]
"""A number for each of the `DTYPES`."""
# Rounding errors vary from pass to pass, so an error may be SLACK times the largest of a few. In 16
# bits there is less room between rounding and a fault.
MOST_TRIES = 6
SLACK = (10, 10, 4, 4)
ROWS_AT_ONCE = 1024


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
            with _OppositeTies(llm):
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


def _rounding_otherwise(first_layer: nn.Module, seed: int) -> RemovableHandle:
    """Moves some of the first layer's input by its last bit, so that all later sums round anew."""
    generator = torch.Generator().manual_seed(seed)

    def nudged(inputs: Any) -> Any:
        values, *others = inputs
        if not (isinstance(values, Tensor) and values.is_floating_point()):
            return inputs
        signs = torch.randint(-1, 2, values.shape, generator=generator, device="cpu").to(values)
        step = values * signs * torch.finfo(values.dtype).eps / 2
        return values + step, *others

    return hook_inputs(first_layer, nudged)


class _Rerouting(TorchFunctionMode, ABC):
    """Intercepts the `topk` of routers, and lets a subclass choose the experts.

    Two scores of a token are tied if they differ by at most the self-check's tolerance,
    relative to its largest absolute score.
    """

    def __init__(self, llm: LoadedLlm) -> None:
        super().__init__()
        self._tolerance = OF_SAMPLE.allowed[DTYPES.index(llm.tower.dtype)]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _is_routing(func, args, result):
            return result
        scores = args[0]
        indices = self._experts(scores, result.indices)
        return type(result)((scores.gather(-1, indices), indices))

    @abstractmethod
    def _experts(self, scores: Tensor, indices: Tensor) -> Tensor:
        """The experts to take in place of `indices`: [..., chosen]. scores: [..., all experts]."""


class NearTies(_Rerouting):
    """Breaks the near ties of a model's routers as a recorded pass did."""

    def __init__(self, llm: LoadedLlm) -> None:
        super().__init__(llm)
        self._layers = llm.layers
        # For each router, the scores and the chosen experts of each recorded call.
        self._recorded: defaultdict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._is_recording = True
        self._layer = 0
        self._calls_in_layer = 0

    @contextmanager
    def watching(self, records: bool) -> Iterator[None]:
        """A context for forward passes. One that `records` decides the ties for later ones."""
        self._is_recording = records
        with ExitStack() as hooks, self:
            for number, layer in enumerate(self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, number)))
            yield

    def _enter(self, layer: int, *_: object) -> None:
        self._layer = layer
        self._calls_in_layer = 0

    def _experts(self, scores: Tensor, indices: Tensor) -> Tensor:
        self._calls_in_layer += 1
        router = self._layer, self._calls_in_layer, scores.shape[-1], indices.shape[-1]
        recorded = self._recorded[router]
        rows = scores.reshape(-1, scores.shape[-1]).float().nan_to_num(0, 0, 0)
        experts = indices.reshape(len(rows), -1)
        if recorded:
            experts = self._break_ties(rows, experts, recorded)
        if self._is_recording:
            recorded.append((rows.clone(), experts.clone()))
        return experts.reshape_as(indices)

    def _break_ties(
        self, scores: Tensor, experts: Tensor, recorded: list[tuple[Tensor, Tensor]]
    ) -> Tensor:
        """Replaces each token's chosen experts with the recorded ones, where the two are tied.

        scores: [tokens, all experts]; experts and the result: [tokens, chosen experts].
        A token is matched to the recorded token whose scores are nearest.
        """
        recorded_scores, recorded_experts = map(torch.cat, zip(*recorded, strict=True))
        nearest = torch.cat(
            [torch.cdist(rows, recorded_scores).argmin(1) for rows in scores.split(ROWS_AT_ONCE)]
        )
        earlier_experts = recorded_experts[nearest]
        margin = self._tolerance * scores.abs().amax(1)
        lowest_chosen = scores.gather(1, experts).amin(1)
        lowest_earlier = scores.gather(1, earlier_experts).amin(1)
        is_tied = lowest_chosen - lowest_earlier <= margin
        if self._is_recording:
            # Most tokens have no true match yet, but a repeated prefix must be routed as before.
            is_tied &= (scores - recorded_scores[nearest]).abs().amax(1) <= margin
        return earlier_experts.where(is_tied[:, None], experts)


class _OppositeTies(_Rerouting):
    """Makes a router take the best expert left out wherever it ties with the last chosen."""

    def _experts(self, scores: Tensor, indices: Tensor) -> Tensor:
        ranked = scores.float().topk(indices.shape[-1] + 1)
        margin = self._tolerance * scores.float().nan_to_num(0, 0, 0).abs().amax(-1)
        is_tied = ranked.values[..., -2] - ranked.values[..., -1] <= margin
        experts = ranked.indices[..., :-1].clone()
        experts[..., -1] = ranked.indices[..., -1].where(is_tied, experts[..., -1])
        return experts


def _is_routing(func: Callable[..., Any], args: Any, result: Any) -> bool:
    """Whether a call is a `topk` along the last dimension, which leaves something out."""
    if func not in (torch.topk, Tensor.topk) or not args:
        return False
    given = args[0].shape
    chosen = result.indices.shape
    return bool(given[:-1] == chosen[:-1] and given != chosen)
