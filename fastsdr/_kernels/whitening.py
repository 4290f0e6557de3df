"""Whitening matrices, the shared criterion for a constant column, and the sign convention for directions."""

import numpy as np

from .._jit import empty, jitable, kernel
from .._typing import FloatArray, Matrix, Vector
from .linear_algebra import decompose_symmetric, invert_cholesky_factor

EPSILON = float(np.finfo(np.float64).eps)
RANK_TOLERANCE = 2e-13  # Eigenvalues below this fraction of the correlation matrix's largest count as 0.
# If the inverse correlation matrix has a smaller trace, the rank is taken to be full.
MAX_FULL_RANK_INVERSE_TRACE = 1e9
SIGN_TIE_TOLERANCE = 1e-8  # Magnitudes whose relative difference is smaller are tied.
MIN_TREND_Z_SCORE = 3.0  # A correlation with y determines a sign if it exceeds this many standard errors.


@jitable
def compute_rounding_error[Mean: (float, FloatArray)](mean: Mean) -> Mean:
    """Return the rounding error of values near `mean`. A column whose standard deviation is no larger is constant."""
    return 2 * EPSILON * abs(mean)


@kernel
def compute_principal_axes(matrix: Matrix, rounding_variance: Vector) -> tuple[FloatArray, FloatArray]:
    """Return the eigenvalues of `matrix` that exceed rounding error, largest first, and their eigenvectors as columns.

    `rounding_variance[j]` is the variance that rounding the values of column j adds to that column.
    """
    p = len(rounding_variance)
    values, vectors = decompose_symmetric(matrix, True)
    kept_indices = empty(p, np.int64)
    rank = 0
    for k in range(p):
        threshold = RANK_TOLERANCE * values[0]
        for j in range(p):
            threshold += vectors[j, k] * vectors[j, k] * rounding_variance[j]
        if values[k] > threshold:
            kept_indices[rank] = k
            rank += 1
    variances = empty(rank)
    axes = empty((p, rank))
    for j in range(p):
        for k in range(rank):
            variances[k] = values[kept_indices[k]]
            axes[j, k] = vectors[j, kept_indices[k]]
    return variances, axes


@kernel
def compute_whitening_matrix(
    covariance: Matrix, column_scales: Vector, rounding_variance: Vector, shrinkage: float
) -> FloatArray:
    """Return a p x rank matrix W for which `W.T @ covariance @ W = I` if `shrinkage` is 0.

    Each column is first multiplied by its entry of `column_scales`. In those units, `rounding_variance` is as in
    `compute_principal_axes`, the covariance is shrunk toward the identity by `shrinkage`, and directions have minimum
    norm. With shrinkage, the columns of W are scaled principal components.
    """
    p = len(column_scales)
    scaled = empty((p, p))
    inverse_factor = empty((p, p))
    for i in range(p):
        for j in range(p):
            scaled[i, j] = inverse_factor[i, j] = covariance[i, j] * column_scales[i] * column_scales[j]

    if shrinkage == 0 and invert_cholesky_factor(inverse_factor):
        singularity_score = 0.0
        for i in range(p):
            for j in range(p):
                singularity_score += (
                    inverse_factor[i, j]
                    * inverse_factor[i, j]
                    * (1 / MAX_FULL_RANK_INVERSE_TRACE + rounding_variance[i])
                )
                inverse_factor[i, j] *= column_scales[i]
        if singularity_score < 1:
            return inverse_factor

    variances, axes = compute_principal_axes(scaled, rounding_variance)
    for j in range(p):
        for k in range(len(variances)):
            axes[j, k] *= column_scales[j] / np.sqrt((1 - shrinkage) * variances[k] + shrinkage)
    return axes


@kernel
def compute_unscaled_whitening_matrix(covariance: Matrix, min_variance: float) -> FloatArray:
    """Return the whitening matrix of a `covariance` whose columns share one unit.

    A variance below `min_variance` is treated as rounding error.
    """
    column_scales = empty(len(covariance))
    rounding_variance = empty(len(covariance))
    for j in range(len(covariance)):
        column_scales[j] = 1.0
        rounding_variance[j] = min_variance
    return compute_whitening_matrix(covariance, column_scales, rounding_variance, 0.0)


@kernel
def choose_signs(directions: Matrix, sd: Vector, trend_z_scores: Vector) -> FloatArray:
    """Return the sign by which to multiply each column of `directions`.

    `trend_z_scores[c]` is the correlation of reduced predictor c with y, times sqrt(effective n). If its magnitude
    exceeds `MIN_TREND_Z_SCORE`, the sign makes it positive. Otherwise the sign makes the largest entry times `sd`, in
    magnitude, positive; among tied entries, the first.
    """
    p, k = directions.shape
    signs = empty(k)
    for c in range(k):
        if abs(trend_z_scores[c]) > MIN_TREND_Z_SCORE * (1 + SIGN_TIE_TOLERANCE):
            signs[c] = -1.0 if trend_z_scores[c] < 0 else 1.0
            continue
        max_magnitude = 0.0
        pivot = 0
        for j in range(p):
            if abs(directions[j, c] * sd[j]) > max_magnitude:
                max_magnitude = abs(directions[j, c] * sd[j])
        while abs(directions[pivot, c] * sd[pivot]) < max_magnitude * (1 - SIGN_TIE_TOLERANCE):
            pivot += 1
        signs[c] = -1.0 if directions[pivot, c] < 0 else 1.0
    return signs
