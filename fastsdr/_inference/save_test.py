"""SAVE's tests of the hypothesis that the slice covariances are equal along T (Shao, Cook and Weisberg 2007).

The statistic is n/2 sum_s f_s |T'(I - C_s)T|^2. For unweighted rows, its chi-square weights are the eigenvalues of
var(w) / 2, each with h - 1 degrees of freedom.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from .._data import Dataset, check_memory
from .._decomposition.compiled_solver import DimensionChoice, Directions, Problem, Spectrum, make_untested_choice
from .._decomposition.slice_weighting import SliceWeighting, compute_slice_weighting
from .._decomposition.sliced import SlicedAnalysis, SlicedState
from .._decomposition.sliced_spectrum import WhitenedSlices
from .._decomposition.whitening import Whitening, change_basis_parallel
from .._jit import empty, internal_kernel, jitable, kernel, zeros
from .._kernels import linear_algebra, null_weights
from .._kernels.norms import ProductParameters
from .._kernels.slicing import write_slice_indices
from .._typing import FloatArray, IntArray, Matrix, MatrixStack, MutableVector, Vector
from .dimension_tests import allocate_tests, make_dimension_choice, record_test
from .fourth_moment_kernels import (
    FourthMoments,
    compute_fourth_moments,
    compute_product_null,
    is_small_problem,
    make_linear_map,
    map_rows,
)
from .fourth_moments import ProductNull, ProductVariables, iterate_product_nulls
from .null_distributions import (
    CORRECTIONS,
    Corrections,
    HypothesisResult,
    NullDistribution,
    StatisticWithNull,
    WeightedChiSquare,
    compute_corrected_p_value,
    compute_null_mean,
    get_corrections,
    scale_null_weights,
    shrink_null_variance,
)

MAX_BALANCED_RATIO = 1.05  # the largest ratio of per-row factors at which slices need no alternative mean estimate


@kernel
def compute_save_statistics(proportions: Vector, covariances: MatrixStack, n: float) -> FloatArray:
    """Return n/2 sum_s f_s |T'(I - C_s)T|^2 for each m, where T holds the coordinate axes from m on.

    f is `proportions`, and C is `covariances`.
    """
    h, r, _ = covariances.shape
    axis_terms = zeros(r)
    for s in range(h):
        for i in range(r):
            square_sum = (1 - covariances[s, i, i]) ** 2
            for j in range(i + 1, r):
                square_sum += 2 * covariances[s, i, j] ** 2
            axis_terms[i] += proportions[s] * square_sum
    return null_weights.compute_suffix_sums(axis_terms, n / 2)


@kernel
def compute_statistics(slices: WhitenedSlices, spectrum: Spectrum, whitening: Whitening) -> MutableVector:
    """Return SAVE's statistic of `slices` for each m, where T holds the eigenvectors of `spectrum` from m on."""
    return compute_save_statistics(
        slices.proportions, linear_algebra.change_basis(slices.covariances, spectrum.vectors), whitening.effective_n
    )


