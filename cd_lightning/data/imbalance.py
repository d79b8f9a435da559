"""When labels count as imbalanced, which decides the default metric and class weights."""

from collections.abc import Iterable


def is_imbalanced(counts: Iterable[int]) -> bool:
    """Whether labels with these numbers of rows are imbalanced. Labels without rows are ignored.

    Two labels are imbalanced at 60:40 or beyond. Three or more are imbalanced if one has over
    twice its even share of the rows, or under half of it.
    """
    present = [count for count in counts if count]
    if len(present) < 2:
        return False
    if len(present) == 2:
        return 2 * max(present) >= 3 * min(present)
    even = sum(present) / len(present)
    return max(present) > 2 * even or min(present) < even / 2
