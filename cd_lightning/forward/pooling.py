"""Pools the per-token values of a batch into the states that its requests read."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from cd_lightning.base.devices import to_device, to_host
from cd_lightning.forward.requests import Request

Places = dict[Request, Sequence[int]]
"""For each request, the indices of the batch's tokens whose values it pools."""


class Pool:
    """Collects, layer by layer, the states of a batch's requests that share a site and pooling."""

    def __init__(self, places: Places, pooling: str, device: torch.device) -> None:
        self._requests = list(places)
        self._pooling = pooling
        self._layers: list[Tensor] = []
        indices = torch.tensor(list(chain(*places.values())))
        starts = torch.tensor([0, *map(len, places.values())]).cumsum(0)[:-1]
        self._indices = to_device(indices, device)
        self._starts = to_device(starts, device)

    def add_layer(self, values: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        """Pools the next layer's values, [tokens, width], into one state per request."""
        indices = self._indices.to(values.device)
        starts = self._starts.to(values.device)
        if self._pooling in ("last", "first"):
            pooled = values[indices]
        else:
            pooled = embedding_bag(indices, values.float(), starts, mode=self._pooling)
        self._layers.append(pooled.to(device, dtype))

    def states(self) -> tuple[dict[Request, Tensor], Callable[[], None]]:
        """Starts to copy each request's states, [layers, width], to the CPU.

        Call the returned function to wait for the copy, before reading them.
        """
        states, wait = to_host(torch.stack(self._layers, dim=1))
        return dict(zip(self._requests, states, strict=True)), wait


def pools_by_site(places: Places, device: torch.device) -> dict[str, list[Pool]]:
    groups: defaultdict[tuple[str, str], Places] = defaultdict(dict)
    for request, indices in places.items():
        groups[request.read.site, request.read.pooling][request] = indices
    pools = defaultdict(list)
    for (site, pooling), group in groups.items():
        pools[site].append(Pool(group, pooling, device))
    return pools
