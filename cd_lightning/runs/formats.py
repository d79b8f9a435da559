"""Writes and reads the stored files, each with the number of its format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from cd_lightning.config.errors import InputError, described
from cd_lightning.runs.migrations import MIGRATIONS

Record = TypeVar("Record")
Content = dict[str, Any]


def stamped(kind: str, content: Content) -> Content:
    """The content with the current format number of its `kind` added."""
    return {"format": 1 + len(MIGRATIONS[kind]), **content}


def migrated(kind: str, content: Content, name: object) -> Content:
    """Converts stored content to the current format. `name` names the file in an error."""
    steps = MIGRATIONS[kind]
    version = content["format"]
    if version > 1 + len(steps):
        raise InputError(f"{name} is from a newer cd_lightning. Upgrade to read it.")
    for step in steps[version - 1 :]:
        content = step(content)
    return content


def stored_json(kind: str, content: Content) -> bytes:
    """The bytes of a JSON file with its format number. Objects are written as their attributes."""
    text = json.dumps(stamped(kind, content), indent=2, allow_nan=False, default=vars)
    return text.encode() + b"\n"


@contextmanager
def reading_stored(file: Path, kind: str) -> Iterator[Content]:
    """Gives a JSON file's migrated content. An error in the block is reported as a damaged file."""
    try:
        yield migrated(kind, json.loads(file.read_bytes()), file)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{file} is not a result of cd_lightning, or is damaged: {described(error)}."
        ) from error


def from_plain(kind: type[Record], content: object) -> Record:
    """A checked record from dictionaries and lists. A ValueError names the first bad field."""
    import pydantic  # Slow to import.

    try:
        record: Record = _adapter(cast(type, kind)).validate_python(content)
        return record
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or kind.__name__.lower()
        raise ValueError(f"{place}: {first['msg']}") from error


@cache
def _adapter(kind: type) -> Any:
    """pydantic's validator of a record, which takes far longer to build than to use."""
    import pydantic  # Slow to import.

    return pydantic.TypeAdapter(kind)
