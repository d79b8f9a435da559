"""Positions: how far into a span, and from which layer, can the labels be read?

`fit --data.positions N` also probes single tokens at N evenly spaced places along the span.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cd_lightning.config import checks
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, setting
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.experiments import Experiment
from cd_lightning.experiments.positions.record import AlongSpan
from cd_lightning.runs.record import RunRecord

if TYPE_CHECKING:
    from pandas import DataFrame

    from cd_lightning.runs.plan import DraftPlan, Plan

MOST_POSITIONS = 100


def _checked(flag: str, value: int) -> int:
    count: int = checks.positive(int, "places")(flag, value)
    if count > MOST_POSITIONS:
        raise InputError(
            f"{flag} is {count}, and each place has a probe for every layer. Pass at most "
            f"{MOST_POSITIONS}, such as 10."
        )
    return count


@dataclass(frozen=True, kw_only=True)
class PositionSettings(RecordedSettings):
    positions: int | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT | Tag.READ,
        "In `fit`, also probe single tokens at this many evenly spaced places along the span.",
        parse=_checked,
    )


def _count(settings: RecordedSettings) -> int | None:
    assert isinstance(settings, PositionSettings)
    return settings.positions


def step(draft: "DraftPlan") -> "DraftPlan":
    """Refuses positions that would be passed over."""
    count = _count(draft.given)
    if count and draft.llm is None:
        raise InputError("states have one token for each row. Leave out positions.")
    if count and draft.trained and count != _count(draft.trained.settings):
        raise InputError("--data.positions belongs to `fit`, since each place has its own probes.")
    return draft


def reads(plan: "Plan") -> "dict[str, Plan]":
    if not (count := _count(plan.given)):
        return {}
    from cd_lightning.experiments.positions.probing import plan_positions  # Slow to import.

    return {AlongSpan.key: plan_positions(plan, count)}


def positions(run: RunRecord) -> "DataFrame | None":
    """The table of positions.csv, or None for a run without positions."""
    from pandas import DataFrame

    part = run.parts.get(AlongSpan.key)
    return DataFrame(part.columns()) if part else None


EXPERIMENT = Experiment(
    settings=PositionSettings,
    step=step,
    reads=reads,
    part=AlongSpan,
    methods={"positions": property(positions)},
)
