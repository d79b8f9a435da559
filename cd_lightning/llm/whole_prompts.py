"""A prompt that is never cut, with its tokens' characters, and the pieces in which it is read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from cd_lightning.llm.drafts import Place
from cd_lightning.llm.token_ids import SharedIds, TokenIds


class Piece(NamedTuple):
    """A prompt that fits the LLM, and stands for a part of a longer one.

    Attributes:
        tokens: The positions in the whole prompt whose states this piece gives.
        shift: What to add to such a position to get the one in `ids`.
    """

    ids: TokenIds
    tokens: range
    shift: int


@dataclass(frozen=True)
class WholePrompt:
    """A row's prompt at its full length, which may be more than the LLM takes.

    Attributes:
        text: The prompt, with its special tokens spelled out.
        offsets: [tokens, 2], the start and stop in `text` of each token.
        spans: The positions of the span's tokens. A role has a range for each of its turns.
        places: Where the row's own texts stand in `text`, each with its field's or turn's number.
        opening: How many tokens lead up to what is read, such as a BOS and a system prompt.
        closing: How many special tokens follow the text, such as an encoder's [SEP].
    """

    ids: TokenIds
    text: str
    offsets: NDArray[np.int32]
    spans: Sequence[range]
    places: Sequence[tuple[int, Place]]
    opening: int
    closing: int = 0

    @classmethod
    def decoded(cls, tokenizer: Any, ids: TokenIds, span: range) -> Self:
        """A prompt that exists only as tokens. Its span, such as a response, is its own text."""
        stream = DecodeStream(skip_special_tokens=False)
        tokens = [stream.step(tokenizer.backend_tokenizer, each) or "" for each in ids]
        edges = np.cumsum([0, *map(len, tokens)], dtype=np.int32)
        # A token with only a character's first bytes ends where the one that completes it does.
        ends = edges[np.searchsorted(edges, edges[:-1], "right").clip(max=len(ids))]
        offsets = np.stack([edges[:-1], ends], axis=1)
        place = int(edges[span.start]), int(edges[span.stop])
        return cls(ids, "".join(tokens), offsets, [span], [(0, place)], span.start)

    @property
    def is_in_span(self) -> NDArray[np.bool_]:
        """For each token, whether one of the spans has it."""
        flags = np.zeros(len(self.ids), dtype=bool)
        for span in self.spans:
            flags[span.start : span.stop] = True
        return flags

    def offsets_in(self, texts: Sequence[str]) -> NDArray[np.int32]:
        """Each token's start and stop in the row's own `texts`, joined by line ends: [tokens, 2].

        A token that holds none of their characters has 0 and 0.
        """
        found = np.zeros_like(self.offsets)
        for number, place in self.places:
            own = texts[number]
            written = self.text[slice(*place)]
            # Noise may stand before the text, and a chat template may have dropped some of it.
            shared = min(own.strip(), written.strip(), key=len)
            if shared not in own or shared not in written:
                continue
            start = place[0] + written.rindex(shared) - own.rindex(shared)
            inside = (self.offsets.clip(*place) - start).clip(0, len(own))
            has_some = inside[:, 0] < inside[:, 1]
            found[has_some] = inside[has_some] + sum(len(each) + 1 for each in texts[:number])
        return found

    def text_at(self, tokens: range) -> str:
        return self.text[self.offsets[tokens[0], 0] : self.offsets[tokens[-1], 1]]

    def token_texts(self) -> list[str]:
        """The text, divided among the tokens. Of several that share a character the last has it."""
        starts = [0, *self.offsets[1:, 0].tolist(), len(self.text)]
        return [self.text[start:stop] for start, stop in pairwise(starts)]

    def pieces(self, limit: int | None, is_causal: bool) -> Iterator[Piece]:
        """Yields pieces of at most `limit` tokens that cover the spans: one, if the prompt fits.

        Neighbours overlap by half. Each repeats the opening, of which a long one keeps its two
        ends, in a quarter of the limit.
        """
        first = self.spans[0].start
        last = self.spans[-1].stop
        if limit is None or len(self.ids) <= limit:
            yield Piece(self.ids, range(first, last), 0)
            return
        end = len(self.ids) - self.closing
        n_repeated = min(self.opening, limit // 4)
        room = limit - n_repeated - self.closing
        starts = [*range(n_repeated, end - room, math.ceil(room / 2)), end - room]
        # An encoder's token needs what follows it too, so it is read in the middle of a piece.
        stops = [start + room - (0 if is_causal else room // 4) for start in starts[:-1]]
        for start, own in zip(starts, pairwise([0, *stops, len(self.ids)]), strict=True):
            opening = self.ids[: min(start, self.opening)]
            repeated = opening[: n_repeated // 2] + opening[len(opening) - (n_repeated + 1) // 2 :]
            ids = SharedIds(repeated + self.ids[start : start + room] + self.ids[end:])
            tokens = range(max(own[0], first), min(own[1], last))
            if tokens:
                yield Piece(ids, tokens, n_repeated - start)
