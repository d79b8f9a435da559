"""Four ways to send requests through the LLM, from the fastest to the plainest.

A prompt goes in as symbols. A symbol is a token's id, plus a number for the edits at that token.
So an edited token is just another token, and prompts share a prefix exactly as far as they may.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, SupportsInt, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from cd_lightning.base.devices import (
    exact_inference,
    reuse_freed_memory,
    to_device,
    without_cudnn_attention,
)
from cd_lightning.forward.blocks import is_misread_length
from cd_lightning.forward.forks import Forks, Trunk, is_forked, up_to_read
from cd_lightning.forward.linear_kernels import fast_products, speedable
from cd_lightning.forward.pooling import Places, pools_by_site
from cd_lightning.forward.requests import Edit, Request, sites_of
from cd_lightning.forward.tree import build_tree
from cd_lightning.forward.tree_attention import Attending, tree_attention
from cd_lightning.forward.tree_batch import TreeBatch
from cd_lightning.llm.architecture import (
    HEAD,
    input_device,
    longest_batchable,
    narrowest_window,
    text_config,
)
from cd_lightning.llm.hooks import SiteHooks
from cd_lightning.llm.layout import LoadedLlm, not_one_vector
from cd_lightning.llm.token_ids import TokenIds, shared_length

Item = TypeVar("Item")
_TOKENS = 2**32  # A symbol is the token's id, plus this times the number of its edits.


@dataclass(frozen=True)
class Batch:
    """One forward pass, which a GPU may still be working on. Only `states` waits for that."""

    _states: dict[Request, Tensor]
    _waits: list[Callable[[], None]]
    tokens: int
    seconds: float

    @property
    def requests(self) -> Iterable[Request]:
        """Those that it finishes."""
        return self._states.keys()

    @property
    def states(self) -> dict[Request, Tensor]:
        """Each request's, [layers, width], on the CPU."""
        for wait in self._waits:
            wait()
        return self._states


@dataclass(frozen=True)
class Way:
    """A method of `Passes`, and whether it may use the faster products."""

    name: Literal["forked", "tree", "padded", "plain"]
    sped_up: bool = False


PLAIN = Way("plain")


