"""Four strategies for sending requests through the LLM, from the fastest to the simplest.

- forked: as tree, and an edited prompt starts at its edit's layer.
- tree: prompts are merged into a prefix tree, so that a shared prefix is computed once.
- padded: ordinary batches, padded on the right.
- plain: one prompt at a time.

Prompts are handled as symbols. A symbol encodes a token's id together with the edits at that token.
So an edited token is just another token, and prompts share a prefix exactly as far as they may.
"""

import copy
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, SupportsInt, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from cd_lightning.base.devices import (
    exact_inference,
    reuse_freed_memory,
    to_device,
    without_cudnn_attention,
)
from cd_lightning.llm.architecture import (
    ATTENTION_HEADS,
    HEAD,
    longest_batchable,
    narrowest_window,
)
from cd_lightning.llm.layout import LoadedLlm, not_one_vector_error
from cd_lightning.llm.passes.attention import AttendingBatch, is_misread_length, tree_attention
from cd_lightning.llm.passes.forks import (
    Forks,
    Trunk,
    in_pieces,
    last_shared_layers,
    needs_fork,
    up_to_read,
)
from cd_lightning.llm.passes.linear_kernels import fast_products, layers_to_speed_up
from cd_lightning.llm.passes.pooling import Changes, Places, pools_by_source
from cd_lightning.llm.passes.tree import PrefixTree, TreeBatch, build_tree
from cd_lightning.llm.requests import Edit, Projections, Request, sites_of
from cd_lightning.llm.token_ids import TokenIds, unshared_lengths

Item = TypeVar("Item")
# symbol = token id + _EDIT_STRIDE * the number that stands for the token's edits, 0 for none.
_EDIT_STRIDE = 2**32
_ONLY_HEAD: Projections = {HEAD: [None]}
_Readable = Callable[[str, Hashable, Tensor], Tensor]  # As `TreeBatch.readable`.
_Passes = Sequence[AbstractContextManager[None]]
_ONE_PASS = (nullcontext(),)


@dataclass(frozen=True)
class Batch:
    """The result of one batch. A GPU may still be working on it: `states` waits for that.

    `tokens` and `seconds` are summed over its `passes`, of which forks make one for each turn.
    """

    _states: dict[Request, Tensor]
    _waits: list[Callable[[], None]]
    tokens: int
    seconds: float
    passes: int = 1

    @property
    def requests(self) -> Iterable[Request]:
        """The requests that this batch finishes."""
        return self._states.keys()

    @property
    def states(self) -> dict[Request, Tensor]:
        """Each finished request's states, [layers, width], by default on the CPU."""
        for wait in self._waits:
            wait()
        return self._states


@dataclass(frozen=True)
class BatchingStrategy:
    """A way to batch requests. `name` is a method of `Passes`."""

    name: str
    fast_products: bool = False


PLAIN = BatchingStrategy("plain")


