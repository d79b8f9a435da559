"""What `anchor` takes beside the `--data.*` flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from cd_lightning.config.checks import positive
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import shown
from cd_lightning.runs.formats import from_plain

KEY = "OPENAI_API_KEY"
_RESERVED_FIELDS = ("model", "messages", "stream", "n")


@dataclass(frozen=True)
class AnchorSettings:
    """The words that stand for the labels, and for a hosted LLM how it is reached.

    Attributes:
        endpoint: A hosted LLM's address. Without one, the LLM is local.
        request: The fields that go with every question to a hosted LLM.
    """

    answers: list[str] | None = None
    endpoint: str | None = None
    request: dict[str, Any] = field(default_factory=lambda: {"temperature": 0, "max_tokens": 16})
    workers: int = 4

    @staticmethod
    def of(flags: Mapping[str, Any]) -> "AnchorSettings":
        """The checked settings among `flags`. A flag that is None keeps its default."""
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            settings = from_plain(AnchorSettings, given)
        except ValueError as error:
            raise InputError(f"--{error}.") from None
        if settings.endpoint is None:
            if hosted := given.keys() & {"request", "workers"}:
                raise InputError(f"--{min(hosted)} is for a hosted LLM. Pass its --endpoint too.")
        elif not _is_plain_address(settings.endpoint):
            # The message does not quote the address, which may hold a key.
            raise InputError(
                "--endpoint takes a plain address, such as https://api.openai.com/v1. It is "
                f"stored with the result, so a key belongs in {KEY}."
            )
        for name in settings.request:
            if name in _RESERVED_FIELDS or name.endswith("key"):
                raise InputError(f"--request cannot set {shown(name)}. Leave it out.")
        positive(int, "requests at a time")("--workers", settings.workers)
        return settings


def _is_plain_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(is_address) and not ("@" in parts.netloc or parts.query or parts.fragment)
