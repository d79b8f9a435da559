"""Plain text without a header: a label and a text a line, or for `predict` one text a line."""

import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed
from cd_lightning.data.readers.headerless import (
    could_be_labels,
    find_roles,
    is_split,
    named_by_place,
    with_roles,
)
from cd_lightning.data.spellings import POLAR, as_number, correspond, label_key
from cd_lightning.data.table import SPLIT, ReaderHints, Table

_FASTTEXT = re.compile(r"(?<!\S)__label__(\S*)[^\S\n]?")
_FIRST_WORD = re.compile(r"\s*(\S*)[^\S\n]?(.*)")
_DELIMITERS = ("|||", "|", ";", ",", "@")
# Lines that begin so are sentences, however few their first words are.
_OPENERS = {"the", "this", "that", "these", "those", "there", "we", "you", "she", "they", "my"}
MOST_COLUMNS = 12
Columns = list[list[str]]


def read(text: str, name: str, hints: ReaderHints) -> Table:
    """The table of the lines. For `predict`, they have labels only if each has one of the run's."""
    classes = hints.classes
    # Not splitlines, which also breaks at U+0085, a character that some IMDb reviews hold.
    numbered = list(enumerate(text.rstrip("\n").split("\n"), 1))
    filled = {number: line for number, line in numbered if line.strip()}
    blank = [number for number, _ in numbered if number not in filled]
    skipped = {"blank": blank} if blank else {}
    if classes is None and (around := _around_table(filled)):
        skipped["around the table"] = around
        filled = {number: line for number, line in filled.items() if number not in around}
    lines = list(filled.values())
    whole = Table(name, ["text"], [lines], list(filled), "line", padded=True, skipped=skipped)
    if any("__label__" in line and _FASTTEXT.search(line) for line in lines):
        return _from_fasttext(whole, lines, needs_labels=classes is None)
    table = _cut_up(whole, lines, hints)
    labels = set(table.texts("label")) if "label" in table.columns else set()
    if classes is not None:
        if not labels or len(correspond(labels, classes)) < len(labels):
            return whole
        return replace(table, notes=["Each line has a label, which is no part of its text."])
    if labels and fmean(each.lower() in _OPENERS for each in table.texts("label")) > 0.5:
        raise InputError(
            f"The lines of {name} begin with words such as {listed(sorted(labels), 3)}, and have "
            "no label that can be told from the text. Write each as a label, a tab and the text."
        )
    return table


def _around_table(lines: dict[int, str]) -> list[int]:
    """The few lines without a tab above and below rows with tabs, such as a title."""
    rows = {number: line for number, line in lines.items() if "\t" in line.strip()}
    if len(rows) < 0.8 * len(lines):
        return []
    first = min(rows)
    last = max(rows)
    starts = {line.split()[0] for line in rows.values()}
    outside = (number for number in lines if not first <= number <= last)
    return [number for number in outside if lines[number].split()[0] not in starts]


def _from_fasttext(whole: Table, lines: list[str], needs_labels: bool) -> Table:
    """fastText marks each label with a prefix, and lets it stand anywhere in the line."""
    found = [list(dict.fromkeys(_FASTTEXT.findall(line))) for line in lines]
    several = [row for row, labels in enumerate(found) if len(labels) > 1]
    if several and needs_labels:
        raise InputError(
            f"{whole.place(several[0]).capitalize()} of {whole.name} has several labels: "
            f"{listed(found[several[0]])}. A probe learns one label a row, so keep one in each."
        )
    labels = [" ".join(each) for each in found]
    texts = [_FASTTEXT.sub("", each) for each in lines]
    return named_by_place(replace(whole, cells=[labels, texts]), ["label", "text"])


def _cut_up(whole: Table, lines: list[str], hints: ReaderHints) -> Table:
    """By tabs; or at a first word that is clearly a label; or by another mark; or at a space."""
    firsts, rests = _first_words(lines)
    is_clear = _are_codes(firsts) and not all(each.startswith(_DELIMITERS) for each in rests)
    for delimiter in ("\t", *(() if is_clear else _DELIMITERS)):
        if columns := _delimited(lines, delimiter):
            return with_roles(replace(whole, cells=columns))
    texts, _, lasts = map(
        list, zip(*(each.rstrip().rpartition(" ") for each in lines), strict=True)
    )
    columns, roles = [firsts, rests], ["label", "text"]
    if is_split(firsts) and could_be_labels(_first_words(rests)[0]):
        columns = [firsts, *_first_words(rests)]
        roles = [SPLIT, "label", "text"]
    elif _are_codes(lasts) and _label_is_last(firsts, lasts, whole.name, hints):
        columns, roles = [texts, lasts], ["text", "label"]
    return named_by_place(replace(whole, cells=columns), roles)


def _label_is_last(firsts: list[str], lasts: list[str], name: str, hints: ReaderHints) -> bool:
    """Of lines whose last words could be labels. If the first could too, a flag must settle it."""
    if not could_be_labels(firsts) or any(each.lower() in _OPENERS for each in firsts):
        return not _are_codes(firsts)
    if hints.label_column in ("1", "2"):
        return hints.label_column == "2"
    if hints.classes is not None:
        return len(correspond(set(firsts), hints.classes)) < len(set(firsts))
    raise InputError(
        f"The lines of {name} begin and end with what may be a label. Pass --data.label_column 1 "
        "for the first word, or 2 for the last."
    )


def _first_words(lines: list[str]) -> Columns:
    parts = (match.groups() for line in lines if (match := _FIRST_WORD.match(line)))
    return list(map(list, zip(*parts, strict=True)))


def _are_codes(words: list[str]) -> bool:
    """Whether these are a few numbers, or words for yes and no."""
    keys = set(map(label_key, set(words)))
    known = all(key in POLAR or as_number(key) is not None for key in keys)
    return known and len(keys) > 1 and could_be_labels(words)


def _delimited(lines: list[str], delimiter: str) -> Columns | None:
    """The most columns in which there is a text and a label. A text may hold the delimiter."""
    for columns, rest in _cuts(lines, delimiter):
        if delimiter != "\t" or all(line.startswith('"') for line in lines):
            columns = [list(map(_bare, each)) for each in columns]
        roles = find_roles(columns)
        labels = [at for at in roles["label"] if len(set(columns[at])) > 1]
        if delimiter != "\t":  # A clause of a sentence is no label.
            labels = [at for at in labels if not any(map(_is_clause, set(columns[at])))]
            others = set(range(len(columns))) - {*labels[:1], *roles["text"][:1]}
            if any(" " in cell.strip() for at in others for cell in columns[at]):
                continue  # It has cut a text in two.
        holds_more = any(delimiter in cell for cell in columns[rest])
        is_text = roles["text"] == [rest] or (len(roles["text"]) == 1 and not holds_more)
        if labels and (is_text or (delimiter == "\t" and len(labels) > 1)):
            return columns
    return None


def _cuts(lines: list[str], delimiter: str) -> Iterator[tuple[Columns, int]]:
    """Each way to cut all lines alike, with the column that takes what is left over."""
    for cuts in range(min(MOST_COLUMNS - 1, *(line.count(delimiter) for line in lines)), 0, -1):
        for cut, rest in ((str.split, cuts), (str.rsplit, 0)):
            rows = (cut(line, delimiter, cuts) for line in lines)
            yield list(map(list, zip(*rows, strict=True))), rest


def _is_clause(cell: str) -> bool:
    return len(cell.split()) > 2 or cell.rstrip().endswith((".", "!"))


def _bare(cell: str) -> str:
    """Without the spaces beside a delimiter, and without CSV's quotes."""
    cell = cell.strip()
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell
