"""Three ways to send prompts through the LLM, from the fastest to the plainest."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cd_lightning.base.devices import sent
from cd_lightning.base.errors import InputError
from cd_lightning.base.precision import exact_products
from cd_lightning.llm.architecture import input_device
from cd_lightning.llm.options import Pooling, TokenIds
from cd_lightning.llm.products import fast_products, speedable
from cd_lightning.llm.sites import Sites
from cd_lightning.llm.tree import PrefixTree, build_tree, sees
from cd_lightning.llm.tree_attention import TreeBatch, tree_attention

Pool = Callable[[int, Tensor], Tensor]
"""From a layer's number and its values, [tokens, width], to its states, [prompts, width]."""


@dataclass(frozen=True)
class Batch:
    """The prompts that one forward pass finished. states: [prompts, layers, width], on the CPU."""

    prompts: Sequence[TokenIds]
    states: Tensor
    tokens: int
    seconds: float


class Passes:
    """Each way yields the states of distinct prompts, in an order of its own.

    No batch finishes more than `most_prompts`, which bounds the memory that its states take. The
    plain way goes through `wrapper`, if there is one, so that the self-check sees what that adds.
    The other two speed up the layers in `sped_up`, which the self-check empties if it must.
    """

    def __init__(
        self,
        llm: Any,
        sites: Sites,
        pooling: Pooling,
        most_prompts: int = 2**31,
        wrapper: Any = None,
    ) -> None:
        self._most_prompts, self._wrapper = most_prompts, wrapper
        self._llm, self._sites, self._pooling = llm, sites, pooling
        self._device = input_device(llm)
        self.sped_up = speedable(llm)

    def tree(self, prompts: Sequence[TokenIds], batch_tokens: int) -> Iterator[Batch]:
        """Every node of the prefix tree goes through the LLM once, and there is no padding."""
        tree, batch = build_tree(prompts), None
        stop, done = 0, slice(0, 0)
        while (start := stop) < len(tree):
            last = min(done.stop + self._most_prompts, len(tree.prompts)) - 1
            stop = min(start + batch_tokens, int(tree.last_nodes[last]) + 1)
            batch = TreeBatch(tree, start, stop, batch, self._device, self._llm.dtype)
            done = slice(*torch.searchsorted(tree.last_nodes, torch.tensor([start, stop])).tolist())
            with tree_attention(self._llm, batch) as arguments, fast_products(self.sped_up):
                finished = self._forward(
                    tree.prompts[done],
                    self._tree_pool(tree, batch, tree.last_nodes[done], start),
                    input_ids=tree.tokens[None, start:stop],
                    position_ids=tree.depths[None, start:stop],
                    **arguments,
                )
            yield finished

    def padded(self, prompts: Sequence[TokenIds], batch_tokens: int) -> Iterator[Batch]:
        """Prompts of like length, padded on the right, which leaves every position as it was."""
        rows: list[TokenIds] = []
        # Shortest first, which also suits dynamic RoPE: it remembers the longest prompt so far.
        for prompt in sorted(prompts, key=len):
            full = len(rows) == self._most_prompts or (len(rows) + 1) * len(prompt) > batch_tokens
            if rows and full:
                yield self._fast_batch(rows)
                rows = []
            rows.append(prompt)
        if rows:
            yield self._fast_batch(rows)

    def plain(self, prompts: Sequence[TokenIds], batch_tokens: int = 0) -> Iterator[Batch]:
        """One prompt at a time, whatever `batch_tokens` is."""
        return (self._padded_batch([each], self._wrapper) for each in sorted(prompts, key=len))

    def _tree_pool(self, tree: PrefixTree, batch: TreeBatch, last: Tensor, start: int) -> Pool:
        if self._pooling == "last":
            places = sent(last - start, self._device)
            return lambda _, values: values[places.to(values.device)]
        members = sees(last, batch.nodes, tree.ends[batch.nodes]).float()
        shares = (members / members.sum(1, keepdim=True)).to(self._device)
        return lambda layer, values: (
            shares.to(values.device) @ batch.with_ancestors(layer, values).float()
        )

    def _fast_batch(self, rows: list[TokenIds]) -> Batch:
        with fast_products(self.sped_up):
            return self._padded_batch(rows)

    def _padded_batch(self, rows: list[TokenIds], wrapper: Any = None) -> Batch:
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        lengths = torch.tensor([len(row) for row in rows], device=self._device)
        real = torch.arange(ids.shape[1], device=lengths.device) < lengths[:, None]

        def pool(_: int, values: Tensor) -> Tensor:
            values, counts = values.view(*ids.shape, -1), lengths.to(values.device)
            if self._pooling == "last":
                return values[torch.arange(len(rows), device=values.device), counts - 1]
            own = real.to(values.device)[..., None]
            return values.float().where(own, 0).sum(1) / counts[:, None]

        return self._forward(rows, pool, ids, wrapper, attention_mask=real.long())

    def _forward(
        self,
        prompts: Sequence[TokenIds],
        pool: Pool,
        input_ids: Tensor,
        wrapper: Any = None,
        **arguments: Any,
    ) -> Batch:
        """Under a device map, each layer's values come on a device of their own."""
        started, device, dtype = time.monotonic(), self._device, self._llm.dtype
        states: list[Tensor] = []

        def read(layer: int, values: Tensor) -> None:
            if wrapper is not None:  # It may have put virtual tokens ahead of the one prompt.
                values = values[-input_ids.numel() :]
            if len(values) != input_ids.numel() or (
                states and values.shape[1] != states[0].shape[1]
            ):
                raise InputError(
                    "This site does not give one vector of one width per token and layer. "
                    "Choose another --data.site, such as residual."
                )
            states.append(pool(layer, values).to(device, dtype))

        arguments = {
            name: sent(value, device) if isinstance(value, Tensor) else value
            for name, value in arguments.items()
        }
        can_autocast = torch.amp.is_autocast_available(device.type)
        no_autocast = torch.autocast(device.type, enabled=False) if can_autocast else nullcontext()
        with torch.no_grad(), exact_products(), no_autocast, self._sites.reading(read):
            model = self._llm if wrapper is None else wrapper
            model(input_ids=sent(input_ids, device), use_cache=False, **arguments)
        stacked = torch.stack(states, dim=1).cpu()
        return Batch(prompts, stacked, input_ids.numel(), time.monotonic() - started)
