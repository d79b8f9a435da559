"""CoNLL-U, the format of Universal Dependencies: a row for each word."""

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
    """Its columns are the format's, and each feature's, such as `feats.Number`."""
    import conllu

    filled = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    numbered = [(n, line) for n, line in filled if not line.lstrip().startswith("#")]
    if odd := next((n for n, line in numbered if line.strip().count("\t") != 9), None):
        raise InputError(f"Line {odd} of {name} does not have CoNLL-U's ten columns, between tabs.")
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
        for due, (line, token) in enumerate(words, 1):
            if token["id"] != due:
                raise InputError(
                    f"The word in line {line} of {name} has the number {token['id']}, where {due} "
                    "is due. CoNLL-U numbers a sentence's words from 1, with no blank line among "
                    "them. Mend it."
                )
        own_text, own_places = _laid_out(sentence)
        for line, token in words:
            features = {f"feats.{key}": value for key, value in (token["feats"] or {}).items()}
            fields = {key: None if token[key] == "_" else token[key] for key in _FIELDS}
            rows.append({"text": own_text, WORD: token["form"], "label": fields["upos"]})
            rows[-1] |= fields | features
            numbers.append(line)
            places.append(own_places[token["id"]])
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(key) for row in rows] for key in columns]
    note = 'A row is a word, and "label" is its part of speech, upos.'
    return Table(
        name, columns, cells, numbers, "line", words=places, group_column="text", notes=[note]
    )


def _with_blank_lines(text: str) -> str:
    """Parts sentences that run into each other: where a comment or a word 1 follows a word."""
    lines, has_words = [], False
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


def _laid_out(sentence: Any) -> tuple[str, dict[int, tuple[int, int]]]:
    """The sentence's text, and each word's characters in it by its id.

    A range such as `3-4 don't` stands in the text for its words. An empty node, `8.1`, does not.
    """
    forms = {token["id"]: token["form"] for token in sentence}
    surface, covered = [], 0
    for token in sentence:
        if isinstance(at := token["id"], tuple) and at[1] == "-":
            surface.append((token, range(at[0], min(at[2], len(sentence)) + 1)))
            covered = at[2]
        elif isinstance(at, int) and at > covered:
            surface.append((token, range(at, at + 1)))
    spelled = [token["form"] for token, _ in surface]
    text = sentence.metadata.get("text") or ""
    if places_in(text, spelled) is None:
        joins = ((token["misc"] or {}).get("SpaceAfter") == "No" for token, _ in surface)
        gaps = ("" if is_joined else " " for is_joined in joins)
        text = "".join(form + gap for form, gap in zip(spelled, gaps, strict=True)).strip()
    places: dict[int, tuple[int, int]] = {}
    for (token, ids), (start, stop) in zip(surface, places_in(text, spelled) or (), strict=True):
        # Words that are not spelled out in their range, as "de el" in "del", each get all of it.
        parts = places_in(token["form"], [forms.get(each, "") for each in ids])
        whole = [(0, stop - start)] * len(ids)
        places |= {n: (start + a, start + b) for n, (a, b) in zip(ids, parts or whole, strict=True)}
    return text, places
