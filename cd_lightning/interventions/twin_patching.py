"""Patches every span and head of every test row, on all ranks and through the store."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
import xxhash
from torch import Tensor
from tqdm.auto import tqdm

from cd_lightning.analysis.arrays import Array
from cd_lightning.analysis.route import Route, TwinRows
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import Notice
from cd_lightning.config.wording import counted
from cd_lightning.interventions.chunk_size import ChunkSize
from cd_lightning.interventions.patches import Patcher
from cd_lightning.llm.answers import answer_prefixes
from cd_lightning.llm.architecture import head_count, text_config
from cd_lightning.planning.trace_plan import TracePlan, TwinPair
from cd_lightning.runs.traces import TraceRecord
from cd_lightning.store import inventory
from cd_lightning.store.extraction import without_casting_notes
from cd_lightning.store.keyed_store import KeyedStore
from cd_lightning.store.redoing import gather_checked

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
Compute = Callable[[Patcher, Sequence[TwinPair]], Tensor]


@dataclass(frozen=True)
class PatchFindings:
    """What patching between twins has shown."""

    route: Route
    notices: list[Notice]

    def added_to(self, trace: TraceRecord) -> TraceRecord:
        new = [each for each in self.notices if each not in trace.warnings]
        return replace(trace.with_route(self.route), warnings=trace.warnings + new)


def patch_twins(plan: TracePlan, group: ProcessGroup, progress: bool) -> PatchFindings:
    """The effect of every patch, and the lens. All ranks must call it together."""
    llm = plan.extractor.llm
    layers = llm.n_layers
    spans = len(plan.spans)
    heads = head_count(text_config(llm.config))
    with ExitStack() as open_llm:
        open_llm.enter_context(without_casting_notes())
        run = _StoredPatching(plan, group, progress, open_llm)
        unpatched = run.values("the lens", 2 + layers, Patcher.unpatched, 1)
        gaps = unpatched[:, 1] - unpatched[:, 0]
        rows = TwinRows(gaps, np.array(plan.units), plan.settings.seed)
        route = rows.route(margins=-unpatched[:, 2:])
        if route.lack is not None:
            return PatchFindings(route, [*run.notices, Notice("no_behaviour", route.lack)])
        count = (spans + heads) * layers
        if progress and group.rank == 0:
            log.info(
                "Patches: %s, for %s in %s at %s and %s",
                f"{len(plan.pairs) * count:,}",
                counted(len(plan.pairs), "row"),
                counted(layers, "layer"),
                counted(spans, "span"),
                counted(heads, "head"),
            )
        shifts = run.values("patches", count, Patcher.shifts, spans + heads, bar="Patches")
        by_span, by_head = np.split(shifts.reshape(len(shifts), -1, layers), [spans], axis=1)
        has_heads = bool(heads) and not np.isnan(by_head).any()
        route = rows.with_effects(route, by_span, by_head if has_heads else by_head[:, :0])
        named = route.helping_heads
        if len(named) > 1:
            at_once = partial(Patcher.shifts_together, heads=named)
            together = run.values(f"heads {sorted(named)} together", 1, at_once, 1)
            route = replace(route, together=rows.effect("together", together))
    return PatchFindings(route, run.notices if has_heads else [*run.notices, NO_HEADS])


class _StoredPatching:
    """Computes the pairs that the store lacks, and loads the LLM only if there are any."""

    def __init__(
        self, plan: TracePlan, group: ProcessGroup, progress: bool, open_llm: ExitStack
    ) -> None:
        self._extractor = plan.extractor
        self._group = group
        self._shows_bars = progress and group.rank == 0
        self._open_llm = open_llm
        self._total = len(plan.pairs)
        first = self._total * group.rank // group.size
        self._pairs = plan.pairs[first : self._total * (group.rank + 1) // group.size]
        self.notices: list[Notice] = []

    def values(
        self, content: str, count: int, compute: Compute, per_layer: int, bar: str | None = None
    ) -> Array:
        """All ranks' results of `compute`: [pairs, count]. It makes `per_layer` patches a layer."""
        cache = self._extractor.cache
        llm = self._extractor.llm
        facts = cache.spec.facts() | {"content": f"twins: {content}", "values": count}
        facts["head"] = llm.head_fingerprint()
        store = KeyedStore(cache.root, facts, count, torch.float64, _digest)
        work = partial(self._own_values, store, compute, per_layer, count)
        is_shown = self._shows_bars and bar is not None
        total = self._total * count
        with tqdm(total=total, desc=bar, unit=" patches", disable=not is_shown) as shown:
            found = gather_checked(
                self._group, llm, [store], work, lambda done: shown.update(done - shown.n)
            )
        inventory.note_use(store.folder, llm.settings.llm)
        new = {each.code: each for _, notices in found for each in notices}
        self.notices = list(({each.code: each for each in self.notices} | new).values())
        return torch.cat([values for values, _ in found]).numpy()

    def _own_values(
        self, store: KeyedStore[TwinPair], compute: Compute, per_layer: int, count: int
    ) -> tuple[Tensor, list[Notice]]:
        held = store.holds(self._pairs)
        missing = [pair for pair, is_held in zip(self._pairs, held, strict=True) if not is_held]
        self._group.advance(count * (len(self._pairs) - len(missing)))
        notices = []
        if missing:
            longest = max(missing, key=_length)
            missing.sort(key=lambda pair: pair is not longest)  # One self-check then holds for all.
            with store.writing() as add:
                for pairs in self._chunks(missing, per_layer):
                    add(pairs, compute(self._patcher, pairs)[..., None])
                    self._group.advance(count * len(pairs))
            notices = self._patcher.batcher.notices
        return store.read(self._pairs, 1)[:, :][..., 0].T, notices

    @cached_property
    def _patcher(self) -> Patcher:
        llm = self._extractor.llm
        return Patcher(self._open_llm.enter_context(llm.loaded()), llm.settings.dtype)

    def _chunks(self, pairs: list[TwinPair], per_layer: int) -> Iterator[list[TwinPair]]:
        """Groups of pairs that fill a batch, and whose states fit into the memory budget."""
        llm = self._extractor.llm
        size = ChunkSize(self._patcher.llm.tower, CPU_TOKENS_AT_ONCE, GPU_TOKENS_AT_ONCE)
        most_vectors = self._extractor.memory / (4 * self._extractor.width * llm.n_layers)
        chunk: list[TwinPair] = []
        tokens = 0
        vectors = 0
        for pair in pairs:
            reads = per_layer * len(answer_prefixes(pair.answers))
            own_vectors = VECTORS_PER_TOKEN * _length(pair) + 3 * reads
            if chunk and (tokens >= int(size) or vectors + own_vectors > most_vectors):
                yield chunk
                size.pace()
                chunk = []
                tokens = 0
                vectors = 0
            chunk.append(pair)
            tokens += reads + len(pair.ids) // 2
            vectors += own_vectors
        yield chunk


def _length(pair: TwinPair) -> int:
    return max(len(pair.ids), len(pair.twin_ids)) + max(map(len, pair.answers))


def _digest(pair: TwinPair) -> bytes:
    spans = [(own.start, theirs.start, len(own)) for own, theirs in pair.spans]
    content = (tuple(pair.ids), tuple(pair.twin_ids), pair.answers, spans)
    return xxhash.xxh3_128_digest(repr(content).encode())
