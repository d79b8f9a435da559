"""Finds each row's `--data.span` in its texts, and fills in the subject of texts with a `{}`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, WHOLE_PROMPT, DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import all_matching, matching, named_column
from cd_lightning.data.conversations import ROLES
from cd_lightning.data.examples import Example, Mark
from cd_lightning.data.label_kinds import CLASSES, LabelKind
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.scripts import is_inside_word
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import WORD, Table
from cd_lightning.data.template import PLAIN, TEXT, Template

SAME_STEM = 2  # A word that shares this many first letters with a value may be a form of it.


def with_marks(
    table: Table,
    rows: Sequence[Example],
    template: Template,
    settings: DataSettings,
    kind: LabelKind = CLASSES,
) -> tuple[list[Example], DataSettings]:
    """The rows with their spans marked, and the settings with the span's canonical name.

    Only a word or a column's value needs a mark. A field, a role or the whole prompt has none.
    """
    span = settings.span
    if table.words is not None:
        if span not in (WHOLE_PROMPT, WORD) or template.fields[0] != TEXT or settings.noise:
            raise InputError(
                f"Each row of {table.name} is a word, which is its span. Leave out --data.span and "
                f"--data.noise, and let {PLAIN}, the sentence, be the template's first field."
            )
        marked = [replace(row, mark=Mark(0, *table.words[row.id], is_word=True)) for row in rows]
        return marked, replace(settings, span=WORD)
    names = [WHOLE_PROMPT, *(ROLES if template.is_conversation else template.fields)]
    if settings.chat_template and not template.is_conversation:
        names.append("user")
    names += kind.spans
    if known := matching(names, span):
        if settings.span_start_column is not None:
            raise InputError(
                f'--data.span_start_column places the value of a column, but the span is "{span}". '
                "Pass that column as --data.span."
            )
        return [replace(row, mark=None) for row in rows], replace(settings, span=known[0])
    if not matching(table.columns, span):
        hint = " A role needs a column of conversations." if span in ROLES else kind.span_hint(span)
        choices = dict.fromkeys([*names, *filter(None, table.columns)])
        raise InputError(
            f'--data.span is "{shown(span)}". Pass one of: {listed(choices, 20)}.{hint}'
        )
    column = named_column(table, span, "")
    if column in kind.columns(settings):
        raise InputError(f'--data.span is the label, "{shown(span)}", which would give it away.')
    values = table.texts(column)
    starts = typed = [""] * len(table)
    if settings.span_start_column is not None:
        fields = template.fields
        if template.is_conversation or (TEXT not in fields and len(fields) > 1):
            raise InputError(
                f"--data.span_start_column counts in {PLAIN}, which these prompts lack. Pass "
                "--data.occurrence instead."
            )
        cure = "Pass --data.span_start_column"
        starts = table.texts(named_column(table, settings.span_start_column, cure))
        typed = table.texts(settings.text_column or named_column(table, fields[0], ""))

    def mark(row: Example) -> Mark:
        value = values[row.id].strip()
        where = table.where(row.id)
        if not value:
            return Mark()
        if given := label_key(starts[row.id]):
            field = template.main_field
            return _at_start(value, field, row.texts[field], typed[row.id], given, where)
        found = _occurrences(value, template.contents(row.texts)) or [Mark()]
        if len(found) > 1 and settings.occurrence is None:
            raise InputError(
                f'The span "{shown(value)}" occurs {len(found)} times in {where}. Say which is '
                "meant: by a column of places, as --data.span_start_column, or with "
                "--data.occurrence first or last."
            )
        return found[0 if settings.occurrence == "first" else -1]

    return [replace(row, mark=row.mark or mark(row)) for row in rows], settings


def _at_start(value: str, field: int, text: str, typed: str, given: str, where: str) -> Mark:
    """Marks a value in a field's `text`, at the `given` character of the cell as it was `typed`."""
    start = int(given) if re.fullmatch("[0-9]+", given) else -1
    if start >= 0:
        start -= max(0, typed.find(text))  # Any spaces before the text were dropped.
        start += len(text[start:]) - len(text[start:].lstrip())
    if start >= 0 and text[start : start + len(value)].lower() == value.lower():
        return Mark(field, start, start + len(value))
    if not 0 <= start < len(text) or is_inside_word(text, start) or not text[start].isalnum():
        raise InputError(
            f'The span "{shown(value)}" does not begin at character {shown(given)} of the text in '
            f"{where}. --data.span_start_column counts characters, from 0, and not words or "
            "bytes. Fix it, or pass --data.occurrence instead."
        )
    # Another form of the word may stand there, as "carried" for "carry".
    if text[start : start + SAME_STEM].lower() != value[:SAME_STEM].lower():
        return Mark()
    stop = start
    for _ in value.split():
        stop = len(text) - len(text[stop:].lstrip()) + 1
        while is_inside_word(text, stop):
            stop += 1
    return Mark(field, start, min(stop, len(text)))


