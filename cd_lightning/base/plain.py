"""From the dictionaries and lists of a file back to checked dataclasses."""

from typing import TypeVar

Record = TypeVar("Record")


def from_plain(kind: type[Record], content: object) -> Record:
    """Raises a ValueError that names the first entry which does not fit."""
    import pydantic  # Slow to import.

    try:
        return pydantic.TypeAdapter(kind).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
