"""Data that can be read in two ways is refused, and loads with the flag that the error names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cd_lightning import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.label_kinds import NUMBERS
from cd_lightning.data.loading import load_rows
from tests.run_folders import loaded
from tests.tables import labelled, write_csv

AS_CLASSES = {"task": "classification"}
AGES = np.random.default_rng(0).binomial(24, 0.5, 4000).clip(6, 18) - 6


@pytest.mark.parametrize(
    ("labels", "named", "flags", "classes"),
    [
        ([-1, 0, 1] * 5, r"classes \[-1,0,1\]", {"classes": [-1, 0, 1]}, 3),
        ([-1, 0, 1, 2] * 5, r"or \[0,1,2\]", {"classes": [0, 1, 2]}, 3),
        ([1, "yes", 0, "no"] * 5, r"classes \[", {"classes": ["no", "yes"]}, 2),
        (["2", "14", "2,14"] * 5, "set of labels", AS_CLASSES, 3),
        (["['a']", "['a', 'b']", "['b']"] * 5, "set of labels", AS_CLASSES, 3),
        (["joy|fear", "fear", "joy"] * 5, "set of labels", AS_CLASSES, 3),
        ([*range(1990, 2010)] * 9, "task regression", AS_CLASSES, 20),
        (AGES, "task regression", AS_CLASSES, 13),
        (["positive", "negative"] * 30 + ["postive"] * 2, 'typo for "positive"', AS_CLASSES, 3),
    ],
)
def test_ambiguous_labels_are_refused_until_a_flag_settles_them(labels, named, flags, classes):
    with pytest.raises(InputError, match=named):
        loaded(labelled(labels))
    assert len(loaded(labelled(labels), **flags).classes) == classes


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([*range(77)] * 6, 77),
        ([-1, 1] * 6, 2),
        ([-100, 0, 1] * 6, 2),
        (["cat", "dog", -1] * 6, 2),
        (["Arts, Music", "Arts, Film", "Sport"] * 6, 3),
        (["A+", "A", "B+", "B"] * 6, 4),
    ],
)
def test_clear_labels_need_no_flag(labels, classes):
    assert len(loaded(labelled(labels)).classes) == classes


def test_a_line_that_may_have_its_label_at_either_end_needs_a_flag():
    lines = [f"{'spam' if at % 2 else 'ham'} gets prize number {at} {at % 3}" for at in range(30)]
    Path("a.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match="label_column 1 for the first word, or 2"):
        loaded("a.txt")
    assert loaded("a.txt", label_column="1").classes == ["ham", "spam"]
    assert loaded("a.txt", label_column="2").classes == ["0", "1", "2"]


def targets(dataset, **flags):
    settings = DataSettings(dataset=dataset, task="regression", **flags)
    return [row.label[0] for row in load_rows(settings, NUMBERS).rows]


def test_a_point_that_may_mark_thousands_needs_a_flag():
    file = labelled(["1.234", *range(500, 512)])
    with pytest.raises(InputError, match=r"line 2 .* --data\.decimal_mark"):
        targets(file)
    assert [targets(file, decimal_mark=mark)[0] for mark in ".,"] == [1.234, 1234]


def test_a_workbooks_own_numbers_are_not_in_doubt():
    frame = pd.DataFrame({"text": list("abcdefghijkl"), "label": [1.001, "2,5", *range(3, 13)]})
    frame.to_excel("a.xlsx")
    assert targets("a.xlsx")[:3] == [1.001, 2.5, 3]


@pytest.mark.parametrize("placeholder", [-100, -999, 9999, -1])
def test_a_number_that_may_stand_for_a_missing_one_needs_a_flag(placeholder):
    values = [at / 4 for at in range(20)]
    file = labelled([*values[:5], placeholder, placeholder, *values[5:]])
    with pytest.raises(InputError, match=f"--data.missing_value {placeholder} if"):
        targets(file)
    assert targets(file, missing_value=placeholder) == values
    assert len(targets(file, missing_value="none")) == 22


@pytest.mark.parametrize("values", [range(-100, 100, 10), [-1, 0, 1] * 2, range(80, 100)])
def test_a_usual_placeholder_close_to_the_other_numbers_is_a_value(values):
    assert targets(labelled([*values] * 2)) == [*values] * 2


def union(first, second):
    """Writes two files with these labels, and returns their names."""
    first_rows = [(f"a {at}", label) for at, label in enumerate(first)]
    second_rows = [(f"b {at}", label) for at, label in enumerate(second)]
    header = ["text", "label"]
    return [write_csv("0.csv", header, first_rows), write_csv("1.csv", header, second_rows)]


@pytest.mark.parametrize(
    ("first", "second", "numbers"),
    [
        ([0, 1], ["no", "yes"], [0, 1, 0, 1]),
        ([-1, 1], [0, 1], [0, 1, 0, 1]),
        (["not spam", "spam"], [1, 0], [0, 1, 1, 0]),
        (["a", "b"], ["B", "c"], [0, 1, 1, 2]),
        (["cat", "cat"], ["dog", "dog"], [0, 0, 1, 1]),
    ],
)
def test_a_unions_labels_are_matched(first, second, numbers):
    rows = loaded(union(first * 5, second * 5)).rows
    assert [row.label for row in rows[8:12]] == numbers


@pytest.mark.parametrize("second", [["spam", "ham"], [1, 2]])
def test_a_unions_unmatched_labels_are_refused_until_all_are_listed(second):
    with pytest.raises(InputError, match="unclear which are the same"):
        loaded(union([0, 1] * 5, second * 5))
    everything = list(dict.fromkeys([0, 1, *second]))
    assert len(loaded(union([0, 1] * 5, second * 5), classes=everything).classes) == len(everything)


def test_a_unions_decimal_marks_are_settled_file_by_file():
    found = targets(union(["1.001", "2.5", *range(5)], ["1.001", "2,5", *range(5)]))
    assert found[:2] == [1.001, 2.5]
    assert found[7:9] == [1001, 2.5]
