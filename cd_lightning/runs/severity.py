"""How much each warning bears on a run's numbers, which decides the order in which they show."""

import logging
from collections.abc import Iterable
from enum import IntEnum, auto

from cd_lightning.config.errors import Notice
from cd_lightning.experiments import experiments

log = logging.getLogger(__name__)


class Severity(IntEnum):
    """What a warning means for a run's numbers."""

    MAY_BE_WRONG = auto()
    SHOWS_LESS = auto()
    HARMLESS = auto()


_CODES = {
    Severity.MAY_BE_WRONG: (
        "below_chance not_converged other_settings groups_unknown own_code_unused many_labels "
        "conflicting_labels encoding appended_eos special_token_in_text inside_think "
        "turns_rewritten beyond_context truncated quantization site_unchecked one_training_group"
    ),
    Severity.SHOWS_LESS: (
        "no_behaviour text_baseline few_test_rows label_untested rare_label constant_layer "
        "imbalanced"
    ),
    Severity.HARMLESS: "seen_in_training rows_left_out over_budget slow_path",
}


def severities() -> dict[str, Severity]:
    """Every warning's severity by its code, with the gravest warning first."""
    found = {code: severity for severity, codes in _CODES.items() for code in codes.split()}
    for experiment in experiments():
        found |= experiment.warnings
    return dict(sorted(found.items(), key=lambda pair: pair[1]))


def severity_of(notice: Notice) -> Severity:
    return severities().get(notice.code, Severity.MAY_BE_WRONG)


def rank_of(notice: Notice) -> int:
    """A warning's place among all. One with an unknown code comes first."""
    codes = list(severities())
    return codes.index(notice.code) if notice.code in codes else -1


def gravest_first(notices: Iterable[Notice]) -> list[Notice]:
    return sorted(notices, key=rank_of)


def grave(notices: Iterable[Notice]) -> list[Notice]:
    """The warnings that bear on a run's numbers."""
    return [each for each in notices if severity_of(each) != Severity.HARMLESS]


def log_warnings(notices: Iterable[Notice]) -> None:
    """Sends warnings to the logger `cd_lightning`, for a user's own program."""
    for notice in gravest_first(notices):
        log.warning("Warning: %s", notice.message)
