"""From a source's table to the rows of a run: which columns, which labels, and which rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.words import counted, shown
from cd_lightning.data import labels
from cd_lightning.data.columns import matching, named_column, role_column
from cd_lightning.data.examples import Example
from cd_lightning.data.noise import with_noise
from cd_lightning.data.options import NO_GROUPS, DataOptions
from cd_lightning.data.reading import Ledger
from cd_lightning.data.sources import open_source
from cd_lightning.data.split import sample, user_sides
from cd_lightning.data.table import SPLIT, Table
from cd_lightning.data.template import PLAIN, TEXT, Template, parse_template

FEWEST_ROWS = 10
RARE_ROWS = 5


@dataclass(frozen=True)
class Known:
    """What trained probes bring to other rows. Their columns are taken where the rows have them."""

    classes: Sequence[str]
    text_column: str | None
    label_column: str | None
    group_column: str | None


@dataclass(frozen=True)
class Loaded:
    """`options` name the columns and the template that were taken."""

    rows: list[Example]
    classes: list[str]
    template: Template
    options: DataOptions
    ledger: Ledger

    def texts(self) -> list[tuple[str, ...]]:
        """Each row's, as they go into the template."""
        noise, seed = self.options.noise, self.options.seed
        return [with_noise(row, self.template, seed) if noise else row.texts for row in self.rows]


def load_rows(options: DataOptions, known: Known | None = None, labelled: bool = True) -> Loaded:
    """Rows to train on, or with `known` rows to score, which need not be `labelled`."""
    names = [known.text_column, known.label_column] if known else []
    ledger, ids, options = open_source(
        options, names, known.classes if known and not labelled else None
    )
    table = ledger.table
    template = parse_template(options.template or PLAIN, table.columns)
    options, fields = _columns(table, options, template, known, labelled)
    rows = _with_texts(ledger, ids, template, fields)
    classes = list(known.classes) if known else []
    if options.label_column is not None:
        rows, classes = _with_labels(ledger, rows, options, known)
    if options.group_column is not None:
        groups = table.texts(options.group_column)
        rows = [replace(row, group=groups[row.id].strip() or None) for row in rows]
    if options.split_column is not None:
        rows = user_sides(ledger, rows, options.split_column)
    elif known is None and matching(table.columns, SPLIT):
        ledger.notes.append(f"The rows are split anew. --data.split_column {SPLIT} keeps theirs.")
    if known is None:
        _check_enough(ledger, rows, classes)
    chosen = sample(rows, options.limit or len(rows), options.seed)
    if known is None and (lost := set(range(len(classes))) - {row.label for row in chosen}):
        raise InputError(
            f'No row with the label "{shown(classes[min(lost)])}" is left for the run. Raise '
            "--data.limit, or list the labels to keep in --data.classes."
        )
    others = {row.id for row in rows} - {row.id for row in chosen}
    ledger.leave_out("beyond --data.limit", others, by_choice=True)
    return Loaded(chosen, classes, template, options, ledger)


def _columns(
    table: Table, options: DataOptions, template: Template, known: Known | None, labelled: bool
) -> tuple[DataOptions, list[str]]:
    """The options with the table's own names for their columns, and each field's column."""
    known = known or Known((), None, None, None)
    group = options.group_column
    if group is None and known.group_column and matching(table.columns, known.group_column):
        group = known.group_column
    if group is not None and group not in NO_GROUPS and labelled:
        group = named_column(table, group, "Pass one as --data.group_column, or none")
    else:
        group = None
    side = options.split_column
    if side is not None:
        side = named_column(table, side, "Pass one as --data.split_column")
    fields = {
        name: named_column(table, name, "Mend --data.template")
        for name in template.fields
        if name != TEXT
    }
    text = label = None
    if TEXT in template.fields:
        taken = [*fields.values(), options.label_column, side]
        text = role_column(table, "text", options.text_column, known.text_column, taken)
        fields[TEXT] = text
    elif options.text_column is not None and options.text_column not in fields.values():
        raise InputError(f"--data.template has no {PLAIN} for --data.text_column. Add it.")
    if labelled:
        label = role_column(table, "label", options.label_column, known.label_column, [text, side])
        if label in fields.values():
            raise InputError(
                f'The column "{shown(label)}" is both the label and a part of the prompt, which '
                "would give the answer away. Change --data.label_column or --data.template."
            )
    resolved = replace(
        options,
        text_column=text,
        label_column=label,
        group_column=group,
        split_column=side,
        template=options.template or PLAIN,
    )
    return resolved, [fields[name] for name in template.fields]


