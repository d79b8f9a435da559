"""Sees to it that some rank's cache has every prompt's states, with all ranks computing at once."""

import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.files import disk_of, size_in_words
from cd_lightning.base.records import Extraction
from cd_lightning.base.team import Team
from cd_lightning.llm import inventory
from cd_lightning.llm.cache import StateCache
from cd_lightning.llm.division import shares_to_compute
from cd_lightning.llm.extraction import Extractor
from cd_lightning.llm.options import TokenIds


@dataclass(frozen=True)
class Supply:
    """held: [ranks, prompts], whether the rank's cache has the prompt. `computed` is by rank."""

    held: NDArray[np.bool_]
    width: int
    extraction: Extraction
    computed: list[int]
    notices: list[Notice]


def supply_states(
    extractor: Extractor,
    prompts: Sequence[TokenIds],
    team: Team,
    scratch_bytes: Callable[[int], int] = lambda _: 0,
    progress: bool = False,
) -> Supply:
    """`scratch_bytes` gives, for the states' width, what else this rank will put on that disk."""
    started, cache = time.perf_counter(), extractor.cache
    held, width = _survey(cache, prompts, team)
    missing = {prompt for prompt, found in zip(prompts, held.sum(0), strict=True) if not found}
    mine = shares_to_compute(list(missing), team.size)[team.rank]

    expected = width or extractor.width
    _check_room(
        cache, len(mine) * cache.spec.bytes_per_prompt(expected) + scratch_bytes(expected), team
    )
    shown = progress and team.rank == 0 and bool(missing)
    with tqdm(total=len(missing), desc="Hidden states", unit=" prompts", disable=not shown) as bar:
        works = team.gather(
            lambda: extractor.compute(mine, team.advance), lambda done: bar.update(done - bar.n)
        )
    if missing:
        held, width = _survey(cache, prompts, team)
    if width is None or not held.any(0).all():
        raise InputError(f"{cache.folder} was cleared during the run. Run the same command again.")
    if held[team.rank].any():
        inventory.note_use(cache.folder, extractor.listed_name)
    extraction = Extraction(
        prompts=len(prompts),
        computed=len(missing),
        tokens=sum(work.tokens for work in works),
        check_tokens=sum(work.check_tokens for work in works),
        seconds=time.perf_counter() - started,
    )
    notices = {notice.code: notice for work in reversed(works) for notice in work.notices}
    return Supply(held, width, extraction, [work.computed for work in works], [*notices.values()])


def _survey(
    cache: StateCache, prompts: Sequence[TokenIds], team: Team
) -> tuple[NDArray[np.bool_], int | None]:
    found = team.gather(lambda: (np.array(cache.holds(prompts)), cache.width))
    return np.stack([held for held, _ in found]), max((width or 0 for _, width in found)) or None


def _check_room(cache: StateCache, need: int, team: Team) -> None:
    """Ranks on one machine add up their needs."""
    claims = team.gather(lambda: (socket.gethostname(), *disk_of(cache.root), need))

    def check() -> None:
        *disk, free, _ = claims[team.rank]
        needed = sum(size for *other, _, size in claims if other == disk)
        if needed > free:
            raise InputError(
                f"This run needs {size_in_words(needed)} more in {cache.root}, but "
                f"{size_in_words(free)} are free. Make room (`cd-lightning cache` lists what is "
                "stored), or pass another --data.cache_dir, or a --data.limit."
            )

    team.gather(check)