def _occurrences(value: str, texts: Sequence[str]) -> list[Mark]:
    """The places of a value in the texts.

    Whole words in the same case come first. Failing those, whole words in any case count, and
    failing those, parts of words.
    """

    def matches(flags: int) -> list[Mark]:
        pattern = re.compile(f"(?=({re.escape(value)}))", flags)
        return [
            Mark(field, *match.span(1))
            for field, text in enumerate(texts)
            for match in pattern.finditer(text)
        ]

    def is_whole(mark: Mark) -> bool:
        return not any(is_inside_word(texts[mark.field], at) for at in (mark.start, mark.stop))

    exact = matches(0)
    whole = list(filter(is_whole, exact)) or list(filter(is_whole, matches(re.IGNORECASE)))
    return whole or exact


def as_conversation(template: Template, settings: DataSettings) -> tuple[Template, DataSettings]:
    """The template and the settings for a text column that holds conversations."""
    if len(template.slots) > 1 or any(template.parts) or settings.noise:
        raise InputError(
            "A conversation is the whole prompt, so leave out --data.template and --data.noise. "
            "An instruction can be its system message."
        )
    return replace(template, is_conversation=True), replace(settings, chat_template=True)


GAP = "{}"


def with_subjects(
    row_log: RowLog, rows: list[Example], fields: Sequence[str], settings: DataSettings
) -> list[Example]:
    """The rows with the {} in their texts filled. `fields` are the columns of the rows' texts."""
    table = row_log.table
    if settings.subject_column in NONE or table.words is not None or not rows:
        return rows
    for field, name in enumerate(fields):
        share = sum(row.texts[field].count(GAP) == 1 for row in rows) / len(rows)
        column = _subject_column(table, name, share, settings.subject_column)
        if column is None:
            continue
        subjects = table.texts(column)
        is_span = bool(matching([column], settings.span))
        rows = [_filled(row, field, subjects[row.id].strip(), is_span) for row in rows]
        row_log.notes.append(f'The {GAP} in "{shown(name)}" was filled with "{shown(column)}".')
    return rows


def _subject_column(table: Table, field: str, share: float, given: str | None) -> str | None:
    """The column whose values fill the {} in a field, if there is one.

    `share` is the fraction of the field's texts that have exactly one {}.
    """
    if given is not None:
        column = named_column(table, given, "Pass one as --data.subject_column, or none")
        return column if share and column != field else None
    outer, dot, _ = field.rpartition(".")
    usual = all_matching(table.columns, [f"{outer}{dot}subject", "subject"])
    if usual and share > 0.5:
        return usual[0]
    if share > 0.9:
        raise InputError(
            f'The texts in "{shown(field)}" of {table.name} have {GAP} in them. Pass the column '
            "that fills it as --data.subject_column, or none to keep the braces."
        )
    return None


def _filled(row: Example, field: int, subject: str, is_span: bool) -> Example:
    before, gap, after = row.texts[field].partition(GAP)
    if not gap:
        return row
    texts = (*row.texts[:field], before + subject + after, *row.texts[field + 1 :])
    mark = Mark(field, len(before), len(before) + len(subject)) if is_span else row.mark
    return replace(row, texts=texts, mark=mark)
