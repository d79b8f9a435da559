"""Tables whose rows hold several examples: a label on every word, or a good and a bad text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import has_role, matching
from cd_lightning.data.pairs import by_side
from cd_lightning.data.table import WORD, Column, Table, as_text

_TOKENS = ("tokens", "words")
_TAGS = ("tags", "labels", "ner_tags", "pos_tags", "upos")


def reshaped(table: Table, settings: DataSettings, known: Sequence[str | None]) -> Table:
    """The table with a row for each example. `known` are the columns of any trained probes."""
    if table.words is not None:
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
        tags = _list_column(table, found) if not has_label or found == ["labels"] else None
    if tokens and (tags or settings.span == WORD):
        return _by_word(table, tokens, tags)
    return table if has_label else by_side(table, settings)


def places_in(text: str, words: Iterable[str]) -> list[tuple[int, int]] | None:
    """Each word's characters, if the text is those words in order, with or without spaces."""
    places, at = [], 0
    for word in words:
        start = text.find(word, at)
        if start < 0 or text[at:start].strip():
            return None
        places.append((start, at := start + len(word)))
    return places


def _list_column(table: Table, names: Iterable[str]) -> str | None:
    """The first of these columns that holds lists."""
    columns = (column for name in names for column in matching(table.columns, name))
    return next((c for c in columns if any(map(_is_list, table.cells_of(c)))), None)


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or bool(getattr(cell, "ndim", 0))


def _by_word(table: Table, tokens: str, tags: str | None) -> Table:
    """A row for each word. A column of lists gives each word its own entry."""
    cells = {name: table.values(at) for at, name in enumerate(table.columns)}
    own_texts = next((cells[name] for name in ("text", "sentence") if name in cells), None)
    rows: list[tuple[int, int, int]] = []
    texts, words, places = [], [], []
    for row, cell in enumerate(cells[tokens]):
        own = [as_text(each) or "" for each in _items(cell)]
        if tags and len(labels := _items(cells[tags][row])) != len(own):
            raise InputError(
                f"{table.place(row).capitalize()} of {table.name} has {len(own)} words, "
                f'but {len(labels)} "{shown(tags)}". Give every word one.'
            )
        text = ((own_texts and as_text(own_texts[row])) or "").strip()
        if not text or places_in(text, own) is None:
            text = " ".join(own)
        rows += [(row, at, len(own)) for at in range(len(own))]
        texts += [text] * len(own)
        words += own
        places += places_in(text, own) or []

    def column(values: list[Any]) -> Column:
        def cell_of(place: tuple[int, int, int]) -> object:
            value = values[place[0]]
            is_per_word = _is_list(values[place[0]])
            return value[place[1]] if is_per_word and len(value) == place[2] else value

        return Column(rows, cell_of)

    columns = {name: column(each) for name, each in cells.items() if name != tokens}
    made = {"text": texts, WORD: words} | ({"label": columns[tags]} if tags else {})
    empty = [table.numbers[row] for row, cell in enumerate(cells[tokens]) if not len(_items(cell))]
    note = f'A row is a word of "{shown(tokens)}"'
    if tags:
        note += f', labelled by "{shown(tags)}"'
    return replace(
        table.expanded(made, columns, [row for row, *_ in rows], f"{note}."),
        orders={**table.orders, "label": table.orders.get(str(tags), ())},
        skipped={**table.skipped, **({"without words": empty} if empty else {})},
        words=places,
        group_column="text",
    )


def _items(cell: Any) -> Any:
    return cell if _is_list(cell) else []
