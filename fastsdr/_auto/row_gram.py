"""The inner products between the rows of a wide sample, from which its principal components are computed."""

from functools import cached_property

import numpy as np
lazy from scipy.linalg.lapack import dpstrf

from .._data import check_memory
from .._kernels.whitening import RANK_TOLERANCE
from .._typing import FloatArray, IntArray
from .sparse_columns import MAX_DENSITY, SampleMatrix, SparseColumns


def _count_nonmodal_values(X: SampleMatrix) -> IntArray:
    """Return the number of values in each column of `X` that differ from its mode, or over n / 2 if most do."""
    if isinstance(X, SparseColumns):
        counts = np.diff(X.stored.indptr).astype(np.int64)
        centered_indices = np.flatnonzero(X.offsets == 0)
        counts[centered_indices] = _count_nonmodal_values(X[:, centered_indices])
        return counts
    # A value that fills over half of a column occurs in two cyclically adjacent rows.
    has_repeat = (X[1:] == X[:-1]).any(axis=0) | (X[0] == X[-1])
    candidates = X.T[has_repeat]
    counts = np.full(X.shape[1], len(X))
    counts[has_repeat] = (candidates != np.sort(candidates)[:, len(X) // 2, None]).sum(axis=1)
    return counts


def _compute_column_scales(X: SampleMatrix) -> FloatArray:
    """Return the factor, at most 1, by which each standardized column of `X` enters the inner products.

    If a column differs from its mode in a fraction f < 1/2 of the rows, standardizing multiplies those differences
    by about 1 / sqrt(f), so that the rarest columns dominate each row. The factor leaves the square root of that
    multiplier (Pareto scaling). It depends on neither the unit nor the origin of the column.
    """
    fractions = np.minimum(_count_nonmodal_values(X) / len(X), 0.5)
    return (4 * fractions * (1 - fractions)) ** 0.25


class RowGram:
    """The Gram `matrix` of the rows of `X * scales`. Rounding adds `rounding_variance` to each column of `X`."""

    def __init__(self, X: SampleMatrix, rounding_variance: FloatArray) -> None:
        check_memory(3 * len(X) ** 2, f"'auto' on {len(X)} rows of {X.shape[1]} columns", "use fewer rows")
        self._X = X
        self.scales = _compute_column_scales(X)
        self.rounding_variance = float(rounding_variance @ self.scales**2)
        scaled = X if self.scales.min() == 1 else X * self.scales
        self.matrix = scaled.compute_row_gram() if isinstance(scaled, SparseColumns) else scaled @ scaled.T
        self._sparse_factor = None  # set if products with it are faster than those with `matrix`
        if isinstance(scaled, SparseColumns) and scaled.stored.nnz < MAX_DENSITY * self.matrix.size:
            self._sparse_factor = scaled

    def multiply(self, rows: FloatArray) -> FloatArray:
        """Return `rows @ matrix`."""
        factor = self._sparse_factor
        return rows @ self.matrix if factor is None else factor.multiply_by_row_gram(rows)

    @cached_property
    def rank(self) -> int:
        """The rank of `matrix`, from a pivoted Cholesky factorization."""
        tolerance = RANK_TOLERANCE * self.matrix.trace() + self.rounding_variance * len(self.matrix)
        return int(dpstrf(self.matrix.T, tolerance, lower=True)[2])

    def to_column_directions(self, row_coefficients: FloatArray) -> FloatArray:
        """Return the directions for which `X @ directions` equals `matrix @ row_coefficients`."""
        return (row_coefficients.T @ self._X * self.scales**2).T
