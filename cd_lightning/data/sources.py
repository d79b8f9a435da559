"""The table that `--data.dataset` names, and for a catalogue's the flags that go with it."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from cd_lightning.config.checks import members, union_name
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import CATALOGUE, Dataset, no_such_dataset
from cd_lightning.data.columns import USUAL_NAMES, matching
from cd_lightning.data.download import Download, fetch_dataset
from cd_lightning.data.readers import SUFFIXES, read_table
from cd_lightning.data.reshaping import reshaped
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import IN_MEMORY, ReaderHints, Table
from cd_lightning.data.template import braced

_CURE = "Mend the file, or remove it to have it downloaded again."


def open_source(
    settings: DataSettings,
    table: Table | None,
    names: Sequence[str | None],
    classes: Sequence[str] | None,
) -> tuple[RowLog, list[int], DataSettings]:
    """The table in its log, the rows that count, and the settings with the catalogue's filled in.

    A `table` in memory stands in for the dataset. `names` are more columns that a header may have,
    and `classes` are as in `ReaderHints`.
    """
    if table is None and settings.dataset in CATALOGUE:
        return _from_catalogue(CATALOGUE[settings.dataset], settings)
    if table is None:
        _check_name(settings.dataset)
        given = [settings.text_column, settings.group_column, settings.split_column]
        given += settings.label_columns
        wanted = [*USUAL_NAMES, *filter(None, [*given, *names]), *braced(settings.template or "")]
        wanted += ["sentence_good", "sentence_bad", "chosen", "rejected"]
        label = next(iter(settings.label_columns), None)
        hints = ReaderHints(wanted, settings.encoding, settings.subset, classes, label)
        table = read_table(settings.dataset, hints)
    table = reshaped(table, settings, names[1:])
    if not len(table):
        raise InputError(f"{table.name} has no rows. It needs one for each text.")
    return RowLog(table), list(range(len(table))), settings


def locate(dataset: str) -> str:
    """A dataset's name, as it would be found from any folder."""
    if len(parts := members(dataset)) > 1:
        return union_name(list(map(locate, parts)))
    path = os.path.expanduser(dataset)
    return os.path.realpath(path) if dataset not in CATALOGUE and os.path.exists(path) else dataset


def _check_name(name: str) -> None:
    """Refuses at once what could be neither a file nor a name on the Hub."""
    if os.path.exists(os.path.expanduser(name)):
        return
    if name == IN_MEMORY:
        raise InputError("The run's rows were only in memory. Pass a file as --data.dataset.")
    if "://" in name:
        raise InputError(f"--data.dataset takes no address. Download {shown(name, 80)} first.")
    if re.fullmatch(r"[\w-]*", name):
        raise no_such_dataset(name)
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    if not on_hub or name.lower().endswith(SUFFIXES):
        raise InputError(
            f"There is no file {os.path.abspath(os.path.expanduser(name))}. "
            "Check the spelling of --data.dataset."
        )


def _from_catalogue(
    dataset: Dataset, settings: DataSettings
) -> tuple[RowLog, list[int], DataSettings]:
    own = {"text_column": dataset.text_column, "label_column": dataset.label_column}
    for flag in (*own, "subset", "encoding"):
        if getattr(settings, flag) not in (None, own.get(flag)):
            raise InputError(
                f"--data.{flag} does not apply to {settings.dataset}, which is read as in the "
                "paper. Leave it out, or pass a file's path as --data.dataset."
            )
    if isinstance(dataset.source, Download):
        path = fetch_dataset(dataset.source, settings.data_dir)
        table = read_table(str(path), ReaderHints(list(own.values())))
    else:
        table = dataset.source()
    labels = _labels(dataset, table)
    cells = list(table.cells)
    cells[table.columns.index(dataset.label_column)] = labels
    orders = {dataset.label_column: dataset.classes}
    row_log = RowLog(
        replace(table, name=settings.dataset, cells=cells, orders=orders, padded=False)
    )
    counts: Counter[str] = Counter()
    rows = []
    for row, label in enumerate(labels):
        if label in dataset.classes and counts[label] != dataset.per_label:
            counts[label] += 1
            rows.append(row)
    sizes = [counts[name] for name in dataset.classes]
    if dataset.per_label and min(sizes) < dataset.per_label:
        raise InputError(
            f"{table.name} has {sizes[0]} and {sizes[1]} rows of the two labels, where the paper "
            f"uses {dataset.per_label} of each. {_CURE}"
        )
    row_log.leave_out("not used in the paper", set(range(len(table))) - set(rows), by_choice=True)
    filled = replace(
        settings,
        text_column=dataset.text_column,
        label_column=dataset.label_column,
        group_column=settings.group_column or dataset.group_column,
        template=settings.template or dataset.template,
        occurrence=settings.occurrence or _usual_occurrence(settings.span),
    )
    return row_log, rows, filled


def _labels(dataset: Dataset, table: Table) -> list[str]:
    """Each row's class by name, or "" for the label that the paper drops."""
    names = dict(zip(map(label_key, dataset.label_values), dataset.classes, strict=True))
    if dataset.dropped_label is not None:
        names[label_key(dataset.dropped_label)] = ""
    texts, labels = (
        table.texts(column) if column in table.columns else [""] * len(table)
        for column in (dataset.text_column, dataset.label_column)
    )
    for row, (text, label) in enumerate(zip(texts, labels, strict=True)):
        if not text or label_key(label) not in names:
            raise InputError(
                f'{table.place(row).capitalize()} of {table.name} needs a "{dataset.text_column}", '
                f'and a "{dataset.label_column}" of {" or ".join(dataset.label_values)}. {_CURE}'
            )
    return [names[label_key(label)] for label in labels]


def _usual_occurrence(span: str) -> Literal["first", "last"]:
    """In the catalogue's texts a subject comes first, and any other column's value last."""
    return "first" if matching(("city", "noun", "subject"), span) else "last"
