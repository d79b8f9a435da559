"""Runs edited prompts as forks of the unedited ones, so that nothing before an edit is repeated.

One unedited pass, the trunk, keeps every layer's keys, values and output. A fork then starts at its
edit's layer and first token. It attends to the trunk's keys before that token, and to its own keys
from there on. An edit that is made at each layer in turn has the same tokens and keys in all of
them, so its forks are laid out once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cd_lightning.base.devices import to_device
from cd_lightning.llm.architecture import ATTENTION_HEADS, HEAD, USUAL_SITES
from cd_lightning.llm.hooks import first_tensor, hook_inputs, replaced_forward
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.attention import Blocks, Keys
from cd_lightning.llm.passes.pooling import Changes, Places
from cd_lightning.llm.passes.tree import PrefixTree, TreeBatch, build_tree
from cd_lightning.llm.requests import Edit, Request
from cd_lightning.llm.token_ids import TokenIds


def can_fork(request: Request) -> bool:
    """Whether a request reads one token at the head, with at most one edit that can fork."""
    _, read, edits = request
    sites = (*USUAL_SITES, ATTENTION_HEADS)
    is_simple = len(edits) <= 1 and all(edit.site in sites for edit in edits)
    is_read = read.site == HEAD and read.pooling == "last"
    return is_simple and is_read and (request.turns == 1 or needs_fork(request))


def last_shared_layers(edit: Edit) -> range:
    """For each turn of an edit, the last layer that its fork need not compute, or -1."""
    first = edit.layer if edit.site == "residual" else edit.layer - 1
    return range(first, first + edit.turns)


def in_pieces(requests: Sequence[Request], forks: bool) -> dict[Request, list[Request]]:
    """Cuts up the requests that have several turns, into single ones unless they are for `forks`.

    Those are cut only where another's turns begin or end, so that pieces can share their passes.
    """
    requests = [each for each in requests if each.turns > 1]
    layers = {each.edits[0]: last_shared_layers(each.edits[0]) for each in requests}
    ends = {end for own in layers.values() for end in (own.start, own.stop)}
    parts = {}
    for edit, own in layers.items():
        cuts = [at for at in range(len(own) + 1) if own.start + at in ends or not forks]
        parts[edit] = [edit.part(start, stop) for start, stop in pairwise(cuts)]
    return {
        request: [request._replace(edits=(part,)) for part in parts[request.edits[0]]]
        for request in requests
    }


def up_to_read(request: Request) -> TokenIds:
    """A request's token ids, up to and including the last one that is read."""
    return request.ids[: request.last_read + 1]


def needs_fork(request: Request) -> bool:
    """Whether a request has an edit that can change its read, and so needs a fork of its own."""
    return any(edit.positions[0] < len(up_to_read(request)) for edit in request.edits)


class Trunk(TreeBatch):
    """The unedited pass over a whole prefix tree, which keeps what its forks will need.

    Attributes:
        keys_and_values: The keys and the values of each call of attention.
        outputs: Each layer's output, in the form in which the layer returned it.
        paths: Each prompt's nodes, by position.
    """

    def __init__(self, prompts: Sequence[TokenIds], device: torch.device) -> None:
        self.tree: PrefixTree = build_tree(prompts)
        super().__init__(self.tree, 0, len(self.tree), None, device)
        self.keys_and_values: dict[Hashable, Tensor] = {}
        self.outputs: list[Any] = []
        self.paths = dict(zip(self.tree.prompts, map(list, self.tree.paths()), strict=True))

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        self.keys_and_values[name] = values
        return values

    @contextmanager
    def recording(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """Keeps a copy of each layer's output in `outputs`, while the context lasts."""

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                self.outputs.append(output.clone())
            else:
                self.outputs.append((output[0].clone(), *output[1:]))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(keep))
            yield


