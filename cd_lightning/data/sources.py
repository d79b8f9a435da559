"""Opens the table that `--data.dataset` names, and fills in a catalogue dataset's settings."""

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
from cd_lightning.data import clean_corrupted
from cd_lightning.data.catalogue import (
    CATALOGUE,
    NAMES,
    QUESTIONS,
    Dataset,
    Questions,
    no_such_dataset,
)
from cd_lightning.data.columns import USUAL_NAMES, matching
from cd_lightning.data.download import Download, fetch_dataset
from cd_lightning.data.readers import SUFFIXES, read_table
from cd_lightning.data.regraded import as_it_was_written
from cd_lightning.data.reshaping import one_example_per_row
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import IN_MEMORY, ReaderHints, Table
from cd_lightning.data.template import TEXT, braced

_CURE = "Mend the file, or remove it to have it downloaded again."


def open_source(
    settings: DataSettings,
    table: Table | None,
    names: Sequence[str | None],
    classes: Sequence[str] | None,
) -> tuple[RowLog, list[int], DataSettings]:
    """Opens one dataset.

    Args:
        table: Rows in memory, which stand in for the dataset.
        names: The text column and then the label columns of any trained probes.
        classes: For `predict`, the labels that the lines of a plain text file may have.

    Returns:
        A log that holds the table, the ids of the rows to use, and the settings. For a dataset of
        the catalogue, the settings have its columns and its template filled in.
    """
    if table is None and settings.dataset in CATALOGUE:
        return _from_catalogue(CATALOGUE[settings.dataset], settings)
    if table is None and settings.dataset in QUESTIONS:
        return _from_questions(QUESTIONS[settings.dataset], settings)
    if table is None:
        _check_name(settings.dataset)
        given = [settings.text_column, settings.group_column, settings.split_column]
        given += [*settings.label_columns, settings.reference_column, settings.baseline_column]
        wanted = [*USUAL_NAMES, *filter(None, [*given, *names]), *braced(settings.template or "")]
        wanted += ["sentence_good", "sentence_bad", "chosen", "rejected", *clean_corrupted.COLUMNS]
        label = next(iter(settings.label_columns), None)
        hints = ReaderHints(wanted, settings.encoding, settings.subset, classes, label)
        table = read_table(settings.dataset, hints)
    table = one_example_per_row(as_it_was_written(table), settings, names[1:])
    if not len(table):
        raise InputError(f"{table.name} has no rows. It needs one for each text.")
    return RowLog(table), list(range(len(table))), settings


def locate(dataset: str) -> str:
    """A dataset's name with any path made absolute, so that it is found from any folder."""
    parts = members(dataset)
    if len(parts) > 1:
        return union_name(list(map(locate, parts)))
    path = os.path.expanduser(dataset)
    is_path = dataset not in NAMES and os.path.exists(path)
    return os.path.realpath(path) if is_path else dataset


def _check_name(name: str) -> None:
    """Refuses a name that can be neither a file nor a Hub dataset, without asking the Hub."""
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


def _from_questions(
    dataset: Questions, settings: DataSettings
) -> tuple[RowLog, list[int], DataSettings]:
    if not (settings.reference_column or settings.label_column):
        raise InputError(
            f"{settings.dataset} has questions, and no labels. Pass --data.reference_column "
            "answer, to let the LLM answer them."
        )
    table = dataset.source()
    filled = replace(settings, template=settings.template or dataset.template)
    return RowLog(table), list(range(len(table))), filled


def _from_catalogue(
    dataset: Dataset, settings: DataSettings
) -> tuple[RowLog, list[int], DataSettings]:
    fixed_columns = {"text_column": dataset.text_column, "label_column": dataset.label_column}
    for flag in (*fixed_columns, "subset", "encoding"):
        if getattr(settings, flag) not in (None, fixed_columns.get(flag)):
            raise InputError(
                f"--data.{flag} does not apply to {settings.dataset}, which is read as in the "
                "paper. Leave it out, or pass a file's path as --data.dataset."
            )
    if isinstance(dataset.source, Download):
        path = fetch_dataset(dataset.source, settings.data_dir)
        table = read_table(str(path), ReaderHints(list(fixed_columns.values())))
    else:
        table = dataset.source()
    labels = _class_names(dataset, table)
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
    if settings.reference_column:  # The rows are then questions, and their own labels go unused.
        has_text = TEXT in braced(str(filled.template))
        text_column = dataset.text_column if has_text else None
        filled = replace(filled, text_column=text_column, label_column=None)
    return row_log, rows, filled


def _class_names(dataset: Dataset, table: Table) -> list[str]:
    """The name of each row's class, or "" for the label that the paper drops."""
    names = dict(zip(map(label_key, dataset.label_values), dataset.classes, strict=True))
    if dataset.dropped_label is not None:
        names[label_key(dataset.dropped_label)] = ""
    texts = _texts_or_blanks(table, dataset.text_column)
    labels = _texts_or_blanks(table, dataset.label_column)
    for row, (text, label) in enumerate(zip(texts, labels, strict=True)):
        if not text or label_key(label) not in names:
            raise InputError(
                f'{table.place(row).capitalize()} of {table.name} needs a "{dataset.text_column}", '
                f'and a "{dataset.label_column}" of {" or ".join(dataset.label_values)}. {_CURE}'
            )
    return [names[label_key(label)] for label in labels]


def _texts_or_blanks(table: Table, column: str) -> list[str]:
    return table.texts(column) if column in table.columns else [""] * len(table)


def _usual_occurrence(span: str) -> Literal["first", "last"]:
    """The occurrence of a span to use in the catalogue's texts: a subject's first, others' last."""
    return "first" if matching(("city", "noun", "subject"), span) else "last"
