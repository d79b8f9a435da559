"""Keeps the author's folders out of a report, which is made to be sent on."""

import re
from collections import Counter
from collections.abc import Iterable

from cd_lightning.config.checks import members

_SEPARATOR = re.compile(r"[\\/]+")
_FOLDERS = re.compile(r"""(?<![^\s"'(\[=`])(?:[A-Za-z]:)?[\\/](?:[^\s\\/]+[\\/])+""")
_ABSOLUTE_FOLDER = re.compile(r"(?:[A-Za-z]:)?[\\/].+[\\/]")


def tails(paths: Iterable[str]) -> dict[str, str]:
    """For each path, its shortest end that no other has: b/x.csv beside c/x.csv."""
    parts = {path: _SEPARATOR.split(path.strip("\\/")) for path in paths}
    found: dict[str, str] = {}
    length = 0
    while len(found) < len(parts):
        length += 1
        ends = {path: "/".join(own[-length:]) for path, own in parts.items()}
        counts = Counter(ends.values())
        for path, end in ends.items():
            if counts[end] == 1 or length >= len(parts[path]):
                found.setdefault(path, end)
    return found


def without_folders(message: str, sources: Iterable[str] = ()) -> str:
    """A message in which each absolute path is cut down to its last part.

    `sources` are the run's LLM and dataset. Their folders are found even if they hold spaces.
    """
    paths = (path for source in sources for path in members(source))
    folders = [found[0] for path in paths if (found := _ABSOLUTE_FOLDER.match(path))]
    for folder in sorted(folders, key=len, reverse=True):
        message = message.replace(folder, "")
    return _FOLDERS.sub("", message)
