"""A stretch of a prefix tree that goes through the LLM as one row."""

from collections.abc import Collection, Hashable, Sequence

import torch
from torch import Tensor

from cd_lightning.base.devices import to_device
from cd_lightning.forward.blocks import Blocks, Keys
from cd_lightning.forward.tree import PrefixTree


class TreeBatch:
    """The nodes `start` to `stop` of a tree.

    `nodes` are the ancestors inherited from the batch before, and then the batch's own. At the
    `pooled` sites, reads may reach back to those ancestors.
    """

    def __init__(
        self,
        tree: PrefixTree,
        start: int,
        stop: int,
        before: "TreeBatch | None",
        device: torch.device,
        pooled: Collection[str] = (),
    ) -> None:
        self._pooled, self._start = pooled, start
        own = torch.arange(start, stop)
        self.nodes: Tensor = own if before is None else torch.cat([before._open_nodes, own])
        self._ends = tree.ends[self.nodes]
        still_open = (self._ends > stop).nonzero()[:, 0]
        self._open_nodes: Tensor = self.nodes[still_open]
        self._open = to_device(still_open, device)
        self._inherited: dict[Hashable, Tensor] = {} if before is None else before._for_next_batch
        self._for_next_batch: dict[Hashable, Tensor] = {}
        keys = Keys(self.nodes - start, self._ends - start, tree.depths[self.nodes])
        self.blocks = Blocks(keys, tree.depths[start:stop])

    def places(self, last_node: int, site: str, positions: Sequence[int]) -> Sequence[int]:
        """Where some positions of the prompt that ends in `last_node` lie in `readable`."""
        if site not in self._pooled:
            return [last_node - self._start]
        path = ((self.nodes <= last_node) & (last_node < self._ends)).nonzero()[:, 0]
        return path[list(positions)].tolist()

    def readable(self, site: str, layer: int, values: Tensor) -> Tensor:
        """The values of the batch's own nodes, at a pooled site after its ancestors'."""
        return self.with_earlier((site, layer), values) if site in self._pooled else values

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        """[own nodes, ...] -> [nodes, ...]. Keeps what the next batch will need."""
        if len(self.nodes) > len(values):
            values = torch.cat([self._inherited.pop(name), values])
        self._for_next_batch[name] = values.index_select(0, self._open.to(values.device))
        return values
