"""A run's answers: for each class, the text that would continue a row's prompt."""

import json
from collections.abc import Sequence

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.catalogue import usual_answers
from cd_lightning.data.columns import named_column
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.scripts import lacks_space
from cd_lightning.data.spellings import match_labels
from cd_lightning.data.template import TEXT, parse_fields, with_items
from cd_lightning.llm.drafts import Texts


def answer_texts(rows: LabelledRows) -> list[str]:
    """Each class's answer, as a template."""
    given = rows.settings.answers
    classes = rows.classes
    if _has_own_answers(rows):
        given = {label: rows.row_log.table.answers[label] for label in classes}
    elif not isinstance(given, dict):
        space = " " if prompt_end(rows, rows.rows[0].texts)[-1:].strip() else ""
        usual = usual_answers(rows.settings.dataset, classes)
        given = {label: space + word for label, word in usual.items()}
    places = match_labels(given, classes)
    if unknown := [label for label in given if label not in places]:
        raise InputError(
            f"--data.answers names {listed(unknown)}, but the labels are {listed(classes)}."
        )
    by_place = {place: given[label] for label, place in places.items()}
    if lacking := [name for at, name in enumerate(classes) if at not in by_place]:
        raise InputError(
            f"--data.answers has no answer for {listed(lacking)}. Add one, or list the other "
            "labels in --data.classes."
        )
    texts = [by_place[at] for at in range(len(classes))]
    if twice := [text for text in texts if texts.count(text) > 1]:
        raise InputError(
            f'Two labels have the answer "{shown(twice[0])}". Give each one of its own in '
            "--data.answers."
        )
    return texts


def filled_answers(rows: LabelledRows, texts: Sequence[str]) -> list[Texts]:
    """Each row's answers. One that names an empty cell is empty."""
    filled = list(zip(*(_filled(rows, text) for text in texts), strict=True))
    if rows.settings.answers_are_endings:
        return filled
    for row, answers in zip(rows.rows, filled, strict=True):
        end = prompt_end(rows, row.texts)
        if glued := [each for each in answers if lacks_space(end, each)]:
            raise InputError(
                f'The answer "{shown(glued[0])}" has no space before it, so it would be glued to '
                f'"{shown(end[-20:])}" in {rows.row_log.table.place(row.id)}. If it is a word of '
                f'its own, write " {shown(glued[0])}". If it goes on with the last word, pass '
                "--data.answers_are_endings true."
            )
    return filled


def _has_own_answers(rows: LabelledRows) -> bool:
    """Whether the answers are those that the dataset brings for each of its rows."""
    own = rows.row_log.table.answers
    return rows.settings.answers == "auto" and all(label in own for label in rows.classes)


def _filled(rows: LabelledRows, answer: str) -> list[str]:
    table = with_items(rows.row_log.table, answer, "--data.answers")
    template = parse_fields(answer, table.columns, "--data.answers")
    names = (
        rows.settings.text_column or TEXT if name == TEXT else name for name in template.fields
    )
    columns = [table.texts(named_column(table, name, "Mend --data.answers")) for name in names]
    strips = table.padded and not _has_own_answers(rows)
    filled = []
    for row in rows.rows:
        cells = [column[row.id].strip() if strips else column[row.id] for column in columns]
        filled.append(template.render(cells) if all(map(str.strip, cells)) else "")
    return filled


def prompt_end(rows: LabelledRows, texts: Texts) -> str:
    """The user's own text that an answer follows. Empty where a chat template's markers do."""
    if rows.template.is_conversation:
        last = json.loads(texts[0])[-1]
        return str(last["content"]) if last["role"] == "assistant" else ""
    return "" if rows.settings.chat_template else rows.template.render(texts)
