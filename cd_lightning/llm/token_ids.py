"""A prompt as the ids of its tokens."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

TokenIds = tuple[int, ...]


class SharedIds(tuple[int, ...]):
    """Token ids that remember their hash, for a prompt that many rows share.

    Each word of a sentence may be a row, and a plain tuple would be hashed again for each.
    """

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix of two sequences of tokens or characters."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def unshared_lengths(ordered: Sequence[TokenIds]) -> list[int]:
    """For each of some sorted prompts, its tokens beyond those it shares with the one before."""
    return [len(ids) - shared_length(before, ids) for before, ids in pairwise([(), *ordered])]
