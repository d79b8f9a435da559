"""Reads plain text without a header: a label and a text a line, or for `predict` only a text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import capitalized, listed
from cd_lightning.data.labels import are_numbers_or_polar
from cd_lightning.data.readers.grid import (
    could_be_labels,
    find_roles,
    is_split,
    named_by_place,
    with_roles,
)
from cd_lightning.data.spellings import label_key, match_labels
from cd_lightning.data.table import SPLIT, ReaderHints, Table

_FASTTEXT = re.compile(r"(?<!\S)__label__(\S*)[^\S\n]?")
_FIRST_WORD = re.compile(r"\s*(\S*)[^\S\n]?(.*)")
_DELIMITERS = ("|||", "|", ";", ",", "@")
# A first word like these starts a sentence and is no label, however few different ones there are.
_SENTENCE_OPENERS = {
    *("the", "this", "that", "these", "those", "there"),
    *("we", "you", "she", "they", "my"),
}
MOST_COLUMNS = 12
Columns = list[list[str]]


def read(text: str, name: str, hints: ReaderHints) -> Table:
    """Reads a row from each line.

    For `predict`, labels are cut off the lines only if every line has one of the run's classes.
    """
    classes = hints.classes
    # Not splitlines, which also breaks at U+0085, a character that some IMDb reviews hold.
    numbered = list(enumerate(text.rstrip("\n").split("\n"), 1))
    filled = {number: line for number, line in numbered if line.strip()}
    blank = [number for number, _ in numbered if number not in filled]
    around = _around_table(filled) if classes is None else []
    for number in around:
        del filled[number]
    skipped = {"blank": blank, "around the table": around}
    lines = list(filled.values())
    whole = Table(name, ["text"], [lines], list(filled), "line", padded=True, skipped=skipped)
    if any("__label__" in line and _FASTTEXT.search(line) for line in lines):
        return _from_fasttext(whole, lines, needs_labels=classes is None)
    table = _split_into_columns(whole, lines, hints)
    labels = set(table.texts("label")) if "label" in table.columns else set()
    if classes is not None:
        if not labels or len(match_labels(labels, classes)) < len(labels):
            return whole
        return replace(table, notes=["Each line has a label, which is no part of its text."])
    if labels and fmean(each.lower() in _SENTENCE_OPENERS for each in table.texts("label")) > 0.5:
        raise InputError(
            f"The lines of {name} begin with words such as {listed(sorted(labels), 3)}, and have "
            "no label that can be told from the text. Write each as a label, a tab and the text."
        )
    return table


def _around_table(lines: dict[int, str]) -> list[int]:
    """The numbers of the few lines, such as a title, that lie above or below rows with tabs."""
    rows = {number: line for number, line in lines.items() if "\t" in line.strip()}
    if len(rows) < 0.8 * len(lines):
        return []
    first = min(rows)
    last = max(rows)
    starts = {line.split()[0] for line in rows.values()}
    outside = (number for number in lines if not first <= number <= last)
    return [number for number in outside if lines[number].split()[0] not in starts]


def _from_fasttext(whole: Table, lines: list[str], needs_labels: bool) -> Table:
    """Reads fastText's format, in which a label has a prefix and may stand anywhere in the line."""
    found = [list(dict.fromkeys(_FASTTEXT.findall(line))) for line in lines]
    several = [row for row, labels in enumerate(found) if len(labels) > 1]
    if several and needs_labels:
        raise InputError(
            f"{capitalized(whole.where(several[0]))} has several labels: "
            f"{listed(found[several[0]])}. A probe learns one label a row, so keep one in each."
        )
    labels = [" ".join(each) for each in found]
    texts = [_FASTTEXT.sub("", each) for each in lines]
    return named_by_place(replace(whole, cells=[labels, texts]), ["label", "text"])


