"""From a file's bytes to its text."""

import re

from charset_normalizer import from_bytes

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import listed

# Nothing in a file confirms these, as a BOM or the rules of UTF-8 do the others.
_UNCERTAIN = {"cp1252": "Windows-1252", "utf_16_le": "UTF-16", "utf_16_be": "UTF-16"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_32_le", "utf_32_be", *_UNCERTAIN]


def decode(content: bytes, name: str, encoding: str | None) -> tuple[str, list[Notice]]:
    """The text, by default as Unicode or Windows-1252. Every line ends in \\n, inside cells too."""
    chosen, notices = encoding or _detected(content), []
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
    if chosen in _UNCERTAIN and not encoding and (special := re.findall(r"[^\x00-\x7f]", text)):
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
    """Of the encodings that fit, UTF-8 wins: other text does not follow its rules by chance."""
    fitting = from_bytes(content, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    names = [each.encoding for each in fitting]
    return "utf-8" if not names or ("utf_8" in names and b"\0" not in content) else names[0]
