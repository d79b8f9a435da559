"""The cache's key for a row's states: its prompt's token ids and, if it has one, its span."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cd_lightning.llm.prompts import tokens_fingerprint
from cd_lightning.llm.requests import Read, Request
from cd_lightning.llm.settings import Reading
from cd_lightning.llm.token_ids import TokenIds

_SPAN_MARKER = 2**32 - 1  # Separates the ids from the span in a hash. No token has this id.
# A fingerprint takes in a prompt of more tokens only once, and not again for each of its spans.
LONG_PROMPT = 1000


class SpanKey(NamedTuple):
    """A prompt, its span's first token, and the one past its last."""

    ids: TokenIds
    start: int
    stop: int


Key = TokenIds | SpanKey


def key_of(ids: TokenIds, span: range | str | None) -> Key:
    return SpanKey(ids, span.start, span.stop) if isinstance(span, range) else ids


def ids_of(key: Key) -> TokenIds:
    return key.ids if isinstance(key, SpanKey) else key


def in_order(keys: Iterable[Key]) -> list[Key]:
    """Sorts keys by their prompts, and those of one prompt by their spans."""
    return sorted(keys, key=lambda key: key if isinstance(key, SpanKey) else (key,))


def request_for(key: Key, settings: Reading) -> Request:
    positions = tuple(range(key.start, key.stop)) if isinstance(key, SpanKey) else None
    return Request(ids_of(key), Read(settings.site, str(settings.pooling), positions))


def key_digest(key: Key) -> bytes:
    """The SHA-256 of a key's ids, followed for a span by `_SPAN_MARKER` and its two ends."""
    if not isinstance(key, SpanKey):
        return hashlib.sha256(_as_bytes(key)).digest()
    whole = _hash_of_ids(key.ids).copy()
    whole.update(_as_bytes((_SPAN_MARKER, key.start, key.stop)))
    return bytes(whole.digest())


def keys_fingerprint(keys: Iterable[Key]) -> str:
    def numbers() -> Iterable[TokenIds]:
        previous_ids = None
        for key in keys:
            if isinstance(key, SpanKey):
                is_repeat = key.ids is previous_ids and len(key.ids) > LONG_PROMPT
                ids = () if is_repeat else key.ids
                yield (*ids, _SPAN_MARKER, key.start, key.stop)
                previous_ids = key.ids
            else:
                yield key

    return tokens_fingerprint(numbers())


@lru_cache(maxsize=2**10)
def _hash_of_ids(ids: TokenIds) -> Any:
    return hashlib.sha256(_as_bytes(ids))


def _as_bytes(numbers: TokenIds) -> bytes:
    return np.array(numbers, dtype="<u4").tobytes()
