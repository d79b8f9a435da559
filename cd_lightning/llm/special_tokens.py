"""The special tokens around a prompt, such as BOS and EOS, and those typed into its text."""

from collections.abc import Collection, Sequence
from typing import Any

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import listed

TRIAL_TEXT = "The city of Paris is in France."


class SpecialTokens:
    """Adds a tokenizer's special tokens to a prompt, as `--data.special_tokens` says.

    In the standard mode, leading tokens such as BOS occur once, whether or not the template has
    them too. A decoder gets none after its prompt, since its last token is the one that is read.
    """

    def __init__(self, tokenizer: Any, mode: str | None, causal: bool, chat: bool) -> None:
        self._tokenizer = tokenizer
        self._bos = tokenizer.bos_token_id
        self._chat = chat
        self._removes_repeats = mode != "unchanged"
        self._before, self._after = _added_by(tokenizer)
        self._dropped: list[int] = []
        if chat:
            self._after = []  # The chat template ends the prompt itself.
            if mode == "unchanged":
                self._before = []
        elif causal and mode in (None, "standard"):
            self._dropped = self._after
            self._after = []

    def around(self, ids: list[int], closes: bool = True) -> tuple[list[int], int]:
        """Adds the special tokens to `ids`. Returns the result, and how far `ids` have shifted.

        With `closes=False`, nothing is appended, such as an EOS.
        """
        before = self._before
        after = self._after if closes else []
        repeats = 0
        if self._removes_repeats:
            while ids[repeats : repeats + 2] == [self._bos] * 2:
                repeats += 1
            ids = ids[repeats:]
            before = before[: len(before) - _overlap(before, ids)]
            if self._chat and self._bos in ids:  # A chat template may put a space before its own.
                before = [each for each in before if each != self._bos]
            after = after[_overlap(ids, after) :]
        return before + ids + after, len(before) - repeats

    def notices(self, texts: Sequence[tuple[str, ...]], used: Collection[int]) -> list[Notice]:
        """Warns of a dropped EOS, and of special tokens that are typed in the rows' texts.

        `used` has every token id that occurs in any prompt.
        """
        notices = []
        spell = self._tokenizer.convert_ids_to_tokens
        if self._dropped:
            message = (
                f"The tokenizer appends {listed(spell(self._dropped))} to every text. That was "
                "left out, so that the prompt's own last token is read. For a model that is meant "
                "to be read there, such as an embedding model, pass --data.special_tokens keep_eos."
            )
            notices.append(Notice("appended_eos", message))
        added = self._tokenizer.added_tokens_decoder
        special = set(self._tokenizer.all_special_ids)
        special.update(token_id for token_id, token in added.items() if token.special)
        words = spell(sorted(special.intersection(used)))
        found = {row: [word for word in words if word in "\n".join(row)] for row in set(texts)}
        typed = [found[row] for row in texts]
        count = sum(map(bool, typed))
        if count:
            message = (
                f"{count:,} of {len(texts):,} texts have a special token typed in them: "
                f"{listed(sorted({word for row in typed for word in row}), 5)}. The LLM reads it "
                "as that token, and not as text. Remove it, unless that is meant."
            )
            notices.append(Notice("special_token_in_text", message))
        return notices


def _added_by(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and those after it."""
    bare = list(tokenizer(TRIAL_TEXT, add_special_tokens=False, verbose=False)["input_ids"])
    whole = list(tokenizer(TRIAL_TEXT, add_special_tokens=True, verbose=False)["input_ids"])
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
