import pytest

from cd_lightning import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.label_kinds import NUMBERS
from cd_lightning.data.loading import load_rows
from tests.run_folders import loaded
from tests.tables import labelled


def read(cells):
    settings = DataSettings(dataset=labelled([*cells] * 10), task="regression")
    found = load_rows(settings, NUMBERS)
    numbers = {row.id: row.label[0] for row in found.rows}
    return [numbers.get(at) for at in range(len(cells))], found.row_log.all_notices()


@pytest.mark.parametrize(
    ("cells", "numbers", "codes"),
    [
        (["1.5", "-2", ".25", "1E-3", " +7. "], [1.5, -2, 0.25, 0.001, 7], []),
        (["1,5", "−2", "1.234,75", "1.000"], [1.5, -2, 1234.75, 1000], []),
        (["1,234.5", "1,234", "2,000,000"], [1234.5, 1234, 2e6], []),
        (["1 234", "1\u202f000", "1'000", "(5)", "5-"], [1234, 1000, 1000, -5, -5], []),
        (["$1,200.50", "-$3"], [1200.5, -3], []),
        (["12%", "7.5 %"], [12, 7.5], []),
        (["1.234", "2.500"], [1.234, 2.5], []),
        (["1", "2", "3", "n/a", "", "inf", "about 4"], [1, 2, 3, *[None] * 4], ["rows_left_out"]),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, numbers, codes):
    found, notices = read(cells)
    assert found == numbers
    assert [each.code for each in notices] == codes


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["7", "1,234"], '"1,234" in line 3 .* thousands or decimals'),
        (["1.5", "2,5"], '"2,5" in line 3 .* line 2 has a decimal point'),
        (["3", "cat", "dog"], '"cat" in line 3 .* no numbers'),
        (["3", "3.0"], "the same number in every row"),
        (["3", "1e99"], "line 3 .* past the limit"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(cells, message):
    with pytest.raises(InputError, match=message):
        read(cells)


def test_many_numbers_as_classes_point_to_regression():
    with pytest.raises(InputError, match=r"--data\.task regression"):
        loaded(labelled(list(range(20, 50)) * 6))
    with pytest.raises(InputError, match=r"--data\.task regression"):
        loaded(labelled([n / 7 for n in range(50)]))


@pytest.mark.parametrize(
    ("numbers", "total"),
    [
        ([*range(1, 21), 210], 20),
        ([-210.1, *range(-20, 0)], 0),
        ([*range(1, 21), 200], None),
        ([*range(-10, 11), 0], None),
        ([*range(1, 10), 45], None),
    ],
)
def test_a_row_of_totals_is_left_out_and_named(numbers, total):
    settings = DataSettings(dataset=labelled([str(each) for each in numbers]), task="regression")
    found = load_rows(settings, NUMBERS)
    assert [row.id for row in found.rows] == [at for at in range(len(numbers)) if at != total]
    messages = " ".join(each.message for each in found.row_log.all_notices())
    assert ("total of the other rows" in messages) == (total is not None)
