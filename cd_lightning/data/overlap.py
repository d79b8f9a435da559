"""Finds the rows that probes saw in training. A checkpoint holds short hashes, and no text."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np
import xxhash

from cd_lightning.data.examples import Example
from cd_lightning.data.spellings import label_key

TokensById = Mapping[int, Sequence[int]]
_IN_FOLD = struct.Struct("<8sI")  # A hash, and the number of a fold.
_NUMBERED_GROUP = re.compile(r"((pair|group|item|row|id|[pg])[ _-]?)?[0-9]+")


@dataclass(frozen=True)
class TrainingHashes:
    """The training rows, as hashes of 8 bytes each.

    `prompts` has a hash of each row's tokens, and one of its text, which still matches after a
    change of template. After cross-validation, `folds` pairs each hash with the fold that held its
    rows out.
    """

    prompts: bytes
    groups: bytes
    folds: bytes = b""


@dataclass(frozen=True)
class Overlap:
    """What some rows share with the training rows.

    Attributes:
        prompts: The number of rows whose prompt or text occurred in training.
        groups: The number of distinct groups that occurred in training. None if either side has no
            named groups.
        unseen: The ids of the rows that some probes have not seen: those that share neither a
            prompt nor a group, and those in `folds`.
        folds: By row id, the one fold that held out all that the row shares.
    """

    prompts: int
    groups: int | None
    unseen: frozenset[int]
    folds: dict[int, int]


def hash_training_rows(
    rows: Sequence[Example], prompts: TokensById, folds: Mapping[int, int]
) -> TrainingHashes:
    """Hashes the training rows, so that `overlap` can recognize them later."""
    of_prompts = _hashes_by_row(rows, prompts)
    of_groups = {group: _group_hash(group) for group in _groups(rows)}
    by_row = [(row.id, each) for row in rows for each in of_prompts[row.id]]
    by_row += [(row.id, of_groups[row.group]) for row in rows if row.group]
    return TrainingHashes(
        prompts=_packed(chain(*of_prompts.values())),
        groups=_packed(of_groups.values()),
        folds=_packed(_IN_FOLD.pack(each, folds[row]) for row, each in by_row if row in folds),
    )


def overlap(seen: TrainingHashes, rows: Sequence[Example], prompts: TokensById) -> Overlap:
    known_prompts = _unpacked(seen.prompts)
    known_groups = _unpacked(seen.groups)
    hashes = _hashes_by_row(rows, prompts)
    links = {row.id: known_prompts.intersection(hashes[row.id]) for row in rows}
    repeats = [row for row in rows if links[row.id]]
    groups = _groups(rows)
    shared = {group for group in groups if _group_hash(group) in known_groups}
    # Two files may each number their groups from 0. So a numbered group counts as shared only if
    # the rows that are in both files show that the numbering is the same.
    same_numbering = bool(repeats) and _groups(repeats) <= shared
    if not same_numbering:
        groups = {group for group in groups if not _NUMBERED_GROUP.fullmatch(label_key(group))}
        shared &= groups
    for row in rows:
        if row.group in shared:
            links[row.id].add(_group_hash(row.group))
    folds = _holding_out(seen, links)
    return Overlap(
        prompts=len(repeats),
        groups=len(set(map(label_key, shared))) if groups and known_groups else None,
        unseen=frozenset(row for row, own in links.items() if not own or row in folds),
        folds=folds,
    )


def _holding_out(seen: TrainingHashes, links: Mapping[int, set[bytes]]) -> dict[int, int]:
    """By row id, the fold that held out all of the row's `links` to the training rows.

    A row with the prompt of one fold and the group of another was seen by every fold's probes.
    """
    folds_of = defaultdict(set)
    for known, fold in _IN_FOLD.iter_unpack(seen.folds):
        folds_of[known].add(fold)
    found = {row: {k for each in own for k in folds_of[each]} for row, own in links.items()}
    return {row: min(folds) for row, folds in found.items() if len(folds) == 1}


def _hashes_by_row(rows: Sequence[Example], prompts: TokensById) -> dict[int, tuple[bytes, bytes]]:
    hashes = cache(_prompt_hashes)  # Where rows are words, many share a long prompt.
    return {row.id: hashes(prompts[row.id], row.text) for row in rows}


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
