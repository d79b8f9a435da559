import pytest

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.loading import load_rows
from cd_lightning.data.sources import TrainedDataset
from tests.run_folders import loaded
from tests.tables import labelled


def numbered(spellings, **flags):
    """The classes, and each spelling's number, or None where its rows are left out."""
    found = loaded(labelled(spellings * 6), **flags)
    by_id = {row.id: row.label for row in found.rows}
    return found.classes, [by_id.get(row) for row in range(len(spellings))]


@pytest.mark.parametrize(
    ("spellings", "classes", "numbers"),
    [
        (["1.0", "0", "1", "0,0"], ["0", "1"], [1, 0, 1, 0]),
        (["TRUE", "false", "True "], ["false", "TRUE"], [1, 0, 1]),
        (["Positive", "negative", "Positive", "POSITIVE"], ["negative", "Positive"], [1, 0, 1, 1]),
        (["ja", "nein"], ["nein", "ja"], [1, 0]),
        (["hate", "not hate"], ["not hate", "hate"], [1, 0]),
        (["+", "-"], ["-", "+"], [1, 0]),
        (["+", "-", "0"], ["0", "+", "-"], [1, 2, 0]),
        (["1", "-1"], ["-1", "1"], [1, 0]),
        (["dog", "cat"], ["cat", "dog"], [1, 0]),
        (["10", "9", "-2"], ["-2", "9", "10"], [2, 1, 0]),
        (["+1", "0", "-1"], ["-1", "0", "1"], [2, 1, 0]),
        (["-2", "-1", "0", "1"], ["-2", "-1", "0", "1"], [0, 1, 2, 3]),
        (["2", "1", "0", "-100"], ["0", "1", "2"], [2, 1, 0, None]),
        (["cat", "dog", "-1"], ["cat", "dog"], [0, 1, None]),
        (["t", "f", "n"], ["f", "n", "t"], [2, 0, 1]),
        (["yes", "no", "maybe"], ["maybe", "no", "yes"], [2, 1, 0]),
        (["none", "mild", "severe"], ["mild", "none", "severe"], [1, 0, 2]),
        (["1", "NA", "0", "None", "nan", "?"], ["0", "1"], [1, None, 0, None, None, None]),
    ],
)
def test_labels_are_numbered_as_their_author_means_them(spellings, classes, numbers):
    assert numbered(spellings) == (classes, numbers)


@pytest.mark.parametrize(
    ("spellings", "flags", "classes", "numbers"),
    [
        (["dog", "cat"], {"positive_label": "Cat"}, ["dog", "cat"], [0, 1]),
        (["1", "0"], {"positive_label": 0}, ["1", "0"], [0, 1]),
        (["yes", "no"], {"positive_label": False}, ["yes", "no"], [0, 1]),  # As YAML reads "no".
        (["yes", "no", "maybe"], {"classes": [True, False]}, ["no", "yes"], [1, 0, None]),
        (["-1", "0", "1"], {"classes": [0, 1]}, ["0", "1"], [None, 0, 1]),
        (["-1", "0", "1"], {"classes": [-1, 0, 1]}, ["-1", "0", "1"], [0, 1, 2]),
        (["1.000e+00", "0.000e+00", "-1.000e+00"], {"classes": [0, 1]}, ["0", "1"], [1, 0, None]),
        (["1", "0", "−1"], {"classes": [-1, 0, 1]}, ["-1", "0", "1"], [2, 1, 0]),
        (["1", "TRUE", "yes", "y", "0"], {"classes": [0, 1]}, ["0", "1"], [1, 1, 1, 1, 0]),
        (["1", "Positive", "0", "Negative"], {"classes": [0, 1]}, ["0", "1"], [1, 1, 0, 0]),
        (["EU", "NA", "AS"], {"classes": ["NA", "EU", "AS"]}, ["NA", "EU", "AS"], [1, 0, 2]),
        (["EU", "NA", "AS"], {"classes": ["EU", "AS"]}, ["EU", "AS"], [0, None, 1]),
        (["A", "a"], {"classes": ["a", "A"]}, ["a", "A"], [1, 0]),
        (["1", "yes", "0"], {"classes": ["0", "1", "yes"]}, ["0", "1", "yes"], [1, 2, 0]),
        (["1", "yes", "0"], {"classes": ["1", "yes"]}, ["1", "yes"], [0, 1, None]),
    ],
)
def test_the_user_can_settle_the_labels(spellings, flags, classes, numbers):
    assert numbered(spellings, **flags) == (classes, numbers)


