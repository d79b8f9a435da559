"""The question that an anchor asks, and the rules for reading an answer from a reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed
from cd_lightning.data.catalogue import usual_answers
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.template import Template

_THOUGHTS = re.compile(r"<think>.*?(</think>|\Z)", re.DOTALL)
_ANSWER_PREFIX = re.compile(r"\A(the\s+)?(final\s+)?answer(\s+is\b\s*:?|\s*:)\s*")
_MARKUP = re.compile('[*_`"“”#]')
_CLAUSE_END = re.compile(r"[.,;:!](?!\w)|[\n(。—]|\s[-\u2013]\s")


@dataclass(frozen=True)
class Question:
    """The prompt that is asked, which ends by naming the `answers`: a word for each class."""

    template: Template
    answers: list[str]

    def read(self, reply: str) -> int | None:
        """The class that a reply answers with, or None if the reply is unclear.

        The reply must begin with an answer as a whole clause, and no later clause may be another
        answer. So "No doubt it is" and "True or false?" are unclear, where a search would guess.
        """
        text = _normalized(_THOUGHTS.sub("", reply))
        clauses = _clauses(_ANSWER_PREFIX.sub("", text))
        answers = [_clauses(_normalized(answer)) for answer in self.answers]
        labels = [label for label, answer in enumerate(answers) if clauses[: len(answer)] == answer]
        if len(labels) != 1:
            return None
        (label,) = labels
        for clause in clauses[len(answers[label]) :]:
            if [clause] in answers and [clause] != answers[label]:
                return None
        return label

    def whole_clauses(self, reply: str) -> str:
        """Drops the unfinished last clause of a cut-off reply, which could have gone any way."""
        ends = [match.end() for match in _CLAUSE_END.finditer(reply)]
        return reply[: max(ends, default=0)]


def question_for(loaded: LabelledRows, given: Sequence[str] | None) -> Question:
    """Builds a dataset's question: its template, and then a line that names the answers.

    `given` has the entries of --answers, LABEL=WORD. Any other label keeps its usual word.
    """
    words = usual_answers(loaded.settings.dataset, loaded.classes)
    for entry in given or ():
        label, _, word = entry.rpartition("=")
        if label not in words:
            raise InputError(
                f"--answers has {listed([entry])}. Pass LABEL=WORD, for any of: {listed(words)}."
            )
        words[label] = word.strip()
    answers = [words[label] for label in loaded.classes]
    distinct = {tuple(_clauses(_normalized(each))) for each in answers} - {()}
    if len(distinct) < len(answers):
        raise InputError(
            f"The answers {listed(answers)} cannot be told apart in a reply. Give each label a "
            "word of its own, with --answers LABEL=WORD."
        )
    # Of two classes the positive one is named first, as in "True or False".
    *others, last = reversed(answers) if len(answers) == 2 else answers
    *parts, end = loaded.template.parts
    end += f"\nAnswer with one word: {', '.join(others)} or {last}."
    return Question(replace(loaded.template, parts=(*parts, end)), answers)


def _normalized(text: str) -> str:
    return _MARKUP.sub("", text).casefold().strip()


def _clauses(text: str) -> list[str]:
    return list(filter(None, (each.strip(" \t\r'") for each in _CLAUSE_END.split(text))))
