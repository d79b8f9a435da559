"""The grader `math`: whether a response's number or formula equals a reference, by Math-Verify."""

import os
import re
import threading
from collections.abc import Sequence
from typing import Any

from cd_lightning.data.scripts import WITHOUT_SPACES
from cd_lightning.experiments.own_answers.grading.statements import boxed, first_sentence, stated
from cd_lightning.experiments.own_answers.grading.words import contains_reference

SECONDS = 5  # For SymPy to read or to compare two formulas.
# Two letters may be a product, as in 2xy, unless they stand apart, as in "44 BC" and "is 5".
_WORD = re.compile(
    r"(?<![\\{a-zA-Z])[^\W\d_]{3,}|(?<=\d) [^\W\d_]{2}\b"
    r"|(?<!\S)[^\W\d_]{2} (?=[\w$])|[\u2e80-\ud7ff]"  # In Chinese, one character is a word.
)
# A date, a time or a score is no sum: 1914-1918 does not equal 1939-1943.
_DATE = re.compile(r"\d+(?:[-:]\d+)+|\d+(?:[./]\d+){2,}")
_DELIMITER = re.compile(r"\\?\$|\\[][()]|^\*+|\*+$|[€£]")
_SECOND_VALUE = re.compile(r",? (?:and|or) (?=\W*\d)")
# Math-Verify finds a number in prose only after a space or an equals sign.
_BEFORE_NUMBER = re.compile(rf"(?<=[(>≈~{WITHOUT_SPACES}])(?=-?\d)|\\\$|(?<!\S)\$(?=[\d,.]+ )")
# The number after an equals sign, if the calculation ends with it.
_RESULT = re.compile(r"(?:[^>]*>>)?[ *\\$]*(-?\d[\d,]*(?:\.\d+)?)(?![\d,.]*\s*[-+*/^\\%\d])")
_CLAUSE = re.compile(r"[,;.]\s|\n|\b(?:is|are|was|then|so|equals|gives|makes|leaves)\b")
_NUMBER_IN_WORDS = re.compile(
    r"\b(?:zero|(?<!no )one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand)\b",
    re.IGNORECASE,
)


def is_formula(text: str) -> bool:
    """Whether a text holds a digit or a LaTeX command, and no word."""
    return bool(re.search(r"\d|\\[a-zA-Z]", text)) and not _WORD.search(text)


def equals_reference(answer: str, references: Sequence[str]) -> bool | None:
    """Grades the value that an answer states, or else its last one. None means unclear."""
    from math_verify import verify  # Slow to import.

    answer = answer.replace("−", "-").replace("-$", "-")
    statement = stated(answer)
    given = _value(answer, statement)
    for reference in references:
        is_date = _DATE.fullmatch(reference)
        if not is_date and verify(_formula(reference), given, timeout_seconds=_time_limit()):
            return True
        if (is_date or _WORD.search(reference)) and contains_reference(answer, [reference]):
            return True  # A few references of a set of problems may be words, such as "even".
    if statement or "=" in answer or not _WORD.search(answer):
        return False
    is_spelled_out = not re.search(r"\d", answer) and _NUMBER_IN_WORDS.search(answer)
    return None if is_spelled_out or contains_reference(answer, references) else False


def _value(answer: str, statement: str | None) -> list[Any]:
    """The value that an answer gives, as Math-Verify has parsed it."""
    if box := boxed(answer):
        return _formula(box) + _parsed(answer)  # The library joins boxes that stand side by side.
    text = statement or answer
    sentence = _SECOND_VALUE.sub(", ", first_sentence(text))
    before_words = _WORD.split(sentence)[0].partition(" (")[0]
    # "Answer: 3 + 4 = 7" may only begin the work.
    if statement and is_formula(before_words) and "=" not in sentence:
        return _formula(before_words)
    last_line = text.strip().rpartition("\n")[2]
    if last_line and not _WORD.search(last_line) and re.search(r"\w", last_line):
        return _formula(last_line)
    # In "so 4 + 5 = 9 points in 40 minutes", the last number is no result.
    result = _RESULT.match(text.rpartition("=")[2]) if "=" in text else None
    clauses = [each for each in _CLAUSE.split(text) if re.search(r"\d", each)]
    if result and contains_reference(clauses[-1], [result[1]]):
        return _formula(result[1])
    # Math-Verify would take the first number after any mention of the word.
    prose = re.sub("answer", "", text, flags=re.IGNORECASE)
    return _parsed(_BEFORE_NUMBER.sub(" ", prose))


def _formula(text: str) -> list[Any]:
    return _parsed(f"${_DELIMITER.sub('', text.strip(' .,;:')).strip(' .')}$")


def _parsed(text: str) -> list[Any]:
    from math_verify import parse  # Slow to import.

    return list(parse(text, parsing_timeout=_time_limit()))


def _time_limit() -> int | None:
    """Math-Verify limits its time by a signal, which only a POSIX program's main thread can get."""
    is_main = threading.current_thread() is threading.main_thread()
    return SECONDS if is_main and os.name == "posix" else None
