"""Edited prompts as forks of the plain ones, so that nothing before an edit is computed again.

One plain pass keeps every layer's keys, values and output. A fork then starts at its edit's layer
and first token, and attends to the plain keys before that token and to its own from there on.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.base.devices import to_device
from cd_lightning.forward.pooling import Places
from cd_lightning.forward.requests import Edit, Request
from cd_lightning.forward.tree import PrefixTree, build_tree, is_ancestor
from cd_lightning.forward.tree_attention import TreeBatch, additive_mask, block_size
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.hooks import replaced_forward
from cd_lightning.llm.prompts import TokenIds


def can_fork(request: Request) -> bool:
    """Whether it has at most one edit, of the residual stream, and reads one token at the head."""
    _, read, edits = request
    is_simple = len(edits) <= 1 and all(edit.site == "residual" for edit in edits)
    return is_simple and read.site == HEAD and read.pooling == "last"


def up_to_read(request: Request) -> TokenIds:
    return request.ids[: request.read.tokens(len(request.ids))[-1] + 1]


def is_forked(request: Request) -> bool:
    return any(edit.positions[0] < len(up_to_read(request)) for edit in request.edits)


class Trunk(TreeBatch):
    """The plain pass over a whole tree, and what its forks need of it.

    Attributes:
        outputs: Each layer's, as it returned them.
    """

    def __init__(
        self, prompts: Sequence[TokenIds], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.tree: PrefixTree = build_tree(prompts)
        super().__init__(self.tree, 0, len(self.tree), None, device, dtype)
        self.device, self.dtype = device, dtype
        self.kept: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self.outputs: list[Any] = []
        self._turns: Counter[nn.Module] = Counter()
        lasts = self.tree.last_nodes
        on_path = is_ancestor(lasts, self.nodes, self.tree.ends)
        self.paths = {
            p: row.nonzero()[:, 0].tolist()
            for p, row in zip(self.tree.prompts, on_path, strict=True)
        }

    def attend(
        self,
        attention: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        self._turns[module] += 1
        self.kept[module, self._turns[module]] = key, value
        return super().attend(attention, module, query, key, value)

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
        self._turns: Counter[nn.Module] = Counter()
        # A fork is an edit from some node on, so the answers that follow a prompt share theirs.
        forks: dict[tuple[Edit, int], dict[int, bool]] = {}
        reads = []
        for request in requests:
            (edit,), path = request.edits, trunk.paths[up_to_read(request)]
            edited, first = set(edit.positions), edit.positions[0]
            fork = forks.setdefault((edit, path[first]), {})
            fork.update((path[at], at in edited) for at in range(first, len(path)))
            reads.append(((edit, path[first]), path[-1]))
        tokens = [(name, node) for name, fork in forks.items() for node in sorted(fork)]
        at, numbers = (
            {token: n for n, token in enumerate(tokens)},
            {k: n for n, k in enumerate(forks)},
        )
        self.places: Places = {each: [at[read]] for each, read in zip(requests, reads, strict=True)}
        self.nodes = torch.tensor([node for _, node in tokens])
        self._forks = torch.tensor([numbers[name] for name, _ in tokens])
        self._roots = torch.tensor([name[1] for name, _ in tokens])
        is_edited = torch.tensor([forks[name][node] for name, node in tokens])
        vectors = torch.stack([edit.vector for edit, _ in forks])
        self._added = vectors[self._forks] * is_edited[:, None]
        queries = torch.arange(len(tokens)).split(block_size(trunk.device))
        self._blocks = list(map(self._block, queries))

    def _block(self, queries: Tensor) -> tuple[slice, Tensor, Tensor, Tensor]:
        """Some queries, the trunk's keys and the forks' own that they see, and their mask."""
        trunk, roots = self._trunk, self._roots[queries]
        ends = trunk.tree.ends
        before = is_ancestor(roots, trunk.nodes, ends) & (trunk.nodes != roots[:, None])
        own = is_ancestor(self.nodes[queries], self.nodes, ends[self.nodes])
        own &= self._forks[queries, None] == self._forks
        keys = [seen.any(0).nonzero()[:, 0] for seen in (before, own)]
        seen = to_device(torch.cat([before[:, keys[0]], own[:, keys[1]]], dim=1), trunk.device)
        part = slice(int(queries[0]), int(queries[-1]) + 1)
        plain, edited = (to_device(each, trunk.device) for each in keys)
        return part, plain, edited, additive_mask(seen, trunk.dtype)

    def attend(
        self,
        attention: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        self._turns[module] += 1
        pairs = list(zip(self._trunk.kept[module, self._turns[module]], (key, value), strict=True))
        outputs = []
        for queries, plain, edited, mask in self._blocks:
            plain, edited = plain.to(key.device), edited.to(key.device)
            seen = (
                torch.cat([a.index_select(2, plain), b.index_select(2, edited)], 2)
                for a, b in pairs
            )
            outputs.append(attention(query[:, :, queries], *seen, mask.to(key.device)))
        return torch.cat(outputs, dim=1)

    @contextmanager
    def resuming(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """The layers up to the edit's do nothing but give its edited output."""
        output = self._trunk.outputs[self._layer]
        plain = output if isinstance(output, Tensor) else output[0]
        edited = plain[:, self.nodes] + self._added.to(plain)
        given = edited if isinstance(output, Tensor) else (edited, *[None] * len(output[1:]))
        with ExitStack() as skipped:
            for layer in layers[: self._layer + 1]:
                skipped.enter_context(replaced_forward(layer, lambda *_, **__: given))
            yield
