"""Expands rows that hold several examples: a label on every word, or a good and a bad text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.clean_corrupted import split_clean_and_corrupted
from cd_lightning.data.columns import has_role, matching
from cd_lightning.data.pairs import split_pairs
from cd_lightning.data.table import WORD, Column, Table, as_text

_TOKENS = ("tokens", "words")
_TAGS = ("tags", "labels", "ner_tags", "pos_tags", "upos")


def one_example_per_row(table: Table, settings: DataSettings, known: Sequence[str | None]) -> Table:
    """The table with a row for each example. `known` are any trained probes' label columns."""
    if table.words is not None or settings.reference_column:
        return table
    tokens = _list_column(table, _TOKENS)
    tags = _list_column(table, [*settings.label_columns, *filter(None, known)])
    has_label = bool(settings.label_columns) or has_role(table, "label")
    if tokens and not tags and not settings.label_columns:
        found = [name for name in _TAGS if _list_column(table, [name])]
        if len(found) > 1 and (not has_label or "labels" in found):
            raise InputError(
                f"{table.name} has several labels for each word: {listed(found)}. Pass one as "
                "--data.label_column."
            )
        if not has_label or found == ["labels"]:
            tags = _list_column(table, found)
    if tokens and (tags or settings.span == WORD):
        return _split_into_words(table, tokens, tags)
    twins = split_clean_and_corrupted(table, settings)
    if twins is not None and (twins.answers or not has_label):
        return twins
    return table if has_label else split_pairs(table, settings)


def places_in(text: str, words: Iterable[str]) -> list[tuple[int, int]] | None:
    """The character range of each word in a text.

    None unless the text starts with those words in order, with at most spaces between them.
    """
    places = []
    at = 0
    for word in words:
        start = text.find(word, at)
        if start < 0 or text[at:start].strip():
            return None
        at = start + len(word)
        places.append((start, at))
    return places


def _list_column(table: Table, names: Iterable[str]) -> str | None:
    """The first column with one of the `names` that holds lists."""
    columns = (column for name in names for column in matching(table.columns, name))
    return next((c for c in columns if any(map(_is_list, table.cells_of(c)))), None)


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or bool(getattr(cell, "ndim", 0))


def _split_into_words(table: Table, tokens: str, tags: str | None) -> Table:
    """The table with a row for each word. A column of lists gives each word its own entry."""
    cells = {name: table.values(at) for at, name in enumerate(table.columns)}
    sentences = next((cells[name] for name in ("text", "sentence") if name in cells), None)
    origins: list[tuple[int, int, int]] = []  # A word's row, its index, and the row's word count.
    texts = []
    all_words = []
    places = []
    for row, cell in enumerate(cells[tokens]):
        words = [as_text(each) or "" for each in _items(cell)]
        if tags:
            labels = _items(cells[tags][row])
            if len(labels) != len(words):
                raise InputError(
                    f"{table.place(row).capitalize()} of {table.name} has {len(words)} words, "
                    f'but {len(labels)} "{shown(tags)}". Give every word one.'
                )
        sentence = as_text(sentences[row]) if sentences else None
        text = (sentence or "").strip()
        if not text or places_in(text, words) is None:
            text = " ".join(words)
        origins += [(row, at, len(words)) for at in range(len(words))]
        texts += [text] * len(words)
        all_words += words
        places += places_in(text, words) or []

    def column(values: list[Any]) -> Column:
        def cell_of(origin: tuple[int, int, int]) -> object:
            row, at, word_count = origin
            value = values[row]
            is_per_word = _is_list(value) and len(value) == word_count
            return value[at] if is_per_word else value

        return Column(origins, cell_of)

    columns = {name: column(each) for name, each in cells.items() if name != tokens}
    made: dict[str, Any] = {"text": texts, WORD: all_words}
    note = f'A row is a word of "{shown(tokens)}"'
    if tags:
        made["label"] = columns[tags]
        note += f', labelled by "{shown(tags)}"'
    skipped = dict(table.skipped)
    empty = [table.numbers[row] for row, cell in enumerate(cells[tokens]) if not len(_items(cell))]
    if empty:
        skipped["without words"] = empty
    return replace(
        table.expanded(made, columns, [row for row, _, _ in origins], f"{note}."),
        orders={**table.orders, "label": table.orders.get(str(tags), ())},
        skipped=skipped,
        words=places,
        group_column="text",
    )


def _items(cell: Any) -> Any:
    return cell if _is_list(cell) else []
