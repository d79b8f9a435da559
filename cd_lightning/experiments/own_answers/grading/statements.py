"""Finds the answer that a text states, as in "The answer is 18", "#### 18" or a LaTeX box."""

import regex

_BOX = regex.compile(r"\\(?:boxed|fbox)\s*(\{((?:[^{}]++|(?1))*)\})")
_STYLED = regex.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_STATEMENT = regex.compile(
    r"""
    (?: (?<!\b(?:this|that|your|an|\w*other|wrong|incorrect)\ ) \banswer
        | \b(?:correct|best|right|final)\ (?:option|choice) )
        [*_"\ ]* (?: to\ [^.\n]{1,80}?\ )? (?: (?:is|would\ be|should\ be)\b | : )
    | ^ [\#*\ ]* (?:final\ )? answer [*\ ]* $  # A heading.
    | \bI(?:\ would|\ will|'d|'ll)?\ (?:pick|choose)\b
    | <answer> | 答案[是为:：]
    | \#{4} (?= \ *\W*\d\S*\ *$ | .*\Z )  # As GSM8K's solutions end, and not as a heading begins.
    | ^A: (?= \ *\W*\d ) | \bA: (?= \ *\W*\d\S*\Z )
    """,  # noqa: RUF001
    regex.VERBOSE | regex.IGNORECASE | regex.MULTILINE,
)
# A full stop ends no sentence after an initial or a short title, as in "J. Doe" and "Mt. Fuji".
SENTENCE_END = regex.compile(r"(?<!\b\p{Lu}\p{Ll}?|\bMrs)[.!?](?!\S)|[\n。]")


def boxed(text: str) -> str | None:
    """The content of a text's last LaTeX box, if it has one."""
    boxes = _BOX.findall(text)
    return _STYLED.sub(r"\1", boxes[-1][1]) if boxes else None


def stated(text: str) -> str | None:
    """A text's last box, or else all that follows its last statement of an answer. Else None."""
    if box := boxed(text):
        return box
    *before, rest = _STATEMENT.split(text.strip())
    rest = rest.partition("</answer>")[0].lstrip("*:_ \n")
    return rest if before and rest else None


def first_sentence(text: str) -> str:
    return str(SENTENCE_END.split(text, maxsplit=1)[0])


def final_answer(reference: str) -> str:
    """The answer that a worked solution states. Any other reference is its own."""
    return boxed(reference) or first_sentence(stated(reference) or "") or reference
