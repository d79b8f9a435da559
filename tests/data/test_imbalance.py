import pytest

from cd_lightning.data.imbalance import is_imbalanced


@pytest.mark.parametrize(
    "counts", [[60, 40], [5, 95], [70, 15, 15], [42, 42, 16], [0, 30, 70], [24, *[10] * 11]]
)
def test_counts_far_from_even_shares_are_imbalanced(counts):
    assert is_imbalanced(counts)


@pytest.mark.parametrize(
    "counts", [[59, 41], [40, 35, 25], [50, 50, 0], [7], [], [38, 61, *[50] * 10], [4, 1, 1, 2]]
)
def test_counts_near_even_shares_or_of_one_label_are_not_imbalanced(counts):
    assert not is_imbalanced(counts)
