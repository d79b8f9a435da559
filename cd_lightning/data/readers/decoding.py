"""From a file's bytes to its text."""

import json
import re

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.words import listed

_CURE = "Name its encoding with --data.encoding, or save it as UTF-8."


def decode(content: bytes, name: str, encoding: str | None) -> tuple[str, list[Notice]]:
    """Unicode, or else Windows-1252. Every line ends in \\n, inside cells too."""
    chosen, notices = encoding or json.detect_encoding(content), []
    try:
        text = content.decode(chosen)
    except LookupError as error:
        raise InputError(
            f'--data.encoding "{encoding}" is unknown. Pass one such as utf-8, cp1252 or gbk.'
        ) from error
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(chosen, "replace").count("\n") + 1
        if encoding or chosen != "utf-8" or not _is_western(content):
            raise InputError(f"Line {line} of {name} is not valid {chosen}. {_CURE}") from error
        text = content.decode("cp1252")
        special = listed(sorted(set(re.findall(r"[^\x00-\x7f]", text))))
        message = (
            f"{name} is not UTF-8, and was read as Windows-1252, which gives these characters: "
            f"{special}. If they are wrong, pass --data.encoding."
        )
        notices.append(Notice("encoding", message))
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(
            f"{name} is not text, xlsx or Parquet: line {line} has a NUL character. If it is "
            "text, remove that, or name its encoding with --data.encoding."
        )
    return re.sub("\r{0,2}\n|\r", "\n", text.removeprefix("\ufeff")), notices


def _is_western(content: bytes) -> bool:
    """Other scripts give whole words of high bytes, and damaged UTF-8 keeps its pairs."""
    return not re.search(
        rb"[\xc0-\xff]{5}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d]|\xc3[\x80-\xbf]|\xe2\x80", content
    )
