"""Reads a column of labels as classes, for the tasks that classify."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import counted, shown
from cd_lightning.data import label_doubts as doubts
from cd_lightning.data import labels
from cd_lightning.data.examples import Example
from cd_lightning.data.label_doubts import MANY_NUMBERS, RARE_ROWS
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import as_number, label_key

FEWEST_ROWS = 10
MANY_LABELS = 20


def read_classes(
    row_log: RowLog, rows: list[Example], settings: DataSettings, trained_on: Sequence[str] | None
) -> tuple[list[Example], list[str]]:
    """The rows that have a label, each with its class's number, and the names of the classes.

    `trained_on` are the classes of trained probes, if any. The labels are then numbered like them.
    """
    if len(settings.label_columns) > 1:
        raise InputError(
            "A probe learns one column of classes. Pass one --data.label_column, or for columns "
            "of numbers --data.task regression."
        )
    table = row_log.table
    column = str(settings.label_column)
    cells = table.texts(column)
    where = f'The column "{shown(column)}" of {table.name}'
    spellings = [cells[row.id] for row in rows]
    order = table.orders.get(column, ())
    found = labels.find_classes(spellings, where, settings.classes, order, trained_on or ())
    if trained_on is None:
        counts = Counter(found.names[found.numbers[s]] for s in spellings if s in found.numbers)
        is_settled = bool(settings.task or settings.classes or order)
        if not is_settled and table.words is None:
            doubts.check_no_sets(counts, where)
        labels.check_classes(found, spellings, where, chosen=settings.classes is not None)
        if not is_settled:
            doubts.check_no_quantities(counts, where)
            doubts.check_no_typos(counts, where)
        found = labels.with_positive(found, settings.positive_label)
    else:
        found = labels.numbered_as_trained(found, trained_on, where)
    row_log.notes += found.notes
    labelled = []
    unwanted = []
    unlabelled = []
    for row, spelling in zip(rows, spellings, strict=True):
        if spelling in found.numbers:
            labelled.append(replace(row, label=found.numbers[spelling]))
        elif spelling in found.unwanted:
            unwanted.append(row.id)
        else:
            unlabelled.append(row.id)
    row_log.leave_out("without a label", unlabelled)
    row_log.leave_out("not in --data.classes", unwanted, by_choice=True)
    return labelled, found.names


def _look_numeric(names: Sequence[str]) -> bool:
    return len(names) > MANY_NUMBERS and all(as_number(label_key(n)) is not None for n in names)


def check_enough(
    row_log: RowLog, rows: Sequence[Example], chosen: Sequence[Example], classes: Sequence[str]
) -> None:
    """Refuses too few rows, in all or in any class, and warns of rare classes.

    `chosen` are the rows that remain under --data.limit.
    """
    table = row_log.table
    counts = Counter(row.label for row in rows)
    if len(rows) < FEWEST_ROWS:
        raise InputError(
            f"{table.name} has {counted(len(rows), 'usable row')}, which is too few. A run needs "
            f"{FEWEST_ROWS}, and a curve that can be trusted needs hundreds."
        )
    if not classes:
        return
    rarest = min(rows, key=lambda row: counts[row.label])
    name = shown(classes[rarest.label])
    count = counts[rarest.label]
    cure = "Mend it, add rows, or list the labels to keep in --data.classes."
    if _look_numeric(classes):
        cure += " For quantities, pass --data.task regression."
    if count == 1:
        raise InputError(
            f'Only {table.place(rarest.id)} of {table.name} has the label "{name}", which is too '
            f"few to train and test on. {cure}"
        )
    usual = median(counts.values())
    if len(classes) > MANY_LABELS and usual < RARE_ROWS:
        message = (
            f"There are {len(classes):,} labels, most with {counted(int(usual), 'row')} or fewer. "
            "Probes cannot learn from so few, and training takes longer with every label. "
            "Check --data.label_column, or list the labels to keep in --data.classes."
        )
        row_log.notices.append(Notice("many_labels", message))
    elif count < RARE_ROWS:
        message = f'Only {count} rows have the label "{name}", such as {table.place(rarest.id)}.'
        row_log.notices.append(Notice("rare_label", f"{message} If it is a slip: {cure.lower()}"))
    if lost := set(range(len(classes))) - {row.label for row in chosen}:
        raise InputError(
            f'No row with the label "{shown(classes[min(lost)])}" is left for the run. Raise '
            "--data.limit, or list the labels to keep in --data.classes."
        )