def _with_texts(
    ledger: Ledger, ids: Sequence[int], template: Template, fields: Sequence[str]
) -> list[Example]:
    """A row needs its `{text}`, or in a template without one, any of its fields."""
    table = ledger.table
    columns = [table.texts(column) for column in fields]
    needed = [template.fields.index(TEXT)] if TEXT in template.fields else range(len(fields))
    rows, empty, trimmed, gaps = [], [], 0, 0
    for row in ids:
        texts = tuple(column[row] for column in columns)
        bare = tuple(text.strip() for text in texts)
        if not any(bare[at] for at in needed):
            empty.append(row)
            continue
        trimmed += table.padded and bare != texts
        gaps += not all(bare)
        rows.append(Example(row, bare if table.padded else texts, 0))
    if not rows:
        raise InputError(
            f'"{shown(fields[needed[0]])}" is empty in every row of {table.name}. Pass another '
            "--data.text_column. If it holds formulas, save the file from a spreadsheet program."
        )
    ledger.leave_out("without a text", empty)
    if trimmed:
        ledger.notes.append(f"Spaces around the text were dropped in {counted(trimmed, 'row')}.")
    if gaps:
        ledger.notes.append(f"A field of the template is empty in {counted(gaps, 'row')}.")
    return rows


def _with_labels(
    ledger: Ledger, rows: list[Example], options: DataOptions, known: Known | None
) -> tuple[list[Example], list[str]]:
    table, column = ledger.table, str(options.label_column)
    every, where = table.texts(column), f'The column "{shown(column)}" of {table.name}'
    spellings = [every[row.id] for row in rows]
    found = labels.find_classes(spellings, where, options.classes, table.orders.get(column, ()))
    if known is None:
        labels.check_classes(found, spellings, where, chosen=options.classes is not None)
        found = labels.with_positive(found, options.positive_label)
    else:
        found = labels.as_in_run(found, known.classes, where)
    ledger.notes += found.notes
    ledger.notices += found.notices
    others = [row.id for row in rows if every[row.id] not in found.numbers]
    ledger.leave_out("without a label", (at for at in others if every[at] not in found.unwanted))
    unwanted = (at for at in others if every[at] in found.unwanted)
    ledger.leave_out("not in --data.classes", unwanted, by_choice=True)
    kept = (row for row in rows if every[row.id] in found.numbers)
    return [replace(row, label=found.numbers[every[row.id]]) for row in kept], found.names


def _check_enough(ledger: Ledger, rows: Sequence[Example], classes: Sequence[str]) -> None:
    table, counts = ledger.table, Counter(row.label for row in rows)
    if len(rows) < FEWEST_ROWS:
        raise InputError(
            f"{table.name} has {counted(len(rows), 'usable row')}, which is too few. A run needs "
            f"{FEWEST_ROWS}, and a curve that can be trusted needs hundreds."
        )
    rarest = min(rows, key=lambda row: counts[row.label])
    name, count = shown(classes[rarest.label]), counts[rarest.label]
    cure = "Mend it, add rows, or list the labels to keep in --data.classes."
    if count == 1:
        raise InputError(
            f'Only {table.place(rarest.id)} of {table.name} has the label "{name}", which is too '
            f"few to train and test on. {cure}"
        )
    if count < RARE_ROWS:
        message = f'Only {count} rows have the label "{name}", such as {table.place(rarest.id)}.'
        ledger.notices.append(Notice("rare_label", f"{message} If it is a slip: {cure.lower()}"))
