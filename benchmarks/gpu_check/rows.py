"""A row of the check's table."""

from collections.abc import Iterable
from typing import NamedTuple

FAILED = "FAILED"


class Row(NamedTuple):
    what: str
    measured: str
    target: str = ""
    verdict: str = ""


def error(what: str, found: float, most: float) -> Row:
    """A row on accuracy. An error above its limit fails the check."""
    return Row(what, f"{found:.1e}", f"<= {most:.0e}", "ok" if found <= most else FAILED)


def failures(messages: Iterable[str]) -> list[Row]:
    return [Row(each, "", "", FAILED) for each in messages]


def speed(what: str, found: float, least: float, unit: str) -> Row:
    """A row on speed. A miss does not fail the check, since the targets are for an H100."""
    verdict = "ok" if found >= least else "missed"
    return Row(what, f"{found:.2f}{unit}", f">= {least:g}{unit}", verdict)
