"""Multiple choice: reads each row's options, lists them as `{choices}`, and finds the right one."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS  # noqa: N812

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import all_matching, named_column, renamed
from cd_lightning.data.nested import nested_cells, restored
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import Table, as_text
from cd_lightning.experiments.own_answers.regraded import is_responses_file

CHOICES = "choices"
_OWN_CHOICES = "input_choices"  # The source's column of that name, once ours has taken its place.
_FLAG = "--data.choices_column"


@dataclass(frozen=True)
class Choices:
    """One row's options. `keys` are the source's own names for them, if it has any."""

    texts: list[str]
    keys: list[str]

    @property
    def letters(self) -> str:
        return LETTERS[: len(self.texts)]

    def spellings(self) -> dict[str, Sequence[str]]:
        """For each way in which a reference may name an option, the options' names."""
        return {
            "the options' own keys": self.keys,
            "letters": self.letters,
            "indices from 0": list(map(str, range(len(self.texts)))),
            "the options' texts": self.texts,
        }


def with_listed_choices(table: Table, given: str | list[str]) -> Table:
    """The table with the column `choices`, in which each row's options have a line each."""
    lists = []
    for own in choices_in(table, given):
        lines = (f"{letter}. {text}" for letter, text in zip(LETTERS, own.texts, strict=False))
        lists.append("\n".join(lines))
    if not is_responses_file(table):
        table = renamed(table, dict.fromkeys(all_matching(table.columns, [CHOICES]), _OWN_CHOICES))
    return table.with_cells(CHOICES, lists)


def choices_in(table: Table, given: str | list[str]) -> list[Choices]:
    """Every row's options, from a column of lists or of objects, or from a column for each."""
    keys: list[list[str]] = [[]] * len(table)
    if _OWN_CHOICES in table.columns and label_key(str(given)) == CHOICES:
        given = _OWN_CHOICES
    if isinstance(given, list):
        columns = [table.texts(named_column(table, name, f"Fix {_FLAG}")) for name in given]
        texts = [list(row) for row in zip(*columns, strict=True)]
    elif nested := _lists(table, f"{given}.text"):
        texts = nested
        keys = _lists(table, f"{given}.label") or keys
    else:
        texts = list(map(_as_texts, nested_cells(table, given, _FLAG)))
    found = []
    for row, own in enumerate(texts):
        while own and not own[-1].strip():  # A row may have fewer options than there are columns.
            own.pop()
        if not 2 <= len(own) <= len(LETTERS):
            raise InputError(
                f"{_FLAG} finds no list of 2 to {len(LETTERS)} options in {table.where(row)}. Pass "
                "a column with a list of texts in every row, or a column for each option, such as "
                "[A,B,C,D]."
            )
        found.append(Choices([text.strip() for text in own], keys[row]))
    return found


def as_letters(
    table: Table, choices: Sequence[Choices], references: Sequence[Sequence[str]]
) -> list[tuple[str, ...]]:
    """Each row's references as its options' letters. One way to read them must fit all rows."""
    readings = {}
    misfits = []
    for way in choices[0].spellings():
        letters = [_letters(*row, way) for row in zip(choices, references, strict=True)]
        unread = [row for row, own in enumerate(references) if own and not letters[row]]
        if unread:
            misfits.append(unread)
        else:
            readings[way] = letters
    if not readings:
        row = min(misfits, key=len)[0]
        raise InputError(
            f'The reference "{shown(references[row][0])}" in {table.where(row)} names none of its '
            "options in the way that other rows do. Write all references as letters, as indices "
            "from 0, or as the options' texts, or check --data.reference_column."
        )
    first, *others = readings.values()
    if any(each != first for each in others):
        raise InputError(
            f"The references in {table.name} can be read as {listed(readings)}, which name "
            "different options. Write them as letters, or as texts where letters are the doubt."
        )
    return first


def _letters(choices: Choices, references: Sequence[str], way: str) -> tuple[str, ...]:
    """The letters of the options that some references name, read in one way."""
    names = choices.spellings()[way]
    # A letter may stand in brackets, and case tells apart only options that are otherwise alike.
    wanted = {label_key(each.strip("().") if way == "letters" else each) for each in references}
    exact = [at for at, name in enumerate(names) if name in references]
    alike = [at for at, name in enumerate(names) if label_key(name) in wanted]
    return tuple(LETTERS[at] for at in exact or alike)


def _lists(table: Table, path: str) -> list[list[str]] | None:
    """The list at a path in each row, or None if the rows lack that path."""
    try:
        return list(map(_as_texts, nested_cells(table, path, _FLAG)))
    except InputError:
        return None


def _as_texts(cell: object) -> list[str]:
    """A list's items as texts. It is empty for any other cell."""
    items = restored(cell)
    texts = list(map(as_text, items)) if isinstance(items, list) else []
    return [] if None in texts else list(map(str, texts))
