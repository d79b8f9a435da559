"""Finds each row's twin: a row with another label, whose states will be patched into its prompt.

Prompts may recur in other groups, as when each country is paired with several others. Rows that
share a prompt must stay on one side of a split. Where that ties nearly all rows together, no probe
can be tested. Patching needs no training rows, so a trace is still made, without probes.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from cd_lightning.config.errors import Notice
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.spellings import TEST, TRAIN
from cd_lightning.data.split import PromptsById, Split, group_numbers, linked_rows, unit_numbers
from cd_lightning.experiments.trace.route import FEW_UNITS
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.stats.bootstrap import Units

SHORTLIST = 8  # In a large group, only so many rows with the most tokens in common are aligned.


@dataclass(frozen=True)
class TwinFinder:
    """Finds twins among rows. By each row's id, it knows the prompt and the row's own answer."""

    prompts: Mapping[int, TokenIds]
    answers: Mapping[int, TokenIds]

    def in_groups(self, rows: Sequence[Example], among: Sequence[Example]) -> dict[int, Example]:
        """By id, the row of its group whose prompt differs least. Some rows may have none.

        The `rows` must be `among` the candidates.
        """
        groups = defaultdict(list)
        for number, row in zip(group_numbers(among), among, strict=True):
            groups[number].append(row)
        wanted = {row.id for row in rows}
        twins: dict[int, Example] = {}
        for group in groups.values():
            if len({row.label for row in group}) > 1:
                twins |= self._within(group, wanted)
        return twins

    def drawn(
        self, rows: Sequence[Example], seed: int
    ) -> tuple[dict[int, Example], dict[int, int]]:
        """By id, a twin drawn at random, and the number of the small block that both are in.

        Blocks share no group, prompt or twin, so they can be resampled as independent units.
        """
        generator = np.random.RandomState(seed)
        units = linked_rows(rows, self.prompts)
        blocks: list[list[Example]] = []
        open_block: list[Example] = []
        for at in generator.permutation(len(units)):
            open_block += units[at]
            if any(row.label != open_block[0].label for row in units[at]):
                blocks.append(open_block)
                open_block = []
        if blocks:
            blocks[-1] += open_block
        twins = {}
        numbers = {}
        for number, block in enumerate(blocks):
            for row in block:
                numbers[row.id] = number
                candidates = [other for other in block if self._can_pair(row, other)]
                if candidates:
                    twins[row.id] = candidates[generator.randint(len(candidates))]
        return twins, numbers

    def _within(self, group: list[Example], wanted: set[int]) -> dict[int, Example]:
        distances_from = self._count_distances(group) if len(group) > SHORTLIST else None
        twins = {}
        for at, row in enumerate(group):
            if row.id not in wanted:
                continue
            places = [place for place, other in enumerate(group) if self._can_pair(row, other)]
            if distances_from is not None:
                distances = distances_from(at)
                places = sorted(sorted(places, key=distances.__getitem__)[:SHORTLIST])
            if len(places) > 1:
                changes = {place: self._distance(row, group[place]) for place in places}
                fewest = min(changes.values())
                places = [place for place in places if changes[place] == fewest]
            if places:  # Equally near rows take turns, so that no single one sets the effects.
                twins[row.id] = group[places[at % len(places)]]
        return twins

    def _count_distances(self, group: list[Example]) -> Callable[[int], Any]:
        """From a row's place in the group to how far each row's counts of tokens are from its."""
        from sklearn.feature_extraction.text import CountVectorizer  # Both are slow to import.
        from sklearn.metrics.pairwise import manhattan_distances

        counts = CountVectorizer(analyzer=list).fit_transform(self.prompts[r.id] for r in group)
        return lambda at: manhattan_distances(counts[at], counts)[0]

    def _can_pair(self, row: Example, other: Example) -> bool:
        return (
            row.label != other.label
            and self.prompts[row.id] != self.prompts[other.id]
            and self.answers[row.id] != self.answers[other.id]
        )

    def _distance(self, row: Example, other: Example) -> int:
        """The number of tokens that must change to make one prompt of the other."""
        matcher = SequenceMatcher(None, self.prompts[row.id], self.prompts[other.id], False)
        changes = (each[1:] for each in matcher.get_opcodes() if each[0] != "equal")
        return sum(max(stop - start, until - since) for start, stop, since, until in changes)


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


def without_training(loaded: LabelledRows, prompts: PromptsById) -> Split:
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
