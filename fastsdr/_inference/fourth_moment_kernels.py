"""Kernels that compute the chi-square weights of the null distribution in `fourth_moments` from sums over rows.

They apply where the weights are few enough to compute. A row of t holds v, followed by e.
"""

from typing import NamedTuple

import numpy as np

from .._decomposition.whitening import Whitening
from .._jit import empty, internal_kernel, jitable, kernel, zeros
from .._kernels import linear_algebra, null_weights
from .._kernels.gram import pad_width
from .._kernels.norms import NormSums, ProductParameters, ProjectedRows, compute_norm_sums, make_projected_rows
from .._kernels.products import add_products
from .._kernels.projection import pack_matrix, project_rows
from .._kernels.rows import ColumnScaler, RowRangeView
from .._typing import FloatArray, Matrix, UInt32Vector, Vector
from .null_distributions import CORRECTIONS, MAX_WEIGHT_COUNT, Corrections, WeightedChiSquare, shrink_null_variance

ALWAYS_EXACT_WEIGHT_COUNT = 66  # the most chi-square weights for which sample eigenvalues are used at any n
MIN_ROWS_PER_WEIGHT = 10  # minimum number of rows per weight for which they are used above that count
IMPORTANCE_SAMPLE_SIZE = 2**13  # the expected size of the sample that estimates the weights' proportions
MAX_UNSAMPLED_ROW_COUNT = 8 * IMPORTANCE_SAMPLE_SIZE  # the most rows that are used without sampling


@jitable
def has_few_weights(r: int, n: float) -> bool:
    """Return whether the r (r + 1) / 2 chi-square weights are few enough to estimate individually from `n` rows."""
    return r * (r + 1) // 2 <= min(max(ALWAYS_EXACT_WEIGHT_COUNT, n / MIN_ROWS_PER_WEIGHT), MAX_WEIGHT_COUNT)


@jitable
def is_small_problem(whitening: Whitening) -> bool:
    """Return whether the row count and rank of `whitening` are small enough for `compute_fourth_moments`."""
    return whitening.n <= MAX_UNSAMPLED_ROW_COUNT and has_few_weights(whitening.matrix.shape[1], whitening.effective_n)


class LinearMap(NamedTuple):
    """The map from a row to t: `scaled_row @ matrix - offsets[s]`, with s its slice, or 0 if there is one offset."""

    scaler: ColumnScaler
    matrix: Matrix
    offsets: Matrix


@kernel
def make_linear_map(scaler: ColumnScaler, centers: Matrix, basis: Matrix, residual_coefficients: Vector) -> LinearMap:
    """Return the map from a row, minus its center, to its coordinates in `basis` followed by e.

    e is 1 if `residual_coefficients` is empty. `basis` may omit the last row, which belongs to y.
    """
    p, r = centers.shape[1], basis.shape[1]
    matrix = zeros((p, r + 1))
    for i in range(len(basis)):
        for j in range(r):
            matrix[i, j] = basis[i, j]
    for i in range(len(residual_coefficients)):
        matrix[i, r] = residual_coefficients[i]
    offsets = linear_algebra.matmul(centers, matrix)
    if len(residual_coefficients) == 0:
        for s in range(len(offsets)):
            offsets[s, r] = -1.0
    return LinearMap(scaler, matrix, offsets)


@internal_kernel
def map_rows(X: RowRangeView, slice_indices: UInt32Vector, linear_map: LinearMap) -> ProjectedRows:
    """Apply `linear_map` to the unweighted rows of `X`."""
    t = empty((X.n, linear_map.matrix.shape[1]))
    project_rows(X, linear_map.scaler, pack_matrix(linear_map.matrix), linear_map.offsets[0], t)
    return make_projected_rows(t, empty(0), empty(0), slice_indices, linear_map.offsets, t.shape[1] - 1)


