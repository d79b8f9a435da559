"""Patches every span and head of every test row, on all ranks and through the store."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import xxhash
from torch import Tensor

from cd_lightning.config.errors import Notice
from cd_lightning.config.wording import counted
from cd_lightning.experiments.trace.patches import Patcher
from cd_lightning.experiments.trace.plan import TracePlan, TwinPair
from cd_lightning.experiments.trace.route import Route, TwinRows
from cd_lightning.llm.answers import answer_prefixes
from cd_lightning.llm.architecture import head_count, text_config
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.stats.arrays import Array
from cd_lightning.store.computing import Cost, compute_missing, in_chunks
from cd_lightning.store.extraction import Extractor

# Rows are finished in chunks of about so many patched tokens a layer. A kill loses one chunk.
CPU_TOKENS_AT_ONCE = 320
GPU_TOKENS_AT_ONCE = 8192
# A row's vectors by token and layer: its output, keys and values, the twin's output, and work.
VECTORS_PER_TOKEN = 8
NO_HEADS = Notice(
    "no_heads",
    "The LLM's attention heads were not found, so only the spans were patched. Heads are patched "
    "where every layer has one attention module, with an output projection that takes the same "
    "number of heads side by side.",
)

log = logging.getLogger(__name__)
Patch = Callable[[Patcher, Sequence[TwinPair]], Tensor]


def patch_twins(plan: TracePlan) -> tuple[Route, list[Notice]]:
    """The effect of every patch, and the lens. All ranks must call it together."""
    llm = plan.extractor.llm
    group = plan.context.group
    layers = llm.n_layers
    spans = len(plan.spans)
    heads = head_count(text_config(llm.config))
    notices: dict[str, Notice] = {}

    def values(
        content: str, count: int, patch: Patch, per_layer: int, title: str | None = None
    ) -> Array:
        """The results of `patch`: [pairs, count]. It makes `per_layer` patches in each layer."""
        store = plan.extractor.store_of(f"twins: {content}", count, _digest, values=count)
        compute = partial(_patched_chunks, plan.extractor, patch, per_layer)
        found = compute_missing(llm, store, plan.pairs, compute, group, title)
        notices.update((each.code, each) for each in found.notices)
        return torch.cat(found.tensors, dim=1).T.numpy()

    with llm.kept():
        unpatched = values("the lens", 2 + layers, Patcher.unpatched, 1)
        gaps = unpatched[:, 1] - unpatched[:, 0]
        rows = TwinRows(gaps, np.array(plan.units), plan.settings.seed)
        route = rows.route(margins=-unpatched[:, 2:])
        if route.lack is not None:
            return route, [*notices.values(), Notice("no_behaviour", route.lack)]
        count = (spans + heads) * layers
        if plan.context.shows_progress:
            log.info(
                "Patches: %s, for %s in %s at %s and %s",
                f"{len(plan.pairs) * count:,}",
                counted(len(plan.pairs), "row"),
                counted(layers, "layer"),
                counted(spans, "span"),
                counted(heads, "head"),
            )
        title = "Patches" if plan.context.progress else None
        shifts = values("patches", count, Patcher.shifts, spans + heads, title)
        by_span, by_head = np.split(shifts.reshape(len(shifts), -1, layers), [spans], axis=1)
        has_heads = bool(heads) and not np.isnan(by_head).any()
        route = rows.with_effects(route, by_span, by_head if has_heads else by_head[:, :0])
        named = route.helping_heads
        if len(named) > 1:
            at_once = partial(Patcher.shifts_together, heads=named)
            together = values(f"heads {sorted(named)} together", 1, at_once, 1)
            route = replace(route, together=rows.effect("together", together))
    if not has_heads:
        notices[NO_HEADS.code] = NO_HEADS
    return route, list(notices.values())


def _patched_chunks(
    extractor: Extractor, patch: Patch, per_layer: int, llm: LoadedLlm, pairs: list[TwinPair]
) -> Iterator[tuple[list[TwinPair], Tensor]]:
    """Yields groups of pairs with their results, [pairs, results, 1]."""
    most_vectors = extractor.memory / (4 * extractor.width * len(llm.layers))

    def cost(pair: TwinPair) -> Cost:
        length = max(len(pair.ids), len(pair.twin_ids)) + max(map(len, pair.answers))
        reads = per_layer * len(answer_prefixes(pair.answers))
        vectors = VECTORS_PER_TOKEN * length + 3 * reads
        return Cost(length, reads + len(pair.ids) // 2, vectors / most_vectors)

    patcher = Patcher(llm, extractor.llm.settings.dtype)
    for chunk in in_chunks(llm, pairs, cost, CPU_TOKENS_AT_ONCE, GPU_TOKENS_AT_ONCE):
        yield chunk, patch(patcher, chunk)[..., None]


def _digest(pair: TwinPair) -> bytes:
    spans = [(own.start, theirs.start, len(own)) for own, theirs in pair.spans]
    content = (tuple(pair.ids), tuple(pair.twin_ids), pair.answers, spans)
    return xxhash.xxh3_128_digest(repr(content).encode())
