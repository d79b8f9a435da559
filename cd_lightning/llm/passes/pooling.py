"""Reads and edits of a batch's values, for all of its requests at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from cd_lightning.base.devices import to_device, to_host
from cd_lightning.llm.requests import Edit, Projection, Request

Places = dict[Request, Sequence[int]]
"""For each request, the indices of the batch's tokens whose values it pools."""
_Channels = tuple[int | None, int | None] | None  # The ends of those replaced, or None to add.


class Pool:
    """Collects, layer by layer, the states of a batch's requests that share a site and pooling."""

    def __init__(self, places: Places, pooling: str, device: torch.device) -> None:
        self._requests = list(places)
        self._pooling = pooling
        self._lengths = list(map(len, places.values()))
        self._layers: list[Tensor] = []
        indices = torch.tensor(list(chain(*places.values())))
        starts = torch.tensor([0, *self._lengths]).cumsum(0)[:-1]
        self._indices = to_device(indices, device)
        self._starts = to_device(starts, device)

    def add_layer(self, values: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        """Pools the next layer's values, [tokens, width], into one state per request."""
        indices = self._indices.to(values.device)
        starts = self._starts.to(values.device)
        if self._pooling in ("last", "first", "each"):
            pooled = values[indices]
        else:
            pooled = embedding_bag(indices, values.float(), starts, mode=self._pooling)
        self._layers.append(pooled.to(device, dtype))

    def states(self, on_device: bool) -> tuple[dict[Request, Tensor], Callable[[], None]]:
        """Starts to copy each request's states, [layers, width], to the CPU, unless `on_device`.

        Call the returned function to wait for the copy, before reading them.
        """
        states = torch.stack(self._layers, dim=1)
        states, wait = (states, lambda: None) if on_device else to_host(states)
        by_request: Iterable[Tensor] = states
        if self._pooling == "each":
            by_request = states[..., 0].T.split(self._lengths, dim=1)
        return dict(zip(self._requests, by_request, strict=True)), wait


def pools_by_source(
    places: Places, device: torch.device
) -> dict[tuple[str, Projection | None], list[Pool]]:
    """The pools of a batch, by the site that they read and its projection."""
    groups: defaultdict[tuple[str, Projection | None, str], Places] = defaultdict(dict)
    for request, indices in places.items():
        read = request.read
        groups[read.site, read.projection, read.pooling][request] = indices
    pools = defaultdict(list)
    for (site, projection, pooling), group in groups.items():
        pools[site, projection].append(Pool(group, pooling, device))
    return pools


class Changes:
    """The edits that some tokens of a batch get at one site and layer."""

    def __init__(self) -> None:
        self._tokens: defaultdict[_Channels, list[int]] = defaultdict(list)
        self._vectors: defaultdict[_Channels, list[Tensor]] = defaultdict(list)
        self._on_device: dict[tuple[_Channels, torch.device], tuple[Tensor, Tensor]] = {}

    def add(self, tokens: Iterable[int], edit: Edit, position: int) -> None:
        """Gives the batch's `tokens` what `edit` does at one `position` of its prompt."""
        channels = None if edit.replaces is None else (edit.replaces.start, edit.replaces.stop)
        vector = edit.vector_at(position)
        for token in tokens:
            self._tokens[channels].append(token)
            self._vectors[channels].append(vector)

    def applied_to(self, values: Tensor, turn: int = 0) -> Tensor:
        """A changed copy of the values: [tokens, width]. The edits have equally many turns."""
        values = values.clone()
        device = values.device  # Under a device map, each layer has its own.
        for channels, tokens in self._tokens.items():
            if (channels, device) not in self._on_device:
                vectors = torch.stack(self._vectors[channels]).to(values.dtype)
                by_turn = to_device(vectors.view(len(tokens), -1, vectors.shape[-1]), device)
                self._on_device[channels, device] = to_device(torch.tensor(tokens), device), by_turn
            indices, by_turn = self._on_device[channels, device]
            if channels is None:
                values.index_put_((indices,), by_turn[:, turn], accumulate=True)
            else:
                values[:, slice(*channels)].index_copy_(0, indices, by_turn[:, turn])
        return values