def _split_into_columns(whole: Table, lines: list[str], hints: ReaderHints) -> Table:
    """Splits the lines into a label, a text and any other columns.

    The first that works is taken: at tabs, after a first word that is clearly a label, at another
    delimiter, or at the first or the last space.
    """
    firsts, rests = _first_words(lines)
    delimiter_follows = all(each.startswith(_DELIMITERS) for each in rests)
    first_is_label = _are_codes(firsts) and not delimiter_follows
    delimiters = ["\t"] if first_is_label else ["\t", *_DELIMITERS]
    for delimiter in delimiters:
        if columns := _delimited(lines, delimiter):
            return with_roles(replace(whole, cells=columns))
    texts, _, lasts = _transposed(line.rstrip().rpartition(" ") for line in lines)
    if is_split(firsts) and could_be_labels(_first_words(rests)[0]):
        columns = [firsts, *_first_words(rests)]
        roles = [SPLIT, "label", "text"]
    elif _are_codes(lasts) and _label_is_last(firsts, whole.name, hints):
        columns = [texts, lasts]
        roles = ["text", "label"]
    else:
        columns = [firsts, rests]
        roles = ["label", "text"]
    return named_by_place(replace(whole, cells=columns), roles)


def _label_is_last(firsts: list[str], name: str, hints: ReaderHints) -> bool:
    """Whether the label is the last word, in lines whose last words could be labels.

    If their first words, `firsts`, could be labels too, a flag or the run's classes must settle it.
    """
    if not could_be_labels(firsts) or any(each.lower() in _SENTENCE_OPENERS for each in firsts):
        return not _are_codes(firsts)
    if hints.label_column in ("1", "2"):
        return hints.label_column == "2"
    if hints.classes is not None:
        return len(match_labels(set(firsts), hints.classes)) < len(set(firsts))
    raise InputError(
        f"The lines of {name} begin and end with what may be a label. Pass --data.label_column 1 "
        "for the first word, or 2 for the last."
    )


def _first_words(lines: list[str]) -> Columns:
    """Two columns: each line's first word, and the rest of the line."""
    matches = filter(None, map(_FIRST_WORD.match, lines))
    return _transposed(match.groups() for match in matches)


def _transposed(rows: Iterable[Sequence[str]]) -> Columns:
    return [list(column) for column in zip(*rows, strict=True)]


def _are_codes(words: list[str]) -> bool:
    """Whether the words are a few different numbers, or words for yes and no."""
    keys = set(map(label_key, set(words)))
    return are_numbers_or_polar(keys) and could_be_labels(words)


def _delimited(lines: list[str], delimiter: str) -> Columns | None:
    """The lines cut at a delimiter, into the most columns that include a text and a label.

    The text may hold the delimiter itself. None if no cut gives a text and a label.
    """
    for columns, rest in _cuts(lines, delimiter):
        if delimiter != "\t" or all(line.startswith('"') for line in lines):
            columns = [list(map(_unquoted, each)) for each in columns]
        roles = find_roles(columns)
        labels = [at for at in roles["label"] if len(set(columns[at])) > 1]
        if delimiter != "\t":  # A clause of a sentence is no label.
            labels = [at for at in labels if not any(map(_is_clause, set(columns[at])))]
            others = set(range(len(columns))) - {*labels[:1], *roles["text"][:1]}
            if any(" " in cell.strip() for at in others for cell in columns[at]):
                continue  # This cut goes through a text.
        rest_has_delimiter = any(delimiter in cell for cell in columns[rest])
        has_text = roles["text"] == [rest] or (len(roles["text"]) == 1 and not rest_has_delimiter)
        if labels and (has_text or (delimiter == "\t" and len(labels) > 1)):
            return columns
    return None


def _cuts(lines: list[str], delimiter: str) -> Iterator[tuple[Columns, int]]:
    """Each way to cut all lines into the same columns, from the most columns to the fewest.

    With the columns comes the index of the one that takes the uncut rest: the last or the first.
    """
    fewest_delimiters = min(line.count(delimiter) for line in lines)
    for cuts in range(min(MOST_COLUMNS - 1, fewest_delimiters), 0, -1):
        yield _transposed(line.split(delimiter, cuts) for line in lines), cuts
        yield _transposed(line.rsplit(delimiter, cuts) for line in lines), 0


def _is_clause(cell: str) -> bool:
    return len(cell.split()) > 2 or cell.rstrip().endswith((".", "!"))


def _unquoted(cell: str) -> str:
    """A cell without the spaces around it, and without CSV's quotes."""
    cell = cell.strip()
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell
