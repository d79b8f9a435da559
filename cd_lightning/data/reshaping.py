"""Expands rows that hold several examples: a label on every word, or a good and a bad text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import capitalized, listed, shown
from cd_lightning.data.clean_corrupted import split_clean_and_corrupted
from cd_lightning.data.columns import LABEL_NAMES, all_matching
from cd_lightning.data.pairs import split_pairs
from cd_lightning.data.table import WORD, Table, as_text

_TOKENS = ("tokens", "words")
_TAGS = ("tags", "labels", "ner_tags", "pos_tags", "upos")


def one_example_per_row(table: Table, settings: DataSettings, known: Sequence[str]) -> Table:
    """The table with a row for each example. `known` are any trained probes' label columns."""
    if table.words is not None:
        return table
    tokens = _list_column(table, _TOKENS)
    tags = _list_column(table, [*settings.label_columns, *known])
    has_label = settings.label_columns or all_matching(table.columns, LABEL_NAMES)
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
    if not (settings.text_column or settings.label_columns):
        twins = split_clean_and_corrupted(table, settings)
        if twins is not None and (twins.answers or not has_label):
            return twins
    if has_label:
        return table
    template = settings.template or ""
    as_chat = settings.chat_template
    return split_pairs(table, settings.text_column, settings.prompt_column, template, as_chat)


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
    columns = all_matching(table.columns, names)
    return next((c for c in columns if any(map(_is_list, table.cells_of(c)))), None)


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or bool(getattr(cell, "ndim", 0))


def _split_into_words(table: Table, tokens: str, tags: str | None) -> Table:
    """The table with a row for each word. A column of lists gives each word its own entry."""
    cells = table.by_name()
    sentences = cells.get("text") or cells.get("sentence") or [""] * len(table)
    origins: list[tuple[int, int, int]] = []  # A word's row, its index, and the row's word count.
    texts = []
    all_words = []
    places = []
    empty = []
    for row, cell in enumerate(cells[tokens]):
        words = [as_text(each) or "" for each in _items(cell)]
        labels = _items(cells[tags][row]) if tags else words
        if len(labels) != len(words):
            raise InputError(
                f"{capitalized(table.where(row))} has {len(words)} words, but {len(labels)} "
                f'"{shown(str(tags))}". Give every word one.'
            )
        if not words:
            empty.append(table.numbers[row])
        text = (as_text(sentences[row]) or "").strip()
        if not text or places_in(text, words) is None:
            text = " ".join(words)
        origins += [(row, at, len(words)) for at in range(len(words))]
        texts += [text] * len(words)
        all_words += words
        places += places_in(text, words) or []

    def per_word(values: list[Any]) -> Iterator[object]:
        for row, at, word_count in origins:
            value = values[row]
            yield value[at] if _is_list(value) and len(value) == word_count else value

    columns = {name: partial(per_word, each) for name, each in cells.items() if name != tokens}
    made: dict[str, Any] = {"text": texts, WORD: all_words}
    note = f'A row is a word of "{shown(tokens)}"'
    if tags:
        made["label"] = columns[tags]
        note += f', labelled by "{shown(tags)}"'
    return replace(
        table.expanded(made, columns, (row for row, _, _ in origins)).noting(f"{note}."),
        orders={**table.orders, "label": table.orders.get(str(tags), ())},
        skipped={**table.skipped, "without words": empty},
        words=places,
        group_column="text",
    )


def _items(cell: Any) -> Any:
    return cell if _is_list(cell) else []
