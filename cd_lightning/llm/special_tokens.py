"""The special tokens around a prompt, such as BOS and EOS, and those typed into its text."""

from collections.abc import Collection, Sequence
from typing import Any

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import listed

TRIAL_TEXT = "The city of Paris is in France."


class SpecialTokens:
    """Puts a tokenizer's special tokens around a prompt's own, by `--data.special_tokens`.

    The tokens that the tokenizer would put first stand there once, whether or not the template has
    them too. A decoder gets none after its prompt, where they would be what is read.
    """

    def __init__(self, tokenizer: Any, mode: str, causal: bool, chat: bool) -> None:
        self._tokenizer, self._mends = tokenizer, mode != "unchanged"
        self._before, self._after = _added_by(tokenizer)
        self._dropped: list[int] = []
        if chat:  # Its template ends the prompt.
            self._before, self._after = self._before if self._mends else [], []
        elif causal and mode == "standard":
            self._after, self._dropped = [], self._after
        self._bos, self._chat = tokenizer.bos_token_id, chat

    def around(self, ids: list[int], closes: bool = True) -> tuple[list[int], int]:
        """The whole prompt, and how far its own tokens have moved. Unless it `closes`, no EOS."""
        before = self._before
        after = self._after if closes else []
        repeats = 0
        if self._mends:
            while ids[repeats : repeats + 2] == [self._bos] * 2:
                repeats += 1
            ids = ids[repeats:]
            before = before[: len(before) - _overlap(before, ids)]
            if self._chat and self._bos in ids:  # A chat template may put a space before its own.
                before = [each for each in before if each != self._bos]
            after = after[_overlap(ids, after) :]
        return before + ids + after, len(before) - repeats

    def notices(self, texts: Sequence[tuple[str, ...]], used: Collection[int]) -> list[Notice]:
        """Of a dropped EOS, and of special tokens in the rows. `used` has all prompts' ids."""
        notices, name = [], self._tokenizer.convert_ids_to_tokens
        if self._dropped:
            message = (
                f"The tokenizer appends {listed(name(self._dropped))} to every text. That was left "
                "out, so that the prompt's own last token is read. For a model that is meant to be "
                "read there, such as an embedding model, pass --data.special_tokens keep_eos."
            )
            notices.append(Notice("appended_eos", message))
        added = self._tokenizer.added_tokens_decoder
        special = {*self._tokenizer.all_special_ids, *(n for n in added if added[n].special)}
        words = name(sorted(special.intersection(used)))
        found = {row: [word for word in words if word in "\n".join(row)] for row in set(texts)}
        typed = [found[row] for row in texts]
        if count := sum(map(bool, typed)):
            message = (
                f"{count:,} of {len(texts):,} texts have a special token typed in them: "
                f"{listed(sorted({word for row in typed for word in row}), 5)}. The LLM reads it "
                "as that token, and not as text. Remove it, unless that is meant."
            )
            notices.append(Notice("special_token_in_text", message))
        return notices


def _added_by(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and those after it."""
    bare, whole = (
        list(tokenizer(TRIAL_TEXT, add_special_tokens=adds, verbose=False)["input_ids"])
        for adds in (False, True)
    )
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return whole[:start], whole[start + len(bare) :]
    raise InputError(
        "The LLM's tokenizer changes a text's tokens when it adds its special ones, so a prompt's "
        "own tokens cannot be told. Choose another --data.llm."
    )


def _overlap(first: list[int], second: list[int]) -> int:
    """How many ids both end the first list and begin the second."""
    sizes = range(min(len(first), len(second)), 0, -1)
    return next((size for size in sizes if first[-size:] == second[:size]), 0)
