"""From the values of a batch's tokens to the states that its requests read."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from cd_lightning.base.devices import to_device, to_host
from cd_lightning.forward.requests import Request

Places = dict[Request, Sequence[int]]
"""For each request, where the values that it pools lie among a batch's."""


class Pool:
    """Pools the values of a batch's requests that have one site and one pooling, layer by layer."""

    def __init__(self, places: Places, pooling: str, device: torch.device) -> None:
        self._requests, self._pooling, self._layers = list(places), pooling, list[Tensor]()
        self._places = to_device(torch.tensor(list(chain(*places.values()))), device)
        self._starts = to_device(
            torch.tensor([0, *map(len, places.values())]).cumsum(0)[:-1], device
        )

    def add_layer(self, values: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        places, starts = self._places.to(values.device), self._starts.to(values.device)
        if self._pooling in ("last", "first"):
            pooled = values[places]
        else:
            pooled = embedding_bag(places, values.float(), starts, mode=self._pooling)
        self._layers.append(pooled.to(device, dtype))

    def states(self) -> tuple[dict[Request, Tensor], Callable[[], None]]:
        """They are on their way to the CPU, and the function waits for them."""
        states, wait = to_host(torch.stack(self._layers, dim=1))
        return dict(zip(self._requests, states, strict=True)), wait


def pools_by_site(places: Places, device: torch.device) -> dict[str, list[Pool]]:
    alike: defaultdict[tuple[str, str], Places] = defaultdict(dict)
    for request, own in places.items():
        alike[request.read.site, request.read.pooling][request] = own
    pools = defaultdict(list)
    for (site, pooling), own_places in alike.items():
        pools[site].append(Pool(own_places, pooling, device))
    return pools
