"""Counts, lists, tables and users' own text, as they stand in a message."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shown(text: str, most: int = 40) -> str:
    """A user's text on one line, short, and with nothing that a terminal would obey."""
    visible = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:most])
    return f"{visible}..." if len(text) > most else visible


def listed(names: Iterable[str], most: int = 12, show: Callable[[str], str] = shown) -> str:
    """The first few names, each as `show` gives it, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(show, names[:most])) + more


def aligned(rows: Sequence[Sequence[str]], sides: str = "") -> list[str]:
    """A table's lines. `sides` aligns the first columns with "<" or ">". The rest align right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = sides.ljust(len(widths), ">")
    lines = []
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        line = "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)
        lines.append(line.rstrip())
    return lines


def size_in_words(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The sentence "Did you mean ...?", with a space before it, if a known name is near."""
    matches = get_close_matches(name, known, n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def capitalized(words: str) -> str:
    return words[:1].upper() + words[1:]
