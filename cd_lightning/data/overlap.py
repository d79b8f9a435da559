"""Which rows probes have met in training. A checkpoint holds short hashes, and no text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from cd_lightning.data.examples import Example
from cd_lightning.data.spellings import label_key

TokensById = Mapping[int, tuple[int, ...]]
_NUMBER = re.compile(r"((pair|group|item|row|id|[pg])[ _-]?)?[0-9]+")


@dataclass(frozen=True)
class Seen:
    """The training rows, as hashes of 8 bytes each.

    `prompts` has the texts' hashes too, which outlast a change of template.
    """

    prompts: bytes
    groups: bytes


@dataclass(frozen=True)
class Overlap:
    """What some rows share with the training rows.

    Attributes:
        prompts: The rows whose prompt or text was there.
        groups: The distinct groups that were there. None if either side has no named groups.
        unseen: The ids of the rows that share neither.
    """

    prompts: int
    groups: int | None
    unseen: frozenset[int]


def remember(rows: Sequence[Example], prompts: TokensById) -> Seen:
    distinct = {(prompts[row.id], row.text) for row in rows}
    hashes = (each for prompt in distinct for each in _prompt_hashes(*prompt))
    return Seen(_packed(hashes), _packed(map(_group_hash, _groups(rows))))


def overlap(seen: Seen, rows: Sequence[Example], prompts: TokensById) -> Overlap:
    known_prompts = _unpacked(seen.prompts)
    known_groups = _unpacked(seen.groups)
    distinct = {(prompts[row.id], row.text) for row in rows}
    met = {each for each in distinct if known_prompts.intersection(_prompt_hashes(*each))}
    repeats = [row for row in rows if (prompts[row.id], row.text) in met]
    groups = _groups(rows)
    shared = {group for group in groups if _group_hash(group) in known_groups}
    # Two files may each count their groups from 0. Rows that are in both show if they count alike.
    count_alike = bool(repeats) and _groups(repeats) <= shared
    if not count_alike:
        groups = {group for group in groups if not _NUMBER.fullmatch(label_key(group))}
        shared &= groups
    related = {row.id for row in [*repeats, *(row for row in rows if row.group in shared)]}
    return Overlap(
        prompts=len(repeats),
        groups=len(set(map(label_key, shared))) if groups and known_groups else None,
        unseen=frozenset({row.id for row in rows} - related),
    )


def _groups(rows: Sequence[Example]) -> set[str]:
    return {row.group for row in rows if row.group}


def _prompt_hashes(ids: tuple[int, ...], text: str) -> tuple[bytes, bytes]:
    content = np.array(ids, dtype="<u4").tobytes()
    return xxhash.xxh3_64_digest(content), xxhash.xxh3_64_digest(text.strip().encode(), seed=1)


def _group_hash(group: str) -> bytes:
    return xxhash.xxh3_64_digest(label_key(group).encode())


def _packed(hashes: Iterable[bytes]) -> bytes:
    return b"".join(sorted(set(hashes)))


def _unpacked(packed: bytes) -> set[bytes]:
    return {packed[start : start + 8] for start in range(0, len(packed), 8)}
