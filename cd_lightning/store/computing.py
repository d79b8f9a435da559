"""Fills a store from the LLM: only what is missing, on all ranks, and again after a wrong batch.

`compute_missing` is the one call that gives an experiment all of that. All ranks must call these
functions together.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from cd_lightning.base.devices import release_memory
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import Notice
from cd_lightning.llm.base import Llm
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batch_size import BATCH_SECONDS, BatchSize, is_offloaded
from cd_lightning.llm.passes.fallbacks import WrongBatchError
from cd_lightning.store import inventory
from cd_lightning.store.extraction import without_casting_notes
from cd_lightning.store.keyed_store import Item, KeyedStore

Value = TypeVar("Value")
Compute = Callable[[LoadedLlm, list[Item]], Iterable[tuple[Sequence[Item], Iterable[Tensor]]]]
"""Takes some items, and yields them chunk by chunk with their tensors. A kill loses one chunk."""

log = logging.getLogger(__name__)


class Retractable(Protocol):
    def take_back(self) -> None:
        """Removes what was added through this object."""


@dataclass(frozen=True)
class Computed:
    """Each item's tensor, and the number of items that no rank's store had."""

    tensors: list[Tensor]
    n_missing: int
    notices: list[Notice]


def compute_missing(
    llm: Llm,
    store: KeyedStore[Item],
    items: Sequence[Item],
    compute: Compute[Item],
    group: ProcessGroup,
    title: str | None,
    are_own: bool = False,
    unit: str = "prompts",
) -> Computed:
    """The items' tensors: from the store, or else computed and stored.

    The LLM is loaded only on ranks that have something to compute.

    Args:
        items: The same on all ranks, which take turns at the missing ones, unless they `are_own`.
        title: Of the progress bar. None shows no bar.
        are_own: Whether each rank has items of its own, which no other can compute.
    """
    sharing = ProcessGroup() if are_own else group
    found = _stored(store, items, sharing)
    missing = [item for at, item in enumerate(items) if at not in found]
    own = missing[sharing.rank :: sharing.size]
    total = sum(group.gather(lambda: len(own)))

    def work(loaded: LoadedLlm) -> None:
        with store.writing() as add:
            for chunk, tensors in compute(loaded, own):
                add(chunk, tensors)
                group.advance(len(chunk))

    with progress_bar(title, total, group, unit) as bar:
        _, notices = run_llm(llm, [store], work if own else None, group, bar)
    if missing:
        found = _stored(store, items, sharing)
    if len(found) < len(items):
        raise store.cleared_error()

    def add_lacking() -> None:
        # Machines need not share a cache, and a later run may have only one of them.
        lacking = [at for at, is_held in enumerate(store.holds(items)) if not is_held]
        if lacking:
            with store.writing() as add:
                add([items[at] for at in lacking], [found[at] for at in lacking])

    sharing.gather(add_lacking)
    inventory.note_use(store.folder, llm.settings.llm)
    return Computed([found[at] for at in range(len(items))], total, notices)


def progress_bar(title: str | None, total: int, group: ProcessGroup, unit: str = "prompts") -> Any:
    is_shown = title and total and group.rank == 0
    return tqdm(total=total, desc=title, unit=f" {unit}", disable=not is_shown)


def run_llm(
    llm: Llm,
    stores: Sequence[Retractable],
    work: Callable[[LoadedLlm], Value] | None,
    group: ProcessGroup,
    bar: Any,
) -> tuple[list[Value | None], list[Notice]]:
    """Each rank's result of its `work` with the loaded LLM, and all ranks' notices.

    A rank without work loads nothing. The `bar` shows what is passed to `group.advance`.
    """

    def own_part() -> tuple[Value | None, list[Notice]]:
        if work is None:
            return None, []
        with without_casting_notes(), llm.loaded() as loaded:
            return work(loaded), loaded.notices

    with llm.kept():
        by_rank = gather_checked(group, llm, stores, own_part, lambda n: bar.update(n - bar.n))
    if work is not None:
        release_memory(collect=False)
    notices = {each.code: each for _, own in reversed(by_rank) for each in own}
    return [value for value, _ in by_rank], list(notices.values())


def gather_checked(
    group: ProcessGroup,
    llm: Llm,
    stores: Sequence[Retractable],
    work: Callable[[], Value],
    show: Callable[[int], object],
) -> list[Value]:
    """As `group.gather`, for `work` that runs the LLM in batches and fills the `stores`.

    Only a few rows are compared with the plain pass. So if one is wrong, on any rank, all ranks
    take back all that they have added, and start again without the strategy that failed.
    """

    def take_back() -> None:
        for store in stores:
            store.take_back()

    def attempt() -> tuple[Any, Any]:
        try:
            return work(), ()
        except WrongBatchError as error:
            take_back()  # At once, since the run may be killed while it waits for the others.
            return None, error.args

    while True:
        outcomes = group.gather(attempt, show)
        faults = [fault for _, fault in outcomes if fault]
        if not faults:
            return [value for value, _ in outcomes]
        llm.faults.update(faults)
        if group.rank == 0:
            log.warning("A batch differed from the plain forward pass. Starting again, slower.")
        group.gather(take_back)


def _stored(
    store: KeyedStore[Item], items: Sequence[Item], group: ProcessGroup
) -> dict[int, Tensor]:
    """The tensors that any rank has, by the items' places. Of several, the first rank's counts."""

    def own() -> tuple[list[int], Tensor]:
        places = np.flatnonzero(store.holds(items)).tolist()
        return places, store.read([items[at] for at in places])[:, :]

    found: dict[int, Tensor] = {}
    for places, tensors in reversed(group.gather(own)):
        found.update(zip(places, tensors.unbind(1), strict=True))
    return found


FIRST_GPU_TOKENS = 32
MOST_GROWTH = 8


class Cost(NamedTuple):
    """A row's longest prompt, its edited tokens per layer, and its share of the memory budget."""

    length: int
    tokens: int
    memory: float = 0


def in_chunks(
    llm: LoadedLlm,
    rows: Sequence[Item],
    cost: Callable[[Item], Cost],
    cpu_tokens: int,
    gpu_tokens: int,
) -> Iterator[list[Item]]:
    """Yields the rows in chunks of about so many edited tokens, within the memory budget.

    GPUs differ a hundredfold in speed. So there a chunk starts small, and grows up to
    `gpu_tokens` by as much as the caller was quick with it. On a CPU it has `cpu_tokens`, or fewer
    if the LLM is so large that its batches are smaller.
    """
    is_cpu = llm.device.type == "cpu"
    most = min(cpu_tokens, int(BatchSize(llm))) if is_cpu else gpu_tokens
    size = most if is_cpu else FIRST_GPU_TOKENS
    longest = max(rows, key=lambda row: cost(row).length)
    chunk: list[Item] = []
    tokens = 0
    memory = 0.0
    # The longest row comes first, so that one self-check holds for all.
    for row in sorted(rows, key=lambda row: row is not longest):
        own = cost(row)
        if chunk and (tokens >= size or memory + own.memory > 1):
            started = time.monotonic()
            yield chunk
            # Offloaded weights are fetched as often for a small chunk as for a large one.
            seconds = 0 if is_offloaded(llm) else time.monotonic() - started
            growth = BATCH_SECONDS / max(seconds, BATCH_SECONDS / MOST_GROWTH)
            if growth >= 2:
                size = min(max(size, int(growth) * tokens), most)
            chunk = []
            tokens = 0
            memory = 0
        chunk.append(row)
        tokens += own.tokens
        memory += own.memory
    yield chunk
