"""Files without a header: every layout gives the same rows, or says what is unclear."""

from pathlib import Path

import pandas as pd
import pytest

from cd_lightning import InputError
from tests.run_folders import loaded, plan_of

THINGS = ("soup", "bus", "lamp", "song", "room", "chair", "tea", "film", "book", "road")
ROWS = [
    (f"The {thing}, I think, was {word}.", label)
    for thing in THINGS
    for label, word in enumerate(("awful", "lovely"))
]
SIDES = ["tr"] * 12 + ["va"] * 4 + ["te"] * 4


def saved(name, line, above=""):
    """Writes `ROWS`, each in the format `line`, below the text `above`."""
    lines = []
    for n, ((text, y), side) in enumerate(zip(ROWS, SIDES, strict=True)):
        word = "GOOD" if y else "BAD"
        lines.append(line.format(text=text, y=y, word=word, side=side, n=n, source=f"s{n % 3}"))
    Path(name).write_text(above + "\n".join(lines))
    return name


def read(name, **flags):
    return [(row.text, row.label) for row in loaded(name, **flags).rows]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        *(("a.txt", f"{{text}}{mark}{{y}}") for mark in ("\t", " ", ",", ";", "|", "@", " ||| ")),
        *(("a.txt", f"{{word}}{mark}{{text}}") for mark in ("\t", " ", ",", ";", " ||| ")),
        *(("a.txt", f"{{text}}{mark}{{word}}") for mark in ("\t", ",", "@")),
        ("a.txt", "{y} ||| {text}"),
        ("a.txt", "{y}, {text}"),
        ("a.txt", '"{text}",{y}'),
        ("a.txt", "{n}\t{y}\t{text}"),
        ("a.txt", "{text} __label__{word}"),
        *(("a.txt", f"{{side}}{mark}{{word}}{mark}{{text}}") for mark in "\t ,"),
        ("a.txt", "{side}\t{word}\t{source}\t{text}"),
        ("a.txt", '"{side}"\t"{word}"\t"{text}"'),
        ("a.tsv", "{text}\t{y}"),
        ("a.tsv", "{n}\t{word}\t\t{text}"),
        ("a.csv", '{y},"{text}"'),
        ("a.csv", "{text};{word}"),
    ],
)
def test_the_text_and_the_label_are_told_by_their_cells(name, line):
    assert read(saved(name, line)) == ROWS


@pytest.mark.parametrize(
    ("name", "line"), [("a.csv", "{text};{y}"), ("a.txt", "{side}\t{word}\t{text}")]
)
def test_a_title_above_rows_without_a_header_is_left_out(name, line):
    assert read(saved(name, line, above="# My reviews\n\n")) == ROWS


def test_the_first_row_may_have_a_text_of_several_lines():
    assert read(saved("a.tsv", "{text}\t{y}", '"One,\ntwo"\t1\n')) == [("One,\ntwo", 1), *ROWS]


def test_a_sheet_and_pandas_numbered_columns_lose_no_row():
    pd.DataFrame(ROWS).to_excel("a.xlsx", header=False, index=False)
    pd.DataFrame(ROWS).to_csv("a.csv", index=False)
    assert read("a.xlsx") == read("a.csv", text_column="0", label_column="1") == ROWS


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_columns_that_cannot_be_told_are_named_by_their_place(name):
    saved(name, "{source}\t{y}\t\t{text}")
    with pytest.raises(InputError, match=r'no header.* 1 "s0", 2 "0".* --data.label_column 2'):
        read(name)
    assert read(name, label_column="2") == read(name, label_column="2", text_column="4") == ROWS


def test_a_split_in_the_first_column_is_used_unless_another_is_asked_for(llama):
    name = saved("a.txt", "{side}\t{word}\t{text}")
    parts = plan_of(llm=llama, dataset=name).split
    assert [row.id for row in parts.train + parts.test] == [*range(12), *range(16, 20)]
    assert len(plan_of(llm=llama, dataset=name, folds=2).split.test) == 20


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("__label__{y} __label__{source} {text}", "Line 1 .* several labels: 0, s0"),
        ("__label__{y} {text} __label__{word}", "Line 1 .* several labels"),
        ("{text}", "begin with words such as The"),
    ],
)
def test_lines_without_one_clear_label_are_refused(line, message):
    with pytest.raises(InputError, match=message):
        read(saved("a.txt", line))


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("first", [0, 1])
def test_texts_of_many_lines_do_not_hide_the_columns(delimiter, first):
    """As in MMLU's questions on history, most lines of the file lie inside a cell."""
    passage = (
        'Read this; then "answer".\n\n' + "A line\nAnd one more of them\nThe end is here\n" * 20
    )
    rows = [(passage * (at >= first) + text, y) for at, (text, y) in enumerate(ROWS)]
    pd.DataFrame(rows).to_csv("a.csv", sep=delimiter, header=False, index=False)
    assert [(row.text, row.label) for row in loaded("a.csv").rows] == rows
