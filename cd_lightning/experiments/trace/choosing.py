"""Chooses the pairs of twins that a trace patches, and the units that its intervals resample."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import counted
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.split import unit_numbers
from cd_lightning.experiments.trace import TraceSettings
from cd_lightning.experiments.trace.record import Pairing
from cd_lightning.experiments.trace.route import FEW_UNITS
from cd_lightning.experiments.trace.rows import (
    TYING,
    by_source_row,
    effective_count,
    without_training,
)
from cd_lightning.experiments.trace.spans import RowCutter
from cd_lightning.experiments.trace.twins import TwinFinder, Twins
from cd_lightning.llm.prompts import AnswerIds
from cd_lightning.runs.plan import Plan

MOST_PAIRS = 100
FEWEST_PAIRS = 6  # With fewer, no effect can lie outside the band.


@dataclass(frozen=True)
class ChosenRows:
    """The rows that are patched, with those of one unit together.

    Attributes:
        twins: Also of rows that are not patched, whose spans they place.
        units: For each row, the number of the set of rows that is resampled with it.
        twin_units: If twins lie in other units than their rows, the numbers of those.
        n_unequal: The pairs that were left out, since their spans differ in length.
    """

    rows: list[Example]
    twins: Twins
    pairing: Pairing
    units: list[int]
    twin_units: list[int] | None
    n_unequal: int
    notices: list[Notice]


def choose_pairs(
    plan: Plan, rows: LabelledRows, answers: dict[int, AnswerIds], cutter: RowCutter
) -> ChosenRows:
    """All pairs up to `MOST_PAIRS`, or the test rows of a split that the user has asked for."""
    given = plan.given
    has_test_share = given.test_size and plan.splitter is not without_training
    asks_for_split = given.split_column or has_test_share or given.asks_for_folds
    pool = plan.split.test if asks_for_split else rows.rows
    twins, pairing = _twins(plan, rows, pool, answers, cutter)
    patched = [row for row in pool if row.id in twins]
    without_twin = len(pool) - len(patched)

    def is_unequal(row: Example) -> bool:
        twin = twins[row.id]
        return _lengths(cutter.spans(row, twin)) != _lengths(cutter.spans(twin, row))

    unequal = {row.id: row for row in patched if is_unequal(row)}
    n_unequal = len(_pairs_of(unequal.values(), twins))
    notices = _notices(plan, pairing, without_twin, n_unequal)
    leaves_out = _leaves_out_unequal(plan)
    if leaves_out:
        patched = [row for row in patched if row.id not in unequal]
    lengths_matter = leaves_out and (n_unequal > 0 or pairing != "groups")
    _check_enough(len(_pairs_of(patched, twins)), lengths_matter)
    if not asks_for_split:
        patched = _sample(patched, twins, plan.settings.seed)
    units, twin_units = _units(plan, rows.rows, patched, twins)
    patched.sort(key=lambda row: (units[row.id], row.id))
    return ChosenRows(
        rows=patched,
        twins=twins,
        pairing=pairing,
        units=[units[row.id] for row in patched],
        twin_units=[twin_units[row.id] for row in patched] if twin_units else None,
        n_unequal=n_unequal if leaves_out else 0,
        notices=notices,
    )


def _leaves_out_unequal(plan: Plan) -> bool:
    assert isinstance(plan.settings, TraceSettings)
    return plan.settings.unequal_spans == "leave_out"


def _lengths(spans: Sequence[range]) -> tuple[int, ...]:
    return tuple(map(len, spans))


def _twins(
    plan: Plan,
    rows: LabelledRows,
    pool: Sequence[Example],
    answers: dict[int, AnswerIds],
    cutter: RowCutter,
) -> tuple[Twins, Pairing]:
    """The twins of all rows, and how they were found. Those outside the `pool` only place spans."""
    labels = {row.id: row.label if rows.classes else row.id for row in rows.rows}
    finder = TwinFinder(plan.prompts, answers, labels)
    if rows.classes:
        twins = finder.in_groups(by_source_row(rows))
        if any(row.id in twins for row in pool):
            return twins, "groups"
    tested = {row.id for row in plan.split.test}  # No test row may place a training row's spans.
    kinds = {}
    for row in rows.rows:
        lengths = _lengths(cutter.spans(row, None)) if _leaves_out_unequal(plan) else None
        kinds[row.id] = (row.id in tested, lengths, None if rows.classes else row.group)
    twins = finder.paired_off(rows.rows, kinds, plan.settings.seed)
    return twins, "labels" if rows.classes else "answers"


def _pairs_of(rows: Iterable[Example], twins: Twins) -> list[frozenset[int]]:
    """The distinct pairs that some rows form with their twins, by their ids."""
    return list(dict.fromkeys(frozenset((row.id, twins[row.id].id)) for row in rows))


def _check_enough(n_pairs: int, lengths_matter: bool) -> None:
    if lengths_matter and n_pairs < FEWEST_PAIRS:
        raise InputError(
            f"A trace needs {FEWEST_PAIRS} pairs of twins with different answers and the same "
            f"number of tokens in each span, and these rows have {n_pairs}. Add rows, or pass "
            "--data.unequal_spans last to patch as many last tokens as both twins have."
        )
    if not n_pairs:
        raise InputError(
            "No row has a twin: a row with another label, another prompt and another answer. "
            "Check --data.answers, or add rows."
        )


def _sample(rows: Sequence[Example], twins: Twins, seed: int) -> list[Example]:
    """The rows of at most `MOST_PAIRS` pairs, which the seed draws."""
    pairs = _pairs_of(rows, twins)
    chosen = {pairs[at] for at in np.random.RandomState(seed).permutation(len(pairs))[:MOST_PAIRS]}
    return [row for row in rows if frozenset((row.id, twins[row.id].id)) in chosen]


def _units(
    plan: Plan, rows: Sequence[Example], patched: Sequence[Example], twins: Twins
) -> tuple[dict[int, int], dict[int, int] | None]:
    """By id, the unit of each patched row, and that of its twin if the two are resampled apart.

    A pair joins the units of its rows into one, unless that would leave too few of them.
    """
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

    if plan.extras["are_tied"]:  # Then a unit is a prompt.
        rows = [replace(row, group=None) for row in rows]
    units = unit_numbers(rows, plan.prompts)
    twin_units = {row.id: units[twins[row.id].id] for row in patched}
    joined = DisjointSet([*(units[row.id] for row in patched), *twin_units.values()])
    for row, unit in twin_units.items():
        joined.merge(units[row], unit)
    together = {row.id: joined[units[row.id]] for row in patched}
    count = effective_count(list(together.values()))
    if count < FEW_UNITS and TYING * joined.n_subsets < len(joined):
        return units, twin_units
    return together, None


def _notices(plan: Plan, pairing: Pairing, without_twin: int, n_unequal: int) -> list[Notice]:
    notices = []
    if pairing == "labels":
        message = (
            "No group holds rows of two labels, so each row was paired with a near one of another "
            "label. The effects then take in all else that differs between the two. Name the "
            "column that twins share as --data.group_column."
        )
        notices.append(Notice("twins_drawn", message))
    if without_twin:
        twin = "a row of the same group with another label, prompt and answer"
        if pairing != "groups":
            twin = "a near prompt with another answer, and spans that match its own"
        message = f"The effects leave out {counted(without_twin, 'row')} without a twin: {twin}."
        notices.append(Notice("rows_without_twin", message))
    unequal = f"{counted(n_unequal, 'pair')} whose spans differ in their number of tokens"
    if n_unequal and _leaves_out_unequal(plan):
        message = f"The effects leave out {unequal}, since no patch could replace a whole span."
        notices.append(Notice("unequal_spans", message))
    elif n_unequal:
        message = (
            f"In {unequal}, a patch replaces only a span's last tokens. Its effect is then too "
            "small in the first layers, and may seem to rise with depth."
        )
        notices.append(Notice("spans_cut", message))
    if plan.extras["are_tied"]:
        message = "The same prompts recur in many twins, so the intervals resample the prompts."
        if plan.splitter is without_training:
            message += (
                " There are no probes, since they would be tested on prompts that they were "
                "trained on. For probes, pass a --data.split_column that keeps each prompt on one "
                "side."
            )
        notices.append(Notice("prompts_recur", message))
    return notices
