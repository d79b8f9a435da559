"""What a cache knows a row's states by: its prompt's ids and, if it has one, its span."""

from cd_lightning.config.settings import RecordedSettings
from cd_lightning.forward.requests import Read, Request
from cd_lightning.llm.prompts import TokenIds

Key = TokenIds
"""The ids, and then for a span `_SPAN`, its first token and the one past its last."""
_SPAN = 2**32 - 1  # No token has this id.


def key_of(ids: TokenIds, span: range | str | None) -> Key:
    return (*ids, _SPAN, span.start, span.stop) if isinstance(span, range) else ids


def request_for(key: Key, settings: RecordedSettings) -> Request:
    site, pooling = str(settings.site), str(settings.pooling)
    if key[-3:-2] == (_SPAN,):
        return Request(key[:-3], Read(site, pooling, tuple(range(*key[-2:]))))
    return Request(key, Read(site, pooling))
