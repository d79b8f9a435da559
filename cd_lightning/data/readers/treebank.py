"""Reads CoNLL-U, the format of Universal Dependencies, with a row for each word."""

import re
from typing import Any

from cd_lightning.config.errors import InputError, described
from cd_lightning.data.reshaping import places_in
from cd_lightning.data.table import WORD, Table

_FIELDS = ("lemma", "upos", "xpos", "head", "deprel")
_WORD_LINE = re.compile(r"\A(\s*#.*\n)*\s*1(-\d+)?(\t[^\t\n]+){9}\n(2|1|\n)")


def looks_like(text: str) -> bool:
    return text.lstrip().startswith("#") and bool(_WORD_LINE.match(text))


def read(text: str, name: str) -> Table:
    """Reads a treebank. The columns are CoNLL-U's, and one per feature, such as `feats.Number`."""
    import conllu

    filled = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    numbered = [(n, line) for n, line in filled if not line.lstrip().startswith("#")]
    for number, word_line in numbered:
        if word_line.strip().count("\t") != 9:
            raise InputError(
                f"Line {number} of {name} does not have CoNLL-U's ten columns, between tabs."
            )
    try:
        sentences = conllu.parse(_with_blank_lines(text))
    except conllu.exceptions.ParseException as error:
        raise InputError(f"{name} is not valid CoNLL-U: {described(error)}. Mend it.") from error
    lines = (n for n, _ in numbered)
    rows = []
    numbers = []
    places = []
    for sentence in sentences:
        words = [(next(lines), token) for token in sentence]
        words = [(line, token) for line, token in words if isinstance(token["id"], int)]
        for expected, (line, token) in enumerate(words, 1):
            if token["id"] != expected:
                raise InputError(
                    f"The word in line {line} of {name} has the number {token['id']}, where "
                    f"{expected} is due. CoNLL-U numbers a sentence's words from 1, with no blank "
                    "line among them. Mend it."
                )
        sentence_text, word_places = _text_and_places(sentence)
        for line, token in words:
            features = {f"feats.{key}": value for key, value in (token["feats"] or {}).items()}
            fields = {key: None if token[key] == "_" else token[key] for key in _FIELDS}
            example = {"text": sentence_text, WORD: token["form"], "label": fields["upos"]}
            rows.append(example | fields | features)
            numbers.append(line)
            places.append(word_places[token["id"]])
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(key) for row in rows] for key in columns]
    note = 'A row is a word, and "label" is its part of speech, upos.'
    return Table(
        name, columns, cells, numbers, "line", words=places, group_column="text", notes=[note]
    )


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
    """The sentence's text, and the character range of each word in it, by the word's id."""
    forms = {token["id"]: token["form"] for token in sentence}
    surface = _surface_tokens(sentence)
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


def _surface_tokens(sentence: Any) -> list[tuple[Any, range]]:
    """The tokens that stand in the sentence's text, each with the ids of its words.

    A range such as `3-4 don't` stands in the text in place of its words. An empty node, such as
    `8.1`, is not in the text.
    """
    surface = []
    covered = 0
    for token in sentence:
        token_id = token["id"]
        if isinstance(token_id, tuple) and token_id[1] == "-":
            first, _, last = token_id
            surface.append((token, range(first, min(last, len(sentence)) + 1)))
            covered = last
        elif isinstance(token_id, int) and token_id > covered:
            surface.append((token, range(token_id, token_id + 1)))
    return surface


def _space_after(token: Any) -> str:
    misc = token["misc"] or {}
    return "" if misc.get("SpaceAfter") == "No" else " "
