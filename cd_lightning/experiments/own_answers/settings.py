"""The flags that label rows by the LLM's own responses, and the defaults that they change."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from cd_lightning.config import checks
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, setting
from cd_lightning.config.settings import RecordedSettings

if TYPE_CHECKING:
    from cd_lightning.data.label_kinds import LabelKind

GraderName = Literal["auto", "math", "options", "words"]


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(RecordedSettings):
    reference_column: str | None = setting(
        None,
        Tag.ROWS,
        "The column with each row's correct answer, or a list of correct answers. The model then "
        "answers each prompt, and the probes predict whether its response is right or wrong.",
    )
    reference_separator: str | None = setting(
        None,
        Tag.ROWS | Tag.NAME,
        'The separator between several correct answers in one cell, such as "; ". Pass none to '
        "read each cell as one answer.",
    )
    choices_column: str | list[str] | None = setting(
        None,
        Tag.ROWS,
        "For multiple choice, the column with each row's list of options, or one column per "
        "option, such as [A,B,C,D]. {choices} in the template lists the options, and the model's "
        "response is the most likely option letter.",
        accepts=str | list[str | int] | None,
        parse=checks.columns,
    )
    grader: GraderName = setting(
        "auto",
        Tag.ROWS,
        "How a response is compared with the correct answer: math for numbers and formulas, "
        "options for a few answers that all rows share, or words for free text. auto chooses by "
        "looking at the correct answers.",
    )

    @staticmethod
    def of(settings: RecordedSettings) -> "AnswerSettings":
        """A run's settings, which have these fields as they have every experiment's."""
        assert isinstance(settings, AnswerSettings)
        return settings

    @property
    def references(self) -> str:
        """The reference column, in a run that must have one."""
        assert self.reference_column is not None
        return self.reference_column

    @property
    def picks_letter(self) -> bool:
        """Whether the response is the likeliest letter. A grader that is named needs a text."""
        return bool(self.choices_column) and self.grader == "auto"

    @property
    def generates(self) -> bool:
        return bool(self.reference_column) or super().generates

    @property
    def is_judged_by_rank(self) -> bool:
        """The LLM's confidence has no threshold to compare by."""
        return bool(self.reference_column) or super().is_judged_by_rank

    def label_kind(self, of_task: "LabelKind") -> "LabelKind":
        from cd_lightning.experiments.own_answers.rows import label_kind  # Slow to import.

        return label_kind(super().label_kind(of_task), self)

    def check_flags(self) -> None:
        super().check_flags()
        if not self.reference_column:
            return
        if self.choices_column and self.grader not in ("auto", "options"):
            raise InputError(
                "With --data.choices_column the references are letters. Leave out --data.grader, "
                "or pass options to let the LLM answer in its own words."
            )
        if self.task == "regression":
            raise InputError("Regression has no classes. Leave out --data.reference_column.")
        if self.answers or self.random_weights:
            flag = "answers" if self.answers else "random_weights"
            raise InputError(
                "--data.reference_column labels the rows by a trained LLM's own responses, which "
                f"--data.{flag} cannot be used with. Leave it out, or pass a run's responses.csv "
                "as --data.dataset, without --data.reference_column."
            )
        if self.classes is not None and sorted(self.classes) != ["right", "wrong"]:
            raise InputError(
                "With --data.reference_column the labels are wrong and right. Leave out "
                "--data.classes."
            )

    def beside(self, run: RecordedSettings, is_labelled: bool) -> Self:
        """Other rows are answered and graded as the run's were, unless their labels are named.

        Rows without labels get the run's prompts, though no reference is read for them.
        """
        own = super().beside(run, is_labelled)
        then = self.of(run)
        if "{choices}" in (self.template or ""):
            own = replace(own, choices_column=self.choices_column or then.choices_column)
        has_labels = self.reference_column or (self.label_column and not run.reads_response)
        if is_labelled and has_labels:
            return own
        return replace(
            own,
            reference_column=then.reference_column,
            reference_separator=self.reference_separator or then.reference_separator,
            choices_column=self.choices_column or then.choices_column,
            grader=then.grader if self.grader == "auto" else self.grader,
        )
