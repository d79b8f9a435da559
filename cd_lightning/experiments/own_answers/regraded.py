"""A run's responses.csv, given back as a dataset, with the grades that its user has left in it."""

from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import matching, named_column
from cd_lightning.data.spellings import POLAR, label_key
from cd_lightning.data.table import Table, as_text, name_key
from cd_lightning.data.writers import unescaped

GRADES = ("wrong", "right")
UNCLEAR = "unclear"
OWN_COLUMNS = ("id", "response", "reference", "label", "confidence")
_IS_RIGHT = {word: bool(pole) for word, (_, pole) in POLAR.items()}
_IS_RIGHT |= {"wrong": False, "incorrect": False, "right": True, "correct": True}


def grades_as_classes(positive: str | None, trained_on: Sequence[str] | None) -> list[str]:
    """The two grades, with the positive one last: as any trained probes have them, or as asked."""
    if trained_on is not None:
        grades = list(map(as_grade, trained_on))
        if grades not in ([False, True], [True, False]):
            raise InputError(
                f"The probes know the labels {listed(trained_on)}, which do not say whether an "
                "answer is wrong or right. Leave out --data.reference_column."
            )
        return [GRADES[bool(each)] for each in grades]
    is_right = as_grade(positive or GRADES[1])
    if is_right is None:
        raise InputError(f'--data.positive_label is "{shown(str(positive))}". Pass wrong or right.')
    return [GRADES[not is_right], GRADES[is_right]]


def grade_columns(table: Table, given: Sequence[str]) -> list[str]:
    """The column with the user's own grades, if there is one: as given, or a responses.csv's."""
    if len(given) > 1:
        raise InputError("A response has one grade. Pass one --data.label_column, or none.")
    if given and given[0] in NONE:
        return []
    if given:
        return [named_column(table, given[0], "Pass one as --data.label_column, or none")]
    is_regraded = all(matching(table.columns, name) for name in ("response", "reference"))
    return matching(table.columns, "label")[:1] if is_regraded else []


def is_responses_file(table: Table) -> bool:
    """Whether a table has the columns that every responses.csv has."""
    return all(matching(table.columns, name) for name in OWN_COLUMNS)


def as_it_was_written(table: Table) -> Table:
    """A responses.csv with its texts as the run had them, and with no label for unclear rows.

    The spaces around a text stay, and the apostrophe that kept it from being a formula goes.
    """
    if not is_responses_file(table):
        return table
    cells = [
        [unescaped(cell) if isinstance(cell, str) else cell for cell in table.values(at)]
        for at in range(len(table.columns))
    ]
    label = matching(table.columns, "label")[0]
    grades = ["" if label_key(each) == UNCLEAR else each.strip() for each in table.texts(label)]
    orders = {label: GRADES} if set(map(label_key, grades)) <= {*GRADES, ""} else {}
    table = replace(table, cells=cells, orders={**table.orders, **orders}, padded=False)
    return table.with_cells(label, grades)


def input_column(table: Table, name: str) -> str:
    """The name that an input's column has in a responses.csv, where ours may have taken its own."""
    is_ours = is_responses_file(table)
    was_renamed = name_key(name) in ("id", "response", "label", "confidence")
    renamed = matching(table.columns, f"input_{name}") if is_ours and was_renamed else []
    return renamed[0] if renamed else name


def as_grade(value: object) -> bool | None:
    """Whether a value says right or wrong, or None if it says neither."""
    return _IS_RIGHT.get(label_key(as_text(value) or ""))


def given_grades(table: Table, column: str) -> list[bool | None]:
    """For each row, whether its response was graded as right. None where that is left open."""
    cells = table.texts(column)
    grades = list(map(as_grade, cells))
    for row, (cell, grade) in enumerate(zip(cells, grades, strict=True)):
        if grade is None and label_key(cell) not in ("", UNCLEAR):
            raise InputError(
                f"{table.cited(column, row)}. "
                "Beside --data.reference_column, labels are your grades of the LLM's responses: "
                "right or wrong. Fix it, or pass --data.label_column none to grade them anew."
            )
    return grades
