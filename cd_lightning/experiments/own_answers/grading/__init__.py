"""Grades a response as right, wrong or unclear, by one of three graders: math, options or words."""

from collections.abc import Iterable, Sequence
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.data.readers import memory
from cd_lightning.experiments.own_answers.grading.formulas import equals_reference, is_formula
from cd_lightning.experiments.own_answers.grading.options import Options
from cd_lightning.experiments.own_answers.grading.statements import final_answer
from cd_lightning.experiments.own_answers.grading.words import contains_reference, spelled
from cd_lightning.experiments.own_answers.references import references_in
from cd_lightning.experiments.own_answers.settings import AnswerSettings, GraderName
from cd_lightning.llm.generation.reasoning import after_reasoning
from cd_lightning.runs.settings import data_settings

FORMULA_SHARE = 0.9  # With so many formulas among the references, `auto` is math.
MOST_OPTIONS = 12  # With so few distinct references, it is options.
MOST_TYPED_OPTIONS = 100


class Grader:
    """Grades the responses to a dataset, whose rows have these `references`.

    Attributes:
        name: math, options or words.
        chance: With options, the share of the rows that a random one would get right.
    """

    def __init__(self, references: Sequence[Sequence[str]], name: GraderName = "auto") -> None:
        finals = [final_answer(each) for own in references for each in own]
        spellings = list(dict.fromkeys(finals))
        n_distinct = len(set(map(spelled, spellings[: 10 * MOST_TYPED_OPTIONS])))
        if name == "auto" and sum(map(is_formula, finals)) >= FORMULA_SHARE * len(finals):
            name = "math"
        elif name == "auto":
            name = "options" if n_distinct <= MOST_OPTIONS else "words"
        self.name = name
        self.chance = None
        if name != "options":
            return
        if n_distinct > MOST_TYPED_OPTIONS:
            raise InputError(
                "--data.grader options is for a few references that all rows share, and there are "
                f"over {MOST_TYPED_OPTIONS}. Pass words or math."
            )
        self._options = Options(spellings)
        firsts = {spelled(final_answer(own[0])) for own in references if own}  # Not their aliases.
        if len(firsts) > 1:
            self.chance = 1 / len(firsts)

    def is_right(self, answer: str, references: Sequence[str], prompt: str = "") -> bool | None:
        """Grades the part of a response that follows its reasoning. None means unclear."""
        finals = list(map(final_answer, references))
        if self.name == "math":
            return equals_reference(answer, finals)
        if self.name == "options":
            return self._options.is_right(answer, finals, prompt)
        return contains_reference(answer, finals, prompt)


def grade(
    responses: Iterable[str],
    references: Iterable[Any],
    *,
    prompts: Iterable[str] | None = None,
    grader: GraderName = "auto",
    reference_separator: str | None = None,
) -> list[bool | None]:
    """Grades responses as a run with `reference_column` does: True, False, or None if unclear.

    All references together decide the grader, so pass a whole dataset, or name the `grader`.

    Args:
        references: For each response a text, a number, or a list of aliases. Where it is missing,
            the grade is None.
        prompts: What each response answers. It shows where a response repeats its question, and
            which text a multiple-choice letter stands for.
        grader: math, options or words.
        reference_separator: What parts the aliases in one text, such as "; ", or none.
    """
    flags = {"grader": grader, "reference_separator": reference_separator}
    settings = data_settings(reference_column="references", **flags)
    table = memory.from_object({"responses": responses, "references": references})
    asked = [""] * len(table) if prompts is None else prompts
    table = memory.with_column(table, "prompts", asked, "prompts")
    wanted = references_in(table, settings)
    chosen = Grader(wanted, AnswerSettings.of(settings).grader)
    rows = zip(table.texts("responses"), wanted, table.texts("prompts"), strict=True)
    return [
        chosen.is_right(after_reasoning(response), own, prompt) if own else None
        for response, own, prompt in rows
    ]
