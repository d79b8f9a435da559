"""The table that `--data.dataset` names, and for a catalogue's the flags that go with it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.base.errors import InputError
from cd_lightning.data.catalogue import CATALOGUE, Dataset
from cd_lightning.data.columns import USUAL_NAMES
from cd_lightning.data.download import Download, obtain
from cd_lightning.data.options import DataOptions
from cd_lightning.data.readers import read_table
from cd_lightning.data.reading import Ledger
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import Hints, Table
from cd_lightning.data.template import braced

_CURE = "Mend the file, or remove it to have it downloaded again."


def open_source(
    options: DataOptions, names: Sequence[str | None], classes: Sequence[str] | None
) -> tuple[Ledger, list[int], DataOptions]:
    """The table in its ledger, the rows that count, and the options with the catalogue's filled in.

    `names` are more columns that a header may have. `classes` are as in `Hints`.
    """
    options.check_dataset()
    if options.table is None and options.dataset in CATALOGUE:
        return _from_catalogue(CATALOGUE[options.dataset], options)
    given = (options.text_column, options.label_column, options.group_column, options.split_column)
    wanted = [*USUAL_NAMES, *filter(None, [*given, *names]), *braced(options.template or "")]
    table = options.table
    if table is None:
        table = read_table(
            options.dataset, Hints(wanted, options.encoding, options.subset, classes)
        )
    if not len(table):
        raise InputError(f"{table.name} has no rows. It needs one for each text.")
    return Ledger(table), list(range(len(table))), options


def _from_catalogue(
    dataset: Dataset, options: DataOptions
) -> tuple[Ledger, list[int], DataOptions]:
    own = {"text_column": dataset.text_column, "label_column": dataset.label_column}
    for flag in (*own, "subset", "encoding"):
        if getattr(options, flag) not in (None, own.get(flag)):
            raise InputError(
                f"--data.{flag} does not apply to {options.dataset}, which is read as in the "
                "paper. Leave it out, or pass a file's path as --data.dataset."
            )
    if isinstance(dataset.source, Download):
        path = obtain(dataset.source, options.data_dir)
        table = read_table(str(path), Hints(list(own.values())))
    else:
        table = dataset.source()
    labels = _labels(dataset, table)
    cells = list(table.cells)
    cells[table.columns.index(dataset.label_column)] = labels
    orders = {dataset.label_column: dataset.classes}
    ledger = Ledger(replace(table, name=options.dataset, cells=cells, orders=orders, padded=False))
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
    ledger.leave_out("not used in the paper", set(range(len(table))) - set(rows), by_choice=True)
    filled = replace(
        options,
        text_column=dataset.text_column,
        label_column=dataset.label_column,
        group_column=options.group_column or dataset.group_column,
        template=options.template or dataset.template,
    )
    return ledger, rows, filled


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
