"""Answers on disk, each stored as it arrives, so that no question is paid for twice."""

import hashlib
import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cd_lightning.base.files import unreadable, writing_to


@dataclass(frozen=True)
class Reply:
    """A hosted LLM's `text`, or a local one's `probabilities` of the answers."""

    text: str | None = None
    probabilities: list[float] | None = None


class ReplyCache:
    """The cached replies of one LLM, by question.

    `client` is hashed to name the file. It must hold all that affects a reply but the question.
    """

    def __init__(self, cache_root: Path, client: object) -> None:
        self._path = cache_root / "answers/v1" / f"{_key(client)}.jsonl"
        self._replies: dict[str, Reply] = {}
        self._lock = threading.Lock()
        try:
            lines = self._path.read_bytes().splitlines() if os.path.exists(self._path) else []
        except OSError as error:  # To go on would be to pay for every answer again.
            raise unreadable(self._path, error) from error
        for line in lines:
            with suppress(ValueError, TypeError):  # A killed run's half line is asked again.
                key, content = json.loads(line)
                self._replies.setdefault(key, Reply(**content))

    def get(self, question: object) -> Reply | None:
        return self._replies.get(_key(question))

    def lacking(self, questions: Iterable[Any]) -> list[Any]:
        """The distinct questions that have no reply yet."""
        return [each for each in dict.fromkeys(questions) if self.get(each) is None]

    def add_in_memory(self, question: object, reply: Reply) -> None:
        """Keeps a reply for this run only, so that a later run asks again."""
        self._replies[_key(question)] = reply

    def check_writable(self) -> None:
        self._append(b"")

    def add(self, question: object, reply: Reply) -> None:
        # The line break comes first, to end any half line that a killed run has left.
        self._append(b"\n" + json.dumps([_key(question), asdict(reply)]).encode())
        self.add_in_memory(question, reply)

    def take_back(self) -> None:
        """Removes all replies, since a local LLM's batches proved wrong."""
        self._path.unlink(missing_ok=True)
        self._replies.clear()

    def _append(self, content: bytes) -> None:
        with self._lock, writing_to(self._path.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(content)


def _key(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
