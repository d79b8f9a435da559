"""The flag that labels rows by the LLM's own responses, and the defaults that it changes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, setting
from cd_lightning.config.settings import RecordedSettings

if TYPE_CHECKING:
    from cd_lightning.data.label_kinds import LabelKind


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(RecordedSettings):
    reference_column: str | None = setting(
        None,
        Tag.ROWS,
        "The column of each row's right answer, or of a list of them. The LLM then answers each "
        "prompt, and the labels are wrong and right.",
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
    def generates(self) -> bool:
        return bool(self.reference_column) or super().generates

    @property
    def is_judged_by_rank(self) -> bool:
        """The LLM's confidence has no threshold to compare by."""
        return bool(self.reference_column) or super().is_judged_by_rank

    def label_kind(self, of_task: "LabelKind") -> "LabelKind":
        from cd_lightning.experiments.own_answers.references import label_kind  # Slow to import.

        return label_kind(super().label_kind(of_task), self)

    def check_flags(self) -> None:
        super().check_flags()
        if not self.reference_column:
            return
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
        has_labels = self.reference_column or (self.label_column and not run.reads_response)
        if is_labelled and has_labels:
            return own
        return replace(own, reference_column=self.of(run).reference_column)
