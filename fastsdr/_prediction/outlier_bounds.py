"""Per-column bounds outside which a value of X is an outlier."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._typing import FloatArray, IntArray


class OutlierBounds(NamedTuple):
    """For each column: its median, and the bounds `low` and `high` outside which a value is an outlier."""

    low: FloatArray
    median: FloatArray
    high: FloatArray

    def find_outliers(self, X: FloatArray) -> NDArray[np.bool_]:
        """Return a mask of the values of `X` that are outside the bounds."""
        return (self.low > X) | (self.high < X)

    def count_outliers(self, X: FloatArray, row_counts: IntArray | None = None) -> IntArray:
        """Return the number of values below the bounds in each column of `X`, and of those above, as two rows.

        `row_counts` is the number of times that each row counts, by default 1.
        """
        counts = np.ones(len(X), np.int64) if row_counts is None else row_counts
        return np.array([counts @ (self.low > X), counts @ (self.high < X)])
