"""Which rows probes have met in training. A checkpoint holds short hashes, and no text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from cd_lightning.data.examples import Example
from cd_lightning.data.spellings import label_key

TokensById = Mapping[int, Sequence[int]]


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
        groups: The distinct groups that were there. None if either side has no groups.
        unseen: The ids of the rows that share neither.
    """

    prompts: int
    groups: int | None
    unseen: frozenset[int]


def remember(rows: Sequence[Example], prompts: TokensById) -> Seen:
    hashes = (each for row in rows for each in _prompt_hashes(row, prompts))
    return Seen(_packed(hashes), _packed(_group_hash(row.group) for row in rows if row.group))


def overlap(seen: Seen, rows: Sequence[Example], prompts: TokensById) -> Overlap:
    known_prompts, known_groups = _unpacked(seen.prompts), _unpacked(seen.groups)
    repeats = {row.id for row in rows if known_prompts.intersection(_prompt_hashes(row, prompts))}
    groups = {row.id: _group_hash(row.group) for row in rows if row.group}
    related = {row for row, group in groups.items() if group in known_groups}
    return Overlap(
        prompts=len(repeats),
        groups=len(known_groups.intersection(groups.values())) if groups and known_groups else None,
        unseen=frozenset({row.id for row in rows} - repeats - related),
    )


def _prompt_hashes(row: Example, prompts: TokensById) -> tuple[bytes, bytes]:
    ids = np.array(prompts[row.id], dtype="<u4").tobytes()
    return xxhash.xxh3_64_digest(ids), xxhash.xxh3_64_digest(row.text.strip().encode(), seed=1)


def _group_hash(group: str) -> bytes:
    return xxhash.xxh3_64_digest(label_key(group).encode())


def _packed(hashes: Iterable[bytes]) -> bytes:
    return b"".join(sorted(set(hashes)))


def _unpacked(packed: bytes) -> set[bytes]:
    return {packed[start : start + 8] for start in range(0, len(packed), 8)}
