"""Reads a trace's rows with their answers, and splits them for any probes.

Prompts may recur in other groups, as when each country is paired with several others. Rows that
share a prompt must stay on one side of a split. Where that ties nearly all rows together, no probe
can be tested. Patching needs no training rows, so a trace is still made, without probes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, DataSettings, InMemory
from cd_lightning.config.wording import listed
from cd_lightning.data.catalogue import CATALOGUE
from cd_lightning.data.columns import named_column
from cd_lightning.data.examples import Example
from cd_lightning.data.label_kinds import CLASSES
from cd_lightning.data.loading import LabelledRows, load_rows
from cd_lightning.data.sources import TrainedDataset, open_source
from cd_lightning.data.spellings import TEST, TRAIN
from cd_lightning.data.split import PromptsById, Split, group_numbers, unit_numbers
from cd_lightning.experiments.trace.route import FEW_UNITS
from cd_lightning.runs.answers import answer_options
from cd_lightning.runs.plan import Context, DraftPlan
from cd_lightning.runs.planning import check_splittable, drafted, rows_to_fit, split_rows
from cd_lightning.stats.bootstrap import Units

# Recurring prompts tie rows together if they leave so many times fewer units than the groups do.
TYING = 2


def draft_trace(given: DataSettings, context: Context) -> DraftPlan:
    """The rows with their prompts. `extras` has `own_answers`: by id, their places among all."""
    if not given.answers:
        _check_brings_answers(given, context.in_memory)
        given = replace(given, answers="auto")
    if isinstance(given.answers, str) and given.answers != "auto":
        rows = _unlabelled_rows(given, context.in_memory)
    else:
        rows = rows_to_fit(given, context.in_memory, whole_groups=True)  # Twins share a group.
    if rows.row_log.table.words is not None:
        raise InputError("A trace needs a label for each prompt. Use `fit` for labels of words.")
    are_tied = _are_tied_together(rows)
    splitter = without_training
    if rows.classes and (not are_tied or _has_clean_split(rows)):
        check_splittable(rows)
        splitter = split_rows
    answers = []
    own_answers = {}
    for row, by_class in zip(rows.rows, answer_options(rows), strict=True):
        answers.append(tuple(chain(*by_class)))
        start = sum(map(len, by_class[: row.label]))
        own_answers[row.id] = slice(start, start + len(by_class[row.label]))
    draft = drafted(replace(given, answers=None), rows, context, answers)
    extras = {"are_tied": are_tied, "own_answers": own_answers}
    return replace(draft, splitter=splitter, extras=extras)


def _check_brings_answers(given: DataSettings, in_memory: InMemory) -> None:
    """Refuses a dataset without answers of its own, before its other columns are looked for."""
    first = replace(given, dataset=members(given.dataset)[0])
    table, *_ = open_source(first, CLASSES, in_memory.table, TrainedDataset(), labelled=True)
    if table.answers:
        return
    if given.dataset in CATALOGUE:
        raise InputError(
            "A trace measures how patches move the LLM's answer, so it needs one for each label. "
            "Pass --data.answers, or auto for the dataset's own. Without answers, `fit` with "
            "--data.span shows where the labels can be read."
        )
    raise InputError(
        "A trace needs prompts with their answers. For pairs, these are the columns clean, "
        "corrupted, clean_answer and corrupted_answer, which --data.rename can make of yours: "
        "'{patch_prefix: corrupted}'. For a prompt and its answer in each row, name the answer's "
        'column: --data.answers " {capital}". For rows with labels, give each label an answer: '
        """--data.answers '{singular: " is", plural: " are"}'. """
        f"{table.name} has the columns: {listed(filter(None, table.columns), 20)}."
    )


def _unlabelled_rows(given: DataSettings, in_memory: InMemory) -> LabelledRows:
    if given.label_column:
        raise InputError(
            "One template as --data.answers is for rows without labels. Leave out "
            "--data.label_column, or pass an answer for each label."
        )
    loaded = load_rows(given, table=in_memory.table, labelled=False)
    if given.group_column is None or given.group_column in NONE:
        return loaded
    table = loaded.row_log.table
    column = named_column(table, given.group_column, "Pass one as --data.group_column")
    groups = table.texts(column)
    rows = [replace(row, group=groups[row.id].strip() or None) for row in loaded.rows]
    return replace(loaded, rows=rows, settings=replace(loaded.settings, group_column=column))


def by_source_row(loaded: LabelledRows) -> list[Example]:
    """The rows, where the two that one row of a file of pairs became are a group of their own."""
    if not loaded.are_pairs:
        return loaded.rows
    numbers = loaded.row_log.table.numbers
    return [replace(row, group=f"{row.group} {numbers[row.id]}") for row in loaded.rows]


def without_training(loaded: LabelledRows, prompts: PromptsById) -> Split:
    """The split of a trace without probes: it tests all rows, or the user's own test rows."""
    test = [row for row in loaded.rows if row.side == TEST]
    return Split(loaded.rows, test or loaded.rows)


def _are_tied_together(loaded: LabelledRows) -> bool:
    """Whether recurring prompts link many groups into too few units to split or to resample."""
    units = unit_numbers(loaded.rows, {row.id: row.texts for row in loaded.rows})
    linked = effective_count(list(units.values()))
    distinct = effective_count(_distinct_groups(by_source_row(loaded)))
    return linked < FEW_UNITS and TYING * linked <= distinct


def _distinct_groups(rows: Sequence[Example]) -> list[int]:
    """The number of each row's group. Groups that hold the same texts have one number."""
    groups = group_numbers(rows)
    texts = defaultdict(set)
    for group, row in zip(groups, rows, strict=True):
        texts[group].add(row.texts)
    numbers: dict[frozenset[tuple[str, ...]], int] = {}
    of_group = {at: numbers.setdefault(frozenset(own), len(numbers)) for at, own in texts.items()}
    return [of_group[group] for group in groups]


def _has_clean_split(loaded: LabelledRows) -> bool:
    """Whether the user has split the rows, with no prompt on both sides."""
    train = {row.texts for row in loaded.rows if row.side == TRAIN}
    test = {row.texts for row in loaded.rows if row.side == TEST}
    return bool(train and test) and train.isdisjoint(test)


def effective_count(units: Sequence[int]) -> float:
    return round(Units(np.array(units)).effective_count, 6)
