"""Twins whose prompts recur in other groups, as when each country is paired with several others.

Rows that share a prompt must stay on one side of a split. Where that ties nearly all rows together,
no probe can be tested. Patching needs no training rows, so a trace is still made, without probes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cd_lightning.analysis.bootstrap import Units
from cd_lightning.analysis.route import FEW_UNITS
from cd_lightning.config.errors import Notice
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.spellings import TEST, TRAIN
from cd_lightning.data.split import PromptsById, Split, group_numbers, unit_numbers

# Recurring prompts tie rows together if they leave so many times fewer units than the groups do.
TYING = 2


def by_source_row(loaded: LabelledRows) -> list[Example]:
    """The rows, where the two that one row of a file of pairs became are a group of their own."""
    if not loaded.are_pairs:
        return loaded.rows
    numbers = loaded.row_log.table.numbers
    return [replace(row, group=f"{row.group} {numbers[row.id]}") for row in loaded.rows]


def distinct_groups(rows: Sequence[Example]) -> dict[int, int]:
    """By row id, the number of its group. Groups that hold the same texts have one number."""
    groups = group_numbers(rows)
    texts = defaultdict(set)
    for group, row in zip(groups, rows, strict=True):
        texts[group].add(row.texts)
    numbers: dict[frozenset[tuple[str, ...]], int] = {}
    of_group = {at: numbers.setdefault(frozenset(own), len(numbers)) for at, own in texts.items()}
    return {row.id: of_group[group] for group, row in zip(groups, rows, strict=True)}


def are_tied_together(loaded: LabelledRows) -> bool:
    """Whether recurring prompts link many groups into too few units to split or to resample."""
    linked = _effective_count(unit_numbers(loaded.rows, {row.id: row.texts for row in loaded.rows}))
    distinct = _effective_count(distinct_groups(by_source_row(loaded)))
    return linked < FEW_UNITS and TYING * linked <= distinct


def has_clean_split(loaded: LabelledRows) -> bool:
    """Whether the user has split the rows, with no prompt on both sides."""
    train = {row.texts for row in loaded.rows if row.side == TRAIN}
    test = {row.texts for row in loaded.rows if row.side == TEST}
    return bool(train and test) and train.isdisjoint(test)


def without_training(loaded: LabelledRows, _: PromptsById) -> Split:
    """The split of a trace without probes: it patches all rows, or the user's own test rows."""
    test = [row for row in loaded.rows if row.side == TEST]
    return Split(loaded.rows, test or loaded.rows)


def recurring_notice(has_probes: bool) -> Notice:
    message = (
        "The same prompts recur in many twins. Each distinct group counts as independent, so the "
        "intervals hold for other twins made of these prompts, and may be too narrow for new ones."
    )
    if not has_probes:
        message += (
            " There are no probes, since they would be tested on prompts that they were trained "
            "on. For probes, pass a --data.split_column that keeps each prompt on one side."
        )
    return Notice("prompts_recur", message)


def _effective_count(units: dict[int, int]) -> float:
    return round(Units(np.array(list(units.values()))).effective_count, 6)
