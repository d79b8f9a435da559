"""A word and its tags on each line, and a blank line after each sentence, as in CoNLL-2003."""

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

_DOCUMENT = "-DOCSTART-"
_HEADS = {*USUAL_NAMES, "word", "words", "token", "tokens", "form", "tag", "tags", "pos", "ner"}
_CHUNK_TAG = re.compile(r"O|[BIESLU]-\S+")
_SPLITTERS: list[Callable[[str], list[str]]] = [
    lambda line: [cell.strip() for cell in line.rstrip().split("\t")],
    lambda line: re.split(" +", line.strip(" ")),
    lambda line: next(csv.reader([line.strip()])),
    lambda line: next(csv.reader([line.strip()], delimiter=";")),
]
SAMPLE, SAMPLE_SENTENCES = 2000, 10  # At least so many lines and sentences tell the format.
LONGEST_WORD = 1000
Sentences = list[list[tuple[int, list[str]]]]
"""Each word's line number and cells."""


def read(text: str, name: str) -> Table | None:
    """A row for each word, or None if the text is of another kind."""
    lines = list(enumerate(text.strip("\n").split("\n"), 1 + len(text) - len(text.lstrip("\n"))))
    blanks = (at for at, (_, line) in enumerate(lines) if not line.strip())
    stop = max([SAMPLE, *islice(blanks, SAMPLE_SENTENCES)])
    sample = [(number, line[:LONGEST_WORD]) for number, line in lines[:stop]]
    for split in _SPLITTERS:
        # A large table with one late blank row is not split to its end to find that out.
        if stop > SAMPLE and not _columns(_rows(_sentences(sample[:SAMPLE], split))):
            continue
        if width := _width(_sentences(sample, split)):
            markers = [number for number, line in lines if line.startswith(_DOCUMENT)]
            table = _table(_sentences(lines, split), width, name)
            return replace(table, skipped={"between documents": markers} if markers else {})
    return None


def _sentences(lines: list[tuple[int, str]], split: Callable[[str], list[str]]) -> Sentences:
    rows = [(number, split(line)) for number, line in lines]
    sentences = []
    for is_word, block in groupby(rows, lambda row: any(row[1]) and row[1][0] != _DOCUMENT):
        if is_word:
            sentences.append(list(block))
    return sentences


def _width(sentences: Sentences) -> int | None:
    """The number of columns, if these are tagged words, and not a table with some blank rows."""
    rows = _rows(sentences)
    if len(sentences) < 2 or len(rows) < 2 * len(sentences):
        return None
    columns = _columns(rows)
    tags = [column for column in columns if could_be_labels(column)]
    if not tags:
        return None
    count = len(columns[0])
    are_chunks = any(sum(map(bool, map(_CHUNK_TAG.fullmatch, tag))) >= count - 1 for tag in tags)
    # Sentences repeat words, where a list of labelled words does not.
    are_sentences = len(sentences) > 4 and max(map(len, map(set, columns))) < 0.9 * count
    return len(columns) if are_chunks or are_sentences else None


def _rows(sentences: Sentences) -> list[list[str]]:
    return [cells for sentence in sentences for _, cells in sentence if not _is_comment(cells)]


def _columns(rows: list[list[str]]) -> list[tuple[str, ...]]:
    """The rows' columns, if nearly all rows have the same two or more, of single words."""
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
        del next(filter(None, sentences))[0]
    rows = [row for sentence in sentences for row in sentence]
    for number, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"Line {number} of {name} has {len(cells)} columns, where most have {width}: a "
                "word and its tags. Mend it, with tabs between columns if a word holds a space."
            )
    columns = [[cells[at] for _, cells in rows] for at in range(width)]
    words = max(range(width), key=lambda at: _variety(columns[at]))
    names = header or [f"column_{at}" for at in range(1, width + 1)]
    names[words] = WORD
    if width == 2 and not header:
        names[1 - words] = "label"
    texts, places = [], []
    for sentence in sentences:
        own = [cells[words] for _, cells in sentence]
        text = " ".join(own)
        texts += [text] * len(own)
        places += places_in(text, own) or []
    if width == 2 and not matching(names, "label"):
        names.append("label")
        columns.append(columns[1 - words])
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
    is_named = sum(name_key(cell) in _HEADS for cell in cells) >= 2
    return list(cells) if is_named and len(cells) == width else None


def _variety(cells: list[str]) -> int:
    """The words' column has the most different cells. One that counts the words does not count."""
    return len({cell for cell in cells if not cell.isdecimal()})
