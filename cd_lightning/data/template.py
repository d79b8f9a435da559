"""Templates, which put a row's texts into a prompt."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import xxhash

from cd_lightning.config.checks import template_without_field
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import matching
from cd_lightning.data.examples import Example, Mark
from cd_lightning.data.nested import column_and_keys, nested_cells
from cd_lightning.data.table import Table

TEXT = "text"
PLAIN = "{text}"
NOISES = ("aaa ", "bbb ")
# A name, with any items and any format that `str.format` would take, as in {options[0]:>8}.
_NAME = r"[^\W\d][\w .-]*(?:\[[\w -]+\][\w.]*)*(?:![rsa]|:[<>^.,][\d.]*[a-z%]?)?"
_BRACES = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{([^{{}}]+)\}}")


@dataclass(frozen=True)
class Template:
    """A prompt with fields for a row's texts.

    Attributes:
        parts: The literal text before, between and after the slots.
        slots: For each pair of braces, the index of its field. A field may fill several slots.
        fields: The distinct names in braces: a column's name, or `text` for the text column.
        is_conversation: Whether the text is a list of messages in JSON.
    """

    parts: tuple[str, ...]
    slots: tuple[int, ...]
    fields: tuple[str, ...]
    is_conversation: bool = False

    @property
    def main_field(self) -> int:
        """The index of `{text}` among the fields, or 0 if the template has no `{text}`."""
        return self.fields.index(TEXT) if TEXT in self.fields else 0

    def contents(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """A row's `texts`, or for a conversation the content of each turn."""
        if self.is_conversation:
            return tuple(turn["content"] for turn in json.loads(texts[0]))
        return texts

    def places(self, texts: Sequence[str]) -> list[tuple[int, int]]:
        """The character range of each slot in the rendered prompt."""
        places = []
        at = len(self.parts[0])
        for slot, part in zip(self.slots, self.parts[1:], strict=True):
            places.append((at, at + len(texts[slot])))
            at += len(texts[slot]) + len(part)
        return places

    def render(self, texts: Sequence[str]) -> str:
        """The prompt for `texts`, one per field. Braces in them stay text."""
        filled = (texts[slot] + part for slot, part in zip(self.slots, self.parts[1:], strict=True))
        return self.parts[0] + "".join(filled)


def braced(template: str) -> list[str]:
    """The names in a template's braces. Which of them are fields depends on the columns."""
    return [match[2] for match in _BRACES.finditer(template) if match[2]]


def with_items(table: Table, template: str, flag: str = "--data.template") -> Table:
    """The table with a column for each field that names an item of a cell, as {options[0]} does."""
    for name in braced(template):
        column, _ = column_and_keys(table, name)
        if column != name:
            table = table.with_cells(name, nested_cells(table, name, flag))
    return table


def parse_template(template: str, columns: Sequence[str] = ()) -> Template:
    """Parses --data.template, which must name `{text}` or one of the `columns`."""
    parsed = parse_fields(template, columns, "--data.template")
    if not parsed.fields:
        raise template_without_field(template)
    return parsed


def parse_fields(template: str, columns: Sequence[str], flag: str) -> Template:
    """Parses the value of a `flag` as a template, which need not have any field.

    `{{name}}` is a literal `{name}`, and braces around anything but a name stay as typed.
    """
    parts = [""]
    names = []
    end = 0
    for match in _BRACES.finditer(template):
        escaped, name = match.groups()
        parts[-1] += template[end : match.start()]
        end = match.end()
        if name == TEXT or (name and name.strip() and matching(columns, name)):
            names.append(name)
            parts.append("")
        elif name and re.fullmatch(_NAME, name):
            raise InputError(
                f"{flag} names {{{shown(name)}}}, which is not a column. It can name: "
                f"{listed(dict.fromkeys([TEXT, *filter(None, columns)]), 20)}. "
                f"For the braces themselves, write {{{{{shown(name)}}}}}."
            )
        else:
            parts[-1] += escaped or match[0]
    parts[-1] += template[end:]
    fields = tuple(dict.fromkeys(names))
    return Template(tuple(parts), tuple(map(fields.index, names)), fields)


def with_noise(row: Example, template: Template, seed: int) -> tuple[str, ...]:
    """A row's texts with a meaningless word before the main field: the paper's appendix A.3.

    A hash of the texts chooses the word, so copies of a row stay copies, and the split stays the
    same.
    """
    noise = NOISES[xxhash.xxh3_64_intdigest(row.text.casefold().encode(), seed) % 2]
    noisy = template.main_field
    return tuple(noise + text if at == noisy else text for at, text in enumerate(row.texts))


def mark_after_noise(mark: Mark | None, template: Template) -> Mark | None:
    """A mark, shifted past the word that `with_noise` adds."""
    if mark is None or mark.field != template.main_field:
        return mark
    return replace(mark, start=mark.start + len(NOISES[0]), stop=mark.stop + len(NOISES[0]))
