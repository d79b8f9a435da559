"""Records as versioned JSON, and from a file's dictionaries and lists back to checked ones."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from cd_lightning.base.errors import InputError, described

Record = TypeVar("Record")


def stored_json(version: int, content: dict[str, Any]) -> bytes:
    return json.dumps({"format": version, **content}, indent=2, allow_nan=False).encode() + b"\n"


@contextmanager
def reading_stored(file: Path, version: int) -> Iterator[dict[str, Any]]:
    """Gives the file's content. Whatever does not fit within the block is the file's fault."""
    try:
        content = json.loads(file.read_bytes())
        if content["format"] > version:
            raise InputError(f"{file} is from a newer cd_lightning. Upgrade to read it.")
        yield content
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{file} is not a result of cd_lightning, or is damaged: {described(error)}."
        ) from error


def from_plain(kind: type[Record], content: object) -> Record:
    """Raises a ValueError that names the first entry which does not fit."""
    import pydantic  # Slow to import.

    try:
        return pydantic.TypeAdapter(kind).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
