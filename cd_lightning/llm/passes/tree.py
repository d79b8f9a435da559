"""Prompts merged into a prefix tree, whose nodes are listed depth first.

In that order a node's descendants follow it without a gap, up to its `end`. So a range of nodes
attends only to itself and to the ancestors of its first node. Those ancestors are all that a batch
must inherit from the batch before.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cd_lightning.base.devices import to_device
from cd_lightning.llm.passes.attention import Blocks, Keys
from cd_lightning.llm.token_ids import TokenIds, shared_length


@dataclass(frozen=True)
class PrefixTree:
    """Distinct prompts as a tree with one node per token.

    Attributes:
        tokens: [nodes], each node's token.
        depths: [nodes], each node's position in its prompts.
        ends: [nodes], the index just past each node's last descendant.
        last_nodes: The node of each prompt's last token.
        longest: The most tokens of a prompt.
    """

    prompts: list[TokenIds]
    tokens: Tensor
    depths: Tensor
    ends: Tensor
    last_nodes: list[int]
    longest: int

    def __len__(self) -> int:
        return len(self.tokens)

    def paths(self) -> Iterator[list[int]]:
        """Yields each prompt's nodes, by position. The same list is reused for every prompt."""
        path: list[int] = []
        first = 0
        for prompt, last in zip(self.prompts, self.last_nodes, strict=True):
            new_nodes = range(first, last + 1)
            path[len(prompt) - len(new_nodes) :] = new_nodes
            first = last + 1
            yield path


def build_tree(prompts: Sequence[TokenIds]) -> PrefixTree:
    ordered = sorted(set(prompts))
    tokens: list[int] = []
    depths: list[int] = []
    last_nodes = []
    ends = np.empty(sum(map(len, ordered)), dtype=np.int64)
    path: list[int] = []
    previous: TokenIds = ()
    for prompt in ordered:
        shared = shared_length(previous, prompt)
        ends[path[shared:]] = len(tokens)
        path[shared:] = range(len(tokens), len(tokens) + len(prompt) - shared)
        tokens += prompt[shared:]
        depths += range(shared, len(prompt))
        last_nodes.append(path[-1])
        previous = prompt
    ends[path] = len(tokens)
    return PrefixTree(
        ordered,
        torch.tensor(tokens),
        torch.tensor(depths),
        torch.from_numpy(ends[: len(tokens)]),
        last_nodes,
        max(map(len, ordered), default=0),
    )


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

    def readable(self, site: str, name: Hashable, values: Tensor) -> Tensor:
        """The values that reads pool from: `values`, [own nodes, width], after inherited ones.

        `name` tells a site's layers and projections apart.
        """
        return self.with_earlier((site, name), values) if site in self._pooled_sites else values

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        """Prepends the ancestors' values, and keeps the ones that the next batch will need.

        values: [own nodes, ...] -> [nodes, ...].
        """
        if len(self.nodes) > len(values):
            values = torch.cat([self._inherited.pop(name), values])
        self._for_next_batch[name] = values.index_select(0, self._open_indices.to(values.device))
        return values
