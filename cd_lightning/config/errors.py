"""The errors and warnings that tell a user what is wrong."""

import textwrap
from dataclasses import dataclass


class InputError(ValueError):
    """An error that the user can put right. The message names the cause and the cure."""


class EchoedError(InputError):
    """An error that another rank on this machine raises too, and that need not be printed twice."""


class LostRankError(InputError):
    """Another rank has died, so no more work can be done together."""

    def __str__(self) -> str:
        return (
            "Another rank died, or cannot be reached. Look at its output, and then run the same "
            "command again: the states computed so far are in the cache."
        )


@dataclass(frozen=True)
class Notice:
    """A warning about a result that does not stop the run, as listed under `warnings`."""

    code: str
    message: str


def described(error: BaseException) -> str:
    """A library's error, short enough to stand inside a sentence of ours."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300).rstrip(".")
