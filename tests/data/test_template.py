import pandas as pd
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
        ("{text} {premis[0]}", {}, r"names {premis\[0\]}, which is not a column"),
        ("{text} {premise[0]}", {}, 'has no item "0"'),
        ("{text} {premise!r}", {}, "names {premise!r}"),
        ("{text} {premise:.2f}", {}, "names {premise:.2f}"),
        ("{text} is {label}", {}, "give the answer away"),
        ("{text}", {"text_column": "label", "label_column": "label"}, "give the answer away"),
        ("{premise}", {"text_column": "text"}, "no {text} for --data.text_column"),
    ],
)
def test_a_faulty_template_is_refused(template, flags, message):
    with pytest.raises(InputError, match=message):
        prompts(template, **flags)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_item_fills_its_field_as_in_str_format(suffix):
    rows = [
        {"a": [f"x{at}", "[1]"], "b": {"c": [at, 7]}, "d": [{"e": "y"}], "label": at % 2}
        for at in range(20)
    ]
    frame = pd.DataFrame(rows)
    frame.to_csv("a.csv", index=False)
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_parquet("a.parquet")
    template = "{a[1]} {a[0]} {b[c][0]} {d[0][e]}"
    found = loaded(f"a.{suffix}", template=template)
    assert [found.template.render(row.texts) for row in found.rows] == [
        template.format(**row) for row in rows
    ]
    with pytest.raises(InputError, match=r'"a" in .* has no item "2". Check --data.template'):
        loaded(f"a.{suffix}", template="{a[2]}")


def test_columns_are_renamed_before_anything_reads_them():
    file = write_csv("a.csv", ["label", "Text", "x"], [(f"t{at}", at % 2, "") for at in range(20)])
    found = loaded(file, rename={"label": "text", "text": "label"})
    assert [(row.text, row.label) for row in found.rows] == [(f"t{at}", at % 2) for at in range(20)]
    with pytest.raises(InputError, match='two columns "label"'):
        loaded(file, rename={"x": "label"})
    with pytest.raises(InputError, match=r'no column "y".*--data\.rename'):
        loaded(file, rename={"y": "z"})
    with pytest.raises(InputError, match=r"--data\.rename does not apply to geography"):
        loaded("geography", rename={"city": "town"})
