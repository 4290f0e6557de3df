"""Whiten many columns by a Cholesky factor even if some are exactly collinear, as the indicators of a factor are.

That takes a fifth of the time of an eigendecomposition, and slice covariances can be whitened by a triangular solve.
"""

import numpy as np
from scipy.linalg import lapack

from .._kernels.whitening import MAX_FULL_RANK_INVERSE_TRACE, RANK_TOLERANCE
from .._typing import FloatArray, IntArray

MIN_PIVOT = 1e-11  # A column with a smaller fraction of unexplained variance is a candidate for being collinear.
MAX_WHITENING_ERROR = 1e-10  # The maximum change in the covariance of z from removing the null space.


def compute_cholesky_factor(matrix: FloatArray) -> FloatArray | None:
    """Return the upper triangular R with `R.T @ R = matrix`, or None if `matrix` is not positive definite."""
    lower_factor, info = lapack.dpotrf(matrix.T, lower=True)  # LAPACK reads the transpose without a copy.
    return None if info else lower_factor.T


def _factor_independent_columns(correlation: FloatArray) -> tuple[IntArray, FloatArray | None]:
    """Return the indices of a maximal set of independent columns of `correlation`, and their Cholesky factor."""
    factor = compute_cholesky_factor(correlation)
    if factor is not None and factor.diagonal().min() ** 2 > MIN_PIVOT:
        return np.arange(len(correlation)), factor
    _, pivots, rank, _ = lapack.dpstrf(correlation.T, tol=MIN_PIVOT, lower=True)
    columns = np.sort(pivots[:rank]).astype(np.int64) - 1
    return columns, compute_cholesky_factor(correlation.take(columns, 0).take(columns, 1)) if rank else None


def compute_pivoted_whitening(
    covariance: FloatArray, inverse_sd: FloatArray, rounding_variance: FloatArray
) -> tuple[FloatArray, IntArray] | None:
    """Return a whitening matrix of `covariance`, and the independent columns whose Cholesky whitening gives the same z.

    The arguments, the rank and the minimum norm of the directions are those of `compute_whitening_matrix` without
    shrinkage. Return None if columns are nearly but not exactly collinear, so that eigenvalues must decide the rank.
    """
    correlation = covariance * inverse_sd
    correlation *= inverse_sd[:, None]
    columns, factor = _factor_independent_columns(correlation)
    if factor is None:
        return None
    matrix = inverse_factor = lapack.dtrtri(factor.T, lower=True, overwrite_c=True)[0].T
    squared_norms = np.einsum("ij,ij->i", inverse_factor, inverse_factor)
    if not squared_norms @ (1 / MAX_FULL_RANK_INVERSE_TRACE + rounding_variance[columns]) < 1:
        return None
    p, rank = len(correlation), len(columns)
    if rank < p:
        matrix = np.zeros((p, rank))
        matrix[columns] = inverse_factor
        collinear_columns = np.setdiff1d(np.flatnonzero(inverse_sd), columns)
        null_vectors = -matrix @ (matrix.T @ correlation[:, collinear_columns])
        null_vectors[collinear_columns, np.arange(len(collinear_columns))] = 1
        null_basis = np.linalg.qr(null_vectors).Q * (inverse_sd > 0)[:, None]  # Constant columns stay exactly 0.
        null_variance = abs(np.einsum("ij,ij->j", null_basis, correlation @ null_basis)).sum()
        null_components = null_basis.T @ matrix
        if null_variance > RANK_TOLERANCE or null_variance * (null_components**2).sum() > MAX_WHITENING_ERROR:
            return None
        matrix -= null_basis @ null_components
    matrix *= inverse_sd[:, None]
    return np.ascontiguousarray(matrix), columns
