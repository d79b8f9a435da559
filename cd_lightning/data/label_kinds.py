"""The kinds of labels that a file can hold. A task says which kind its labels are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cd_lightning.config.settings import DataSettings
from cd_lightning.data.class_labels import read_classes
from cd_lightning.data.examples import Example
from cd_lightning.data.numbers import read_targets
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.union import ClassMatcher, LabelMatcher, TargetMatcher

LabelReader = Callable[
    [RowLog, list[Example], DataSettings, Sequence[str] | None], tuple[list[Example], list[str]]
]
"""Gives the rows with their labels and strata, and the names of any classes."""


@dataclass(frozen=True)
class LabelKind:
    """How labels are read: from one dataset, and from the datasets of a union."""

    read: LabelReader
    in_union: type[LabelMatcher]


CLASSES = LabelKind(read_classes, ClassMatcher)
NUMBERS = LabelKind(read_targets, TargetMatcher)
