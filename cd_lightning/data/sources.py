"""Opens the table that `--data.dataset` names, and fills in a catalogue dataset's settings."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.checks import members, union_name
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import capitalized, shown, suggestion
from cd_lightning.data.catalogue import CATALOGUE, NAMES, QUESTIONS, Dataset
from cd_lightning.data.columns import USUAL_NAMES, matching, renamed
from cd_lightning.data.download import Download, fetch_dataset
from cd_lightning.data.label_kinds import LabelKind
from cd_lightning.data.pairs import PAIR_NAMES
from cd_lightning.data.readers import SUFFIXES, read_table
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import IN_MEMORY, ReaderHints, Table
from cd_lightning.data.template import TEXT, braced, with_items

_CURE = "Fix the file, or remove it to have it downloaded again."


@dataclass(frozen=True)
class TrainedDataset:
    """What trained probes know of their dataset, for reading other rows in the same way.

    Each column is used if the other rows have it. The defaults stand for no trained probes.
    """

    classes: Sequence[str] | None = None
    text_column: str | None = None
    label_columns: Sequence[str] = ()
    group_column: str | None = None
    chat_template: bool = True


def open_source(
    settings: DataSettings,
    kind: LabelKind,
    table: Table | None,
    trained: TrainedDataset,
    labelled: bool,
) -> tuple[Table, list[int], DataSettings]:
    """Opens one dataset. A `table` in memory stands in for it.

    Returns:
        The table, the ids of the rows to use, and the settings. For a dataset of the catalogue,
        the settings have its columns and its template filled in.
    """
    name = settings.dataset
    if table is None and name in CATALOGUE:
        return _from_catalogue(CATALOGUE[name], settings, kind.come_later)
    if table is None and name in QUESTIONS:
        table = QUESTIONS[name].source()
        settings = replace(settings, template=settings.template or QUESTIONS[name].template)
    elif table is None:
        _check_name(name)
        given = [settings.text_column, settings.group_column, settings.split_column]
        given += [*kind.columns(settings), settings.baseline_column, *(settings.rename or ())]
        given += [trained.text_column, *trained.label_columns]
        wanted = [*USUAL_NAMES, *PAIR_NAMES, *filter(None, given), *braced(settings.template or "")]
        classes = None if labelled else trained.classes
        label = next(iter(settings.label_columns), None)
        hints = ReaderHints(wanted, settings.encoding, settings.subset, classes, label)
        table = read_table(name, hints)
    table = kind.examples(renamed(table, settings.rename or {}), settings, trained.label_columns)
    table = with_items(table, settings.template or "")
    if not table:
        raise InputError(f"{table.name} has no rows. It needs one for each text.")
    return table, list(range(len(table))), settings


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
        hint = suggestion(name.lower(), NAMES)
        raise InputError(
            f'There is no dataset or file "{name}".{hint} --data.dataset takes a path, an '
            f"owner/name on the Hugging Face Hub, or one of: {', '.join(NAMES)}."
        )
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    if not on_hub or name.lower().endswith(SUFFIXES):
        raise InputError(
            f"There is no file {os.path.abspath(os.path.expanduser(name))}. "
            "Check the spelling of --data.dataset."
        )


def _from_catalogue(
    dataset: Dataset, settings: DataSettings, without_labels: bool
) -> tuple[Table, list[int], DataSettings]:
    fixed_columns = {"text_column": dataset.text_column, "label_column": dataset.label_column}
    for flag in (*fixed_columns, "subset", "encoding", "rename"):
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
    template = settings.template or dataset.template
    has_text = TEXT in braced(template) or not without_labels
    # A subject stands first in the catalogue's texts, and what is said of it last.
    is_subject = matching(("city", "noun", "subject"), settings.span)
    filled = replace(
        settings,
        text_column=dataset.text_column if has_text else None,
        label_column=None if without_labels else dataset.label_column,
        group_column=settings.group_column or dataset.group_column,
        template=template,
        occurrence=settings.occurrence or ("first" if is_subject else "last"),
    )
    table = table.with_cells(dataset.label_column, labels)
    orders = {dataset.label_column: dataset.classes}
    return replace(table, name=settings.dataset, orders=orders, padded=False), rows, filled


def _class_names(dataset: Dataset, table: Table) -> list[str]:
    """The name of each row's class, or "" for the label that the paper drops."""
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
                f'{capitalized(table.where(row))} needs a "{dataset.text_column}", '
                f'and a "{dataset.label_column}" of {" or ".join(dataset.label_values)}. {_CURE}'
            )
    return [names[label_key(label)] for label in labels]