class Passes:
    """Runs forward passes of one LLM, with a method for each batching strategy.

    Each strategy takes distinct requests, and yields their states in an order of its own. It reads
    `batch_tokens` anew for each batch, so the caller may change the size as it goes.

    Args:
        layers: How many layers to read, from the first. By default all.
        max_prompts: The most prompts that a batch finishes, which bounds its states' memory.
            `forked` ignores it.

    Attributes:
        keeps_on_device: Whether states stay on the LLM's device, for a caller that uses them there.
        check_tokens: The tokens that checks have sent through the LLM so far.
        check_seconds: The time that those have taken.
    """

    def __init__(self, llm: LoadedLlm, layers: int | None = None, max_prompts: int = 2**31) -> None:
        self.llm = llm
        self.layers = layers
        self.layers_to_speed_up = layers_to_speed_up(llm.tower)
        self.keeps_on_device = False
        self.check_tokens = 0
        self.check_seconds = 0.0
        self._most_prompts = max_prompts
        # The number in a symbol, by the token's position and its edits.
        self._edit_numbers: dict[tuple[int, tuple[Edit, ...]], int] = {}
        self._window = narrowest_window(llm.text)

    def for_check(
        self, strategy: BatchingStrategy, requests: Sequence[Request], batch_tokens: int = 0
    ) -> dict[Request, Tensor]:
        """The requests' states, counted as a check's work. It may come in the middle of a `run`."""
        started = time.monotonic()
        found: dict[Request, Tensor] = {}
        checking = copy.copy(self)
        checking.keeps_on_device = False
        for batch in checking.run(strategy, requests, batch_tokens):
            self.check_tokens += batch.tokens
            found |= batch.states
        self.check_seconds += time.monotonic() - started
        return found

    def run(
        self, strategy: BatchingStrategy, requests: Sequence[Request], batch_tokens: SupportsInt
    ) -> Iterator[Batch]:
        # Finding a site may take a trial pass, which must see the model before it is patched.
        self._modules(sites_of(requests))
        reuse_freed_memory()
        self._edit_numbers = {}
        pieces = in_pieces(requests, forks=strategy.name == "forked")
        if pieces:
            requests = [piece for each in requests for piece in pieces.get(each, [each])]
        batches = getattr(self, strategy.name)(requests, batch_tokens)
        if pieces:
            batches = _joined(batches, pieces)
        while True:
            # Patched for one batch at a time, so that the caller never sees a patched model.
            with fast_products(self.layers_to_speed_up if strategy.fast_products else []):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def forked(self, requests: Sequence[Request], batch_tokens: SupportsInt) -> Iterator[Batch]:
        """As `tree`, and an edited prompt starts at its edit's layer. All must pass `can_fork`."""
        by_prompt = defaultdict(list)
        for request in requests:
            by_prompt[up_to_read(request)].append(request)
        ordered = sorted(by_prompt)
        for prompts in _split_by_cost(ordered, unshared_lengths(ordered), batch_tokens):
            trunk = Trunk(prompts, self.llm.device)
            unedited: Places = {}
            by_layer = defaultdict(list)
            for prompt in prompts:
                for request in by_prompt[prompt]:
                    if needs_fork(request):
                        by_layer[last_shared_layers(request.edits[0])].append(request)
                    else:
                        unedited[request] = trunk.paths[prompt][-1:]
            with trunk.recording(self.llm.layers):
                batch = self._on_tree(trunk.tree, trunk, trunk.nodes, _ONLY_HEAD, unedited)
            yield batch
            for edited in by_layer.values():
                lengths = (len(up_to_read(each)) - each.edits[0].positions[0] for each in edited)
                for group in _split_by_cost(edited, lengths, batch_tokens):
                    forks = Forks(trunk, group)
                    passes = forks.passes(self.llm)
                    yield self._on_tree(
                        trunk.tree, forks, forks.nodes, _ONLY_HEAD, forks.places, passes=passes
                    )

    def tree(self, requests: Sequence[Request], batch_tokens: SupportsInt) -> Iterator[Batch]:
        """Every node of the prefix tree goes through the LLM once, and there is no padding."""
        by_prompt = self._by_prompt(requests, cut=True)
        tree = build_tree(list(by_prompt))
        by_node = defaultdict(list)  # A request is finished at the node of its last token read.
        for prompt, path in zip(tree.prompts, tree.paths(), strict=True):
            for request in by_prompt[prompt]:
                by_node[path[request.last_read]].append(request)
        read_nodes = sorted(by_node)
        # Reads of several tokens need the values of tokens that earlier batches computed.
        pooled_sites = {
            each.read.site for each in requests if each.read.pooling not in ("last", "first")
        }
        sites = sites_of(requests)
        batch = None
        start = 0
        first_read = 0  # The index of the first of `read_nodes` that no batch has reached.
        while start < len(tree):
            last_allowed_read = min(first_read + self._most_prompts, len(read_nodes)) - 1
            stop = min(start + int(batch_tokens), read_nodes[last_allowed_read] + 1)
            batch = TreeBatch(tree, start, stop, batch, self.llm.device, pooled_sites)
            next_read = bisect_left(read_nodes, stop)
            places: Places = {}
            for node in read_nodes[first_read:next_read]:
                for request in by_node[node]:
                    positions = request.read.tokens(len(request.ids))
                    places[request] = batch.places(node, request.read.site, positions)
            yield self._on_tree(tree, batch, slice(start, stop), sites, places, batch.readable)
            start = stop
            first_read = next_read

    def padded(self, requests: Sequence[Request], batch_tokens: SupportsInt) -> Iterator[Batch]:
        """Batches prompts of similar length. Padding on the right leaves positions as they are."""
        by_prompt = self._by_prompt(requests)
        rows: dict[TokenIds, list[Request]] = {}
        # Shortest first, which also suits dynamic RoPE: it remembers the longest prompt so far.
        for prompt in sorted(by_prompt, key=len):
            if rows and len(rows) >= min(self._most_prompts, int(batch_tokens) // len(prompt)):
                yield self._padded_batch(self.llm.tower, rows, is_masked=True)
                rows = {}
            rows[prompt] = by_prompt[prompt]
        yield self._padded_batch(self.llm.tower, rows, is_masked=True)

    def plain(self, requests: Sequence[Request], batch_tokens: SupportsInt = 0) -> Iterator[Batch]:
        """Runs one prompt at a time, whatever `batch_tokens` is.

        Only this strategy goes through the LLM's PEFT wrapper, if it has one. So the self-check
        sees whatever the wrapper adds.
        """
        by_prompt = self._by_prompt(requests)
        for prompt in sorted(by_prompt, key=len):
            # A single prompt gets a mask only from a sliding window. The longest must not be
            # padded even then, since one more token would rescale their RoPE.
            is_masked = self._window <= len(prompt) < longest_batchable(self.llm.text)
            yield self._padded_batch(self.llm.model, {prompt: by_prompt[prompt]}, is_masked)

    def _by_prompt(
        self, requests: Sequence[Request], cut: bool = False
    ) -> dict[TokenIds, list[Request]]:
        """Groups the requests by their prompts' symbols.

        `cut` drops the tokens after the last one that is read, which a decoder does not need.
        """
        groups = defaultdict(list)
        for request in requests:
            groups[request.ids, request.edits].append(request)
        by_prompt: defaultdict[TokenIds, list[Request]] = defaultdict(list)
        for (ids, edits), group in groups.items():
            length = max(each.last_read for each in group) + 1 if cut else len(ids)
            by_prompt[self._symbols(ids[:length], edits)] += group
        return by_prompt

    def _symbols(self, ids: TokenIds, edits: tuple[Edit, ...]) -> TokenIds:
        """Encodes each token's id together with the edits at its position."""
        symbols = list(ids)
        edited = {at for edit in edits for at in edit.positions if at < len(ids)}
        for position in edited:
            edits_here = tuple(edit for edit in edits if position in edit.positions)
            number = self._edit_numbers.setdefault(
                (position, edits_here), len(self._edit_numbers) + 1
            )
            symbols[position] += _EDIT_STRIDE * number
        return tuple(symbols)

    def _on_tree(
        self,
        tree: PrefixTree,
        batch: AttendingBatch,
        nodes: Tensor | slice,
        sites: Projections,
        places: Places,
        readable: _Readable | None = None,
        passes: _Passes = _ONE_PASS,
    ) -> Batch:
        """A batch of some nodes of a tree, which attend as the `batch` says."""
        tower = self.llm.tower
        is_windowed = tree.longest > self._window
        with tree_attention(tower, batch, tree.depths[None, nodes], is_windowed) as arguments:
            symbols = tree.tokens[None, nodes]
            return self._forward(tower, symbols, arguments, sites, places, readable, passes)

    def _padded_batch(
        self, model: Any, rows: dict[TokenIds, list[Request]], is_masked: bool
    ) -> Batch:
        """One pass with a row per prompt. `is_masked` says whether attention will get a mask."""
        symbols = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        if is_masked and is_misread_length(symbols.shape[1]):
            symbols = pad(symbols, (0, 1))
        length = symbols.shape[1]
        row_lengths = torch.tensor(list(map(len, rows)))
        is_token = torch.arange(length) < row_lengths[:, None]
        places: Places = {}
        for row, requests in enumerate(rows.values()):
            for request in requests:
                positions = request.read.tokens(len(request.ids))
                places[request] = [row * length + position for position in positions]
        arguments = {"attention_mask": is_token.long()}
        return self._forward(model, symbols, arguments, sites_of(places), places)

    def _forward(
        self,
        model: Any,
        symbols: Tensor,
        arguments: dict[str, Any],
        sites: Projections,
        places: Places,
        readable: _Readable | None = None,
        passes: _Passes = _ONE_PASS,
    ) -> Batch:
        """Calls the model in each context of `passes`, with hooks that edit and read.

        symbols: [rows, length]. `readable` gives the values that `places` index, if those are more
        than the batch's own.
        """
        started = time.monotonic()
        device = self.llm.device
        pools = pools_by_source(places, device)
        changes = self._changes_in(symbols.flatten())
        widths: dict[str, int] = {}

        def visit(site: str, layer: int, values: Tensor) -> Tensor:
            if (site, layer) in changes:
                values = changes[site, layer].applied_to(values)
            states = values
            if site == ATTENTION_HEADS:  # Zeros fill up the layers with narrower heads.
                states = pad(values, (0, max(self.llm.widths(site)) - values.shape[1]))
            if widths.setdefault(site, states.shape[1]) != states.shape[1]:
                raise not_one_vector_error()
            for projection in sites[site]:
                to_read = projection.of(states, layer) if projection else states
                dtype = torch.float32 if projection else self.llm.tower.dtype
                if readable:
                    to_read = readable(site, (layer, projection), to_read)
                for pool in pools.get((site, projection), ()):
                    pool.add_layer(to_read, device, dtype)
            return values

        arguments = {
            name: to_device(value, device) if isinstance(value, Tensor) else value
            for name, value in {"input_ids": symbols % _EDIT_STRIDE, **arguments}.items()
        }
        is_wrapped = model is self.llm.wrapper
        modules = self._modules(sites)
        for context in passes:
            hooks = self.llm.visiting(modules, visit, symbols.shape, is_wrapped)
            with context, exact_inference(device), without_cudnn_attention(), hooks:
                model(use_cache=False, **arguments)
        states: dict[Request, Tensor] = {}
        waits = []
        for pool in chain(*pools.values()):
            pooled, wait = pool.states(self.keeps_on_device)
            states |= pooled
            waits.append(wait)
        seconds = time.monotonic() - started
        return Batch(states, waits, len(passes) * symbols.numel(), seconds, len(passes))

    def _modules(self, sites: Iterable[str]) -> dict[str, list[nn.Module]]:
        return {site: self.llm.modules(site, self.layers) for site in sites}

    def _changes_in(self, symbols: Tensor) -> dict[tuple[str, int], Changes]:
        """Decodes the edits in symbols, [tokens], by site and layer."""
        found: defaultdict[tuple[str, int], Changes] = defaultdict(Changes)
        numbers = symbols // _EDIT_STRIDE
        by_number = list(self._edit_numbers)
        for number in numbers[numbers > 0].unique().tolist():
            position, edits = by_number[number - 1]
            tokens = (numbers == number).nonzero()[:, 0].tolist()
            for edit in edits:
                found[edit.site, edit.layer].add(tokens, edit, position)
        return found


def _joined(batches: Iterable[Batch], pieces: dict[Request, list[Request]]) -> Iterator[Batch]:
    """Holds back the states of a request's `pieces` until all are there, and then joins them."""
    wholes = {piece: whole for whole, own in pieces.items() for piece in own}
    found: dict[Request, Tensor] = {}
    for batch in batches:
        found |= batch.states
        finished = {}
        for request in dict.fromkeys(wholes.get(each, each) for each in batch.requests):
            own = pieces.get(request, [request])
            if all(each in found for each in own):
                finished[request] = torch.cat([found.pop(each) for each in own])
        yield replace(batch, _states=finished)


def _split_by_cost(
    items: Sequence[Item], costs: Iterable[int], limit: SupportsInt
) -> Iterator[list[Item]]:
    """Splits items into consecutive groups that cost at most `limit`, or hold a single item."""
    group: list[Item] = []
    total = 0
    for item, cost in zip(items, costs, strict=True):
        if group and total + cost > int(limit):
            yield group
            group = []
            total = 0
        group.append(item)
        total += cost
    yield group
