"""What `--data.span` names, and what each row's span is then found by."""

from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import WHOLE_PROMPT, DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import matching, named_column
from cd_lightning.data.conversations import ROLES
from cd_lightning.data.examples import Example
from cd_lightning.data.table import WORD, Table
from cd_lightning.data.template import PLAIN, TEXT, Template


def with_marks(
    table: Table, rows: Sequence[Example], template: Template, settings: DataSettings
) -> tuple[list[Example], DataSettings]:
    """The rows with their marks, and the settings with the span's name as the template has it."""
    span = settings.span
    if table.words is not None:
        if span not in (WHOLE_PROMPT, WORD) or template.fields[0] != TEXT or settings.noise:
            raise InputError(
                f"Each row of {table.name} is a word, which is its span. Leave out --data.span and "
                f"--data.noise, and let {PLAIN}, the sentence, be the template's first field."
            )
        return [replace(row, mark=table.words[row.id]) for row in rows], replace(
            settings, span=WORD
        )
    is_chat = template.is_conversation or settings.chat_template
    fields = [] if template.is_conversation else template.fields
    names = [WHOLE_PROMPT, *fields, *(ROLES if template.is_conversation else ROLES[:is_chat])]
    if known := matching(names, span):
        return list(rows), replace(settings, span=known[0])
    if not matching(table.columns, span):
        raise InputError(
            f'--data.span is "{shown(span)}". Pass one of: '
            f"{listed(dict.fromkeys([*names, *filter(None, table.columns)]), 20)}."
            + " A role needs a column of conversations."
            * (span in ROLES)
        )
    column = named_column(table, span, "")
    if column in settings.label_columns:
        raise InputError(f'--data.span is the label, "{shown(span)}", which would give it away.')
    values = table.texts(column)
    return [replace(row, mark=values[row.id].strip()) for row in rows], settings


def as_conversation(template: Template, settings: DataSettings) -> tuple[Template, DataSettings]:
    if template.render(["{text}"] * len(template.fields)) != PLAIN or settings.noise:
        raise InputError(
            "A conversation is the whole prompt, so leave out --data.template and --data.noise. "
            "An instruction can be its system message."
        )
    return replace(template, is_conversation=True), replace(settings, chat_template=True)
