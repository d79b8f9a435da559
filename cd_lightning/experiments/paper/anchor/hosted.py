"""Replies from an endpoint that speaks OpenAI's chat protocol."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, non_default
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.experiments.paper.anchor.question import Question
from cd_lightning.experiments.paper.anchor.replies import Reply, ReplyCache
from cd_lightning.experiments.paper.anchor.settings import KEY, AnchorSettings

RETRIES = 8  # The client waits as long as the server asks, or else longer each time.
CLIENT_WAIT = 120  # The longest Retry-After, in seconds, that OpenAI's client waits out itself.
LONGEST_WAIT = 3600  # A longer Retry-After ends the run.
MAX_CUT_OFF = 8  # The run ends if this many replies are cut off before any holds an answer.
TIMEOUT_SECONDS = 120.0
_MORE_TOKENS_ADVICE = "Pass a request such as --request '{\"max_completion_tokens\": 2000}'"

log = logging.getLogger(__name__)


class HostedClient:
    """Asks a hosted LLM.

    For a confidential dataset it stores only the answer, since a reply may quote the text.
    """

    def __init__(
        self,
        settings: AnchorSettings,
        data: DataSettings,
        question: Question,
        texts: Sequence[Sequence[str]],
    ) -> None:
        local = [name for name in non_default(data, Tag.LOADING) if name != "llm"]
        if data.max_tokens:
            local.append("max_tokens")
        if local:
            raise InputError(f"--data.{local[0]} has no hold on a hosted LLM. Leave it out.")
        self._url = str(settings.endpoint).rstrip("/")
        self._workers = settings.workers
        self._llm = data.llm
        self._question = question
        self._confidential = is_confidential(data.dataset)
        self._key = os.environ.get(KEY, "").strip()
        self.questions = list(map(question.template.render, texts))
        self.settings: dict[str, Any] = {"endpoint": self._url, "request": settings.request}
        self.replies = ReplyCache(data.cache_dir, [data.llm, self.settings])
        self.notices: list[Notice] = []
        self._request = settings.request
        self._stop = threading.Event()
        self._cut_off: list[str] = []
        self._has_answer = False

    def ask(self, show: Callable[[int], object]) -> None:
        """Asks the questions that have no reply, and calls `show` with how many are done."""
        questions = self.replies.lacking(self.questions)
        stop = self._stop

        def ask_one(prompt: str) -> None:
            try:
                if not stop.is_set():
                    self._keep(prompt, *self._reply(client, prompt))
            except BaseException:
                stop.set()
                raise

        with self._client() as client, ThreadPoolExecutor(self._workers) as pool:
            try:
                futures = [pool.submit(ask_one, each) for each in questions]
                for done, future in enumerate(as_completed(futures), 1):
                    future.result()
                    show(done)
            finally:
                # No new request starts. Running ones are paid for, so they finish and are kept.
                stop.set()
        if self._cut_off:
            message = (
                f"{len(self._cut_off):,} of {len(questions):,} replies were cut off at the limit "
                f"of tokens. Only their whole clauses were read, and they are not kept. "
                f"{_MORE_TOKENS_ADVICE}."
            )
            self.notices.append(Notice("cut_off", message))

    def _keep(self, prompt: str, text: str, is_cut_off: bool) -> None:
        """Stores a reply. A cut-off one is not written to disk, so a later run asks again."""
        if is_cut_off:
            text = self._question.whole_clauses(text)
        label = self._question.read(text)
        self._has_answer |= label is not None
        if self._confidential:
            text = "" if label is None else self._question.answers[label]
        if not is_cut_off:
            self.replies.add(prompt, Reply(text))
            return
        self.replies.add_in_memory(prompt, Reply(text))
        self._cut_off.append(prompt)
        if len(self._cut_off) >= MAX_CUT_OFF and not self._has_answer:
            raise self._failure(
                f"cut off {MAX_CUT_OFF} replies before any answer. {_MORE_TOKENS_ADVICE}"
            )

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
            base_url=self._url,
            max_retries=RETRIES,
            timeout=TIMEOUT_SECONDS,
        )

    def _reply(self, client: Any, prompt: str) -> tuple[str, bool]:
        """The reply's text, and whether the limit of tokens cut it off."""
        import openai

        # No error is chained, since a server's own words may repeat the key.
        for retries_left in range(RETRIES, -1, -1):
            request = self._request
            try:
                messages = [{"role": "user", "content": prompt}]
                response = client.chat.completions.create(
                    model=self._llm, messages=messages, extra_body=request
                )
                choice = response.choices[0]
                text = self._without_key(choice.message.content or "")
                return text, choice.finish_reason == "length"
            except openai.APIStatusError as error:
                if error.code == "content_filter":  # This prompt will never get an answer.
                    return "", False
                if not retries_left or not self._prepare_retry(error, request):
                    raise self._failure(self._refusal(error)) from None
            except openai.APIConnectionError:
                raise self._failure(
                    "cannot be reached. Check the address and the connection"
                ) from None
            except (openai.APIError, ValueError, AttributeError, LookupError, TypeError):
                raise self._failure(
                    "sent no chat completion. Its address often ends in /v1"
                ) from None
        raise AssertionError("The last try returns or raises.")

    def _prepare_retry(self, error: Any, sent: dict[str, Any]) -> bool:
        """Returns whether a refused request is worth sending again, and prepares for that.

        It renames `max_tokens` as newer models want, or waits out a pause too long for the client.
        """
        if error.status_code == 400 and "max_tokens" in sent:
            wants_new_name = error.param == "max_tokens" or "max_completion_tokens" in error.message
            if wants_new_name:
                names = {"max_tokens": "max_completion_tokens"}
                self._request = {names.get(name, name): value for name, value in sent.items()}
            return bool(wants_new_name)
        seconds = _retry_after(error)
        if not CLIENT_WAIT < seconds <= LONGEST_WAIT:
            return False
        log.warning("%s asks for a pause of %d s. Waiting.", self._url, seconds)
        return not self._stop.wait(seconds)

    def _refusal(self, error: Any) -> str:
        """Describes an HTTP error and what to do, in words that follow the endpoint's address."""
        status = error.status_code
        if status in (401, 403):
            return f"refused the key (HTTP {status}). Set {KEY} to one that may use {self._llm}"
        seconds = _retry_after(error)
        if seconds > LONGEST_WAIT:
            return f"asks for a pause of {seconds / 3600:.1f} hours. Run the command again then"
        if status == 400 and error.param == "temperature":
            return (
                f"takes no temperature for {self._llm}, as reasoning models do not. "
                f"{_MORE_TOKENS_ADVICE}"
            )
        if status == 429:
            return f"still limited the rate after {RETRIES} retries. Check the quota and --workers"
        words = "" if self._confidential else f": {shown(self._without_key(error.message), 200)}"
        advice = "Try later" if status >= 500 else "Check the address, --data.llm and --request"
        return f"answered HTTP {status}{words}. {advice}"

    def _failure(self, what: str) -> InputError:
        return InputError(
            f"{self._url} {what}. The answers so far are kept, and are not asked again."
        )

    def _without_key(self, text: str) -> str:
        """The text without the key. A local server's placeholder, such as "x", is no secret."""
        if not isinstance(text, str):
            raise TypeError  # `_reply` reports this as a malformed completion.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _retry_after(error: Any) -> float:
    """The seconds of a Retry-After header, which is a number or a date. Without one, 0."""
    header = error.response.headers.get("retry-after", "0")
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0
