"""Counts, lists, tables and users' own text, as they stand in a message."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shown(text: str, most: int = 40) -> str:
    """A user's text on one line, short, and with nothing that a terminal would obey."""
    visible = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:most])
    return visible + "..." * (len(text) > most)


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(shown, names[:most])) + more


def aligned(rows: Sequence[Sequence[str]], sides: str = "") -> list[str]:
    """A table's lines. `sides` has "<" or ">" for the first columns, and the rest go right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, sides.ljust(len(widths), ">"), widths, strict=True) for row in rows)
    return ["  ".join(f"{c:{side}{width}}" for c, side, width in row).rstrip() for row in cells]


def size_in_words(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The sentence "Did you mean ...?", with a space before it, if a known name is near."""
    return "".join(f" Did you mean {each}?" for each in get_close_matches(name, known, n=1))


def capitalized(words: str) -> str:
    return words[:1].upper() + words[1:]