class Forks:
    """A batch of requests that start after the same layers. Their tokens go in as one row.

    Only the tokens from an edit's first position on are computed.

    Attributes:
        nodes: [tokens], each token's node in the trunk.
        places: For each request, the index of the token that it reads.
    """

    def __init__(self, trunk: Trunk, requests: Sequence[Request]) -> None:
        self._trunk = trunk
        self._layers = last_shared_layers(requests[0].edits[0])
        forks, reads = _find_forks(trunk, requests)
        tokens = [(fork, node) for fork, nodes in forks.items() for node in sorted(nodes)]
        token_index = {token: index for index, token in enumerate(tokens)}
        self.places: Places = {request: [token_index[read]] for request, read in reads.items()}
        self.nodes = torch.tensor([node for _, node in tokens])

        fork_index = {fork: index for index, fork in enumerate(forks)}
        owners = torch.tensor([fork_index[fork] for fork, _ in tokens])
        self._changes: defaultdict[str, Changes] = defaultdict(Changes)
        for index, (fork, node) in enumerate(tokens):
            position = forks[fork][node]
            if position is not None:
                self._changes[fork.edit.site].add([index], fork.edit, position)
        roots = torch.tensor([fork.root for fork, _ in tokens])
        self.blocks = Blocks(self._keys(owners, roots), trunk.tree.depths[self.nodes])

    def _keys(self, owners: Tensor, roots: Tensor) -> Keys:
        """Which tokens see each key: first the trunk's keys, and then the forks' own.

        owners, roots: [tokens], the index of each token's fork, and that fork's first node.
        """
        tree = self._trunk.tree
        # A key of the trunk is seen by the forks that start at one of its descendants.
        trunk_firsts = torch.searchsorted(roots, self._trunk.nodes, right=True)
        trunk_stops = torch.searchsorted(roots, tree.ends)
        # A fork's key is seen by itself and by its descendants in the same fork. The offsets
        # give each fork a range of node numbers of its own.
        offsets = owners * len(tree)
        fork_firsts = torch.arange(len(roots))
        fork_stops = torch.searchsorted(offsets + self.nodes, offsets + tree.ends[self.nodes])
        return Keys(
            torch.cat([trunk_firsts, fork_firsts]),
            torch.cat([trunk_stops, fork_stops]),
            torch.cat([tree.depths, tree.depths[self.nodes]]),
        )

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        """Puts the trunk's keys or values before the forks'. All: [tokens, heads, head width]."""
        return torch.cat([self._trunk.keys_and_values[name], values])

    def passes(self, llm: LoadedLlm) -> list[AbstractContextManager[None]]:
        """A context for each turn's pass."""
        return [self._resuming(llm, turn, layer) for turn, layer in enumerate(self._layers)]

    @contextmanager
    def _resuming(self, llm: LoadedLlm, turn: int, last_shared: int) -> Iterator[None]:
        """Skips the layers that the forks share with the trunk, and applies their edits."""
        with ExitStack() as stack:
            if last_shared >= 0:
                output = self._edited_output(self._trunk.outputs[last_shared], turn)
                for layer in llm.layers[: last_shared + 1]:
                    stack.enter_context(replaced_forward(layer, lambda *_, **__: output))
            for site in self._changes.keys() - {"residual"}:
                module = llm.modules(site)[last_shared + 1]
                stack.enter_context(hook_inputs(module, partial(self._edited_inputs, site, turn)))
            yield

    def _edited_output(self, output: Any, turn: int) -> Any:
        """The forks' tokens as the last shared layer would return them, with their edits there."""
        (unedited,) = first_tensor(output)
        values = unedited[to_device(self.nodes, unedited.device)]
        if "residual" in self._changes:
            values = self._changes["residual"].applied_to(values, turn)
        if isinstance(output, Tensor):
            return values[None]
        return (values[None], *[None] * len(output[1:]))

    def _edited_inputs(self, site: str, turn: int, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        values = inputs[0]
        changed = self._changes[site].applied_to(values.reshape(-1, values.shape[-1]), turn)
        return (changed.view(values.shape), *inputs[1:])


class _Fork(NamedTuple):
    """An edit from the trunk's node `root` on. The answers that follow a prompt share one fork."""

    edit: Edit
    root: int


def _find_forks(
    trunk: Trunk, requests: Sequence[Request]
) -> tuple[dict[_Fork, dict[int, int | None]], dict[Request, tuple[_Fork, int]]]:
    """Groups requests into forks.

    Returns each fork's nodes, with their positions if they are edited, and the fork and the node
    that each request reads.
    """
    forks: dict[_Fork, dict[int, int | None]] = {}
    reads = {}
    for request in requests:
        (edit,) = request.edits
        path = trunk.paths[up_to_read(request)]
        edited = set(edit.positions)
        first = edit.positions[0]
        fork = _Fork(edit, root=path[first])
        nodes = forks.setdefault(fork, {})
        for position in range(first, len(path)):
            nodes[path[position]] = position if position in edited else None
        reads[request] = fork, path[-1]
    # Sorted by root, so that the forks that see a given key of the trunk are consecutive.
    in_order = sorted(forks, key=lambda fork: fork.root)
    return {fork: forks[fork] for fork in in_order}, reads
