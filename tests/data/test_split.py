import math
import random
from collections import Counter

import pytest

from cd_lightning.config.errors import InputError
from cd_lightning.data.examples import Example, fingerprint
from cd_lightning.data.split import sample, split


def rows_with(labels, groups=None):
    groups = groups or [None] * len(labels)
    return [
        Example(i, (f"text {i}",), *row) for i, row in enumerate(zip(labels, groups, strict=True))
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_split_by_row_has_the_asked_size_and_each_labels_share(seed):
    rng = random.Random(seed)
    rows = rows_with([int(rng.random() < 0.3) for _ in range(rng.randint(60, 400))])
    parts = split(rows, 0.2, seed)
    assert sorted(parts.train + parts.test, key=lambda row: row.id) == rows
    assert len(parts.test) == math.ceil(len(rows) / 5)
    share = sum(row.label for row in rows) / len(rows)
    assert abs(sum(row.label for row in parts.test) - share * len(parts.test)) < 1


@pytest.mark.parametrize("seed", range(20))
def test_no_group_and_no_text_straddles_the_split(seed):
    rng = random.Random(seed)
    rows = [
        Example(i, (str(rng.randrange(2000)),), rng.randrange(2), str(rng.randrange(150)))
        for i in range(300)
    ]
    parts = split(rows, 0.2, seed)
    assert not {row.group for row in parts.train} & {row.group for row in parts.test}
    assert not {row.text for row in parts.train} & {row.text for row in parts.test}
    assert abs(len(parts.test) - 60) <= 3


def test_groups_larger_than_the_quota_are_still_split():
    rows = rows_with([0, 1] * 50, [str(i // 25) for i in range(100)])
    assert len(split(rows, 0.2, 0).test) == 25


def test_the_seed_alone_decides_the_split():
    rows = rows_with([0, 1] * 10)
    # Published curves rest on this draw, so it must never change.
    assert [row.id for row in split(rows, 0.2, 0).test] == [1, 8, 18, 19]
    assert split(rows, 0.2, 1) != split(rows, 0.2, 0)


def test_a_sample_has_exactly_its_size_and_each_labels_share():
    rows = rows_with([0] * 300 + [1] * 100)
    assert Counter(row.label for row in sample(rows, 40, 0)) == {0: 30, 1: 10}
    assert sample(rows, 40, 0) != sample(rows, 40, 1)
    assert sample(rows, 1000, 0) == rows


@pytest.mark.parametrize("rows", [rows_with([0, 1, 1]), rows_with([0, 1] * 9, ["one"] * 18)])
def test_a_side_without_both_labels_is_refused(rows):
    with pytest.raises(InputError, match="without both labels"):
        split(rows, 0.2, 0)


def test_the_fingerprint_tells_splits_apart():
    rows = rows_with([0, 1, 0, 1])
    assert fingerprint(rows[:2], rows[2:]) != fingerprint(rows[:3], rows[3:])


def test_texts_with_the_same_tokens_and_groups_in_another_case_stay_together():
    rows = rows_with([0, 1] * 50, [f"{'City' if i % 2 else 'city'} {i // 2}" for i in range(100)])
    test = {row.id for row in split(rows, 0.2, 0, {i: i % 50 for i in range(100)}).test}
    for row in test:
        same_group = row + 1 if row % 2 == 0 else row - 1
        same_tokens = (row + 50) % 100
        assert {same_group, same_tokens} <= test


def test_a_label_that_training_never_sees_is_refused():
    rows = rows_with([0, 1] * 10 + [2] * 3, [*map(str, range(20)), *"ggg"])
    with pytest.raises(InputError, match="training set without one of the labels"):
        split(rows, 0.85, 0)
