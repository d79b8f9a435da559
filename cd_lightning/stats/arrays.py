"""The kinds of arrays that the analysis works on. In them, an undefined number is NaN."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]


def ratio(top: Array | Integers, bottom: Array | Integers) -> Array:
    """`top / bottom`, and NaN where `bottom` is not positive."""
    undefined = np.full(np.broadcast(top, bottom).shape, np.nan)
    return np.asarray(np.divide(top, bottom, out=undefined, where=bottom > 0))


def as_list(values: Array) -> list[float | None]:
    """An array's numbers as a result stores them: with None where they are undefined."""
    return [each if np.isfinite(each) else None for each in values.tolist()]
