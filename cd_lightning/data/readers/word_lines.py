"""Reads a word and its tags a line, with a blank line after each sentence, as in CoNLL-2003."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, islice

from cd_lightning.config.errors import InputError
from cd_lightning.data.columns import USUAL_NAMES, matching
from cd_lightning.data.readers.headerless import could_be_labels
from cd_lightning.data.reshaping import places_in
from cd_lightning.data.table import WORD, Table, name_key

_DOCUMENT_START = "-DOCSTART-"
_HEADER_NAMES = {
    *USUAL_NAMES,
    *("word", "words", "token", "tokens", "form", "tag", "tags", "pos", "ner"),
}
_CHUNK_TAG = re.compile(r"O|[BIESLU]-\S+")
_SPLITTERS: list[Callable[[str], list[str]]] = [
    lambda line: [cell.strip() for cell in line.rstrip().split("\t")],
    lambda line: re.split(" +", line.strip(" ")),
    lambda line: next(csv.reader([line.strip()])),
    lambda line: next(csv.reader([line.strip()], delimiter=";")),
]
# The format is guessed from a sample of at least this many lines and sentences.
SAMPLE_LINES = 2000
SAMPLE_SENTENCES = 10
LONGEST_WORD = 1000
Sentences = list[list[tuple[int, list[str]]]]
"""For each sentence, each word's line number and cells."""


def read(text: str, name: str) -> Table | None:
    """A table with a row for each word, or None if the text is in another format."""
    leading_blanks = len(text) - len(text.lstrip("\n"))
    lines = list(enumerate(text.strip("\n").split("\n"), 1 + leading_blanks))
    blanks = (at for at, (_, line) in enumerate(lines) if not line.strip())
    stop = max([SAMPLE_LINES, *islice(blanks, SAMPLE_SENTENCES)])
    sample = [(number, line[:LONGEST_WORD]) for number, line in lines[:stop]]
    for split in _SPLITTERS:
        # One late blank row makes the sample of a large table long, so its start is tried first.
        if stop > SAMPLE_LINES and not _columns(_rows(_sentences(sample[:SAMPLE_LINES], split))):
            continue
        if width := _width(_sentences(sample, split)):
            markers = [number for number, line in lines if line.startswith(_DOCUMENT_START)]
            table = _table(_sentences(lines, split), width, name)
            return replace(table, skipped={"between documents": markers} if markers else {})
    return None


def _sentences(lines: list[tuple[int, str]], split: Callable[[str], list[str]]) -> Sentences:
    rows = [(number, split(line)) for number, line in lines]
    blocks = groupby(rows, lambda row: _is_word(row[1]))
    return [list(block) for is_word, block in blocks if is_word]


def _is_word(cells: list[str]) -> bool:
    return any(cells) and cells[0] != _DOCUMENT_START


def _width(sentences: Sentences) -> int | None:
    """The number of columns, or None if the lines are only a table with some blank rows."""
    rows = _rows(sentences)
    if len(sentences) < 2 or len(rows) < 2 * len(sentences):
        return None
    columns = _columns(rows)
    tags = [column for column in columns if could_be_labels(column)]
    if not tags:
        return None
    count = len(columns[0])
    are_chunks = any(map(_are_chunk_tags, tags))
    # Sentences repeat words, where a list of labelled words does not.
    most_distinct = max(len(set(column)) for column in columns)
    are_sentences = len(sentences) > 4 and most_distinct < 0.9 * count
    return len(columns) if are_chunks or are_sentences else None


def _are_chunk_tags(column: tuple[str, ...]) -> bool:
    """Whether all cells, except perhaps a header, are tags such as O and B-PER."""
    others = [cell for cell in column if not _CHUNK_TAG.fullmatch(cell)]
    return len(others) <= 1


def _rows(sentences: Sentences) -> list[list[str]]:
    return [cells for sentence in sentences for _, cells in sentence if not _is_comment(cells)]


def _columns(rows: list[list[str]]) -> list[tuple[str, ...]]:
    """The rows' columns, if nearly all rows have the same number of one-word cells, at least two.

    Otherwise the list is empty.
    """
    if not rows:
        return []
    ((width, count),) = Counter(map(len, rows)).most_common(1)
    if width < 2 or count < 0.9 * len(rows):
        return []
    columns = list(zip(*(cells for cells in rows if len(cells) == width), strict=True))
    with_spaces = sum(" " in cell for column in columns for cell in column)
    return [] if with_spaces > 0.05 * count else columns


def _is_comment(cells: list[str]) -> bool:
    return len(cells) != 2 and bool(re.match(r"#+ \S+ ?[=:]|#+ \S+$", " ".join(cells)))


def _table(sentences: Sentences, width: int, name: str) -> Table:
    for sentence in sentences:
        sentence[:] = [row for row in sentence if len(row[1]) == width or not _is_comment(row[1])]
    header = _header(sentences, width)
    if header:
        first_sentence = next(filter(None, sentences))
        del first_sentence[0]
    rows = [row for sentence in sentences for row in sentence]
    for number, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"Line {number} of {name} has {len(cells)} columns, where most have {width}: a "
                "word and its tags. Mend it, with tabs between columns if a word holds a space."
            )
    columns = [[cells[at] for _, cells in rows] for at in range(width)]
    word_column = max(range(width), key=lambda at: _variety(columns[at]))
    names = header or [f"column_{at}" for at in range(1, width + 1)]
    names[word_column] = WORD
    if width == 2 and not header:
        names[1 - word_column] = "label"
    texts = []
    places = []
    for sentence in sentences:
        words = [cells[word_column] for _, cells in sentence]
        text = " ".join(words)
        texts += [text] * len(words)
        places += places_in(text, words) or []
    if width == 2 and not matching(names, "label"):
        names.append("label")
        columns.append(columns[1 - word_column])
    return Table(
        name,
        [*names, "text"],
        [*columns, texts],
        [number for number, _ in rows],
        "line",
        has_header=bool(header),
        words=places,
        group_column="text",
        notes=["A row is a word, and blank lines part the sentences."],
    )


def _header(sentences: Sentences, width: int) -> list[str] | None:
    _, cells = next(filter(None, sentences))[0]
    is_named = sum(name_key(cell) in _HEADER_NAMES for cell in cells) >= 2
    return list(cells) if is_named and len(cells) == width else None


def _variety(cells: list[str]) -> int:
    """The number of different cells, which is highest in the column of words.

    Numbers are left out, so that a column which numbers the words cannot win.
    """
    return len({cell for cell in cells if not cell.isdecimal()})
