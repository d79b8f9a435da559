"""Decodes a file's bytes as text."""

import re

from charset_normalizer import from_bytes

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import listed

# These encodings can only be guessed. A BOM or the rules of UTF-8 confirm the others.
_UNCERTAIN = {"cp1252": "Windows-1252", "utf_16_le": "UTF-16", "utf_16_be": "UTF-16"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_32_le", "utf_32_be", *_UNCERTAIN]


def decode(content: bytes, name: str, encoding: str | None) -> tuple[str, list[Notice]]:
    """The file's text, and a notice if its encoding was a doubtful guess.

    Without an `encoding`, Unicode and Windows-1252 are tried. Every line ending becomes \\n, inside
    cells too.
    """
    chosen = encoding or _detected(content)
    try:
        text = content.decode(chosen)
    except LookupError as error:
        raise InputError(
            f'--data.encoding "{encoding}" is unknown. Pass one such as utf-8, cp1252 or gbk.'
        ) from error
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(chosen, "replace").count("\n") + 1
        raise InputError(
            f"Line {line} of {name} is not valid {chosen}. Name its encoding with "
            "--data.encoding, or save it as UTF-8."
        ) from error
    notices = []
    is_guess = chosen in _UNCERTAIN and not encoding
    special = re.findall(r"[^\x00-\x7f]", text) if is_guess else []
    if special:
        message = (
            f"{name} was read as {_UNCERTAIN[chosen]}, and not as UTF-8, which gives these "
            f"characters: {listed(sorted(set(special)))}. If they are wrong, pass --data.encoding."
        )
        notices.append(Notice("encoding", message))
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(
            f"{name} is not text, xlsx or Parquet: line {line} has a NUL character. If it is "
            "text, remove that, or name its encoding with --data.encoding."
        )
    return re.sub("\r{0,2}\n|\r", "\n", text.removeprefix("\ufeff")), notices


def _detected(content: bytes) -> str:
    """The likeliest encoding. UTF-8 wins if it fits, since other text rarely follows its rules."""
    fitting = from_bytes(content, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    names = [each.encoding for each in fitting]
    is_utf8 = "utf_8" in names and b"\0" not in content
    return "utf-8" if is_utf8 or not names else names[0]
