"""Writes columns, a dataset's own among them, as CSV, TSV, JSON Lines, Parquet or xlsx.

No text becomes a formula.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from cd_lightning.config.errors import InputError
from cd_lightning.data.table import Table, as_text, name_key

Cell = str | int | float | bool | None
Columns = Mapping[str, Sequence[Cell]]
XLSX_CELL_LIMIT = 32_767  # Characters.
XLSX_ROW_LIMIT = 1_048_575  # Besides the header.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")  # noqa: RUF001
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?")


def as_csv(columns: Columns, delimiter: str = ",") -> bytes:
    """The columns as CSV, with a BOM where Excel needs one to read UTF-8."""
    buffer = io.StringIO()
    rows = [columns, *zip(*columns.values(), strict=True)]
    # If any text holds a separator, all are quoted: a spreadsheet that splits at ";" would
    # otherwise find formulas inside them.
    quoting = csv.QUOTE_NONNUMERIC if any(map(_has_separator, rows)) else csv.QUOTE_MINIMAL
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n", quoting=quoting)  # type: ignore[arg-type]
    writer.writerows(map(_escape_formula, row) for row in rows)
    text = buffer.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace")


def as_json_lines(columns: Columns) -> bytes:
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def as_parquet(columns: Columns) -> bytes:
    import pyarrow.parquet  # Slow to import, as openpyxl is.

    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(dict(columns)), content)
    return content.getvalue()


def as_xlsx(columns: Columns) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    check_fits_xlsx(columns)
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Cell) -> object:
        if not isinstance(value, str):
            return value
        made = WriteOnlyCell(sheet, _for_xml(value))
        made.data_type = "s"  # Otherwise a text that begins with "=" is stored as a formula.
        return made

    for row in (columns, *zip(*columns.values(), strict=True)):
        sheet.append(list(map(cell, row)))
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def check_fits_xlsx(columns: Columns) -> None:
    for name, cells in columns.items():
        texts = (_for_xml(cell) for cell in cells if isinstance(cell, str))
        has_long_text = any(len(text) > XLSX_CELL_LIMIT for text in texts)
        if has_long_text or len(cells) > XLSX_ROW_LIMIT:
            raise InputError(
                f'The column "{name}" does not fit into xlsx, which holds {XLSX_ROW_LIMIT:,} rows '
                f"and {XLSX_CELL_LIMIT:,} characters a cell. Choose an --output that ends in .csv."
            )


WRITERS: dict[str, Callable[[Columns], bytes]] = {
    ".csv": as_csv,
    ".tsv": partial(as_csv, delimiter="\t"),
    ".jsonl": as_json_lines,
    ".parquet": as_parquet,
    ".xlsx": as_xlsx,
}


def unescaped(text: str) -> str:
    """A cell of our CSV without the apostrophe that kept it from being run as a formula."""
    return text[1:] if _escape_formula(text[1:]) == text else text


def _escape_formula(cell: Cell) -> Cell:
    """A cell with an apostrophe before it, if a spreadsheet would run it as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _has_separator(row: Iterable[Cell]) -> bool:
    return any(isinstance(cell, str) and re.search("[;,\t\r]", cell) for cell in row)


def _for_xml(text: str) -> str:
    """A text with its control characters spelled out as Excel does, since XML cannot hold them."""
    return re.sub("[\x00-\x08\x0b-\x1f\ufffe\uffff]", lambda odd: f"_x{ord(odd[0]):04X}_", text)


def input_columns(
    table: Table, taken: Collection[str], without: Collection[str] = ()
) -> dict[str, Sequence[Cell]]:
    """The table's columns, less those `without`. One with a `taken` name gets input_ before it."""
    reserved = set(map(name_key, taken))
    columns: dict[str, Sequence[Cell]] = {}
    for at, own_name in enumerate(table.columns):
        if own_name in without:
            continue
        name = own_name or "unnamed"
        while name in columns or name_key(name) in reserved:
            name = f"input_{name}"
        columns[name] = _cells(table.values(at))
    return columns


def _cells(values: list[object]) -> list[Cell]:
    """Numbers stay numbers where the whole column has one kind of them."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({int}, {bool}, {float}):
        return [value if value == value else None for value in values]  # type: ignore[misc]
    return [None if value is None else _text(value) for value in values]


def _text(value: object) -> str:
    text = as_text(value)
    if text is None:
        text = json.dumps(value, ensure_ascii=False, default=_plain)
    return text.encode(errors="replace").decode()


def _plain(value: object) -> object:
    """An array as a list, and anything else that JSON lacks as the name of its type."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
