"""Centered columns that are stored by their nonzero entries, for text features and factors with many levels."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csc_array, csr_array, hstack

from .._data import Dataset, Table, check_memory
from .._data.column_blocks import CONVERSION_CHUNK_SIZE, SparseBlock, iterate_column_chunks
from .._decomposition.whitening import standardize_in_place
from .._kernels.linear_algebra import mirror_upper_triangle
from .._parallel import raise_if_cancelled
from .._typing import FloatArray, IntArray

# Dense products are faster with fewer columns, or with a larger fraction of nonzero entries.
MIN_COLUMN_COUNT = 256
MAX_DENSITY = 0.1

type SampleMatrix = FloatArray | SparseColumns


class SparseColumns:
    """The matrix `stored - offsets`, with one offset per column. It supports the array operations of the search.

    Selecting rows, or a slice of the columns, gives `SparseColumns`. Selecting columns by index gives an array.
    """

    __array_ufunc__ = None  # `array @ self` calls `__rmatmul__`, and no ufunc makes a dense copy

    def __init__(self, stored: csc_array, offsets: FloatArray) -> None:
        self.stored = stored
        self.offsets = offsets
        self.shape: tuple[int, int] = stored.shape
        self.size = self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> FloatArray:
        """Return a dense copy, or raise ValueError if it exceeds the memory limit."""
        check_memory(2 * self.size, "a dense copy of X", "use fewer columns")
        values: FloatArray = self.stored.toarray(order="C")
        values -= self.offsets
        return values

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple):
            return SparseColumns(self.stored[key], self.offsets)
        rows, columns = key
        assert rows == slice(None)
        if isinstance(columns, slice):
            return self.take_columns(columns)
        if np.ndim(columns):
            return np.asarray(self.take_columns(columns))
        entries = slice(*self.stored.indptr[columns : columns + 2])
        return np.bincount(self.stored.indices[entries], self.stored.data[entries], len(self)) - self.offsets[columns]

    def __matmul__(self, matrix: FloatArray) -> FloatArray:
        product: FloatArray = self.stored @ matrix
        product -= self.offsets @ matrix
        return product

    def __rmatmul__(self, matrix: NDArray[np.floating[Any]]) -> FloatArray:
        product: FloatArray = self.stored.T @ matrix.T
        product -= np.multiply.outer(self.offsets, matrix.sum(axis=-1, dtype=np.float64))
        return product.T

    def __mul__(self, other: NDArray[Any] | Self) -> SparseColumns:
        """Return the elementwise product with one factor per column, or with this matrix itself."""
        data = self.stored.data
        if isinstance(other, SparseColumns):
            assert other is self
            return self._replace_values(
                data * (data - 2 * repeat_by_entry(self.stored, self.offsets)), -(self.offsets**2)
            )
        return self._replace_values(data * repeat_by_entry(self.stored, other), self.offsets * other)

    def _replace_values(self, data: FloatArray, offsets: FloatArray) -> SparseColumns:
        """Return the matrix that has `data` at the same entries, and `offsets`."""
        return SparseColumns(csc_array((data, self.stored.indices, self.stored.indptr), self.shape), offsets)

    def take_columns(self, columns: IntArray | slice) -> SparseColumns:
        """Return `columns` without making them dense."""
        return SparseColumns(self.stored[:, columns], self.offsets[columns])

    def any(self, axis: int) -> NDArray[np.bool_]:
        """Return which of these standardized columns are not all 0. `axis` must be 0."""
        assert axis == 0
        return sum_by_column(self.stored, abs(self.stored.data)) > 0

    def compute_gram(self, weights: FloatArray) -> FloatArray:
        """Return the dense matrix `self.T * weights @ self`."""
        weighted = self._replace_values(self.stored.data * weights[self.stored.indices], self.offsets).stored
        corrections = np.outer(weights @ self.stored - weights.sum() / 2 * self.offsets, self.offsets)
        return np.asarray((weighted.T @ self.stored).toarray() - corrections - corrections.T)

    @cached_property
    def _corrections(self) -> FloatArray:
        """The vector c for which element (i, j) of `self @ self.T` is that of `stored @ stored.T` - c[i] - c[j]."""
        return np.asarray(self.stored @ self.offsets - self.offsets @ self.offsets / 2)

    def multiply_by_row_gram(self, rows: FloatArray) -> FloatArray:
        """Return `rows @ self @ self.T`."""
        product: FloatArray = (self.stored @ (self.stored.T @ rows.T)).T
        return product - (rows @ self._corrections)[:, None] - np.outer(rows.sum(axis=1), self._corrections)

    def compute_row_gram(self) -> FloatArray:
        """Return the dense matrix `self @ self.T`."""
        rows = self.stored.tocsr()
        gram = np.empty((len(self), len(self)))
        chunk_size = CONVERSION_CHUNK_SIZE // 2 // len(self) + 1
        for start in range(0, len(self), chunk_size):
            raise_if_cancelled()
            chunk = slice(start, start + chunk_size)
            corrections = self._corrections[chunk, None] + self._corrections[start:]
            gram[chunk, start:] = (rows[start:] @ rows[chunk].T).toarray().T - corrections
        mirror_upper_triangle(gram)
        return gram


def repeat_by_entry(matrix: csc_array, values: NDArray[Any]) -> NDArray[Any]:
    """Return, for each stored entry of `matrix`, the element of `values` for its column."""
    return np.repeat(values, np.diff(matrix.indptr))


def sum_by_column(matrix: csc_array, values: FloatArray) -> FloatArray:
    """Return the sums by column of `values`, which has one element per stored entry of `matrix`."""
    return np.bincount(repeat_by_entry(matrix, np.arange(matrix.shape[1])), values, matrix.shape[1]).astype(np.float64)


def compute_magnitude_range(matrix: csc_array) -> tuple[FloatArray, FloatArray]:
    """Return the smallest and the largest magnitude of the stored entries in each column; 0 if it has none."""
    has_entries = np.diff(matrix.indptr) > 0
    low, high = np.zeros((2, matrix.shape[1]))
    low[has_entries] = np.minimum.reduceat(abs(matrix.data), matrix.indptr[:-1][has_entries])
    high[has_entries] = np.maximum.reduceat(abs(matrix.data), matrix.indptr[:-1][has_entries])
    return low, high


def replace_columns(matrix: csc_array, column_indices: IntArray, columns: csc_array) -> csc_array:
    """Return a copy of `matrix` with `columns` at `column_indices`."""
    order = np.arange(matrix.shape[1])
    order[column_indices] = len(order) + np.arange(len(column_indices))
    return hstack([matrix, columns], format="csc")[:, order]


def _compress_if_sparse(X: Table) -> csr_array | None:
    """Return a float64 copy of the nonzero entries of `X`, in any container; None if it has too many of them."""
    remaining_count = MAX_DENSITY * X.n * X.p
    for block in X.blocks:  # Count first, because a conversion takes far longer.
        if type(block) is SparseBlock:
            remaining_count -= block.count_nonzero()
        else:
            for chunk in iterate_column_chunks(block):
                if (remaining_count := remaining_count - np.count_nonzero(chunk)) < 0:
                    break
        if remaining_count < 0:
            return None
    pieces = [
        csc_array(chunk, dtype=np.float64)
        for block in X.blocks
        for chunk in ([block.to_csr()] if type(block) is SparseBlock else iterate_column_chunks(block))
    ]
    matrix = hstack(pieces, format="csc").tocsr()
    matrix.eliminate_zeros()
    return matrix


def compute_ranges(X: SampleMatrix) -> FloatArray:
    """Return the maximum minus the minimum of each column of `X`."""
    if isinstance(X, SparseColumns):
        return np.asarray(X.stored.max(axis=0).toarray() - X.stored.min(axis=0).toarray())
    return np.ptp(X, axis=0)


def take_sparse_rows(data: Dataset) -> Dataset | None:
    """Return `data.expand_rows()` with X as one sparse block; None if X has splines or is faster when dense."""
    if not MIN_COLUMN_COUNT <= data.X.p == data.X.schema.basis_start or (matrix := _compress_if_sparse(data.X)) is None:
        return None
    data.X.check_finite()
    expanded = data._replace(X=Table([np.arange(data.X.n, dtype=np.float64)[:, None]])).expand_rows()
    row_indices = expanded.X.take(slice(None))[:, 0].astype(np.int64)
    return expanded._replace(X=data.X.replace_blocks([SparseBlock.from_scipy(matrix[row_indices])]))


def standardize_sparse(X: csc_array, normalized_weights: FloatArray) -> tuple[SparseColumns, FloatArray, FloatArray]:
    """Return `X` with weighted mean 0 and variance 1 in each column, and its means and standard deviations.

    A column that is mostly nonzero is stored centered, because subtracting its offset could cancel many digits.
    """
    entry_weights = normalized_weights[X.indices]
    nonzero_weights = sum_by_column(X, entry_weights)
    magnitude = compute_magnitude_range(X)[1]
    data = X.data / repeat_by_entry(X, magnitude)
    mean = sum_by_column(X, entry_weights * data)
    squares = entry_weights * (data - repeat_by_entry(X, mean)) ** 2
    sd = np.sqrt(sum_by_column(X, squares) + (1 - nonzero_weights).clip(0) * mean**2)
    scales = np.divide(1, sd, np.zeros_like(sd), where=sd > 0)
    stored = csc_array((data * repeat_by_entry(X, scales), X.indices, X.indptr), X.shape)
    offsets, mean, sd = mean * scales, mean * magnitude, sd * magnitude

    dense_indices = np.flatnonzero((2 * nonzero_weights > 1) | (2 * np.diff(X.indptr) >= X.shape[0]))
    dense = X[:, dense_indices].toarray()
    mean[dense_indices], sd[dense_indices] = standardize_in_place(dense, normalized_weights)
    offsets[dense_indices] = 0
    return SparseColumns(replace_columns(stored, dense_indices, csc_array(dense)), offsets), mean, sd
