"""Word boundaries, in writing systems that put spaces between words and in those that do not."""

import re
import unicodedata

# Thai, Lao, Tibetan, Myanmar, Khmer, and Chinese and Japanese with their marks, as the ranges of a
# regular expression's set.
WITHOUT_SPACES = (
    "\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef\U00020000-\U0002ffff"
)
_WITHOUT_SPACES = re.compile(f"[{WITHOUT_SPACES}]")


def has_no_spaces(character: str) -> bool:
    """Whether a character is of a script that puts no spaces between its words."""
    return bool(_WITHOUT_SPACES.match(character))


def is_word_character(character: str) -> bool:
    """Whether a character is a letter, a digit or an accent of a script with spaces. "" is not."""
    if not character or has_no_spaces(character):
        return False
    return unicodedata.category(character)[0] in "LNM"


def is_inside_word(text: str, place: int) -> bool:
    """Whether the characters on both sides of a place belong to one word."""
    return place > 0 and all(is_word_character(text[at : at + 1]) for at in (place - 1, place))


def lacks_space(before: str, after: str) -> bool:
    """Whether joining two texts would leave out a space between words, as in "Answer:Yes"."""
    last = before[-1:]
    ends_word = is_word_character(last) or last in tuple(".,:;!?)")
    return ends_word and is_word_character(after[:1])


def awaits_space(text: str) -> bool:
    """Whether a word that follows a text would have a space before it.

    It would not after whitespace, an opening bracket or quote, or a script without spaces.
    """
    if not text or text[-1].isspace() or has_no_spaces(text[-1]):
        return False
    last = text[-1]
    follows_word = is_word_character(text[-2:-1])
    if last in "\"'`":  # These both open and close. One inside a word is an apostrophe.
        marks = re.findall(rf"(?<!\w){last}|{last}(?!\w)", text)
        return follows_word or len(marks) % 2 == 0
    kind = unicodedata.category(last)
    if kind == "Pi":  # It opens a quote in English, and closes one in German.
        return bool(text[-2:-1].strip())
    return kind != "Ps"
