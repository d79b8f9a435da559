"""A prompt as the ids of its tokens."""

from collections.abc import Sequence
from functools import cached_property

TokenIds = tuple[int, ...]


class SharedIds(tuple[int, ...]):
    """Ids that many rows have, as a sentence's words do. A tuple would hash them anew for each."""

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens, or characters, both begin with."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
