"""Transform X to the whitened coordinates z in which every named method works, and transform directions back."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._data import Options, TooFewRowsError
from .._jit import empty, jitable, kernel, zeros
from .._kernels import linear_algebra
from .._kernels.moments import SliceMoments, TotalMoments, compute_total_moments
from .._kernels.rows import ColumnScaler
from .._kernels.weights import compute_effective_n
from .._kernels.whitening import choose_signs, compute_rounding_error, compute_whitening_matrix
from .._moments.map_reduce import Projection
from .._parallel import MAX_SMALL_MATRIX_ORDER, MIN_BLOCK_CYCLES, map_parallel
from .._typing import FloatArray, IndexVector, Matrix, Vector
from .pivoted_whitening import compute_cholesky_factor, compute_pivoted_whitening

CONSTANT_X_MESSAGE = "every column of X is constant (rank 0), so there is nothing to estimate"
MIN_PIVOTED_COLUMNS = 100  # With fewer, an eigendecomposition takes about a millisecond at most.

# Called with (matrices, out): sets `out[s] = basis.T @ matrices[s] @ basis`, for symmetric matrices and a fixed basis.
type BasisChange = Callable[[FloatArray, FloatArray], None]


class Whitening(NamedTuple):
    """The map `z = (scaled x - mean) @ matrix`. The covariance of z is the identity if `shrinkage` is 0."""

    n: int
    effective_n: float
    scaler: ColumnScaler
    mean: Vector  # of the scaled x
    covariance: Matrix  # of the scaled x
    matrix: Matrix  # of shape (p, rank)
    shrinkage: float
    # Unless this is empty, z is also the whitening of these columns alone by the Cholesky factor of their covariance.
    independent_columns: IndexVector

    @property
    def rank(self) -> int:
        """The number of coordinates of z."""
        return int(self.matrix.shape[1])

    @property
    def is_weighted(self) -> bool:
        """Whether the rows have unequal weights."""
        return self.effective_n < self.n * (1 - 1e-9)

    def make_projection(self, vectors: FloatArray | None = None) -> Projection:
        """Return the map from x to `z @ vectors`, or to z if `vectors` is None."""
        matrix = self.matrix if vectors is None else self.matrix @ vectors
        return Projection(self.scaler, matrix, self.mean @ matrix)


@kernel
def make_empty_whitening() -> Whitening:
    """Return a placeholder with n = 0, which compiled code uses in place of None."""
    vector, matrix = empty(0), empty((0, 0))
    return Whitening(0, 0.0, ColumnScaler(vector, vector), vector, matrix, matrix, 0.0, empty(0, np.int64))


@jitable
def _compute_column_scales(
    scaler: ColumnScaler, mean: Vector, covariance: Matrix, is_standardized: bool
) -> tuple[FloatArray, FloatArray]:
    """Return the `column_scales` and the `rounding_variance` to pass to `compute_whitening_matrix`."""
    shift, scale = scaler
    inverse_sd = zeros(len(mean))
    rounding_variance = zeros(len(mean))
    for j in range(len(mean)):
        sd = np.sqrt(abs(covariance[j, j]))
        rounding_error = compute_rounding_error(shift[j] * scale[j] + mean[j])
        if sd > rounding_error:
            inverse_sd[j] = 1 / scale[j] if is_standardized else 1 / sd
            rounding_variance[j] = (rounding_error * inverse_sd[j]) ** 2
    return inverse_sd, rounding_variance


@jitable
def _make_whitening(
    moments: SliceMoments, total: TotalMoments, matrix: Matrix, shrinkage: float, independent_columns: IndexVector
) -> Whitening:
    """Return the `Whitening` of `moments`, whose `total` moments `matrix` whitens."""
    row_count = 0.0
    for slice_size in moments.row_counts:
        row_count += slice_size
    n = int(row_count + 0.5)
    effective_n = compute_effective_n(moments.weights, moments.weight_norms)
    return Whitening(
        n, effective_n, moments.scaler, total.mean, total.covariance, matrix, shrinkage, independent_columns
    )


@kernel
def compute_whitening(moments: SliceMoments, shrinkage: float, is_standardized: bool) -> Whitening:
    """Return the whitening of the total covariance of `moments`.

    `shrinkage` is applied to the correlation matrix, or to the covariance matrix if X `is_standardized` already.
    """
    total = compute_total_moments(moments)
    scales, rounding_variance = _compute_column_scales(moments.scaler, total.mean, total.covariance, is_standardized)
    matrix = compute_whitening_matrix(total.covariance, scales, rounding_variance, shrinkage)
    return _make_whitening(moments, total, matrix, shrinkage, empty(0, np.int64))


def _compute_large_whitening(moments: SliceMoments) -> Whitening:
    """Return a whitening of `moments` without shrinkage, avoiding an eigendecomposition where that is possible."""
    total = compute_total_moments(moments)
    scales, rounding_variance = _compute_column_scales(moments.scaler, total.mean, total.covariance, False)
    arguments = total.covariance, scales, rounding_variance
    result = compute_pivoted_whitening(*arguments)
    matrix, columns = result or (compute_whitening_matrix(*arguments, 0.0), np.empty(0, np.int64))
    return _make_whitening(moments, total, matrix, 0.0, columns)


@kernel
def compute_whitened_covariance(whitening: Whitening) -> FloatArray:
    """Return the covariance matrix of z, which is the identity if there is no shrinkage."""
    matrix = whitening.matrix
    if whitening.shrinkage:
        return linear_algebra.matmul(
            linear_algebra.transpose_matrix(matrix), linear_algebra.matmul(whitening.covariance, matrix)
        )
    identity = zeros((matrix.shape[1], matrix.shape[1]))
    for j in range(len(identity)):
        identity[j, j] = 1.0
    return identity


class Reduction(NamedTuple):
    """Directions in the units of X, scaled so that each reduced predictor has variance 1."""

    mean: Vector
    sd: Vector
    directions: Matrix
    correlations: Matrix  # of each column with each reduced predictor; 0 for a constant column


@kernel
def convert_to_input_units(whitening: Whitening, vectors: Matrix, k: int, trend: Vector) -> Reduction:
    """Convert the first `k` columns of `vectors` from z to the units of X, and normalize their signs and scales.

    `trend` is defined in the module `trend`.
    """
    p = len(whitening.mean)
    shift, scale = whitening.scaler
    leading_vectors = linear_algebra.copy_submatrix(vectors, (0, len(vectors)), (0, k))
    directions = linear_algebra.matmul(whitening.matrix, leading_vectors)
    sd, mean = empty(p), empty(p)
    for j in range(p):
        sd[j] = np.sqrt(abs(whitening.covariance[j, j]))
        mean[j] = shift[j] + whitening.mean[j] / scale[j]
        if sd[j] / scale[j] <= compute_rounding_error(mean[j]):
            sd[j] = 0.0
    correlations = linear_algebra.matmul(whitening.covariance, directions)
    reduced_sd, trend_z_scores = empty(k), empty(k)
    for c in range(k):
        variance = trend_covariance = 0.0
        for j in range(p):
            variance += directions[j, c] * correlations[j, c]
            trend_covariance += directions[j, c] * trend[j]
        reduced_sd[c] = np.sqrt(variance)
        trend_z_scores[c] = trend_covariance / reduced_sd[c] * np.sqrt(whitening.effective_n)
    signs = choose_signs(directions, sd, trend_z_scores)
    for c in range(k):
        for j in range(p):  # Adding 0.0 removes negative zeros.
            directions[j, c] = signs[c] * directions[j, c] * (scale[j] / reduced_sd[c]) + 0.0
            correlations[j, c] = signs[c] * correlations[j, c] / (sd[j] * reduced_sd[c]) + 0.0 if sd[j] else 0.0
    for j in range(p):
        sd[j] /= scale[j]
    return Reduction(mean, sd, directions, correlations)


def make_oriented_reduction(
    mean: FloatArray, sd: FloatArray, loadings: FloatArray, correlations: FloatArray, trend_z_scores: FloatArray
) -> Reduction:
    """Return the reduction for `loadings` (directions per standard deviation), with the signs of `choose_signs`."""
    directions = np.divide(loadings, sd[:, None], np.zeros(loadings.shape), where=sd[:, None] > 0)
    signs = choose_signs(directions, sd, trend_z_scores)
    return Reduction(mean, sd, directions * signs + 0.0, correlations * signs)


def standardize_in_place(columns: FloatArray, normalized_weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Give `columns` weighted mean 0 and variance 1 in place, and return their means and standard deviations.

    Columns of any magnitude are supported. A constant column becomes 0, and its standard deviation is 0.
    """
    magnitude = np.maximum(columns.max(axis=0), -columns.min(axis=0))
    magnitude = np.ldexp(1.0, np.frexp(magnitude)[1] - 1)  # A power of two, so that division is exact.
    columns /= magnitude
    shift = columns[normalized_weights.argmax()].copy()
    columns -= shift
    mean = np.einsum("i,ij->j", normalized_weights, columns)
    columns -= mean
    sd = np.sqrt(np.einsum("i,ij,ij->j", normalized_weights, columns, columns))
    sd[sd <= compute_rounding_error(shift + mean)] = 0
    columns *= np.divide(1, sd, np.zeros_like(sd), where=sd > 0)
    return (shift + mean) * magnitude, sd * magnitude


