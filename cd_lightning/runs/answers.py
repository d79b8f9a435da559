"""A run's answers: for each class, the text that would continue a row's prompt."""

import json
from itertools import chain, product

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.catalogue import usual_answers
from cd_lightning.data.columns import named_column
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.nested import options_in
from cd_lightning.data.scripts import lacks_space
from cd_lightning.data.spellings import match_labels
from cd_lightning.data.template import TEXT, parse_fields, with_items
from cd_lightning.llm.drafts import Texts


def answer_templates(rows: LabelledRows) -> list[list[str]]:
    """Each class's answers, as templates. Rows without labels count as one class."""
    given = rows.settings.answers
    classes = rows.classes
    if isinstance(given, str) and given != "auto":
        if not classes:
            return [[given]]
        raise InputError(
            "One template as --data.answers is for a trace of rows without labels. Pass an answer "
            f"for each label: {listed(classes)}."
        )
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
    in_order = (by_place[at] for at in range(len(classes)))
    templates = [[each] if isinstance(each, str) else each for each in in_order]
    texts = list(chain(*map(set, templates)))
    if twice := [text for text in texts if texts.count(text) > 1]:
        raise InputError(
            f'Two labels have the answer "{shown(twice[0])}". Give each one of its own in '
            "--data.answers."
        )
    return templates


def answer_options(rows: LabelledRows) -> list[list[Texts]]:
    """For each row and class, the texts that count as the answer. An empty cell gives ""."""
    by_class = []
    for templates in answer_templates(rows):
        by_row = zip(*(_filled(rows, each) for each in templates), strict=True)
        by_class.append([tuple(dict.fromkeys(chain(*own))) for own in by_row])
    filled = list(map(list, zip(*by_class, strict=True)))
    if rows.settings.answers_are_endings:
        return filled
    # The reader of clean and corrupted texts has decided where digits go on with a number.
    are_numbers_settled = _has_own_answers(rows) and not rows.template.is_conversation
    for row, options in zip(rows.rows, filled, strict=True):
        end = prompt_end(rows, row.texts)
        glued = [each for each in chain(*options) if lacks_space(end, each)]
        if are_numbers_settled and end[-1:].isdigit():
            glued = [each for each in glued if not each[0].isdigit()]
        if glued:
            raise InputError(
                f'The answer "{shown(glued[0])}" has no space before it, so it would be glued to '
                f'"{shown(end[-20:])}" in {rows.row_log.table.place(row.id)}. If it is a word of '
                "its own, put a space before it where you give it. If it goes on with the last "
                "word, pass --data.answers_are_endings true."
            )
    return filled


def single_answers(rows: LabelledRows) -> list[Texts]:
    """Each row's answers, where there must be one for each class."""
    answers = [tuple(chain(*own)) for own in answer_options(rows)]
    if any(len(own) > len(rows.classes) for own in answers):
        raise InputError("Edits take one answer for each label. Only `trace` takes a list of them.")
    return answers


def _has_own_answers(rows: LabelledRows) -> bool:
    """Whether the answers are those that the dataset brings for each of its rows."""
    own = rows.row_log.table.answers
    return rows.settings.answers == "auto" and all(label in own for label in rows.classes)


def _filled(rows: LabelledRows, answer: str) -> list[list[str]]:
    """Each row's texts for one template. There are several if a cell holds a list."""
    table = with_items(rows.row_log.table, answer, "--data.answers")
    template = parse_fields(answer, table.columns, "--data.answers")
    names = (
        rows.settings.text_column or TEXT if name == TEXT else name for name in template.fields
    )
    columns = [options_in(table, named_column(table, name, "Fix --data.answers")) for name in names]
    strips = table.padded and not _has_own_answers(rows)
    filled = []
    for row in rows.rows:
        texts = []
        for typed in product(*(column[row.id] for column in columns)):
            cells = [each.strip() if strips else each for each in typed]
            texts.append(template.render(cells) if all(map(str.strip, cells)) else "")
        filled.append(texts)
    return filled


def prompt_end(rows: LabelledRows, texts: Texts) -> str:
    """The user's own text that an answer follows. Empty where a chat template's markers do."""
    if rows.template.is_conversation:
        last = json.loads(texts[0])[-1]
        return str(last["content"]) if last["role"] == "assistant" else ""
    return "" if rows.settings.chat_template else rows.template.render(texts)
