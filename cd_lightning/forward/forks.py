"""Edited prompts as forks of the plain ones, so that nothing before an edit is computed again.

One plain pass keeps every layer's keys, values and output. A fork then starts at its edit's layer
and first token, and attends to the plain keys before that token and to its own from there on.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.base.devices import to_device
from cd_lightning.forward.blocks import Blocks, Keys
from cd_lightning.forward.pooling import Places
from cd_lightning.forward.requests import Edit, Request
from cd_lightning.forward.tree import PrefixTree, build_tree, is_ancestor
from cd_lightning.forward.tree_batch import TreeBatch
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.hooks import first_tensor, replaced_forward
from cd_lightning.llm.token_ids import TokenIds


def can_fork(request: Request) -> bool:
    """Whether it has at most one edit, of the residual stream, and reads one token at the head."""
    _, read, edits = request
    is_simple = len(edits) <= 1 and all(edit.site == "residual" for edit in edits)
    return is_simple and read.site == HEAD and read.pooling == "last"


def up_to_read(request: Request) -> TokenIds:
    return request.ids[: request.last_read + 1]


def is_forked(request: Request) -> bool:
    return any(edit.positions[0] < len(up_to_read(request)) for edit in request.edits)


class Trunk(TreeBatch):
    """The plain pass over a whole tree, and what its forks need of it.

    Attributes:
        kept: The keys and values of each call of attention.
        outputs: Each layer's, as it returned them.
    """

    def __init__(self, prompts: Sequence[TokenIds], device: torch.device) -> None:
        self.tree: PrefixTree = build_tree(prompts)
        super().__init__(self.tree, 0, len(self.tree), None, device)
        self.kept: dict[Hashable, Tensor] = {}
        self.outputs: list[Any] = []
        lasts = self.tree.last_nodes
        on_path = is_ancestor(lasts, self.nodes, self.tree.ends)
        self.paths = {
            p: row.nonzero()[:, 0].tolist()
            for p, row in zip(self.tree.prompts, on_path, strict=True)
        }

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        self.kept[name] = values
        return values

    @contextmanager
    def recording(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        def keep(_: nn.Module, __: Any, output: Any) -> None:
            is_bare = isinstance(output, Tensor)
            self.outputs.append(output.clone() if is_bare else (output[0].clone(), *output[1:]))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(keep))
            yield


class Forks:
    """Requests with an edit at one layer, whose edited tokens go through the LLM as one row.

    Attributes:
        nodes: For each of those tokens, its node in the trunk.
        places: Where each request reads.
    """

    def __init__(self, trunk: Trunk, requests: Sequence[Request]) -> None:
        self._trunk, self._layer = trunk, requests[0].edits[0].layer
        # A fork is an edit from some node on, so the answers that follow a prompt share theirs.
        forks: dict[tuple[Edit, int], dict[int, bool]] = {}
        reads = []
        for request in requests:
            (edit,) = request.edits
            path = trunk.paths[up_to_read(request)]
            edited = set(edit.positions)
            first = edit.positions[0]
            fork = forks.setdefault((edit, path[first]), {})
            fork.update((path[at], at in edited) for at in range(first, len(path)))
            reads.append(((edit, path[first]), path[-1]))
        # By their roots, so that the forks that see a key of the trunk follow each other.
        forks = dict(sorted(forks.items(), key=lambda fork: fork[0][1]))
        tokens = [(name, node) for name, fork in forks.items() for node in sorted(fork)]
        at = {token: n for n, token in enumerate(tokens)}
        numbers = {k: n for n, k in enumerate(forks)}
        self.places: Places = {each: [at[read]] for each, read in zip(requests, reads, strict=True)}
        self.nodes = torch.tensor([node for _, node in tokens])
        owners = torch.tensor([numbers[name] for name, _ in tokens])
        is_edited = torch.tensor([forks[name][node] for name, node in tokens])
        vectors = torch.stack([edit.vector for edit, _ in forks])
        self._added = vectors[owners] * is_edited[:, None]
        roots = torch.tensor([root for (_, root), _ in tokens])
        self.blocks = Blocks(self._keys(owners, roots), trunk.tree.depths[self.nodes])

    def _keys(self, owners: Tensor, roots: Tensor) -> Keys:
        """The trunk's, seen by the forks that start below them, and then the forks' own."""
        tree = self._trunk.tree
        apart = owners * len(self._trunk.tree)
        firsts = torch.searchsorted(roots, self._trunk.nodes, right=True), torch.arange(len(roots))
        stops = (
            torch.searchsorted(roots, tree.ends),
            torch.searchsorted(apart + self.nodes, apart + tree.ends[self.nodes]),
        )
        return Keys(*map(torch.cat, (firsts, stops, (tree.depths, tree.depths[self.nodes]))))

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        return torch.cat([self._trunk.kept[name], values])

    @contextmanager
    def resuming(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """The layers up to the edit's do nothing but give its edited output."""
        output = self._trunk.outputs[self._layer]
        plain = first_tensor(output)
        nodes, added = (
            to_device(e, plain.device) for e in (self.nodes, self._added.to(plain.dtype))
        )
        edited = plain[:, nodes] + added
        given = edited if isinstance(output, Tensor) else (edited, *[None] * len(output[1:]))
        with ExitStack() as skipped:
            for layer in layers[: self._layer + 1]:
                skipped.enter_context(replaced_forward(layer, lambda *_, **__: given))
            yield