def estimate_oas_shrinkage(square_sum: float, p: int, n: float) -> float:
    """Return the oracle approximating shrinkage of Chen, Wiesel, Eldar and Hero (2010) for a correlation matrix.

    `square_sum` is the sum of the squared entries of that matrix, which has `p` columns and is based on `n` rows.
    """
    denominator = (n + 1 - 2 / p) * (square_sum - p)
    return min(1.0, ((1 - 2 / p) * square_sum + p * p) / denominator) if denominator > 0 else 1.0


def make_exact_fit_error(n: int, p: int) -> ValueError:
    """Return the error for `p` predictors that fit every y of `n` rows exactly."""
    return TooFewRowsError(f"with n = {n} rows and p = {p} predictors, X fits any y exactly; pass shrinkage='auto'")


def _resolve_shrinkage(moments: SliceMoments, options: Options) -> float:
    """Return `options.shrinkage` as a number: 0 for None, and the estimate from `moments` for "auto"."""
    if options.shrinkage != "auto":
        return options.shrinkage or 0.0
    covariance = compute_total_moments(moments).covariance
    sd = np.sqrt(abs(covariance.diagonal()))
    inverse_sd = np.divide(1, sd, np.zeros_like(sd), where=sd > 0)
    correlation = covariance * inverse_sd * inverse_sd[:, None]
    return estimate_oas_shrinkage(
        float((correlation**2).sum()), int((sd > 0).sum()) or 1, float(moments.row_counts.sum())
    )


