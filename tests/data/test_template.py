import pytest

from cd_lightning.config.errors import InputError
from tests.run_folders import loaded
from tests.tables import write_csv

HEADER = ["Premise ", "hypothesis (en)", "text", "label"]


def prompts(template, **flags):
    rows = [("{text}", "{premise} {0}", "a {b}", 0), ("", "h", "", 1), *[("p", "h", "t", 1)] * 9]
    found = loaded(write_csv("a.csv", HEADER, rows * 2), template=template, **flags)
    return [found.template.render(row.texts) for row in found.rows]


@pytest.mark.parametrize(
    ("template", "first"),
    [
        ("{premise} so {hypothesis (en)}?", "{text} so {premise} {0}?"),
        ("{text}{premise}{text}", "a {b}{text}a {b}"),
        ('{"q": "{text}", "n": {0}} {} {{answer}}', '{"q": "a {b}", "n": {0}} {} {answer}'),
    ],
)
def test_fields_are_filled_once_and_other_braces_stay_text(template, first):
    assert prompts(template)[0] == first


def test_a_row_needs_its_text_but_not_every_other_field():
    assert prompts("{premise}|{hypothesis (en)}")[1] == "|h"
    assert len(prompts("{text}|{hypothesis (en)}")) == 20


@pytest.mark.parametrize(
    ("template", "flags", "message"),
    [
        ("Is it true?", {}, "has no {text}"),
        ("{0} {{text}}", {}, "has no {text}"),
        ("{text} {premis}", {}, "names {premis}, which is not a column.* Premise"),
        ("{text} is {label}", {}, "give the answer away"),
        ("{text}", {"text_column": "label", "label_column": "label"}, "give the answer away"),
        ("{premise}", {"text_column": "text"}, "no {text} for --data.text_column"),
    ],
)
def test_a_faulty_template_is_refused(template, flags, message):
    with pytest.raises(InputError, match=message):
        prompts(template, **flags)
