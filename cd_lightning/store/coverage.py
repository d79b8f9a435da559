"""Sees to it that some rank's cache has every prompt's states, with all ranks computing at once.

Collective: every rank must call these functions at the same point.
"""

import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from cd_lightning.base.files import disk_of
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import ExtractionSummary
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import size_in_words
from cd_lightning.store.cache import StateCache
from cd_lightning.store.division import shares_to_compute
from cd_lightning.store.extraction import Extractor, Order, Work, compute
from cd_lightning.store.keys import Key, ids_of


@dataclass(frozen=True)
class CacheCoverage:
    """Which rank's cache holds which prompt, and what it took to get there.

    held: [ranks, prompts]. `computed` has each rank's number of prompts.
    """

    held: NDArray[np.bool_]
    width: int
    extraction: ExtractionSummary
    computed: list[int]
    notices: list[Notice]


Companions = Callable[[], Iterable[tuple[Extractor, Sequence[Key]]]]
"""Gives other runs' extractors and prompts, for the same LLM."""


def fill_cache(
    extractor: Extractor,
    prompts: Sequence[Key],
    group: ProcessGroup,
    progress: bool = False,
    companions: Companions = list,
) -> CacheCoverage:
    """Computes the states that no rank's cache has, and in the same pass the `companions`'."""
    started = time.perf_counter()
    cache = extractor.cache
    check_room(extractor, prompts, group)
    held, width, missing = _survey(cache, prompts, group)
    orders = [Order(extractor, missing, list(compress(prompts, held[group.rank])))]
    for other, keys in companions() if missing else ():
        with suppress(InputError):
            size = sum(
                len(o.keys) * o.extractor.cache.spec.bytes_per_prompt(o.extractor.width)
                for o in orders
            )
            check_room(other, keys, group, size // group.size)
            has, _, lacking = _survey(other.cache, keys, group)
            orders.append(Order(other, lacking, list(compress(keys, has[group.rank]))))
    every = {key for order in orders for key in order.keys}
    total = sum(len(o.keys) for o in orders)
    mine = _own_share(every, group)
    orders = [replace(order, keys=sorted(mine.intersection(order.keys))) for order in orders]
    shown = progress and group.rank == 0 and bool(missing)
    with tqdm(total=total, desc="Hidden states", unit=" prompts", disable=not shown) as bar:
        works = group.gather(
            lambda: compute(orders, group.advance), lambda done: bar.update(done - bar.n)
        )
        summary = _summary(len(prompts), len(missing), works, time.perf_counter() - started)
        bar.set_postfix_str(summary.speed())
    if missing:
        held, width, _ = _survey(cache, prompts, group)
    if width is None or not held.any(0).all():
        raise InputError(f"{cache.folder} was cleared during the run. Run the same command again.")
    if held[group.rank].any():
        extractor.note_use()
    notices = {notice.code: notice for work in reversed(works) for notice in work.notices}
    return CacheCoverage(
        held, width, summary, [work.computed for work in works], [*notices.values()]
    )


def _own_share(keys: set[Key], group: ProcessGroup) -> set[Key]:
    """Those that this rank computes. All spans of one prompt go to one rank."""
    prompts = set(shares_to_compute(list(set(map(ids_of, keys))), group.size)[group.rank])
    return {key for key in keys if ids_of(key) in prompts}


def _summary(prompts: int, computed: int, works: list[Work], seconds: float) -> ExtractionSummary:
    tokens = sum(w.tokens for w in works)
    checked = sum(w.check_tokens for w in works)
    summary = ExtractionSummary(prompts, computed, tokens, checked, seconds)
    if not tokens:
        return summary
    rate = tokens / max(work.seconds for work in works)
    saving = max(0, 1 - tokens / sum(work.unshared_tokens for work in works))  # Padding costs.
    return replace(summary, tokens_per_second=rate, prefix_saving=saving)


def check_room(
    extractor: Extractor, prompts: Sequence[Key], group: ProcessGroup, scratch_bytes: int = 0
) -> None:
    """Refuses a disk too small for the missing states and scratch files of all its ranks."""
    cache = extractor.cache
    _, width, missing = _survey(cache, prompts, group)
    mine = len(_own_share(set(missing), group))
    need = mine * cache.spec.bytes_per_prompt(width or extractor.width) + scratch_bytes
    claims = group.gather(lambda: (socket.gethostname(), *disk_of(cache.root), need))

    def check() -> None:
        *disk, free, _ = claims[group.rank]
        needed = sum(size for *other, _, size in claims if other == disk)
        if needed > free:
            raise InputError(
                f"This run needs {size_in_words(needed)} more in {cache.root}, but "
                f"{size_in_words(free)} are free. Make room (`cd-lightning cache` lists what is "
                "stored), or pass another --data.cache_dir, or a --data.limit."
            )

    group.gather(check)


def _survey(
    cache: StateCache, prompts: Sequence[Key], group: ProcessGroup
) -> tuple[NDArray[np.bool_], int | None, list[Key]]:
    """What each rank holds, the states' width if any is known, and the prompts that all lack."""
    found = group.gather(lambda: (np.array(cache.holds(prompts)), cache.width))
    held = np.stack([held for held, _ in found])
    missing = {prompt for prompt, holders in zip(prompts, held.sum(0), strict=True) if not holders}
    return held, max((width or 0 for _, width in found)) or None, list(missing)