def compute_checked_whitening(moments: SliceMoments, options: Options, is_standardized: bool = False) -> Whitening:
    """Return the whitening of `moments` with `options.shrinkage`.

    Raises TooFewRowsError if X is constant, or if there is no shrinkage and X fits every y exactly.
    """
    shrinkage = _resolve_shrinkage(moments, options)
    if moments.means.shape[1] >= MIN_PIVOTED_COLUMNS and not shrinkage and not is_standardized:
        whitening = _compute_large_whitening(moments)
    else:
        whitening = compute_whitening(moments, shrinkage, is_standardized)
    if whitening.rank == 0:
        raise TooFewRowsError(CONSTANT_X_MESSAGE)
    if whitening.rank >= whitening.n - 1 and not whitening.shrinkage:
        raise make_exact_fit_error(whitening.n, len(whitening.mean))
    return whitening


def _make_basis_change(basis: FloatArray) -> BasisChange:
    """Return the fastest `BasisChange` to `basis`."""
    p, rank = basis.shape
    if p == rank and basis.diagonal().all() and not np.tril(basis, -1).any():
        return partial(linear_algebra.change_to_triangular_basis, np.arange(p), linear_algebra.invert_triangular(basis))
    return lambda matrices, out: linear_algebra.change_basis_into(matrices, basis, out)


def make_covariance_whitener(whitening: Whitening) -> BasisChange:
    """Return the `BasisChange` to z for covariances of subsets of the rows from which `whitening` was computed."""
    columns = whitening.independent_columns
    if len(columns):
        covariance = whitening.covariance
        if len(columns) < len(covariance):
            covariance = covariance.take(columns, 0).take(columns, 1)
        if (factor := compute_cholesky_factor(covariance)) is not None:
            return partial(linear_algebra.change_to_triangular_basis, columns, factor)
    return _make_basis_change(whitening.matrix)


def change_basis_parallel(matrices: FloatArray, basis: FloatArray, threads: int | None = 1) -> FloatArray:
    """Return `basis.T @ matrix @ basis` for each of `matrices`, on up to `threads` threads if they are large."""
    p, rank = basis.shape
    h = len(matrices)
    if p <= MAX_SMALL_MATRIX_ORDER or h == 0:
        return linear_algebra.change_basis(matrices, basis)
    change_basis = _make_basis_change(basis)
    out = np.empty((h, rank, rank))
    chunk_size = int(MIN_BLOCK_CYCLES / (p * p * rank / 4 + 1)) + 1
    chunks = [slice(start, start + chunk_size) for start in range(0, h, chunk_size)]
    map_parallel(lambda chunk: change_basis(matrices[chunk], out[chunk]), chunks, threads)
    return out
