"""The grader `words`: a response is right if a reference occurs in it as whole words."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import regex

from cd_lightning.data.scripts import WITHOUT_SPACES
from cd_lightning.experiments.own_answers.grading.statements import (
    SENTENCE_END,
    first_sentence,
    stated,
)

SHORTEST_ECHO = 3  # Words. A response may share a shorter sentence with its prompt by chance.
# Unicode does not take these letters apart into a letter and an accent.
_PLAIN_SIGNS = str.maketrans("øØłŁđĐı−’", "oOlLdDi-'")  # noqa: RUF001
# Accents, a number's thousands separators, and its decimals if they are all 0.
_UNSPOKEN = regex.compile(r"[\u0300-\u036f]|(?<=\d)(?:,(?=\d{3}\b)|\.0+\b)|\$(?=\d)")
# Korean has spaces, but writes its particles onto the word before them.
_WORD_BY_ITSELF = regex.compile(f"[{WITHOUT_SPACES}가-힣]")
_JOINER = regex.compile(r"(?<=\p{L})[.'-](?=\w)")  # As in "U.S." and "O'Neill".
# A number is whole with its sign and its decimals, and a word may end as C++ does.
_WORD = regex.compile(
    r"(?:(?<![\w)%-])-)?\d+(?:[.,:]\d+|(?<!/\d+)/\d+(?![/\d]))?\w*|\w+(?:[+#]+(?!\w))?"
)
_ARTICLE = regex.compile(r"^the\s+(?=\w\w)", regex.IGNORECASE)
_SENTENCE = regex.compile(r"[.!?:](?!\w)|[\n。？]")  # noqa: RUF001


def contains_reference(answer: str, references: Sequence[str], prompt: str = "") -> bool:
    """Whether the stated answer holds a reference, or else what follows any echo of the prompt."""
    statement = stated(answer)
    for reference in references:
        name = _ARTICLE.sub("", reference)  # "Netherlands" is "the Netherlands".
        if statement is None:
            is_found = _occurs(name, answer, prompt)
        else:
            is_long = SENTENCE_END.search(name)
            is_found = _occurs(name, statement if is_long else first_sentence(statement), "")
        if is_found:
            return True
    return False


@lru_cache(maxsize=2**10)
def spelled(text: str, joins: bool = False, keeps_case: bool = False) -> str:
    """A text's words with a space around each, and without case, accents and punctuation.

    With `joins`, "U.S." is one word, and otherwise two. A text without words, such as "<", stays.
    """
    plain = _UNSPOKEN.sub("", unicodedata.normalize("NFKD", text).translate(_PLAIN_SIGNS))
    plain = _WORD_BY_ITSELF.sub(r" \g<0> ", unicodedata.normalize("NFC", plain))
    if joins:
        plain = _JOINER.sub("", plain)
    words = _WORD.findall(plain.replace("_", " ")) or [text.strip()]
    joined = f" {' '.join(words)} "
    return joined if keeps_case else joined.casefold()


def _occurs(reference: str, text: str, prompt: str) -> bool:
    if not _WORD.search(reference):  # It is a sign, such as "<" or an emoji.
        return reference in text
    is_letter = bool(regex.fullmatch(r"\(?[a-zA-Z][.)]?", reference))  # "A" is not the article.
    for joins in [True] if is_letter else [False, True]:
        said = spelled(text, joins, is_letter)
        wanted = spelled(reference, joins, is_letter)
        if wanted not in said:
            continue
        start = 0
        for sentence in _SENTENCE.split(prompt):
            echo = spelled(sentence, joins, is_letter)
            at = said.rfind(echo, 0, -1)  # More must follow it.
            if at >= 0 and echo.count(" ") > SHORTEST_ECHO and echo != wanted:
                start = max(start, at + len(echo) - len(wanted) + 1)
        if wanted in said[start:]:
            return True
    return False
