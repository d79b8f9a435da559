"""Prompts merged into a prefix tree, whose nodes are listed depth first.

In that order a node's descendants follow it in one run, up to its `end`. So any stretch of nodes
sees only itself and the ancestors of its first node, and those are all that a batch must inherit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cd_lightning.llm.token_ids import TokenIds, shared_length


@dataclass(frozen=True)
class PrefixTree:
    """Distinct prompts as a tree.

    tokens, depths, ends: [nodes]. `last_nodes[i]` is the last token of `prompts[i]`.
    """

    prompts: list[TokenIds]
    tokens: Tensor
    depths: Tensor
    ends: Tensor
    last_nodes: Tensor

    def __len__(self) -> int:
        return len(self.tokens)

    def paths(self) -> Iterator[list[int]]:
        """Each prompt's nodes by position. It is one list, which is changed for the next prompt."""
        path: list[int] = []
        first = 0
        for prompt, last in zip(self.prompts, self.last_nodes.tolist(), strict=True):
            own = range(first, last + 1)
            path[len(prompt) - len(own) :] = own
            first = last + 1
            yield path


def is_ancestor(nodes: Tensor, candidates: Tensor, their_ends: Tensor) -> Tensor:
    """[nodes, candidates]: whether the candidate is that node or one of its ancestors."""
    return (candidates <= nodes[:, None]) & (nodes[:, None] < their_ends)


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
