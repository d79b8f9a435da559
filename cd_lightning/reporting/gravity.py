"""The order in which warnings are shown: the gravest first."""

from collections.abc import Iterable

from cd_lightning.config.errors import Notice

_NUMBERS_MAY_BE_WRONG = (
    *("below_chance", "not_converged", "other_settings", "groups_unknown", "own_code_unused"),
    *("many_labels", "conflicting_labels", "encoding", "appended_eos"),
    *("special_token_in_text", "inside_think", "turns_rewritten", "beyond_context", "truncated"),
    *("quantization", "site_unchecked", "one_training_group"),
)
_NUMBERS_SHOW_LESS = (
    *("no_behaviour", "text_baseline", "few_test_rows", "label_untested", "rare_label"),
    *("constant_layer", "imbalanced"),
)
_NUMBERS_ARE_RIGHT = ("seen_in_training", "rows_left_out", "over_budget", "slow_path")
BY_GRAVITY = (*_NUMBERS_MAY_BE_WRONG, *_NUMBERS_SHOW_LESS, *_NUMBERS_ARE_RIGHT)


def gravest_first(notices: Iterable[Notice]) -> list[Notice]:
    """A code without a place comes first: it is an earlier release's, for what is now refused."""
    ranks = {code: rank for rank, code in enumerate(BY_GRAVITY)}
    return sorted(notices, key=lambda notice: ranks.get(notice.code, -1))