class Passes:
    """The ways through one LLM. Each yields the states of distinct requests, in its own order.

    No batch finishes more than `most_prompts`, which bounds the memory that its states take. The
    plain way goes through the LLM's wrapper, if it has one, so that the self-check sees what that
    adds. `batch_tokens` is read anew for each batch, so it may change as they go.
    """

    def __init__(
        self, llm: LoadedLlm, layers: int | None = None, most_prompts: int = 2**31
    ) -> None:
        self.loaded, self.llm, self._most_prompts = llm, llm.tower, most_prompts
        self._hooks, self._device = SiteHooks(llm, layers), input_device(self.llm)
        self._edit_numbers: dict[tuple[Edit, ...], int] = {(): 0}
        self.layers, self._window = layers, narrowest_window(text_config(self.llm.config))
        self._horizon = longest_batchable(text_config(self.llm.config))
        self.speedable = speedable(self.llm)

    def run(
        self, way: Way, requests: Sequence[Request], batch_tokens: SupportsInt
    ) -> Iterator[Batch]:
        self._hooks.prepare(sites_of(requests))  # Now, while the model is as it came.
        reuse_freed_memory()
        batches = getattr(self, way.name)(requests, batch_tokens)
        while True:
            with fast_products(self.speedable if way.sped_up else []):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def forked(self, requests: Sequence[Request], batch_tokens: SupportsInt) -> Iterator[Batch]:
        """As `tree`, and an edited prompt starts at its edit's layer. All must be `can_fork`."""
        by_prompt = defaultdict(list)
        for request in requests:
            by_prompt[up_to_read(request)].append(request)
        ordered = sorted(by_prompt)
        costs = (len(now) - shared_length(last, now) for last, now in pairwise([(), *ordered]))
        for prompts in _stretches(ordered, costs, batch_tokens):
            trunk = Trunk(prompts, self._device)
            plain: Places = {}
            by_layer = defaultdict(list)
            for each in (each for prompt in prompts for each in by_prompt[prompt]):
                if is_forked(each):
                    by_layer[each.edits[0].layer].append(each)
                else:
                    plain[each] = trunk.paths[up_to_read(each)][-1:]
            layers = self.loaded.layers
            yield self._of_nodes(trunk, trunk, trunk.nodes, plain, trunk.recording(layers))
            for edited in by_layer.values():
                lengths = (len(up_to_read(r)) - r.edits[0].positions[0] for r in edited)
                for some in _stretches(edited, lengths, batch_tokens):
                    forks = Forks(trunk, some)
                    yield self._of_nodes(
                        trunk, forks, forks.nodes, forks.places, forks.resuming(layers)
                    )

    def _of_nodes(
        self,
        trunk: Trunk,
        batch: Attending,
        nodes: Tensor,
        places: Places,
        context: AbstractContextManager[None],
    ) -> Batch:
        tree = trunk.tree
        is_windowed = max(map(len, tree.prompts)) > self._window
        with context, tree_attention(self.llm, batch, tree.depths[None, nodes], is_windowed) as own:
            return self._forward(self.llm, tree.tokens[None, nodes], own, [HEAD], places)

    def tree(self, requests: Sequence[Request], batch_tokens: SupportsInt) -> Iterator[Batch]:
        """Every node of the prefix tree goes through the LLM once, and there is no padding."""
        prompts = self._by_prompt(requests, cut=True)
        tree = build_tree(list(prompts))
        by_node = defaultdict(list)  # A request is finished at the node of its last token read.
        for prompt, path in zip(tree.prompts, tree.paths(), strict=True):
            for each in prompts[prompt]:
                by_node[path[each.last_read]].append(each)
        read_nodes = sorted(by_node)
        batch = None
        stop = 0
        done = slice(0, 0)
        # Reads of several tokens need the values of tokens that earlier batches computed.
        pooled = {r.read.site for r in requests if r.read.pooling not in ("last", "first")}
        sites = sites_of(requests)
        is_windowed = max(map(len, prompts)) > self._window
        while (start := stop) < len(tree):
            last = min(done.stop + self._most_prompts, len(read_nodes)) - 1
            stop = min(start + int(batch_tokens), read_nodes[last] + 1)
            batch = TreeBatch(tree, start, stop, batch, self._device, pooled)
            done = slice(done.stop, bisect_left(read_nodes, stop))
            places: Places = {
                each: batch.places(node, each.read.site, each.read.tokens(len(each.ids)))
                for node in read_nodes[done]
                for each in by_node[node]
            }
            symbols, depths = tree.tokens[None, start:stop], tree.depths[None, start:stop]
            with tree_attention(self.llm, batch, depths, is_windowed) as arguments:
                finished = self._forward(self.llm, symbols, arguments, sites, places, batch)
            yield finished

    def padded(self, requests: Sequence[Request], batch_tokens: SupportsInt) -> Iterator[Batch]:
        """Prompts of like length, padded on the right, which leaves every position as it was."""
        prompts = self._by_prompt(requests)
        rows: dict[TokenIds, list[Request]] = {}
        # Shortest first, which also suits dynamic RoPE: it remembers the longest prompt so far.
        for prompt in sorted(prompts, key=len):
            if rows and len(rows) >= min(self._most_prompts, int(batch_tokens) // len(prompt)):
                yield self._padded_batch(self.llm, rows, is_masked=True)
                rows = {}
            rows[prompt] = prompts[prompt]
        yield self._padded_batch(self.llm, rows, is_masked=True)

    def plain(self, requests: Sequence[Request], batch_tokens: SupportsInt = 0) -> Iterator[Batch]:
        """One prompt at a time, whatever `batch_tokens` is."""
        prompts = self._by_prompt(requests)
        model = self.llm if self.loaded.wrapper is None else self.loaded.wrapper
        for prompt in sorted(prompts, key=len):
            # A lone prompt gets a mask only from a window. Past the horizon, a pad would move RoPE.
            is_masked = self._window <= len(prompt) < self._horizon
            yield self._padded_batch(model, {prompt: prompts[prompt]}, is_masked)

    def _by_prompt(
        self, requests: Sequence[Request], cut: bool = False
    ) -> dict[TokenIds, list[Request]]:
        """The requests by their prompts' symbols. A decoder needs none past the last one read."""
        alike = defaultdict(list)
        for request in requests:
            alike[request.ids, request.edits].append(request)
        prompts: defaultdict[TokenIds, list[Request]] = defaultdict(list)
        numbers = self._edit_numbers
        for (ids, edits), own in alike.items():
            symbols = list(ids[: max(each.last_read for each in own) + 1] if cut else ids)
            for at in {at for edit in edits for at in edit.positions if at < len(symbols)}:
                here = tuple(edit for edit in edits if at in edit.positions)
                symbols[at] += _TOKENS * numbers.setdefault(here, len(numbers))
            prompts[tuple(symbols)] += own
        return prompts

    def _padded_batch(
        self, model: Any, rows: dict[TokenIds, list[Request]], is_masked: bool
    ) -> Batch:
        symbols = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        if is_masked and is_misread_length(symbols.shape[1]):
            symbols = pad(symbols, (0, 1))
        length = symbols.shape[1]
        real = torch.arange(length) < torch.tensor(list(map(len, rows)))[:, None]
        places: Places = {
            each: [row * length + at for at in each.read.tokens(len(each.ids))]
            for row, requests in enumerate(rows.values())
            for each in requests
        }
        return self._forward(
            model, symbols, {"attention_mask": real.long()}, sites_of(places), places
        )

    def _forward(
        self,
        model: Any,
        symbols: Tensor,
        arguments: dict[str, Any],
        sites: Iterable[str],
        places: Places,
        tree: TreeBatch | None = None,
    ) -> Batch:
        """One call of the model. Under a device map, each layer has a device of its own."""
        started = time.monotonic()
        device = self._device
        count = symbols.numel()
        reads = pools_by_site(places, device)
        edits = self._edits_in(symbols.flatten())
        widths: dict[str, int] = {}

        def visit(site: str, layer: int, values: Tensor) -> Tensor:
            if widths.setdefault(site, values.shape[1]) != values.shape[1]:
                raise not_one_vector()
            for at, vector in edits.get((site, layer), ()):
                at, vector = (to_device(e, values.device) for e in (at, vector.to(values.dtype)))
                values = values.index_put((at,), vector, accumulate=True)
            own = values if tree is None else tree.readable(site, layer, values)
            for pool in reads.get(site, ()):
                pool.add_layer(own, device, self.llm.dtype)
            return values

        arguments = {
            name: to_device(value, device) if isinstance(value, Tensor) else value
            for name, value in {"input_ids": symbols % _TOKENS, **arguments}.items()
        }
        hooks = self._hooks.visiting(sites, visit, symbols.shape, model is self.loaded.wrapper)
        with exact_inference(device), without_cudnn_attention(), hooks:
            model(use_cache=False, **arguments)
        copies = [each.states() for pools in reads.values() for each in pools]
        states = {request: own for some, _ in copies for request, own in some.items()}
        return Batch(states, [wait for _, wait in copies], count, time.monotonic() - started)

    def _edits_in(self, symbols: Tensor) -> dict[tuple[str, int], list[tuple[Tensor, Tensor]]]:
        """By site and layer, each edit's places in the batch and its vector."""
        found = defaultdict(list)
        numbers = symbols // _TOKENS
        known = list(self._edit_numbers)
        for number in numbers.unique().tolist():
            for edit in known[number]:
                found[edit.site, edit.layer].append(
                    ((numbers == number).nonzero()[:, 0], edit.vector)
                )
        return found


def _stretches(
    items: Sequence[Item], costs: Iterable[int], most: SupportsInt
) -> Iterator[list[Item]]:
    """Runs of items that cost at most that much, unless one alone does."""
    stretch: list[Item] = []
    total = 0
    for item, cost in zip(items, costs, strict=True):
        if stretch and total + cost > int(most):
            yield stretch
            stretch, total = [], 0
        stretch.append(item)
        total += cost
    yield stretch
