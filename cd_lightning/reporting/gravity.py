"""The order in which warnings are shown: the gravest first."""

from collections.abc import Iterable
from enum import Enum, auto

from cd_lightning.config.errors import Notice

_NUMBERS_MAY_BE_WRONG = (
    *("below_chance", "not_converged", "other_settings", "groups_unknown", "own_code_unused"),
    *("many_labels", "conflicting_labels", "encoding", "appended_eos"),
    *("special_token_in_text", "inside_think", "turns_rewritten", "beyond_context", "truncated"),
    *("quantization", "site_unchecked", "one_training_group", "responses_cut_off", "too_long"),
)
_NUMBERS_SHOW_LESS = (
    *("no_behaviour", "text_baseline", "few_test_rows", "label_untested", "rare_label"),
    *("twins_drawn", "prompts_recur", "no_heads", "constant_layer", "imbalanced"),
)
_NUMBERS_ARE_RIGHT = (
    *("seen_in_training", "rows_left_out", "rows_without_twin", "over_budget", "slow_path"),
)
BY_GRAVITY = (*_NUMBERS_MAY_BE_WRONG, *_NUMBERS_SHOW_LESS, *_NUMBERS_ARE_RIGHT)


class Gravity(Enum):
    """What a warning means for a run's numbers."""

    MAY_BE_WRONG = auto()
    SHOWS_LESS = auto()
    HARMLESS = auto()


def gravity_of(notice: Notice) -> Gravity:
    if notice.code in _NUMBERS_ARE_RIGHT:
        return Gravity.HARMLESS
    return Gravity.SHOWS_LESS if notice.code in _NUMBERS_SHOW_LESS else Gravity.MAY_BE_WRONG


def rank_of(notice: Notice) -> int:
    """A warning's place by gravity.

    An unknown code comes first: an earlier release gave it for something that is refused today.
    """
    return BY_GRAVITY.index(notice.code) if notice.code in BY_GRAVITY else -1


def gravest_first(notices: Iterable[Notice]) -> list[Notice]:
    return sorted(notices, key=rank_of)
