"""Has two passes of a mixture of experts settle their routers' near ties alike.

A router sends each token to the experts with the highest scores. Where two scores are nearly equal,
rounding decides, and the token's later states differ by far more than rounding. That is no fault of
a pass, so the self-check takes it out, and keeps its tolerance for what is one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ROWS_AT_ONCE = 1024


class NearTies(TorchFunctionMode):
    """Watches `topk` in these layers. Scores within `tolerance` of the largest's size are tied."""

    def __init__(self, layers: Sequence[nn.Module], tolerance: float) -> None:
        super().__init__()
        self._layers, self._tolerance = layers, tolerance
        self._seen: defaultdict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._layer, self._turn, self._records = 0, 0, True

    @contextmanager
    def watching(self, records: bool) -> Iterator[None]:
        """The pass that `records` decides the ties, and the others follow it."""
        self._records = records
        with ExitStack() as hooks, self:
            for number, layer in enumerate(self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, number)))
            yield

    def _enter(self, layer: int, *_: object) -> None:
        self._layer, self._turn = layer, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not args:
            return result
        scores, picked = args[0], result.indices
        if scores.shape[:-1] != picked.shape[:-1] or scores.shape == picked.shape:
            return result  # It chose along another dimension, or left nothing out.
        self._turn += 1
        seen = self._seen[self._layer, self._turn, scores.shape[-1], picked.shape[-1]]
        rows = scores.reshape(-1, scores.shape[-1]).float().nan_to_num(0, 0, 0)
        own = picked.reshape(len(rows), -1)
        if seen:
            own = self._settled(rows, own, *map(torch.cat, zip(*seen, strict=True)))
        if self._records:
            seen.append((rows.clone(), own.clone()))
        picked = own.reshape_as(picked)
        return type(result)((scores.gather(-1, picked), picked))

    def _settled(self, scores: Tensor, picked: Tensor, known: Tensor, theirs: Tensor) -> Tensor:
        """The recorded choices where they are tied with these. A token is known by its scores."""
        twins = torch.cat([torch.cdist(s, known).argmin(1) for s in scores.split(ROWS_AT_ONCE)])
        theirs, margin = theirs[twins], self._tolerance * scores.abs().amax(1)
        is_tied = scores.gather(1, picked).amin(1) - scores.gather(1, theirs).amin(1) <= margin
        if self._records:  # Most of its tokens are new, but a shared prefix must be routed one way.
            is_tied &= (scores - known[twins]).abs().amax(1) <= margin
        return theirs.where(is_tied[:, None], picked)
