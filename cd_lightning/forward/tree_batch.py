"""A range of a prefix tree's nodes that goes through the LLM as one row."""

from collections.abc import Collection, Hashable, Sequence

import torch
from torch import Tensor

from cd_lightning.base.devices import to_device
from cd_lightning.forward.blocks import Blocks, Keys
from cd_lightning.forward.tree import PrefixTree


class TreeBatch:
    """One batch: the nodes `start` to `stop` of a prefix tree.

    It inherits its ancestors' keys and values from the `previous` batch. At the `pooled_sites` it
    inherits the site's values too, since a read of several tokens may include those ancestors.

    Attributes:
        nodes: The inherited ancestors, and then the batch's own nodes.
    """

    def __init__(
        self,
        tree: PrefixTree,
        start: int,
        stop: int,
        previous: "TreeBatch | None",
        device: torch.device,
        pooled_sites: Collection[str] = (),
    ) -> None:
        self._pooled_sites = pooled_sites
        self._start = start
        self.nodes: Tensor = torch.arange(start, stop)
        self._inherited: dict[Hashable, Tensor] = {}
        if previous is not None:
            self.nodes = torch.cat([previous._open_nodes, self.nodes])
            self._inherited = previous._for_next_batch
        self._ends = tree.ends[self.nodes]
        # A node is open if it has descendants in a later batch.
        open_indices = (self._ends > stop).nonzero()[:, 0]
        self._open_nodes: Tensor = self.nodes[open_indices]
        self._open_indices = to_device(open_indices, device)
        self._for_next_batch: dict[Hashable, Tensor] = {}
        keys = Keys(self.nodes - start, self._ends - start, tree.depths[self.nodes])
        self.blocks = Blocks(keys, tree.depths[start:stop])

    def places(self, last_node: int, site: str, positions: Sequence[int]) -> Sequence[int]:
        """The rows of `readable` that hold `positions` of the prompt that ends in `last_node`."""
        if site not in self._pooled_sites:
            return [last_node - self._start]
        path = ((self.nodes <= last_node) & (last_node < self._ends)).nonzero()[:, 0]
        return path[list(positions)].tolist()

    def readable(self, site: str, layer: int, values: Tensor) -> Tensor:
        """The values that reads pool from: `values`, [own nodes, width], after inherited ones."""
        return self.with_earlier((site, layer), values) if site in self._pooled_sites else values

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        """Prepends the ancestors' values, and keeps the ones that the next batch will need.

        values: [own nodes, ...] -> [nodes, ...].
        """
        if len(self.nodes) > len(values):
            values = torch.cat([self._inherited.pop(name), values])
        self._for_next_batch[name] = values.index_select(0, self._open_indices.to(values.device))
        return values
