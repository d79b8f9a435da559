"""The kinds of warning: how much each bears on a run's numbers, and its name in a few words."""

import logging
from collections.abc import Iterable
from enum import IntEnum, auto
from typing import NamedTuple

from cd_lightning.config.errors import Notice
from cd_lightning.experiments import experiments

log = logging.getLogger(__name__)


class Severity(IntEnum):
    """What a warning means for a run's numbers."""

    MAY_BE_WRONG = auto()
    SHOWS_LESS = auto()
    HARMLESS = auto()


class WarningKind(NamedTuple):
    """A warning's severity, and the `label` that stands beside the numbers in a report."""

    severity: Severity
    label: str


_LABELS = {
    Severity.MAY_BE_WRONG: {
        "below_chance": "below chance at some layers",
        "not_converged": "some probes did not converge",
        "other_settings": "tested with other settings than in training",
        "groups_unknown": "test rows may overlap with training",
        "own_code_unused": "the model's own code was not run",
        "many_labels": "too few rows for each label",
        "conflicting_labels": "equal prompts have different labels",
        "encoding": "the file's encoding was guessed",
        "appended_eos": "the tokenizer's end token was left out",
        "special_token_in_text": "texts contain special tokens",
        "inside_think": "read where reasoning starts, before the answer",
        "turns_rewritten": "the chat template changed some turns",
        "beyond_context": "prompts exceed the context length",
        "truncated": "some texts were truncated",
        "quantization": "not quantized as requested",
        "site_unchecked": "the residual stream could not be verified",
        "one_training_group": "trained on only one group",
    },
    Severity.SHOWS_LESS: {
        "no_behaviour": "the model's answers do not follow the labels",
        "text_baseline": "does not clearly beat a bag of words",
        "few_test_rows": "too few test rows",
        "label_untested": "a label has no test row",
        "rare_label": "a label has very few rows",
        "constant_layer": "a layer is the same for all prompts",
        "imbalanced": "the labels are imbalanced",
    },
    Severity.HARMLESS: {
        "seen_in_training": "rows seen in training were left out",
        "rows_left_out": "some rows were left out",
        "over_budget": "the run exceeded its memory budget",
        "slow_path": "the run used a slower method",
    },
}
_UNKNOWN = WarningKind(Severity.MAY_BE_WRONG, "has a warning")


def warning_kinds() -> dict[str, WarningKind]:
    """Every kind of warning by its code, with the gravest first."""
    found = {
        code: WarningKind(severity, label)
        for severity, labels in _LABELS.items()
        for code, label in labels.items()
    }
    for experiment in experiments():
        found |= experiment.warnings
    return dict(sorted(found.items(), key=lambda pair: pair[1].severity))


def kind_of(notice: Notice) -> WarningKind:
    return warning_kinds().get(notice.code, _UNKNOWN)


def rank_of(notice: Notice) -> int:
    """A warning's place among all. One with an unknown code comes first."""
    codes = list(warning_kinds())
    return codes.index(notice.code) if notice.code in codes else -1


def gravest_first(notices: Iterable[Notice]) -> list[Notice]:
    return sorted(notices, key=rank_of)


def grave(notices: Iterable[Notice]) -> list[Notice]:
    """The warnings that bear on a run's numbers."""
    return [each for each in notices if kind_of(each).severity != Severity.HARMLESS]


def log_warnings(notices: Iterable[Notice]) -> None:
    """Sends warnings to the logger `cd_lightning`, for a user's own program."""
    for notice in gravest_first(notices):
        log.warning("Warning: %s", notice.message)
