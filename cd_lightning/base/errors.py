"""The two ways to tell the user that something is wrong."""

import math
import textwrap
from dataclasses import dataclass
from typing import get_args


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the cure."""


class EchoedError(InputError):
    """One that another rank on this machine raises too, and that need not be printed twice."""


@dataclass(frozen=True)
class Notice:
    """A doubt about a result that does not stop the run, as listed under `warnings`."""

    code: str
    message: str


def described(error: BaseException) -> str:
    """A library's error, short enough to stand inside a sentence of ours."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300).rstrip(".")


def check_positive(flag: str, value: float | None, unit: str) -> None:
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{flag} is {value}. Pass a number of {unit}, or omit it.")


def check_truth(flag: str, value: object) -> None:
    """From Python, "false" would count as yes."""
    if not isinstance(value, bool):
        raise InputError(f"{flag} is {value!r}. Pass True or False.")


def check_choice(flag: str, value: object, literal: object) -> None:
    """The command line checks a `Literal` itself, but a call from Python does not."""
    if value not in get_args(literal):
        raise InputError(f"{flag} is {value!r}. Pass one of: {', '.join(get_args(literal))}.")
