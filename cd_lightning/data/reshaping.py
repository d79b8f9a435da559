"""Tables whose rows hold several examples: a label on every word, or a good and a bad text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import has_role, matching
from cd_lightning.data.table import WORD, Column, Table, as_text, name_key

_TOKENS = ("tokens", "words")
_TAGS = ("tags", "labels", "ner_tags", "pos_tags", "upos")
_POLES = {
    **{"good": "bad", "chosen": "rejected", "positive": "negative", "pos": "neg", "true": "false"},
    **{"correct": "incorrect", "grammatical": "ungrammatical"},
}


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
    return table if has_label else _by_side(table, settings.text_column)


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
    return next(
        (c for c in columns if any(map(_is_list, table.values(table.columns.index(c))))), None
    )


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
            value, is_per_word = values[place[0]], _is_list(values[place[0]])
            return value[place[1]] if is_per_word and len(value) == place[2] else value

        return Column(rows, cell_of)

    columns = {name: column(each) for name, each in cells.items() if name != tokens}
    made = {"text": texts, WORD: words} | ({"label": columns[tags]} if tags else {})
    empty = [table.numbers[row] for row, cell in enumerate(cells[tokens]) if not len(_items(cell))]
    note = f'A row is a word of "{shown(tokens)}"' + f', labelled by "{shown(str(tags))}"' * bool(
        tags
    )
    return replace(
        _with_columns(table, made, columns, [row for row, *_ in rows], f"{note}."),
        orders={**table.orders, "label": table.orders.get(str(tags), ())},
        skipped={**table.skipped, **({"without words": empty} if empty else {})},
        words=places,
        group_column="text",
    )


def _by_side(table: Table, given: str | None) -> Table:
    """Two rows for each contrast pair, if the columns' names show such pairs."""
    names = {name_key(name): name for name in table.columns}
    pairs = {
        (name, names[other]): (good, bad)
        for key, name in names.items()
        for good, bad in _POLES.items()
        if (other := re.sub(rf"(?<![^_]){good}(?![^_])", bad, key)) != key and other in names
    }
    named = [pair for pair in pairs if given and matching(pair, given)]
    whole = [pair for pair in pairs if re.fullmatch("(sentence|text)?_?[a-z]+", name_key(pair[0]))]
    if not (chosen := named or ([] if given else whole or list(pairs))):
        return table
    if len(chosen) > 1:
        raise InputError(
            f"{table.name} has several pairs of columns. Pass the first of one as "
            f"--data.text_column: {listed(good for good, _ in chosen)}."
        )
    (pair,) = chosen
    sides, rows = [table.values(table.columns.index(name)) for name in pair], range(2 * len(table))
    made = {
        "text": [sides[at % 2][at // 2] for at in rows],
        "label": [pairs[pair][at % 2] for at in rows],
        "pair": [as_text(sides[0][at // 2]) or repr(sides[0][at // 2]) for at in rows],
    }
    others = {
        name: [value for value in table.values(at) for _ in sides]
        for at, name in enumerate(table.columns)
    }
    note = f'Each row became two of one group: its "{shown(pair[0])}" and its "{shown(pair[1])}".'
    return replace(
        _with_columns(
            table, made, others | dict.fromkeys(pair, made["text"]), [at // 2 for at in rows], note
        ),
        orders={"label": pairs[pair][::-1]},
        group_column="pair",
    )


def _with_columns(
    table: Table, made: dict[str, Any], others: dict[str, Any], rows: list[int], note: str
) -> Table:
    """`rows` has the old row of each new one."""
    columns = made | {name: each for name, each in others.items() if not matching(list(made), name)}
    return replace(
        table,
        columns=list(columns),
        cells=list(columns.values()),
        numbers=[table.numbers[row] for row in rows],
        notes=[*table.notes, note],
    )


def _items(cell: Any) -> Any:
    return cell if _is_list(cell) else []
