"""The grader `options`: which of a few shared references, such as A to D, a response chooses."""

import re
from collections.abc import Iterable, Sequence

from cd_lightning.experiments.own_answers.grading.statements import stated
from cd_lightning.experiments.own_answers.grading.words import spelled

# Options that mean the same. BoolQ's references are true and false, and a model says yes or no.
_YES_AND_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_LETTER = re.compile(
    r"""
    (?<![\w.'’-]) (?:
        # A capital, unless it is the article that begins a sentence, or the pronoun.
        (?! (?: (?:^|(?<=[.!?)]\ ))A | I ) \ (?!(?:is|and|or|because|seems)\b) \w ) [A-Z]
        (?![\w'’]|[.-]\w)
        | [a-z] (?= [.)](?!\w) | \W*\Z )  # As in "(b)".
    )
    """,  # noqa: RUF001
    re.VERBOSE | re.MULTILINE,
)
# A line of a prompt such as "B. library", or one of several in a line.
_LISTED = re.compile(r"\b([A-Z])[.)] +([^<\n]+?)(?=\s+\(?[A-Z][.)] |<|$)", re.MULTILINE)
_END_OF_STATEMENT = re.compile(r"[.!?]\s|\n|\b(?:because|since|as)\b")
_CLAUSE = re.compile(r"[,;:!?()\n—]|\.(?!\w)|\s-\s|\b(?:and|or|but)\s")
_NO = r"no(?= $| (?:it|he|she|they|i|we|you|there|the|that|because) )"  # And not "no doubt".
_DENIAL_BEFORE = re.compile(r" (?:not|t|non|never|neither|nor|cannot)(?: \w+){0,2}$")
_DENIAL_AFTER = re.compile(r" (?:(?:is|seems) (?:not|wrong|incorrect)|isn t) ")
_DENIED = ""  # Among the options that a text names, it says that one of them is denied.


class Options:
    """The few references that all rows of a dataset choose from."""

    def __init__(self, references: Iterable[str]) -> None:
        names = {spelled(each).strip() for each in references}
        self._are_letters = all(re.fullmatch("[a-z]", name) for name in names)
        # By each way to spell an option, its own name.
        self._names = {name: name for name in names}
        if names <= _YES_AND_NO.keys():
            self._names = _YES_AND_NO
        elif self._are_letters:  # A letter may be on offer, though it is never the right one.
            self._names = {f"letter{each}": each for each in [*"abcde", *names]}
        longest_first = sorted(self._names, key=len, reverse=True)
        spellings = [_NO if each == "no" else re.escape(each) for each in longest_first]
        self._pattern = re.compile(f" ({'|'.join(spellings)})(?= )")

    def is_right(self, answer: str, references: Sequence[str], prompt: str) -> bool | None:
        """Grades the option that an answer states, or else the only one that it names."""
        statement = stated(answer)
        text = answer if statement is None else _END_OF_STATEMENT.split(statement)[0]
        named = self._named(text) or self._named_by_text(text, prompt)
        own = {spelled(each).strip() for each in references}
        if not named:
            return None if statement and self._named(answer) else False
        if named <= {self._names.get(each, each) for each in own}:
            return True
        return False if len(named) == 1 else None

    def _named(self, text: str) -> set[str]:
        """The option with which a text opens, as in "No, not yes", or else all that it names."""
        if self._are_letters:
            text = _LETTER.sub(r"letter\g<0>", text)
        clauses = [spelled(each) for each in _CLAUSE.split(text) if each.strip("*_\"' ")]
        named = set()
        opening = set()
        for clause in clauses:
            for match in self._pattern.finditer(clause):
                named.add(self._names[match[1]])
                if match.start() == 0:
                    opening.add(self._names[match[1]])
                before = clause[: match.start()]
                if _DENIAL_BEFORE.search(before) or _DENIAL_AFTER.match(clause, match.end()):
                    named.add(_DENIED)
        opens_with_option = clauses and clauses[0].strip() in self._names
        return opening if opens_with_option and len(opening) == 1 else named

    def _named_by_text(self, text: str, prompt: str) -> set[str]:
        """The letters whose texts, as the prompt lists them, are named in place of a letter."""
        listed = dict(_LISTED.findall(prompt)) if self._are_letters else {}
        if not listed:
            return set()
        by_text = Options(listed.values())
        letters = {spelled(own).strip(): letter.lower() for letter, own in listed.items()}
        letters |= {by_text._names.get(own, own): letter for own, letter in letters.items()}
        return {letters.get(each, each) for each in by_text._named(text)}
