"""Where a response ends: at an end token or, outside a chat, at the first line end after text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from cd_lightning.llm.token_ids import TokenIds


@dataclass(frozen=True)
class Response:
    """What an LLM has answered to one prompt.

    Attributes:
        text: Without the spaces around it.
        ids: Its tokens, without the end token or line end that stopped it.
        words: The positions in `ids` from its first token with text to its last.
        confidence: The mean log-probability of `ids`, or without any, that of the end token.
        is_cut_off: Whether it was stopped by the limit on new tokens.
    """

    text: str
    ids: TokenIds
    words: range
    confidence: float
    is_cut_off: bool


class Ending:
    """The rule by which the responses of one run end."""

    def __init__(self, tokenizer: Any, end_tokens: Collection[int], at_line_end: bool) -> None:
        self._tokenizer = tokenizer
        self.end_tokens = frozenset(end_tokens)
        self.at_line_end = at_line_end
        self._pieces: dict[int, str] = {}

    def may_end(self, token: int) -> bool:
        """Whether a response can end at this token, if the right ones came before it."""
        return token in self.end_tokens or (self.at_line_end and "\n" in self._piece(token))

    def place(self, tokens: Sequence[int]) -> int | None:
        """The position of the token that ends the response, or None if it goes on."""
        has_text = False
        for at, token in enumerate(tokens):
            if token in self.end_tokens:
                return at
            piece = self._piece(token)
            if self.at_line_end and "\n" in (piece if has_text else piece.lstrip()):
                return at
            has_text = has_text or bool(piece.strip())
        return None

    def response(self, tokens: Sequence[int], log_probs: Sequence[float]) -> Response:
        """The response that some generated tokens make, each with its log-probability."""
        end = self.place(tokens)
        length = len(tokens) if end is None else end
        text = self._decoded(tokens[:length]).strip()
        if end is not None and tokens[end] not in self.end_tokens:
            # A token such as ".\n" both belongs to the response and ends it.
            whole = self._decoded(tokens[: end + 1]).lstrip().partition("\n")[0].strip()
            if whole != text:
                text = whole
                length += 1
        with_text = [at for at in range(length) if self._piece(tokens[at]).strip()]
        words = range(with_text[0], with_text[-1] + 1) if with_text else range(0)
        counted = log_probs[: max(1, length)]
        confidence = sum(counted) / len(counted)
        return Response(text, tuple(tokens[:length]), words, confidence, end is None)

    def _piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self._decoded([token])
        return self._pieces[token]

    def _decoded(self, tokens: Sequence[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(tokens), **options))
