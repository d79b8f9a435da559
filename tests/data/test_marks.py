"""Finding a column's value in a row's text, to use it as the span."""

import pytest

from cd_lightning import InputError
from tests.run_folders import loaded
from tests.tables import write_csv


def rows_with(text, value, start="", **flags):
    rows = [(f"{text} {at}", value, start, at % 2) for at in range(10)]
    file = write_csv("a.csv", ["text", "value", "start", "label"], rows)
    return loaded(file, span="value", **flags)


def bracketed(found, row=0):
    """A row's text, with square brackets around its span."""
    mark = found.marks()[row]
    text = found.texts()[row][mark.field]
    return f"{text[: mark.start]}[{text[mark.start : mark.stop]}]{text[mark.stop :]}"


@pytest.mark.parametrize(
    ("expected", "value", "flags"),
    [
        ("[Tunis] is in Tunisia", "Tunis", {}),
        ("[Art] is smart", "art", {}),
        ("Art, or [art]", "art", {}),
        ("two [cat]s", "cat", {}),
        ("我喜欢[北京]的秋天", "北京", {}),
        ("I like [C++] a lot", "C++", {}),
        ("the [art] was fine", "art", {"template": "{text} Is that art?"}),
        ("[art] is art", "art", {"occurrence": "first"}),
        ("art is [art]", "art", {"occurrence": "last"}),
        ("[]no such word", "art", {}),
    ],
)
def test_a_value_is_found_by_its_spelling(expected, value, flags):
    text = expected.replace("[", "").replace("]", "")
    assert bracketed(rows_with(text, value, **flags)) == f"{expected} 0"


@pytest.mark.parametrize(
    ("text", "value", "start", "expected"),
    [
        ("art, art and art", "art", "5", "art, [art] and art"),
        ("  art, art", "art", "7.0", "art, [art]"),
        ("I carry what he carried", "carry", 16, "I carry what he [carried]"),
        ("only art", "art", "", "only [art]"),
        ("Nice place", "NULL", 0, "[]Nice place"),
    ],
)
def test_a_value_is_found_at_the_position_that_a_column_gives(text, value, start, expected):
    assert bracketed(rows_with(text, value, start, span_start_column="start")) == f"{expected} 0"


@pytest.mark.parametrize("start", [6, 99, -1, "five"])
def test_a_position_that_does_not_count_characters_is_refused(start):
    with pytest.raises(InputError, match=r"line 2 .* counts characters, from 0"):
        rows_with("art, art", "art", start, span_start_column="start")


@pytest.mark.parametrize(("text", "value"), [("art is art", "art"), ("北京，在北京的", "北京")])  # noqa: RUF001
def test_a_value_that_occurs_twice_is_refused(text, value):
    with pytest.raises(InputError, match=r"2 times in line 2 .*span_start_column.*occurrence"):
        rows_with(text, value)


def test_noise_moves_the_span_with_the_text():
    assert bracketed(rows_with("fine art", "art", noise=True)).endswith(" fine [art] 0")


@pytest.mark.parametrize(("span", "form"), [("city", "of [{}] is in"), ("country", "is in [{}].")])
def test_a_catalogue_dataset_finds_its_spans_without_a_flag(span, form):
    found = loaded("geography", span=span)
    values = found.row_log.table.texts(span)
    assert all(form.format(values[at]) in bracketed(found, at) for at in range(len(values)))


def counterfact(name="subject"):
    rows = [("Like Ann 0, {} speaks", f"Ann {at}", at % 2) for at in range(10)]
    return write_csv("a.csv", ["prompt", name, "label"], rows)


def test_a_subject_fills_the_braces_of_its_text_and_is_the_span_there():
    assert bracketed(loaded(counterfact(), span="subject")) == "Like Ann 0, [Ann 0] speaks"


def test_braces_without_a_subject_are_refused_until_a_flag_settles_them():
    with pytest.raises(InputError, match=r"--data\.subject_column"):
        loaded(counterfact("who"))
    assert loaded("a.csv", subject_column="who").rows[3].text == "Like Ann 0, Ann 3 speaks"
    assert loaded("a.csv", subject_column="none").rows[3].text == "Like Ann 0, {} speaks"
