"""A run's answers, one for each class, checked before the weights load."""

import re
from dataclasses import dataclass

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.catalogue import usual_answers
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.spellings import correspond
from cd_lightning.llm.answers import continuations
from cd_lightning.llm.base import Llm
from cd_lightning.llm.prompts import TokenIds


@dataclass(frozen=True)
class Answers:
    """How the LLM would go on for each class, as text and as tokens."""

    texts: list[str]
    tokens: list[TokenIds]
    notices: list[Notice]


def answers_for(rows: LabelledRows, llm: Llm, first_prompt: TokenIds) -> Answers:
    given, classes = rows.settings.answers, rows.classes
    if not llm.is_causal:
        raise InputError(
            f"{llm.settings.llm} is an encoder, which gives no next token. Leave out "
            "--data.answers, or pass a decoder as --data.llm."
        )
    needs_space = not llm.tokenizer.decode(first_prompt[-1:])[-1:].isspace()
    needs_space &= not llm.settings.chat_template
    if not isinstance(given, dict):
        usual = usual_answers(rows.settings.dataset, classes)
        given = {label: " " * needs_space + word for label, word in usual.items()}
    places = correspond(given, classes)
    if unknown := [label for label in given if label not in places]:
        raise InputError(
            f"--data.answers names {listed(unknown)}, but the labels are {listed(classes)}."
        )
    by_place = {place: given[label] for label, place in places.items()}
    if lacking := [name for at, name in enumerate(classes) if at not in by_place]:
        raise InputError(
            f"--data.answers has no answer for {listed(lacking)}. Add one, or list the other "
            "labels in --data.classes."
        )
    texts, notices = [by_place[at] for at in range(len(classes))], []
    if needs_space and (bare := [each for each in texts if re.match(r"[A-Za-z]", each)]):
        message = (
            f'The answer "{shown(bare[0])}" has no space before it, so it would continue the '
            f'prompt\'s last word. If it is a word of its own, write " {shown(bare[0])}".'
        )
        notices.append(Notice("answer_without_space", message))
    return Answers(texts, continuations(llm.tokenizer, texts), notices)
