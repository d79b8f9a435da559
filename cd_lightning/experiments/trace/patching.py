"""Patches every span, part and head between twins, on all ranks and through the store."""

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
from cd_lightning.experiments.trace.patches import PARTS, SITES, Patcher
from cd_lightning.experiments.trace.plan import TracePlan, TwinPair
from cd_lightning.experiments.trace.route import Route, TwinRows
from cd_lightning.llm.architecture import head_count, text_config
from cd_lightning.llm.generation.reasoning import check_answers_at_once
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.stats.arrays import Array
from cd_lightning.store.computing import Cost, compute_missing, in_chunks
from cd_lightning.store.extraction import Extractor

# Rows are finished in chunks of about so many patched tokens a layer. A kill loses one chunk.
CPU_TOKENS_AT_ONCE = 320
GPU_TOKENS_AT_ONCE = 8192
# A row's vectors by token and layer: its output, keys and values, the twin's sites, and work.
VECTORS_PER_TOKEN = 10
NO_HEADS = Notice(
    "no_heads",
    "No heads were patched. That needs one attention module in every layer, with the same number "
    "of heads, and an output projection that takes them side by side.",
)
NO_PARTS = Notice(
    "no_parts",
    "Attention and the MLP blocks were not patched. That needs layers that each have one "
    "of both, and nothing else that mixes tokens.",
)

log = logging.getLogger(__name__)
Patch = Callable[[Patcher, Sequence[TwinPair]], Tensor]


def patch_twins(plan: TracePlan) -> tuple[Route, list[Notice]]:
    """The effect of every patch, and the lens. All ranks must call it together."""
    llm = plan.extractor.llm
    layers = llm.n_layers
    spans = len(plan.spans)
    heads = head_count(text_config(llm.config))
    notices: dict[str, Notice] = {}

    def values(content: str, patch: Patch, per_layer: int = 1, title: str | None = None) -> Array:
        """The results of `patch`: [pairs, any]. It makes `per_layer` patches in each layer."""
        store = plan.extractor.store_of(f"twins: {content}", 1, _digest)
        compute = partial(patched_chunks, plan.extractor, patch, per_layer)
        found = compute_missing(llm, store, plan.pairs, compute, plan.context.group, title)
        notices.update((each.code, each) for each in found.notices)
        return torch.cat(found.tensors).numpy()

    with llm.kept():
        unpatched = values("the lens", Patcher.unpatched)
        likeliest = unpatched[:, 0].astype(int).tolist()
        prompts = [pair.ids for pair in plan.pairs]
        plan.context.group.on_each(lambda: check_answers_at_once(llm.tokenizer, prompts, likeliest))
        margins = -unpatched[:, 1]
        gaps = unpatched[:, 2] + margins
        twin_units = np.array(plan.chosen.twin_units) if plan.chosen.twin_units else None
        rows = TwinRows(gaps, np.array(plan.chosen.units), plan.settings.seed, twin_units)
        route = rows.route(margins=-unpatched[:, 3:])
        route = replace(route, top_answer_share=_top_answer_share(plan.pairs, likeliest))
        if route.lack is not None:
            return route, [*notices.values(), Notice("no_behaviour", route.lack)]

        per_layer = len(SITES) * spans + heads
        if plan.context.shows_progress:
            log.info(
                "Patches: %s, for %s in %s, at %s with their two parts, and at %s",
                f"{len(plan.pairs) * per_layer * layers:,}",
                counted(len(plan.pairs), "row"),
                counted(layers, "layer"),
                counted(spans, "span"),
                counted(heads, "head"),
            )
        title = "Patches" if plan.context.progress else None
        shifts = values("patches", Patcher.shifts, per_layer, title).reshape(len(gaps), -1, layers)
        by_span, *by_part, by_head = np.split(shifts, [spans, 2 * spans, 3 * spans], axis=1)
        parts = dict(zip(PARTS, by_part, strict=True))
        if np.isnan(by_part).any():
            notices[NO_PARTS.code] = NO_PARTS
            parts = {}
        if not heads or np.isnan(by_head).any():
            notices[NO_HEADS.code] = NO_HEADS
            by_head = by_head[:, :0]
        route = rows.with_effects(route, by_span, by_head, parts)

        if named := sorted(route.helping_heads):
            means = values(f"heads {named}", partial(Patcher.outputs, heads=named)).mean(axis=0)
            # The means are those of all patched rows, so the results depend on all of them.
            of_rows = xxhash.xxh3_128_hexdigest(b"".join(sorted(map(_digest, plan.pairs))))
            at_once = partial(Patcher.together, heads=named, means=torch.from_numpy(means))
            together = values(f"heads {named} together, among {of_rows}", at_once)
            route = rows.with_joint_effects(
                route, together[:, 0], margins - together[:, 1], margins
            )
    return route, list(notices.values())


def _top_answer_share(pairs: Sequence[TwinPair], likeliest: Sequence[int]) -> float:
    first_tokens = ([ids[0] for ids in pair.answers[: pair.n_own]] for pair in pairs)
    return float(np.mean([top in own for top, own in zip(likeliest, first_tokens, strict=True)]))


def patched_chunks(
    extractor: Extractor, patch: Patch, per_layer: int, llm: LoadedLlm, pairs: list[TwinPair]
) -> Iterator[tuple[list[TwinPair], Tensor]]:
    """Yields groups of pairs with their results, [pairs, 1, results]."""
    patcher = Patcher(llm, extractor.llm.settings.dtype)
    vector_bytes = extractor.width * llm.tower.dtype.itemsize
    most_vectors = extractor.memory(patcher.device) / (vector_bytes * len(llm.layers))

    def cost(pair: TwinPair) -> Cost:
        length = max(len(pair.ids), len(pair.twin_ids)) + max(map(len, pair.answers))
        reads = per_layer * len(pair.continued)
        vectors = VECTORS_PER_TOKEN * length + 3 * reads
        return Cost(length, reads + len(pair.ids) // 2, vectors / most_vectors)

    for chunk in in_chunks(llm, pairs, cost, CPU_TOKENS_AT_ONCE, GPU_TOKENS_AT_ONCE):
        yield chunk, patch(patcher, chunk)[:, None]


def _digest(pair: TwinPair) -> bytes:
    spans = [(own.start, theirs.start, len(own)) for own, theirs in pair.spans]
    content = (tuple(pair.ids), tuple(pair.twin_ids), pair.answers, pair.n_own, spans)
    return xxhash.xxh3_128_digest(repr(content).encode())
