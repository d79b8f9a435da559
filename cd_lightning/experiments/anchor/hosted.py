"""Replies from an endpoint that speaks OpenAI's chat protocol."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from cd_lightning.config.checks import positive
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.experiments.anchor.question import Question
from cd_lightning.experiments.anchor.replies import Reply, ReplyCache

KEY = "OPENAI_API_KEY"
RETRIES = 8  # The client waits as long as the server asks, or else longer each time.
TIMEOUT_SECONDS = 120.0
_OURS = ("model", "messages", "stream", "n")


@dataclass(frozen=True)
class Endpoint:
    """A hosted LLM's address. `request` has the fields that go with every question."""

    url: str
    request: dict[str, Any] = field(default_factory=lambda: {"temperature": 0, "max_tokens": 16})
    workers: int = 4

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_address = False
        # The address is not repeated, in case that it holds a key.
        if not is_address or "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(
                "--endpoint takes a plain address, such as https://api.openai.com/v1. It is "
                f"stored with the result, so a key belongs in {KEY}."
            )
        if taken := [name for name in self.request if name in _OURS or name.endswith("key")]:
            raise InputError(f"--request cannot set {shown(taken[0])}. Leave it out.")
        positive(int, "requests at a time")("--workers", self.workers)


class HostedClient:
    """Asks a hosted LLM. Of a reply that may quote confidential texts, it keeps only the answer."""

    def __init__(
        self,
        endpoint: Endpoint,
        data: DataSettings,
        question: Question,
        texts: Sequence[Sequence[str]],
    ) -> None:
        self._endpoint, self._llm = endpoint, data.llm
        self._question, self._confidential = question, is_confidential(data.dataset)
        self._key = os.environ.get(KEY, "").strip()
        self.questions = list(map(question.template.render, texts))
        self.settings: dict[str, Any] = {
            "endpoint": endpoint.url.rstrip("/"),
            "request": endpoint.request,
        }
        self.replies = ReplyCache(data.cache_dir, [data.llm, self.settings])
        self.notices: list[Notice] = []

    def ask(self, questions: Sequence[str], advance: Callable[[int], object]) -> None:
        stop = threading.Event()

        def one(prompt: str) -> None:
            try:
                if not stop.is_set():
                    self.replies.add(prompt, Reply(self._reply(client, prompt)))
            except BaseException:
                stop.set()
                raise

        with self._client() as client, ThreadPoolExecutor(self._endpoint.workers) as pool:
            try:
                for done in as_completed([pool.submit(one, each) for each in questions]):
                    done.result()
                    advance(1)
            finally:  # Those under way are paid for, so they end and are kept.
                stop.set()

    def _client(self) -> Any:
        try:
            import openai
        except ImportError as error:
            raise InputError(
                "--endpoint needs OpenAI's client, the extra `hosted`. Run: pip install openai"
            ) from error
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY} has characters that no key has. Copy it again.")
        return openai.OpenAI(
            api_key=self._key or "none",  # A server of one's own needs none.
            base_url=self._endpoint.url,
            max_retries=RETRIES,
            timeout=TIMEOUT_SECONDS,
        )

    def _reply(self, client: Any, prompt: str) -> str:
        import openai

        # No error is chained, since a server's own words may repeat the key.
        try:
            response = client.chat.completions.create(
                model=self._llm,
                messages=[{"role": "user", "content": prompt}],
                extra_body=self._endpoint.request,
            )
            text = self._without_key(response.choices[0].message.content or "")
        except openai.APIStatusError as error:
            if error.code == "content_filter":  # This prompt will never get an answer.
                return ""
            raise self._failure(self._refusal(error)) from None
        except openai.APIConnectionError:
            raise self._failure("cannot be reached. Check the address and the connection") from None
        except (openai.APIError, ValueError, AttributeError, LookupError, TypeError):
            raise self._failure("sent no chat completion. Its address often ends in /v1") from None
        if not self._confidential:
            return text
        label = self._question.read(text)
        return "" if label is None else self._question.answers[label]

    def _refusal(self, error: Any) -> str:
        status = error.status_code
        if status in (401, 403):
            return f"refused the key (HTTP {status}). Set {KEY} to one that may use {self._llm}"
        if status == 429:
            return f"still limited the rate after {RETRIES} retries. Check the quota and --workers"
        words = "" if self._confidential else f": {shown(self._without_key(error.message), 200)}"
        cure = "Try later" if status >= 500 else "Check the address, --data.llm and --request"
        return f"answered HTTP {status}{words}. {cure}"

    def _failure(self, what: str) -> InputError:
        return InputError(
            f"{self._endpoint.url} {what}. The answers so far are kept, and are not asked again."
        )

    def _without_key(self, text: str) -> str:
        """The text without the key. A local server's placeholder, such as "x", is no secret."""
        if not isinstance(text, str):
            raise TypeError
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text
