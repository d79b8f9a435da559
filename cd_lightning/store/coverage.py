"""Makes sure that some rank's cache has every prompt's states, with all ranks computing at once.

All ranks must call these functions together.
"""

import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cd_lightning.base.files import disk_of
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import ExtractionSummary
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import size_in_words
from cd_lightning.llm.token_ids import TokenIds, unshared_lengths
from cd_lightning.store.cache import StateCache
from cd_lightning.store.computing import progress_bar, run_llm
from cd_lightning.store.extraction import Extractor, MissingStates, RankWork, compute
from cd_lightning.store.keys import Key, ids_of, in_order


@dataclass(frozen=True)
class CacheCoverage:
    """Which rank's cache holds which prompt, and what the extraction cost.

    Attributes:
        held: [ranks, prompts].
        computed: The number of prompts that each rank computed.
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
    """Computes the states that no rank's cache has.

    If any are missing, the same pass also computes those that the `companions` lack.
    """
    started = time.perf_counter()
    cache = extractor.cache
    to_fill = [check_room(extractor, prompts, group)]
    missing = to_fill[0].keys
    if missing:
        for other, keys in companions():
            with suppress(InputError):
                reserved_bytes = sum(len(each.keys) * each.bytes_per_prompt for each in to_fill)
                to_fill.append(check_room(other, keys, group, reserved_bytes // group.size))
    total = sum(len(each.keys) for each in to_fill)
    own_keys = _own_share({key for each in to_fill for key in each.keys}, group)
    to_fill = [replace(each, keys=in_order(own_keys.intersection(each.keys))) for each in to_fill]
    caches = [each.extractor.cache for each in to_fill]
    work = partial(compute, to_fill, group.advance) if own_keys else None
    with progress_bar("Hidden states" if progress else None, total, group) as bar:
        done, notices = run_llm(extractor.llm, caches, work, group, bar)
        work_by_rank = [each or RankWork() for each in done]
        summary = _summary(len(prompts), len(missing), work_by_rank, time.perf_counter() - started)
        bar.set_postfix_str(summary.speed())
    held, width = _survey(cache, prompts, group)
    if prompts and not (width and held.any(0).all()):
        raise cache.cleared_error()
    if held[group.rank].any():
        extractor.note_use()
    computed = [work.computed for work in work_by_rank]
    return CacheCoverage(held, width or extractor.width, summary, computed, notices)


def _own_share(keys: set[Key], group: ProcessGroup) -> set[Key]:
    """The keys that this rank computes. All spans of one prompt go to the same rank."""
    prompts = list({ids_of(key) for key in keys})
    own_prompts = set(shares_to_compute(prompts, group.size)[group.rank])
    return {key for key in keys if ids_of(key) in own_prompts}


def _summary(
    prompts: int, computed: int, work_by_rank: list[RankWork], seconds: float
) -> ExtractionSummary:
    tokens = sum(work.tokens for work in work_by_rank)
    checked = sum(work.check_tokens for work in work_by_rank)
    summary = ExtractionSummary(prompts, computed, tokens, checked, seconds)
    if not tokens:
        return summary
    rate = tokens / max(work.seconds for work in work_by_rank)
    unshared_tokens = sum(work.unshared_tokens for work in work_by_rank)
    saving = max(0, 1 - tokens / unshared_tokens)  # Padding can cost more than sharing saves.
    return replace(summary, tokens_per_second=rate, prefix_saving=saving)


def check_room(
    extractor: Extractor, prompts: Sequence[Key], group: ProcessGroup, scratch_bytes: int = 0
) -> MissingStates:
    """The prompts that no rank's cache has. A disk is refused unless they and the scratch fit."""
    cache = extractor.cache
    held, width = _survey(cache, prompts, group)
    missing = set(compress(prompts, held.sum(0) == 0))
    own_count = len(_own_share(missing, group))
    need = own_count * cache.spec.bytes_per_prompt(width or extractor.width) + scratch_bytes
    check_disk(cache.root, need, group)
    return MissingStates(extractor, missing, list(compress(prompts, held[group.rank])))


def check_disk(folder: Path, need: int, group: ProcessGroup) -> None:
    """Refuses a disk that is too small for the bytes that its ranks together `need` in `folder`."""
    claims = group.gather(lambda: (socket.gethostname(), *disk_of(folder), need))

    def check() -> None:
        *disk, free, _ = claims[group.rank]
        needed = sum(size for *other, _, size in claims if other == disk)
        if needed > free:
            raise InputError(
                f"This run needs {size_in_words(needed)} more in {folder}, but "
                f"{size_in_words(free)} are free. Make room (`cd-lightning cache` lists what is "
                "stored), or pass another --data.cache_dir, or a --data.limit."
            )

    group.gather(check)


def _survey(
    cache: StateCache, prompts: Sequence[Key], group: ProcessGroup
) -> tuple[NDArray[np.bool_], int]:
    """What each rank holds, [ranks, prompts], and the states' width, or 0 if none is known."""
    found = group.gather(lambda: (np.array(cache.holds(prompts), dtype=bool), cache.width))
    held, widths = zip(*found, strict=True)
    return np.stack(held), max(widths)


def shares_to_compute(prompts: Sequence[TokenIds], ranks: int) -> list[list[TokenIds]]:
    """Each rank's prompts to compute, at about equal cost.

    A rank gets a consecutive stretch of the sorted prompts, so that prefixes stay shared.
    """
    ordered = sorted(prompts)
    if ranks == 1 or not ordered:
        return [ordered] + [[] for _ in range(ranks - 1)]
    costs = np.array(unshared_lengths(ordered))
    midpoints = np.cumsum(costs) - costs / 2
    owners = midpoints * ranks // costs.sum()
    starts = np.searchsorted(owners, range(ranks + 1)).tolist()
    return [ordered[start:stop] for start, stop in pairwise(starts)]


def readers(held: NDArray[np.bool_]) -> list[int]:
    """The one rank that reads each row. held: [ranks, rows], whether the rank's cache has the row.

    Ranks get equal stretches of rows as far as their caches allow. Machines need not share a cache.
    """
    ranks, rows = held.shape
    chosen = np.arange(rows) * ranks // max(rows, 1)
    for row in np.flatnonzero(~held[chosen, np.arange(rows)]):
        holders = np.flatnonzero(held[:, row])
        chosen[row] = holders[row % len(holders)]
    return [int(rank) for rank in chosen]
