"""Makes two passes of a mixture of experts break their routers' near ties in the same way.

A router sends each token to the experts with the highest scores. Where two scores are nearly equal,
rounding decides, and the token's later states differ by far more than rounding. That is not a fault
of either pass. So the self-check removes this effect, and can keep a tight tolerance.
The spot check, whose batch has already run, measures the effect instead.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ROWS_AT_ONCE = 1024


class _Rerouting(TorchFunctionMode, ABC):
    """Intercepts the `topk` of routers, and lets a subclass choose the experts.

    Two scores of a token are tied if they differ by at most `tolerance` times its largest
    absolute score.
    """

    def __init__(self, tolerance: float) -> None:
        super().__init__()
        self._tolerance = tolerance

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
    """Breaks the near ties of the routers in the given layers as a recorded pass did."""

    def __init__(self, layers: Sequence[nn.Module], tolerance: float) -> None:
        super().__init__(tolerance)
        self._layers = layers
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


class OppositeTies(_Rerouting):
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