def compute_normal_df(rank: int | IntArray, contrast_count: int | IntArray, m: int | IntArray) -> int | IntArray:
    """Return the normal-theory degrees of freedom, `contrast_count` times q = (rank - m)(rank - m + 1) / 2."""
    return cast("int | IntArray", contrast_count * (rank - m) * (rank - m + 1) // 2)


class _SliceCorrections(NamedTuple):
    """The terms by which the slicing changes the null distribution.

    Attributes
    ----------
    factors : ndarray
        Each chi-square weight is an eigenvalue of var(w) times one of these. They are 1/2 for unweighted rows.
    per_row_factors, pooled_factors : ndarray
        As in `ProductParameters`.
    weight_floor : float
        The lower bound on the largest eigenvalue of var(w).
    centering_bias : float
        Times r^2, the bias of the statistic from estimating the slice means. It matters unless r is far below n.
    overfit_bias : float
        Times r (rank - r)^2, the bias from T'z being fitted more closely in slices with heavily weighted rows.
    df_correction : float
        The factor that corrects var(w) for centering within each level of the conditioning factor.
    rank : int
        The rank of X.
    """

    factors: Vector
    per_row_factors: Vector
    pooled_factors: Vector
    weight_floor: float
    centering_bias: float
    overfit_bias: float
    df_correction: float
    rank: int


@kernel
def _compute_slice_factors(weighting: SliceWeighting, is_weighted: bool) -> FloatArray:
    """Return the factor of the chi-square weights for each slice contrast of `weighting`."""
    centering = weighting.centering
    level_count, h = centering.shape
    factors = empty(h - level_count)
    if not is_weighted:
        for k in range(len(factors)):
            factors[k] = 0.5
        return factors
    root = zeros((h, h))  # diag(sqrt(variance_inflation / 2)) times the projector I - centering' centering
    for a in range(h):
        root[a, a] = 1.0
        for b in range(h):
            for level in range(level_count):
                root[a, b] -= centering[level, a] * centering[level, b]
            root[a, b] *= np.sqrt(weighting.variance_inflation[a] / 2)
    return linear_algebra.decompose_symmetric(linear_algebra.compute_gram(root), False)[0][: h - level_count]


@kernel
def _compute_slice_corrections(
    weighting: SliceWeighting, whitening: Whitening, is_weighted: bool, corrections: Corrections
) -> _SliceCorrections:
    """Return the `_SliceCorrections` for the slices that `weighting` describes."""
    f, n = weighting.proportions, whitening.effective_n
    factors = _compute_slice_factors(weighting, is_weighted)
    factor_sum = 0.0
    for factor in factors:
        factor_sum += factor
    per_row_factors = empty(len(f))
    min_coefficient, max_coefficient = np.inf, 0.0
    centering_bias = overfit_bias = 0.0
    for s in range(len(f)):
        coefficient = (1 - weighting.within_level_proportions[s]) / f[s]  # of a row's product with itself
        per_row_factors[s] = coefficient / (2 * factor_sum)
        min_coefficient = min(min_coefficient, coefficient)
        max_coefficient = max(max_coefficient, coefficient)
        centering_bias += coefficient * (4 * weighting.within_level_proportions[s] - 1) / (2 * n)
        overfit_bias += 2 * f[s] * (weighting.variance_inflation[s] - 1) ** 2 / n
    factor_count = len(f) if is_weighted or max_coefficient > MAX_BALANCED_RATIO * min_coefficient else 0
    return _SliceCorrections(
        factors=factors,
        per_row_factors=per_row_factors[:factor_count],
        pooled_factors=weighting.weight_balance_factor[:factor_count],
        weight_floor=min(corrections.weight_floor_factor * len(f) / n, corrections.max_weight_floor),
        centering_bias=max(centering_bias, 0.0),
        overfit_bias=overfit_bias,
        df_correction=weighting.df_correction,
        rank=whitening.matrix.shape[1],
    )


@kernel
def _apply_slice_factors(corrections: _SliceCorrections, product_null: WeightedChiSquare) -> WeightedChiSquare:
    """Scale the weights of `product_null` by `corrections.factors`, first raising them to the floor if all are below.

    The square of a balanced binary predictor is constant, so var(w) is 0 and the statistic's next-order term dominates.
    """
    floors = empty(len(product_null.weights))
    for j in range(len(floors)):
        if product_null.weights[j] >= corrections.weight_floor:
            return scale_null_weights(product_null, corrections.factors)
        floors[j] = corrections.weight_floor
    return scale_null_weights(WeightedChiSquare(floors, 1, 1.0), corrections.factors)


@jitable
def _estimate_alternative_mean(corrections: _SliceCorrections, r: int, uncorrected_mean: float) -> float:
    """Return `uncorrected_mean` with the finite-sample `corrections` for `r` tested directions."""
    return (
        uncorrected_mean * corrections.df_correction
        + corrections.centering_bias * r * r
        + corrections.overfit_bias * r * (corrections.rank - r) ** 2
    )


@jitable
def _compute_exact_null(
    corrections: _SliceCorrections, r: int, product_null: WeightedChiSquare, mean_ratio: float
) -> tuple[WeightedChiSquare, float]:
    """Return SAVE's null for `r` tested directions and its alternative mean estimate, from those of var(w)."""
    null = _apply_slice_factors(corrections, product_null)
    return null, _estimate_alternative_mean(corrections, r, mean_ratio * compute_null_mean(null))


@jitable
def _make_setting(
    corrections: _SliceCorrections, whitening: Whitening, r: int, total_weight: float
) -> ProductParameters:
    """Return the `ProductParameters` in which v has length `r` and e = 1."""
    per_row, pooled = corrections.per_row_factors, corrections.pooled_factors
    return ProductParameters(r, whitening.n, whitening.effective_n, total_weight, False, False, 1.0, per_row, pooled)


def _get_slice_corrections(analysis: SlicedAnalysis) -> _SliceCorrections:
    """Return the `_SliceCorrections` of `analysis`, after checking that their h x h matrices fit in memory."""
    h, is_weighted = len(analysis.slices.proportions), analysis.whitening.is_weighted
    if is_weighted:
        check_memory(6 * h * h, f"the weighted test with {h} slices", "use fewer slices or null='normal'")
    return _compute_slice_corrections(analysis.weighting, analysis.whitening, is_weighted, get_corrections())


def _make_statistic(
    analysis: SlicedAnalysis, corrections: _SliceCorrections, value: float, r: int, product_null: ProductNull
) -> StatisticWithNull:
    """Pair the statistic `value` for `r` tested directions with the null that follows from `product_null`."""
    null, mean_ratio = product_null
    if isinstance(null, WeightedChiSquare):
        null, alternative_mean = _compute_exact_null(corrections, r, null, mean_ratio)
    else:
        null = null.scale_weights(corrections.factors)
        alternative_mean = _estimate_alternative_mean(corrections, r, mean_ratio * null.first)
    return StatisticWithNull(value, null, alternative_mean, is_published_test=not analysis.whitening.is_weighted)


def iterate_general_statistics(
    analysis: SlicedAnalysis,
    statistics: FloatArray,
    *,
    basis: FloatArray,
    triangular_basis: FloatArray,
    centers: FloatArray,
) -> Iterator[StatisticWithNull]:
    """Yield `statistics[m]` with the general null for the columns `basis[:, m:]`, for m = 0, 1, ...

    The keyword arguments are as in `ProductVariables`.
    """
    corrections, r = _get_slice_corrections(analysis), basis.shape[1]
    variables = ProductVariables(
        setting=_make_setting(corrections, analysis.whitening, r, analysis.total_weight),
        scaler=analysis.whitening.scaler,
        centers=centers,
        basis=basis,
        triangular_basis=triangular_basis,
        slicing=analysis.slice_statistics.slicing,
    )
    for m, product_null in enumerate(iterate_product_nulls(analysis, variables)):
        yield _make_statistic(analysis, corrections, float(statistics[m]), r - m, product_null)


class SaveTestState(NamedTuple):
    """The inputs of the compiled tests of a small unweighted problem."""

    slice_corrections: _SliceCorrections
    fourth_moments: FourthMoments


@internal_kernel
def make_test_state(problem: Problem, state: SlicedState, vectors: Matrix, center_by_slice: bool) -> SaveTestState:
    """Return the `SaveTestState` along `vectors` in z, with rows centered at the slice means or at the overall mean."""
    whitening, r = state.whitening, vectors.shape[1]
    weighting = compute_slice_weighting(state.moments, whitening, empty(0, np.int64))
    corrections = _compute_slice_corrections(weighting, whitening, False, CORRECTIONS)
    slice_indices = empty(problem.X.n, np.uint32)
    write_slice_indices(problem.y, state.cuts, slice_indices)
    centers = empty((len(state.moments.means) if center_by_slice else 1, len(whitening.mean)))
    for s in range(len(centers)):
        for j in range(len(whitening.mean)):
            centers[s, j] = state.moments.means[s, j] if center_by_slice else whitening.mean[j]
    linear_map = make_linear_map(whitening.scaler, centers, linear_algebra.matmul(whitening.matrix, vectors), empty(0))
    rows = map_rows(problem.X, slice_indices, linear_map)
    setting = _make_setting(corrections, whitening, r, float(whitening.n))
    return SaveTestState(corrections, compute_fourth_moments(rows, setting, zeros(r)))


@internal_kernel
def compute_p_value(test_state: SaveTestState, m: int, statistic: float) -> float:
    """Return the p-value of SAVE's `statistic` for dimension `m`."""
    corrections, moments = test_state
    product_null, mean_ratio = compute_product_null(moments, m, CORRECTIONS)
    null, alternative_mean = _compute_exact_null(corrections, moments.setting.r - m, product_null, mean_ratio)
    return compute_corrected_p_value(statistic, null, alternative_mean)


@internal_kernel
def run_sequential_tests(
    test_state: SaveTestState, statistics: Vector, directions: Directions, alpha: float
) -> DimensionChoice:
    """Test `statistics[m]` for m = 0, 1, ... at level `alpha`, and return `directions` with the selected dimension."""
    tests = allocate_tests(directions)
    m = 0
    while not record_test(tests, m, statistics[m], compute_p_value(test_state, m, statistics[m]), alpha):
        m += 1
    return make_dimension_choice(tests[: m + 1], directions, alpha)


@internal_kernel
def choose_dimension(problem: Problem, state: SlicedState) -> DimensionChoice:
    """Run SAVE's general tests on `state` at `problem.alpha`; run none if the problem is not small."""
    if not is_small_problem(state.whitening):
        return make_untested_choice(state.directions)
    test_state = make_test_state(problem, state, state.spectrum.vectors, False)
    statistics = compute_statistics(state.slices, state.spectrum, state.whitening)
    return run_sequential_tests(test_state, statistics, state.directions, problem.alpha)


def _compute_statistics_in_basis(analysis: SlicedAnalysis, T: FloatArray) -> FloatArray:
    """Return SAVE's statistic of `analysis` along the columns `T[:, m:]`, for each m."""
    covariances = change_basis_parallel(analysis.slices.covariances, T, analysis.source.threads)
    return compute_save_statistics(analysis.slices.proportions, covariances, analysis.whitening.effective_n)


def iterate_dimension_tests(analysis: SlicedAnalysis) -> Iterator[HypothesisResult]:
    """Return SAVE's general tests of m = 0, 1, ... for `analysis`."""
    whitening, vectors = analysis.whitening, analysis.spectrum.vectors
    statistics = iterate_general_statistics(
        analysis,
        _compute_statistics_in_basis(analysis, vectors),
        basis=whitening.matrix @ vectors,
        triangular_basis=whitening.matrix,
        centers=whitening.mean[None],
    )
    return map(StatisticWithNull.run_test, statistics)


def _make_normal_null(analysis: SlicedAnalysis, r: int) -> NullDistribution:
    """Return the normal-theory chi-square null of `analysis` for `r` tested directions."""
    return WeightedChiSquare(np.ones(1), int(compute_normal_df(r, analysis.contrast_count, 0)))


def compute_joint_statistic(analysis: SlicedAnalysis, T: FloatArray, use_general_null: bool) -> StatisticWithNull:
    """Return SAVE's coordinate statistic for all columns of `T` jointly, with its general or normal-theory null."""
    statistics = _compute_statistics_in_basis(analysis, T)
    if not use_general_null:
        return StatisticWithNull(statistics[0], _make_normal_null(analysis, T.shape[1]))
    basis, centers = analysis.whitening.matrix @ T, analysis.whitening.mean[None]
    return next(iterate_general_statistics(analysis, statistics, basis=basis, triangular_basis=basis, centers=centers))


def compute_column_statistics(
    analysis: SlicedAnalysis, T: FloatArray, use_general_null: bool
) -> list[StatisticWithNull]:
    """Return SAVE's coordinate statistic for each column of `T` separately, with at most one pass over the rows."""
    n = analysis.whitening.effective_n
    corrections = _get_slice_corrections(analysis)
    projection = analysis.whitening.make_projection(T)
    variances = np.array([((covariance @ T) * T).sum(axis=0) for covariance in analysis.slices.covariances])
    values = [
        compute_save_statistics(analysis.slices.proportions, column.reshape(-1, 1, 1), n)[0]
        for column in variances.T.copy()
    ]
    if not use_general_null:
        return [StatisticWithNull(value, _make_normal_null(analysis, 1)) for value in values]

    def sum_batch(data: Dataset) -> FloatArray:
        """Return the trace, squared, per-row and pooled sums of `NormSums` over `data`, for each column of `T`."""
        weight_norms = data.weight_norms
        row_factors: FloatArray = np.ones((2, data.X.n))
        if len(corrections.per_row_factors):
            slice_indices = analysis.slice_statistics.slicing.assign_slices(data.y)
            row_factors = np.array([corrections.per_row_factors, corrections.pooled_factors])[:, slice_indices]

        def sum_chunk(v: FloatArray, rows: slice) -> FloatArray:
            """Return those four sums for `v`, the projection of `rows`."""
            norms = ((v * v - 1) * (weight_norms[rows, None] if len(weight_norms) else 1.0)) ** 2
            terms = norms / np.maximum(data.frequencies[rows, None], 1) if data.has_frequencies else norms
            return np.array([norms.sum(axis=0), np.einsum("ij,ij->j", norms, terms), *row_factors[:, rows] @ norms])

        return projection.accumulate_sums(data.X, sum_chunk, data.threads)

    statistics = []
    for value, (trace, squared, per_row, pooled) in zip(values, analysis.source.reduce(sum_batch).T):
        null = WeightedChiSquare(np.array([trace * n / analysis.total_weight**2]))
        if analysis.whitening.is_weighted:
            null = shrink_null_variance(null, squared / (trace**2 or 1.0), get_corrections())
        product_null = ProductNull(null, max(per_row, pooled) / (trace or np.inf))
        statistics.append(_make_statistic(analysis, corrections, value, 1, product_null))
    return statistics
