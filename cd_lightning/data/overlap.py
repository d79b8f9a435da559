"""Finds the rows that probes saw in training. A checkpoint holds short hashes, and no text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from cd_lightning.data.examples import Example
from cd_lightning.data.spellings import label_key

TokensById = Mapping[int, Sequence[int]]
_NUMBERED_GROUP = re.compile(r"((pair|group|item|row|id|[pg])[ _-]?)?[0-9]+")


@dataclass(frozen=True)
class TrainingHashes:
    """The training rows, as hashes of 8 bytes each.

    `prompts` has a hash of each row's tokens, and one of its text, which still matches after a
    change of template.
    """

    prompts: bytes
    groups: bytes


@dataclass(frozen=True)
class Overlap:
    """What some rows share with the training rows.

    Attributes:
        prompts: The number of rows whose prompt or text occurred in training.
        groups: The number of distinct groups that occurred in training. None if either side has no
            named groups.
        unseen: The ids of the rows that share neither a prompt nor a group.
    """

    prompts: int
    groups: int | None
    unseen: frozenset[int]


def hash_training_rows(rows: Sequence[Example], prompts: TokensById) -> TrainingHashes:
    """Hashes the training rows, so that `overlap` can recognize them later."""
    distinct = {(prompts[row.id], row.text) for row in rows}
    hashes = (each for prompt in distinct for each in _prompt_hashes(*prompt))
    return TrainingHashes(_packed(hashes), _packed(map(_group_hash, _groups(rows))))


def overlap(seen: TrainingHashes, rows: Sequence[Example], prompts: TokensById) -> Overlap:
    known_prompts = _unpacked(seen.prompts)
    known_groups = _unpacked(seen.groups)
    distinct = {(prompts[row.id], row.text) for row in rows}
    seen_before = {each for each in distinct if known_prompts.intersection(_prompt_hashes(*each))}
    repeats = [row for row in rows if (prompts[row.id], row.text) in seen_before]
    groups = _groups(rows)
    shared = {group for group in groups if _group_hash(group) in known_groups}
    # Two files may each number their groups from 0. So a numbered group counts as shared only if
    # the rows that are in both files show that the numbering is the same.
    same_numbering = bool(repeats) and _groups(repeats) <= shared
    if not same_numbering:
        groups = {group for group in groups if not _NUMBERED_GROUP.fullmatch(label_key(group))}
        shared &= groups
    related = {row.id for row in repeats} | {row.id for row in rows if row.group in shared}
    return Overlap(
        prompts=len(repeats),
        groups=len(set(map(label_key, shared))) if groups and known_groups else None,
        unseen=frozenset({row.id for row in rows} - related),
    )


def _groups(rows: Sequence[Example]) -> set[str]:
    return {row.group for row in rows if row.group}


def _prompt_hashes(ids: Sequence[int], text: str) -> tuple[bytes, bytes]:
    content = np.array(tuple(ids), dtype="<u4").tobytes()
    return xxhash.xxh3_64_digest(content), xxhash.xxh3_64_digest(text.strip().encode(), seed=1)


def _group_hash(group: str) -> bytes:
    return xxhash.xxh3_64_digest(label_key(group).encode())


def _packed(hashes: Iterable[bytes]) -> bytes:
    return b"".join(sorted(set(hashes)))


def _unpacked(packed: bytes) -> set[bytes]:
    return {packed[start : start + 8] for start in range(0, len(packed), 8)}
