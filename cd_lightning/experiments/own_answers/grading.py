"""Grades a response: it is right if a reference occurs in it as whole words."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from cd_lightning.data.scripts import has_no_spaces

MOST_OPTIONS = 12
# Options that mean the same. BoolQ's references are true and false, and a model says yes or no.
_SAME_OPTIONS = {"true": "yes", "false": "no", "yes": "true", "no": "false"}
Words = tuple[str, ...]
# It reads a text's shape, in which a letter is "a", a digit "0", and a word of one character "x".
_WORD = re.compile(
    r"""
    (?: (?<![a0)%-]) - [$€£]? )? (?: (?<![a0.]) \. )? 0+ (?: [.,/:] 0+ )* [a0]*  # A number.
    | a [a0]* (?: [+\#]+ (?![a0+\#]) )?  # A word, which may end as C++ does.
    | x
    """,
    re.VERBOSE,
)
_JOINERS = tuple(".'’-")  # noqa: RUF001 - Between letters, as in "U.S." and "O'Neill".
_MINUS_SIGNS = str.maketrans("−–‐", "---")  # noqa: RUF001
_ARTICLE = re.compile(r"^the\s+(?=\w\w)", re.IGNORECASE)  # "Netherlands" is "the Netherlands".
_DECIMAL_COMMA = re.compile(r"-?(0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,}))")
_DECIMAL = re.compile(r"(-?)([0-9]{1,3}(?:,[0-9]{3})+|[0-9]*)(?:\.([0-9]+))?")


@dataclass(frozen=True)
class _Text:
    """A text's words, each with its first character's place.

    `split` has "U.S." as two words, and `joined` as one.
    """

    split: list[tuple[int, str]]
    joined: list[tuple[int, str]]


class Grader:
    """Grades the responses to a dataset, whose rows have these `references`.

    Attributes:
        options: The few references that all rows choose from, such as yes and no. Otherwise empty.
    """

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        distinct = {comparable(each): each for own in references for each in own}
        are_options = 1 < len(distinct) <= min(MOST_OPTIONS, len(references) / 2)
        self.options = sorted(distinct.values()) if are_options else []
        words = {" ".join(each) for each in distinct}
        self._are_yes_and_no = are_options and words <= _SAME_OPTIONS.keys()

    def is_right(self, response: str, references: Sequence[str]) -> bool:
        answer = _after_reasoning(response)
        first_option = _first_named(answer, self.options)
        if self._are_yes_and_no and first_option is None:
            references = [_SAME_OPTIONS["".join(comparable(each))] for each in references]
            first_option = _first_named(answer, list(_SAME_OPTIONS))
        own = _first_named(answer, references)
        return own is not None and (first_option is None or own <= first_option)


def comparable(text: str) -> Words:
    """A text's words as they are compared, without case and punctuation."""
    words = tuple(word for _, word in _read(text).joined)
    if _is_lone_letter(words):
        return words
    return tuple(word.casefold() for word in words) or (text.strip(),)


def _after_reasoning(response: str) -> str:
    """A reasoning model's response without its thoughts, in which it may name many answers."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def _first_named(response: str, references: Sequence[str]) -> tuple[int, int] | None:
    """The rank of the reference that comes first: its place, and then minus its length."""
    ranks = []
    for reference in references:
        name = _ARTICLE.sub("", reference)
        if (at := _place(response, name)) is not None:
            ranks.append((at, -len("".join(comparable(name)))))
    return min(ranks, default=None)


def _place(response: str, reference: str) -> int | None:
    """The character at which a reference first occurs in a response, if it does."""
    said = _read(response)
    wanted = _read(reference)
    if not wanted.split:  # It is a sign, such as "<" or an emoji.
        at = response.find(reference.strip())
        return at if at >= 0 else None
    letters = tuple(word for _, word in wanted.joined)
    if _is_lone_letter(letters):
        return next((at for at, word in said.joined if word == letters[0]), None)
    found = (_find(said.split, wanted.split), _find(said.joined, wanted.joined))
    return min((at for at in found if at is not None), default=None)


def _find(said: list[tuple[int, str]], wanted: list[tuple[int, str]]) -> int | None:
    words = [word.casefold() for _, word in said]
    phrase = [word.casefold() for _, word in wanted]
    starts = (at for at in range(len(words)) if words[at : at + len(phrase)] == phrase)
    return next((said[at][0] for at in starts), None)


def _is_lone_letter(words: Words) -> bool:
    return len(words) == 1 and len(words[0]) == 1 and words[0].lower() != words[0].upper()


@lru_cache(maxsize=2**10)
def _read(text: str) -> _Text:
    text = unicodedata.normalize("NFKC", text).translate(_MINUS_SIGNS)
    shape = "".join(map(_shape, text))
    split: list[tuple[int, str]] = []
    joined: list[tuple[int, str]] = []
    end = 0
    for match in _WORD.finditer(shape):
        start = match.start()
        words = [(start, word) for word in _as_words(text[start : match.end()])]
        split += words
        is_joined = bool(joined) and text[end:start] in _JOINERS
        if is_joined and "a" in (shape[end - 1], shape[start]):
            at, before = joined.pop()
            joined.append((at, before + "".join(word for _, word in words)))
        else:
            joined += words
        end = match.end()
    return _Text(split, joined)


def _shape(character: str) -> str:
    if character.isdecimal():
        return "0"
    if unicodedata.category(character)[0] not in "LMN":
        return character
    # Korean has spaces, but writes its particles onto the word before them.
    return "x" if has_no_spaces(character) or "가" <= character <= "힣" else "a"


def _as_words(word: str) -> list[str]:
    """A number in its plainest spelling, the parts of a date or a list, or else the word itself."""
    word = "".join(str(int(each)) if each.isdecimal() else each for each in word)
    word = re.sub("[$€£]", "", word)
    if _DECIMAL_COMMA.fullmatch(word):
        word = word.replace(",", ".")
    if number := _DECIMAL.fullmatch(word):
        sign, whole, fraction = number.groups("")
        plain = f"{whole.replace(',', '') or 0}.{fraction}".rstrip("0").removesuffix(".")
        return [sign + plain]
    parts = re.split("[.,/:]", word)
    return parts if len(parts) > 2 else [word]
