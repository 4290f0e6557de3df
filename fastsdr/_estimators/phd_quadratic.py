"""Quadratic pHd (Li 1992): the eigenvectors of the symmetric A in the least-squares fit y = a + b'z + z'Az."""

import numpy as np

from .._decomposition.hessian import Hessian, HessianEstimator, HessianSums, Regression
from .._inference.permutation import PermutedStatistic, PermutedStatisticProvider
from .._inference.quadratic_permutation import make_quadratic_statistic
from .._jit import empty, internal_kernel, jitable, kernel, zeros
from .._kernels.linear_algebra import copy_submatrix, matmul, transpose_matrix
from .._kernels.products import compute_weighted_products
from .._kernels.rows import RowRangeView
from .._kernels.whitening import compute_unscaled_whitening_matrix
from .._typing import FloatArray, Matrix, Vector
from .method import NamedMethod

MAX_RANK = 50  # the largest rank of X; the cost per row grows as rank^4
MIN_ROWS_PER_TERM = 2  # minimum number of rows per term of the quadratic
RELATIVE_ROUNDING_VARIANCE = 1e-10  # the largest fraction of a variance that is treated as rounding error


@jitable
def count_terms(rank: int) -> int:
    """Return the number of terms of a full quadratic in `rank` variables, including the intercept."""
    return (rank + 1) * (rank + 2) // 2


@kernel
def get_max_rank(n: int) -> int:
    """Return the largest rank, at most `MAX_RANK`, for which `n` rows give `MIN_ROWS_PER_TERM` rows per term."""
    rank = 0
    while rank < MAX_RANK and MIN_ROWS_PER_TERM * count_terms(rank + 1) <= n:
        rank += 1
    return rank


@kernel
def accumulate_sums(XY: RowRangeView, weights: Vector, regression: Regression) -> HessianSums:
    """Return the weighted Gram matrix of 1, z, the products z_i z_j and e over the rows of `XY`.

    The quadratic fit includes the linear terms, so regressing e gives the same A as regressing y.
    """
    p, rank = regression.whitening.matrix.shape
    matrix, offsets = zeros((p + 1, rank + 1)), zeros(rank + 1)
    for j in range(p + 1):
        matrix[j, rank] = regression.residual_coefficients[j]
        if j < p:
            for k in range(rank):
                matrix[j, k] = regression.whitening.matrix[j, k]
        for k in range(rank + 1):
            offsets[k] += regression.mean[j] * matrix[j, k]
    gram = compute_weighted_products(XY, weights, regression.scaler, matrix, offsets)
    term_count = count_terms(rank)
    return HessianSums(gram, gram[term_count, term_count])


@internal_kernel
def _compute_partial_covariance(gram: Matrix, total_weight: float, rank: int) -> FloatArray:
    """Return the partial covariance of the products z_i z_j and e given z, from `gram`.

    Products with i != j are multiplied by sqrt(2), so that the norm of their coefficients is the Frobenius norm of A.
    """
    linear_range = (0, 1 + rank)
    remaining_range = (1 + rank, count_terms(rank) + 1)
    explained = matmul(
        copy_submatrix(gram, remaining_range, linear_range),
        compute_unscaled_whitening_matrix(copy_submatrix(gram, linear_range, linear_range), 0.0),
    )
    covariance = copy_submatrix(gram, remaining_range, remaining_range)
    fitted = matmul(explained, transpose_matrix(explained))
    factors = empty(len(covariance))
    index = 0
    for i in range(rank):
        for j in range(i, rank):
            factors[index] = 1.0 if i == j else np.sqrt(2.0)
            index += 1
    factors[index] = 1.0
    for a in range(len(covariance)):
        for b in range(len(covariance)):
            covariance[a, b] = (covariance[a, b] - fitted[a, b]) * factors[a] * factors[b] / total_weight
    return covariance


@kernel
def finalize_hessian(sums: HessianSums, total_weight: float, regression: Regression) -> Hessian:
    """Solve the normal equations in `sums`, and return A and the residual variance.

    If the products are collinear, as for dummy variables, A is the minimum-norm solution.
    """
    rank, variance = regression.whitening.matrix.shape[1], sums.residual_square_sum / total_weight
    A = zeros((rank, rank))
    if variance <= regression.rounding_variance:
        return Hessian(A, noise_variance=0.0)
    covariance = _compute_partial_covariance(sums.products, total_weight, rank)
    q = len(covariance) - 1
    whitener = compute_unscaled_whitening_matrix(copy_submatrix(covariance, (0, q), (0, q)), RELATIVE_ROUNDING_VARIANCE)
    whitened_coefficients = matmul(copy_submatrix(covariance, (q, q + 1), (0, q)), whitener)
    coefficients = matmul(whitener, transpose_matrix(whitened_coefficients))
    residual_variance = variance
    for k in range(whitened_coefficients.shape[1]):
        residual_variance -= whitened_coefficients[0, k] ** 2
    index = 0
    for i in range(rank):
        for j in range(i, rank):
            A[i, j] = A[j, i] = coefficients[index, 0] if i == j else coefficients[index, 0] / np.sqrt(2.0)
            index += 1
    return Hessian(A, noise_variance=max(residual_variance, RELATIVE_ROUNDING_VARIANCE * variance))


class QuadraticEstimator(HessianEstimator, PermutedStatisticProvider):
    """A `HessianEstimator` whose permutation test updates the normal equations instead of recomputing them."""

    def make_permuted_statistic(self, Z: FloatArray, y: FloatArray, m: int) -> PermutedStatistic | None:
        """Return the statistic for `m` under permutations of `Z[:, m:]`, or None if the solver must compute it."""
        return make_quadratic_statistic(Z, y, m)


PHD_QUADRATIC = NamedMethod(
    name="phd_quadratic",
    title="Principal Hessian directions of a quadratic fit",
    assumes="the mean of y is close to quadratic in X, or X close to normal; for the test, y has constant variance",
    estimator=QuadraticEstimator(
        accumulate_sums,
        finalize_hessian,
        is_detrended=True,
        get_max_rank=get_max_rank,
        max_rank_reason=(
            f"a quadratic fit needs {MIN_ROWS_PER_TERM} rows for each of its (p + 1)(p + 2)/2 terms, and takes at most"
            f" {MAX_RANK} predictors; use 'phd_residual'"
        ),
        count_features=count_terms,
    ),
)
