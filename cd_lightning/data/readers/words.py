"""Reads files with a line for each word: CoNLL-U, and words with their tags."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from cd_lightning.config.errors import InputError, described
from cd_lightning.data.columns import USUAL_NAMES, matching
from cd_lightning.data.readers.grid import could_be_labels
from cd_lightning.data.reshaping import places_in
from cd_lightning.data.table import WORD, Table, from_rows, name_key

_FIELDS = ("lemma", "upos", "xpos", "head", "deprel")
_WORD_LINE = re.compile(r"\A(\s*#.*\n)*\s*1(-\d+)?(\t[^\t\n]+){9}\n(2|1|\n)")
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


def is_treebank(text: str) -> bool:
    return text.lstrip().startswith("#") and bool(_WORD_LINE.match(text))


def read_treebank(text: str, name: str) -> Table:
    """Reads a treebank. The columns are CoNLL-U's, and one per feature, such as `feats.Number`."""
    import conllu

    stripped = enumerate(map(str.strip, text.split("\n")), 1)
    numbered = {number: line for number, line in stripped if line and not line.startswith("#")}
    for number, word_line in numbered.items():
        if word_line.count("\t") != 9:
            raise InputError(
                f"Line {number} of {name} does not have CoNLL-U's ten columns, between tabs."
            )
    try:
        sentences = conllu.parse(_with_blank_lines(text))
    except conllu.exceptions.ParseException as error:
        raise InputError(f"{name} is not valid CoNLL-U: {described(error)}. Fix it.") from error
    lines = iter(numbered)
    rows = []
    numbers = []
    places = []
    for sentence in sentences:
        words = [(next(lines), token) for token in sentence]
        words = [(line, token) for line, token in words if isinstance(token["id"], int)]
        sentence_text, word_places = _text_and_places(sentence)
        for expected, (line, token) in enumerate(words, 1):
            if token["id"] != expected:
                raise InputError(
                    f"The word in line {line} of {name} has the number {token['id']}, where "
                    f"{expected} is due. CoNLL-U numbers a sentence's words from 1, with no blank "
                    "line among them. Fix it."
                )
            features = {f"feats.{key}": value for key, value in (token["feats"] or {}).items()}
            fields = {key: None if token[key] == "_" else token[key] for key in _FIELDS}
            example = {"text": sentence_text, WORD: token["form"], "label": fields["upos"]}
            rows.append(example | fields | features)
            numbers.append(line)
            places.append(word_places[expected])
    table = replace(from_rows(name, rows, numbers, "line"), words=places, group_column="text")
    return table.noting('A row is a word, and "label" is its part of speech, upos.')


def _with_blank_lines(text: str) -> str:
    """Adds the blank lines that are missing between sentences.

    A sentence starts where a comment or word number 1 follows a word.
    """
    lines = []
    has_words = False
    for line in map(str.strip, text.split("\n")):
        number = line.partition("\t")[0]
        is_start = line.startswith("#") or number.partition("-")[0] == "1"
        if is_start and has_words:
            lines.append("")
        if is_start or not line:
            has_words = False
        has_words |= number.isdecimal()
        lines.append(line)
    return "\n".join(lines)


def _text_and_places(sentence: Any) -> tuple[str, dict[int, tuple[int, int]]]:
    """The sentence's text, and the character range of each word in it, by the word's id.

    A range such as `3-4 don't` stands in the text in place of its words. An empty node, such as
    `8.1`, is not in the text.
    """
    surface = []  # The tokens of the text, each with the ids of its words.
    covered = 0
    for token in sentence:
        match token["id"]:
            case (first, "-", last):
                surface.append((token, range(first, min(last, len(sentence)) + 1)))
                covered = last
            case int(number) if number > covered:
                surface.append((token, range(number, number + 1)))
    forms = {token["id"]: token["form"] for token in sentence}
    spelled = [token["form"] for token, _ in surface]
    text = sentence.metadata.get("text") or ""
    if places_in(text, spelled) is None:
        text = "".join(token["form"] + _space_after(token) for token, _ in surface).strip()
    places: dict[int, tuple[int, int]] = {}
    for (token, ids), (start, stop) in zip(surface, places_in(text, spelled) or (), strict=True):
        parts = places_in(token["form"], [forms.get(each, "") for each in ids])
        if not parts:
            # Words that their token does not spell out, as "de el" in "del", each get all of it.
            parts = [(0, stop - start)] * len(ids)
        for word_id, (part_start, part_stop) in zip(ids, parts, strict=True):
            places[word_id] = (start + part_start, start + part_stop)
    return text, places


def _space_after(token: Any) -> str:
    misc = token["misc"] or {}
    return "" if misc.get("SpaceAfter") == "No" else " "


def read_tagged(text: str, name: str) -> Table | None:
    """Reads a word and its tags a line, as in CoNLL-2003. None if the text has another format."""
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
            return replace(table, skipped={"between documents": markers})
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
    first_sentence = next(filter(None, sentences))
    _, names = first_sentence[0]
    has_header = len(names) == width and sum(name_key(each) in _HEADER_NAMES for each in names) >= 2
    if has_header:
        del first_sentence[0]
    else:
        names = [f"column_{at}" for at in range(1, width + 1)]
    rows = [row for sentence in sentences for row in sentence]
    for number, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"Line {number} of {name} has {len(cells)} columns, where most have {width}: a "
                "word and its tags. Fix it, with tabs between columns if a word holds a space."
            )
    columns = [[cells[at] for _, cells in rows] for at in range(width)]
    word_column = max(range(width), key=lambda at: _variety(columns[at]))
    names[word_column] = WORD
    if width == 2 and not has_header:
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
        has_header=has_header,
        words=places,
        group_column="text",
        notes=["A row is a word, and blank lines part the sentences."],
    )


def _variety(cells: list[str]) -> int:
    """The number of different cells, which is highest in the column of words.

    Numbers are left out, so that a column which numbers the words cannot win.
    """
    return len({cell for cell in cells if not cell.isdecimal()})
