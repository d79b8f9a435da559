"""Prompts merged into a prefix tree, whose nodes are listed depth first.

In that order a node's descendants follow it without a gap, up to its `end`. So a range of nodes
attends only to itself and to the ancestors of its first node. Those ancestors are all that a batch
must inherit from the batch before.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cd_lightning.llm.token_ids import TokenIds, shared_length


@dataclass(frozen=True)
class PrefixTree:
    """Distinct prompts as a tree with one node per token.

    Attributes:
        tokens: [nodes], each node's token.
        depths: [nodes], each node's position in its prompts.
        ends: [nodes], the index just past each node's last descendant.
        last_nodes: [prompts], the node of each prompt's last token.
    """

    prompts: list[TokenIds]
    tokens: Tensor
    depths: Tensor
    ends: Tensor
    last_nodes: Tensor

    def __len__(self) -> int:
        return len(self.tokens)

    def paths(self) -> Iterator[list[int]]:
        """Yields each prompt's nodes, by position. The same list is reused for every prompt."""
        path: list[int] = []
        first = 0
        for prompt, last in zip(self.prompts, self.last_nodes.tolist(), strict=True):
            new_nodes = range(first, last + 1)
            path[len(prompt) - len(new_nodes) :] = new_nodes
            first = last + 1
            yield path


def is_ancestor(nodes: Tensor, candidates: Tensor, candidate_ends: Tensor) -> Tensor:
    """Whether each candidate is a node itself or one of its ancestors: [nodes, candidates].

    nodes: [nodes]; candidates, candidate_ends: [candidates].
    """
    return (candidates <= nodes[:, None]) & (nodes[:, None] < candidate_ends)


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
        torch.tensor(last_nodes),
    )
