"""A buffer for small batches, so that a one-row update costs little more than a copy."""

from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._data import Dataset, Table
from .._data.concatenation import concatenate_responses
from .._data.dataset import normalize_weights
from .._kernels.rows import is_all_finite

MAX_VALUE_COUNT = 2**18  # maximum rows * columns of a buffer
MAX_ROW_COUNT = 16384  # maximum number of rows of a buffer
MIN_BATCHES_PER_BUFFER = 8  # a batch is buffered only if the buffer can hold this many batches of its size
# Tiny batches fill only this many rows, because every fit between two updates processes all buffered rows.
MIN_FLUSH_ROW_COUNT = 2048


def get_buffer_capacity(p: int, has_fixed_slices: bool) -> int:
    """Return the number of rows of a buffer with `p` columns.

    Adaptive bins depend on which rows are added together. Without `has_fixed_slices` the buffer is therefore small, so
    that a stream of larger batches gives the same result if it resumes from a checkpoint.
    """
    return min(MAX_ROW_COUNT if has_fixed_slices else MIN_FLUSH_ROW_COUNT, MAX_VALUE_COUNT // p)


class RowBuffer:
    """Preallocated storage for up to `capacity` rows of `p` columns, with their responses and weights."""

    def __init__(self, p: int, capacity: int) -> None:
        self.capacity = capacity
        self._max_batch_size = self.capacity // MIN_BATCHES_PER_BUFFER
        self._tiny_batch_limit = min(self.capacity, MIN_FLUSH_ROW_COUNT)
        self.row_count = 0
        self._X = np.empty((self.capacity, p))
        self._weights = np.ones(self.capacity)
        self._y: list[NDArray[Any]] = []

    @property
    def weighted_row_count(self) -> int:
        """The number of buffered rows with a positive weight."""
        return int(np.count_nonzero(self._weights[: self.row_count]))

    def has_room(self, row_count: int) -> bool:
        """Return whether a batch of `row_count` rows can be appended before the buffer is flushed."""
        limit = max(MIN_FLUSH_ROW_COUNT, MIN_BATCHES_PER_BUFFER * row_count)
        return self.row_count + row_count <= min(limit, self.capacity)

    def append(self, data: Dataset) -> None:
        """Check that `data.X` is finite, and copy the rows of `data` into the buffer, which must have room for them."""
        rows = slice(self.row_count, self.row_count + data.X.n)
        with np.errstate(over="ignore"):
            self._X[rows] = data.X.take(slice(None))
        if not is_all_finite(self._X[rows].ravel()):
            data.X.check_finite()
        self._weights[rows] = data.get_full_weights() * data.weight_scale
        self._y.append(data.y[0].to_original().copy())
        self.row_count = rows.stop

    def try_append_floats(self, X: object, y: object) -> bool:
        """Append `X` and `y` if they are finite float64 arrays of a small batch that fits; otherwise return False."""
        if type(X) is not np.ndarray or type(y) is not np.ndarray or X.dtype != float or y.dtype != float:
            return False
        start, stop = self.row_count, self.row_count + y.size
        if stop > self._tiny_batch_limit and not self.has_room(y.size):
            return False
        if y.ndim != 1 or y.size > self._max_batch_size or (rows := self._X[start:stop]).shape != X.shape:
            return False
        rows[...], y = X, y.copy()
        if not (is_all_finite(rows.ravel()) and (isfinite(y.item()) if y.size == 1 else is_all_finite(y))):
            return False
        self._y.append(y)
        self.row_count = stop
        return True

    def to_dataset(self, is_categorical: bool) -> Dataset:
        """Return the buffered rows as a dataset whose X is a view of the buffer."""
        weights, weight_scale = normalize_weights(self._weights[: self.row_count], self.row_count)
        return Dataset(
            Table([self._X[: self.row_count]]),
            (concatenate_responses(self._y, is_categorical),),
            weights,
            weight_scale,
            1,
        )

    def clear(self) -> None:
        """Remove all rows, and keep the storage."""
        self._weights[: self.row_count] = 1.0
        self._y = []
        self.row_count = 0
