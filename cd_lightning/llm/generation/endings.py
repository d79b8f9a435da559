"""Where a response ends: at an end token, or at one of the texts that stop it."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from cd_lightning.llm.generation.reasoning import after_reasoning, ends_in_reasoning
from cd_lightning.llm.token_ids import TokenIds

LINE_END = ("\n",)


@dataclass(frozen=True)
class Response:
    """What an LLM has answered to one prompt.

    Attributes:
        text: Without the spaces around it. Special tokens that mark its parts are spelled out.
        answer: The part of the text that follows any reasoning.
        ids: Its tokens, without the end token or the text that stopped it.
        words: The positions in `ids` from its first token with text to its last.
        confidence: The mean log-probability of `ids`, or without any, that of the end token.
        is_cut_off: Whether it was stopped by the limit on new tokens.
    """

    prompt: TokenIds
    text: str
    answer: str
    ids: TokenIds
    words: range
    confidence: float
    is_cut_off: bool


class Ending:
    """The rule by which the responses of one run end.

    A stop that is only whitespace, such as a line end, counts once the response has some text.
    """

    def __init__(self, tokenizer: Any, end_tokens: Collection[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self.end_tokens = frozenset(end_tokens)
        self.stops = tuple(stops)
        self._pieces: dict[int, str] = {}
        self._silent = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}

    def may_end(self, token: int) -> bool:
        """Whether a response is likely to end at this token, if the right ones came before it."""
        piece = self._piece(token)
        return token in self.end_tokens or any(stop[-1] in piece for stop in self.stops)

    def place(self, tokens: Sequence[int]) -> int | None:
        """The position of the token that ends the response, or None if it goes on."""

        def has_stopped(at: int) -> bool:
            text = self._decoded(tokens[: at + 1])
            return self._before_stop(text) != text

        end = next((at for at, each in enumerate(tokens) if each in self.end_tokens), len(tokens))
        if self.stops and has_stopped(end - 1):
            return bisect_left(range(end), True, key=has_stopped)
        return end if end < len(tokens) else None

    def response(
        self, prompt: TokenIds, tokens: Sequence[int], log_probs: Sequence[float]
    ) -> Response:
        """The response that the tokens after a prompt make, each with its log-probability."""
        end = self.place(tokens)
        said = tokens if end is None else tokens[: end + 1]
        own = [token for token in said if token not in self.end_tokens]
        text = self._before_stop(self._decoded(own))
        length = len(tokens) if end is None else end
        while len(self._decoded(tokens[:length])) > len(text):
            length -= 1  # A stop may have several tokens.
        if self._decoded(tokens[:length]).strip() != text.strip():
            length += 1  # A token such as ".\n" both belongs to the response and ends it.
        with_text = [at for at in range(length) if self._piece(tokens[at]).strip()]
        words = range(with_text[0], with_text[-1] + 1) if with_text else range(0)
        special = [self._decoded([token]) for token in own if not self._piece(token)]
        is_opened = ends_in_reasoning(self._decoded(prompt))
        answer = after_reasoning(text, filter(None, special), is_opened)
        counted = log_probs[: max(1, length)]
        confidence = sum(counted) / len(counted)
        return Response(
            prompt, text.strip(), answer, tuple(tokens[:length]), words, confidence, end is None
        )

    def _before_stop(self, text: str) -> str:
        indent = len(text) - len(text.lstrip())
        places = (text.find(stop, indent if stop.isspace() else 0) for stop in self.stops)
        return text[: min((at for at in places if at >= 0), default=None)]

    def _piece(self, token: int) -> str:
        """A token's text, which is empty for a special token."""
        if token not in self._pieces:
            self._pieces[token] = self._decoded([token], skip_special_tokens=True)
        return self._pieces[token]

    def _decoded(self, tokens: Sequence[int], **options: bool) -> str:
        said = [token for token in tokens if token not in self._silent]
        return str(self._tokenizer.decode(said, clean_up_tokenization_spaces=False, **options))