def test_marks_that_were_read_as_no_label_are_named():
    (note,) = loaded(labelled(["!", ".", "?", ""] * 6)).row_log.notes
    assert note == "Read as no label, unless --data.classes lists it: ?"


def test_a_rare_label_gets_a_warning():
    notices = loaded(labelled([0, 1] * 9 + [7, 7])).row_log.notices
    assert [notice.code for notice in notices] == ["rare_label"]


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        (["yes", "Yes"] * 9, {}, 'only the label "Yes".* --data.label_column'),
        ([""] * 20, {}, "has no labels"),
        ([0, 1] * 4, {}, "8 usable rows, which is too few"),
        ([f"I think {i}" for i in range(40)], {}, "free text.* --data.label_column"),
        ([i / 20 for i in range(20)] * 9, {}, "quantities.* --data.task regression"),
        (["1", "0", "-1.0"] * 6, {}, "has -1.* --data.classes"),
        (["good", "bad"] * 9 + ["godo"], {}, 'Only line 20 .* "godo".* --data.classes'),
        (["EU", "NA", "AS"] * 6, {}, '"NA", which may be a label.* --data.classes'),
        (["positive", "negative", "0"] * 6, {}, "two labels or 3.* --data.classes"),
        (["a", "b"] * 50 + ["c"] * 2, {"limit": 10}, 'label "c" is left.* --data.limit'),
        (["a", "b"] * 6, {"positive_label": "c"}, "Pass one of: a, b"),
        (["a", "b", "c"] * 6, {"positive_label": "c"}, "for two labels"),
        (["a", "b"] * 6, {"classes": ["a", "c"]}, "no label c"),
    ],
)
def test_labels_that_cannot_be_probed_are_refused(labels, flags, message):
    with pytest.raises(InputError, match=message):
        loaded(labelled(labels), **flags)


def transferred(spellings, classes):
    """The rows' labels when they are read for probes that were trained on `classes`."""
    settings = DataSettings(dataset=labelled(spellings))
    found = load_rows(settings, hints=TrainedDataset(classes, None, (), None))
    return [row.label for row in found.rows]


@pytest.mark.parametrize(
    ("spellings", "classes", "numbers"),
    [
        (["1", "0"], ["false", "true"], [1, 0]),
        (["1", "0"], ["true", "false"], [0, 1]),
        (["Yes", "No"], ["false", "true"], [1, 0]),
        (["1", "0"], ["not spam", "spam"], [1, 0]),
        (["spam", "not spam"], ["0", "1"], [1, 0]),
        (["pos", "neg"], ["0", "1"], [1, 0]),
        (["1"], ["false", "true"], [1]),
        (["C", "a"], ["a", "b", "c"], [2, 0]),
    ],
)
def test_another_datasets_labels_are_numbered_as_the_runs(spellings, classes, numbers):
    assert transferred(spellings, classes) == numbers


@pytest.mark.parametrize(
    ("spellings", "classes"),
    [
        (["0", "1"], ["cat", "dog"]),
        (["cat", "dog"], ["0", "1"]),
        (["negative", "positive"], ["false", "true"]),
        (["2", "0", "1"], ["false", "true"]),
        (["1", "2"], ["0", "1"]),
        (["0", "1"], ["1", "2"]),
        (["0", "1"], ["negative", "neutral", "positive"]),
    ],
)
def test_another_set_of_labels_is_refused(spellings, classes):
    with pytest.raises(InputError, match="but the probes know"):
        transferred(spellings, classes)
