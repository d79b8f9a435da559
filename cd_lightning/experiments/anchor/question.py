"""What is asked, and which replies count as an answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed
from cd_lightning.data.catalogue import usual_answers
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.template import Template

_THOUGHTS = re.compile(r"<think>.*?(</think>|\Z)", re.DOTALL)
_LEAD = re.compile(r"\A(the\s+)?(final\s+)?answer(\s+is\b\s*:?|\s*:)\s*")
_MARKUP = re.compile('[*_`"“”#]')
_CLAUSE_END = re.compile(r"[.,;:!](?!\w)|[\n(。—]|\s[-\u2013]\s")


@dataclass(frozen=True)
class Question:
    """The prompt that is asked, which ends by naming the `answers`: a word for each class."""

    template: Template
    answers: list[str]

    def read(self, reply: str) -> int | None:
        """The class, if the reply's first clause is an answer alone, and no later one is another.

        So "No doubt it is" and "True or false?" are not read, where a search for words would guess.
        """
        said = _clauses(_LEAD.sub("", _plain(_THOUGHTS.sub("", reply))))
        own = [_clauses(_plain(answer)) for answer in self.answers]
        named = [label for label, words in enumerate(own) if said[: len(words)] == words]
        if len(named) != 1:
            return None
        rest = said[len(own[named[0]]) :]
        return None if any([each] in own and [each] != own[named[0]] for each in rest) else named[0]

    def whole_clauses(self, reply: str) -> str:
        """A reply that was cut off, less its last clause, which might have gone on in any way."""
        ends = [match.end() for match in _CLAUSE_END.finditer(reply)]
        return reply[: max(ends, default=0)]


def question_for(loaded: LabelledRows, given: Sequence[str] | None) -> Question:
    """The rows' question. `given` has entries LABEL=WORD, and other labels are their own word."""
    words = usual_answers(loaded.settings.dataset, loaded.classes)
    for entry in given or ():
        label, _, word = entry.rpartition("=")
        if label not in words:
            raise InputError(
                f"--answers has {listed([entry])}. Pass LABEL=WORD, for any of: {listed(words)}."
            )
        words[label] = word.strip()
    answers = [words[label] for label in loaded.classes]
    distinct = {tuple(_clauses(_plain(each))) for each in answers} - {()}
    if len(distinct) < len(answers):
        raise InputError(
            f"The answers {listed(answers)} cannot be told apart in a reply. Give each label a "
            "word of its own, with --answers LABEL=WORD."
        )
    *others, last = reversed(answers) if len(answers) == 2 else answers
    *parts, end = loaded.template.parts
    end += f"\nAnswer with one word: {', '.join(others)} or {last}."
    return Question(replace(loaded.template, parts=(*parts, end)), answers)


def _plain(text: str) -> str:
    return _MARKUP.sub("", text).casefold().strip()


def _clauses(text: str) -> list[str]:
    return list(filter(None, (each.strip(" \t\r'") for each in _CLAUSE_END.split(text))))