@kernel
def compute_product_gram(t: Matrix, factors: Vector, include_linear: bool, only_linear_rows: bool) -> FloatArray:
    """Return the padded Gram matrix of the features 1, v (if `include_linear`) and v_i v_j of the rows of `t`.

    The features of row i are multiplied by `factors[i]`. `only_linear_rows` computes only the rows for 1 and v.
    """
    r = t.shape[1] - 1
    width = pad_width(1 + (r if include_linear else 0) + r * (r + 1) // 2)
    gram = zeros((pad_width(1 + r) if only_linear_rows else width, width))
    add_products(t, factors, include_linear, gram)
    return gram


class ProductGrams(NamedTuple):
    """The Gram matrices from which var(e w) is computed."""

    fourth: Matrix  # of the products v_i v_j, each times weight * e
    third: Matrix  # of v with the products; empty unless they are detrended


@kernel
def compute_product_grams(rows: ProjectedRows, inclusion_probabilities: Vector, is_detrended: bool) -> ProductGrams:
    """Return the `ProductGrams` of `rows`, weighted by the inverse `inclusion_probabilities` unless that is empty."""
    t, weights, frequencies, _, _ = rows
    fourth_factors, third_factors = empty(len(t)), empty(len(t))
    for i in range(len(t)):
        weight = weights[i] if len(weights) else 1.0
        sampling_weight = 1 / inclusion_probabilities[i] if len(inclusion_probabilities) else 1.0
        sampling_weight *= frequencies[i] if len(frequencies) else 1.0
        fourth_factors[i] = weight * t[i, -1] * np.sqrt(sampling_weight)
        third_factors[i] = np.sqrt(weight * sampling_weight)
    third = compute_product_gram(t, third_factors, True, True) if is_detrended else empty((0, 0))
    return ProductGrams(compute_product_gram(t, fourth_factors, is_detrended, False), third)


@jitable
def compute_df_correction(setting: ProductParameters) -> float:
    """Return n / (n - fitted parameters) for `setting`, the factor that makes the variance of e unbiased."""
    parameter_count = 1 + setting.r if setting.is_detrended else 1 if setting.has_residual else 0
    return setting.effective_n / max(setting.effective_n - parameter_count, 1)


@jitable
def compute_squared_weight_sum(setting: ProductParameters) -> float:
    """Return the sum of the squared row weights, from the total weight and the effective n of `setting`."""
    return setting.total_weight**2 / setting.effective_n


@kernel
def compute_alternative_mean_ratio(
    setting: ProductParameters, norms: NormSums, m: int, corrections: Corrections
) -> float:
    """Return the larger of the per-row and pooled estimates in `norms` for `m`, divided by the trace of var(e w)."""
    variance = compute_df_correction(setting) * norms.residual_square_sum / compute_squared_weight_sum(setting)
    trace = norms.trace[m] or np.inf
    per_row_ratio = norms.per_row[m] / trace
    pooled_ratio = variance * norms.pooled[m] / trace
    if m and setting.has_residual and pooled_ratio < corrections.min_pooled_ratio:
        return per_row_ratio
    return max(per_row_ratio, pooled_ratio)


class FourthMoments(NamedTuple):
    """The covariance var(e w), and the inputs of the corrections to its null distributions."""

    covariance: Matrix
    norms: NormSums
    setting: ProductParameters
    shrinks_variance: bool  # whether `shrink_null_variance` applies: rows are weighted, and nothing was fitted


@kernel
def compute_fourth_moment_covariance(grams: ProductGrams, setting: ProductParameters, mean: Vector) -> FloatArray:
    """Return var(e w) from `grams`, centered at `mean`, the mean of e v^2."""
    r = setting.r
    slopes = empty((r if setting.is_detrended else 0, r * (r + 1) // 2))
    for k in range(len(slopes)):
        for a in range(slopes.shape[1]):
            slopes[k, a] = grams.third[1 + k, 1 + r + a] / setting.total_weight
    return null_weights.compute_product_covariance(grams.fourth, compute_squared_weight_sum(setting), slopes, mean)


@internal_kernel
def compute_fourth_moments(rows: ProjectedRows, setting: ProductParameters, mean: Vector) -> FourthMoments:
    """Return the `FourthMoments` of a whole unweighted problem from its `rows`; `mean` is the mean of e v^2."""
    grams = compute_product_grams(rows, empty(0), setting.is_detrended)
    covariance = compute_fourth_moment_covariance(grams, setting, mean)
    norms = compute_norm_sums(rows, setting, 0, setting.r, CORRECTIONS.max_leverage)
    return FourthMoments(covariance, norms, setting, False)


@kernel
def compute_product_null(moments: FourthMoments, m: int, corrections: Corrections) -> tuple[WeightedChiSquare, float]:
    """Return the null for the last r - `m` columns of v, and the ratio of the alternative mean estimate to its mean."""
    covariance, norms, setting, shrinks_variance = moments
    index_range = (len(covariance) - (setting.r - m) * (setting.r - m + 1) // 2, len(covariance))
    trailing_block = linear_algebra.copy_submatrix(covariance, index_range, index_range)
    null = WeightedChiSquare(linear_algebra.decompose_symmetric(trailing_block, False)[0], 1, 1.0)
    mean_ratio = compute_alternative_mean_ratio(setting, norms, m, corrections)
    if shrinks_variance:
        return shrink_null_variance(null, norms.squared[m] / (norms.trace[m] ** 2 or 1.0), corrections), mean_ratio
    if setting.has_residual:  # e and w are both residuals, so the correction applies a second time
        mean_ratio = compute_df_correction(setting) * max(mean_ratio, 1.0)
    return null, mean_ratio
