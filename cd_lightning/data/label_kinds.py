"""How rows get their labels. Classes and numbers are read from a column, as a task chooses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.class_labels import read_classes
from cd_lightning.data.columns import role_column
from cd_lightning.data.examples import Example
from cd_lightning.data.numbers import read_targets
from cd_lightning.data.reshaping import one_example_per_row
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.table import Table, name_key
from cd_lightning.data.template import Template
from cd_lightning.data.union import LabelMatcher, matched_classes, parsed_targets

LabelReader = Callable[
    [RowLog, list[Example], DataSettings, Sequence[str] | None], tuple[list[Example], list[str]]
]
"""Gives the rows with their labels and strata, and the names of any classes.

Its last argument is the classes of trained probes, if any.
"""


@dataclass(frozen=True)
class LabelKind:
    """How rows get their labels. A subclass changes the steps, which `load_rows` calls in order.

    Attributes:
        in_union: Spells the labels of a union's datasets alike.
        union_columns: The names of a union's label columns, if not those of its first dataset.
        come_later: Whether the labels are made after loading, so that a dataset's own go unused.
        spans: Further values of --data.span, for text that is added to the prompt after loading.
    """

    read: LabelReader
    in_union: LabelMatcher
    union_columns: Sequence[str] = ()
    come_later: bool = False
    spans: Sequence[str] = ()

    def columns(self, settings: DataSettings) -> list[str]:
        """The columns that the labels come from, which can be neither the text nor the span."""
        return settings.label_columns

    def examples(self, table: Table, settings: DataSettings, known: Sequence[str]) -> Table:
        """A file's table with a row for each example. `known` are trained probes' label columns."""
        return one_example_per_row(table, settings, known)

    def with_columns(
        self, table: Table, settings: DataSettings, in_prompt: Sequence[str], known: Sequence[str]
    ) -> DataSettings:
        """The settings with the label columns as the table names them, in the `known` order."""
        given: Sequence[str] = settings.label_columns
        if known and given and len(given) != len(known):
            raise InputError(
                f"The probes predict {listed(known)}. Pass as many columns as --data.label_column."
            )
        are_known = sorted(map(name_key, given)) == sorted(map(name_key, known))
        if are_known or (not given and len(known) > 1):
            given = known
        preferred = next(iter(known), None)
        taken = [settings.text_column, settings.split_column]
        names: Sequence[str | None] = given or [None]
        labels = [role_column(table, "label", name, preferred, taken) for name in names]
        for label in labels:
            if label in in_prompt:
                raise InputError(
                    f'The column "{shown(label)}" is both the label and a part of the prompt, '
                    "which would give the answer away. Change --data.label_column or "
                    "--data.template."
                )
        return replace(settings, label_column=labels)

    def grouped(self, rows: list[Example], template: Template) -> list[Example]:
        """The rows with groups for a split, where the user has chosen neither groups nor sides."""
        return rows

    def span_hint(self, span: str) -> str:
        """A sentence, after a space, on what a span that these rows lack would need."""
        return ""


CLASSES = LabelKind(read_classes, matched_classes, union_columns=["label"])
NUMBERS = LabelKind(read_targets, parsed_targets)
