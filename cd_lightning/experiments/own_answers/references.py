"""Reads each row's right answers, by which the LLM's own responses are graded."""

import re
from collections.abc import Mapping, Sequence

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.labels import MAYBE_MISSING, MISSING, are_numbers_or_polar
from cd_lightning.data.nested import nested_cells, restored
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import Table, as_text
from cd_lightning.experiments.own_answers.choices import as_letters, choices_in
from cd_lightning.experiments.own_answers.regraded import is_responses_file
from cd_lightning.experiments.own_answers.settings import AnswerSettings

FLAG = "--data.reference_column"
USUAL_SEPARATOR = "; "


def references_in(table: Table, settings: DataSettings) -> list[tuple[str, ...]]:
    """Every row's references, which are none where they are missing. Of choices, their letters."""
    own = AnswerSettings.of(settings)
    cells = _cells(table, settings)
    found = []
    for row, cell in enumerate(cells):
        texts = (_text(item, table.where(row), own.references) for item in _items(cell))
        found.append(tuple(dict.fromkeys(filter(None, texts))))
    choices = choices_in(table, own.choices_column) if own.choices_column else []
    if settings.missing_value != "none":
        keys = [label_key(each[0]) if len(each) == 1 else "" for each in found]
        missing = set(MISSING)
        if are_numbers_or_polar(set(keys) - {*MISSING, *MAYBE_MISSING}):
            missing.update(MAYBE_MISSING)
        if "+" in keys:
            missing.remove("-")
        for row, key in enumerate(keys):
            is_option = choices and key in map(label_key, choices[row].texts)
            if key and key in missing and not is_option:
                found[row] = ()
    return as_letters(table, choices, found) if choices else found


def holds_lists(table: Table, settings: DataSettings) -> bool:
    """Whether any row has its references as a list, even of one."""
    return any(isinstance(cell, list) for cell in _cells(table, settings))


def _cells(table: Table, settings: DataSettings) -> list[object]:
    """The references' cells, with a list wherever one has aliases."""
    own = AnswerSettings.of(settings)
    typed = nested_cells(table, own.references, FLAG)
    cells = list(map(restored, typed))
    filled = [row for row, cell in enumerate(typed) if label_key(str(cell)) not in MISSING]
    # [0, 1] may be an interval. Only where the format has no lists may it stand for one.
    is_csv = table.padded or is_responses_file(table)
    are_lists = is_csv and all(isinstance(cells[row], list) for row in filled)
    for row, cell in enumerate(typed):
        if isinstance(cell, str) and re.match(r"\s*\[\s*[^]'\"{\s]", cell) and not are_lists:
            cells[row] = cell
    separator = own.reference_separator
    if separator is None and not own.choices_column:
        joined = [cell for cell in cells if isinstance(cell, str) and USUAL_SEPARATOR in cell]
        if 2 * len(joined) > len(filled):
            raise InputError(
                f'Most references in {table.name} hold "{USUAL_SEPARATOR}", as "{shown(joined[0])}"'
                f' does. Pass --data.reference_separator "{USUAL_SEPARATOR}" if that parts several '
                "right answers, or none if each is one text."
            )
    if not separator or separator in NONE:
        return cells
    return [cell.split(separator) if isinstance(cell, str) else cell for cell in cells]


def _items(cell: object) -> Sequence[object]:
    if not isinstance(cell, list):
        return [cell]
    return [item for each in cell for item in _items(each)]


def _text(item: object, where: str, path: str) -> str:
    text = as_text(item)
    if text is None:
        cure = f"Pass a column of texts or of lists of texts as {FLAG}"
        if isinstance(item, Mapping) and item:
            fields = ", ".join(shown(f"{path}.{key}") for key in item)
            cure = f"Pass one of its fields as {FLAG}: {fields}"
        raise InputError(
            f'"{shown(path)}" in {where} holds a {type(item).__name__}, and no answer. {cure}.'
        )
    return text.strip()
