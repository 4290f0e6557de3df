"""The least-squares direction b, followed by the directions of `phd_residual` (Lu 2017).

If the dimension is estimated, b is included only if a test rejects that it lies in the span of the Hessian directions.
"""

from functools import partial

import numpy as np

from .._data import Dataset
from .._decomposition.compiled_solver import DimensionChoice, Directions, Problem, Spectrum
from .._decomposition.hessian import HessianAnalysis, HessianEstimator, HessianState, Regression, append_response
from .._inference import parallel_analysis, phd_test
from .._inference.fourth_moment_kernels import LinearMap, make_linear_map, map_rows
from .._inference.null_distributions import make_singleton
from .._jit import empty, internal_kernel, kernel, zeros
from .._kernels import linear_algebra
from .._kernels.chi_square_tail import compute_weighted_chi_square_tail
from .._kernels.products import compute_scaled_gram
from .._moments.map_reduce import Projection
from .._typing import FloatArray, Matrix, Vector
from . import phd
from .method import CONSTANT_VARIANCE_CONDITION, NamedMethod, SelectedDirections

MIN_TREND_R2 = 1e-24  # the smallest R^2 at which b defines a direction; less is rounding error


@kernel
def make_directions(spectrum: Spectrum, regression: Regression) -> Directions:
    """Return b from `regression`, unless it is negligible, followed by the eigenvectors of `spectrum`.

    The importance of a direction is the fraction of the variance of y that it explains.
    """
    b, rank = regression.trend, len(regression.trend)
    explained_variance = 0.0
    for i in range(rank):
        explained_variance += b[i] * b[i]
    trend_count = 1 if explained_variance > MIN_TREND_R2 * regression.variance else 0
    vectors, importance = empty((rank, rank)), empty(rank)
    for c in range(rank):
        variance = explained_variance if c < trend_count else spectrum.values[c - trend_count] ** 2 / 2
        importance[c] = variance / regression.variance
        for i in range(rank):
            vectors[i, c] = b[i] if c < trend_count else spectrum.vectors[i, c - trend_count]
    return Directions(vectors, importance, empty(0), non_eigenvector_count=trend_count)


@kernel
def _project_trend(regression: Regression, spectrum: Spectrum) -> FloatArray:
    """Return the coordinates of b = `regression.trend` in the eigenvector basis of `spectrum`."""
    b_coordinates = zeros(len(spectrum.values))
    for i in range(len(b_coordinates)):
        for k in range(len(b_coordinates)):
            b_coordinates[k] += regression.trend[i] * spectrum.vectors[i, k]
    return b_coordinates


@kernel
def _make_influence_map(regression: Regression, spectrum: Spectrum, d: int) -> LinearMap:
    """Return the map from a row to (T'z, z'g, z'LL'b, e), the terms of the influence function psi of T'b.

    L holds the `d` leading Hessian directions, with eigenvalues D, T holds the others, and g = L D^-1 L'b. e is the
    residual under the hypothesis, so it includes the trend along T: least-squares residuals are too small unless n is
    much larger than p.
    """
    values, vectors = spectrum
    rank = len(values)
    z_coefficients = zeros((rank, rank - d + 3))
    b_coordinates = _project_trend(regression, spectrum)
    for i in range(rank):
        for k in range(d):
            z_coefficients[i, -3] += vectors[i, k] * b_coordinates[k] / values[k]
            z_coefficients[i, -2] += vectors[i, k] * b_coordinates[k]
        for k in range(d, rank):
            z_coefficients[i, k - d] = vectors[i, k]
            z_coefficients[i, -1] += vectors[i, k] * b_coordinates[k]
    x_coefficients = linear_algebra.matmul(regression.whitening.matrix, z_coefficients)
    residual_coefficients = empty(len(regression.residual_coefficients))
    for j in range(len(residual_coefficients)):
        trend_coefficient = x_coefficients[j, -1] if j < len(x_coefficients) else 0.0
        residual_coefficients[j] = regression.residual_coefficients[j] + trend_coefficient
    basis = linear_algebra.copy_submatrix(x_coefficients, (0, len(x_coefficients)), (0, rank - d + 2))
    return make_linear_map(regression.scaler, phd_test.get_center_row(regression), basis, residual_coefficients)


@kernel
def _compute_influence_sums(t: Matrix, weights: Vector) -> tuple[FloatArray, float]:
    """Return the Gram matrix of weight * psi over the rows `t`, and the sum of squares of its scalar factor.

    psi = T'z (e (1 - z'g) + z'LL'b), and `t` comes from `_make_influence_map`.
    """
    factors = empty(len(t))
    pooled_variance = 0.0
    for i in range(len(t)):
        factors[i] = (t[i, -1] * (1 - t[i, -3]) + t[i, -2]) * (weights[i] if len(weights) else 1.0)
        pooled_variance += factors[i] ** 2
    return compute_scaled_gram(t, t.shape[1] - 3, factors), pooled_variance


@kernel
def _compute_trend_tail(
    trailing_trend: Vector, total_weight: float, influence_gram: Matrix, pooled_variance: float
) -> float:
    """Return the chi-square p-value of n (T'b)' var(psi)^-1 (T'b), where T'b is `trailing_trend`.

    `influence_gram` and `pooled_variance` are the results of `_compute_influence_sums`.
    """
    variances, axes = linear_algebra.decompose_symmetric(influence_gram, True)
    statistic = 0.0
    for k in range(len(trailing_trend)):
        component = 0.0
        for j in range(len(trailing_trend)):
            component += trailing_trend[j] * axes[j, k] * total_weight
        # The per-row variance is far too small along a sparse column whose nonzero rows contain no extreme y.
        statistic += component**2 / max(variances[k], pooled_variance or np.inf)
    return compute_weighted_chi_square_tail(statistic, make_singleton(1.0), float(len(trailing_trend)))


def _accumulate_influence(linear_map: LinearMap, data: Dataset) -> tuple[FloatArray, float]:
    """Apply `linear_map` to the batch `data`, and return the sums of `_compute_influence_sums`."""
    weight_norms = data.weight_norms

    def sum_chunk(t: FloatArray, rows: slice) -> tuple[FloatArray, float]:
        """Return the sums for `t`, the projection of `rows`."""
        return _compute_influence_sums(t, weight_norms[rows])

    projection = Projection(linear_map.scaler, linear_map.matrix, linear_map.offsets[0])
    return projection.accumulate_sums(
        append_response(data), sum_chunk, data.threads, linear_map.matrix.shape[1] ** 2 / 16
    )


def compute_trend_p_value(analysis: HessianAnalysis, d: int) -> float:
    """Return the p-value of the hypothesis that b lies in the span of the `d` leading Hessian directions."""
    if d == analysis.whitening.rank or not analysis.noise_variance:
        return float(d > 0)
    linear_map = _make_influence_map(analysis.regression, analysis.spectrum, d)
    sums = analysis.source.reduce(partial(_accumulate_influence, linear_map))
    trailing_trend = _project_trend(analysis.regression, analysis.spectrum)[d:]
    return _compute_trend_tail(trailing_trend, analysis.total_weight, *sums)


@kernel
def _make_directions_without_trend(spectrum: Spectrum, regression: Regression) -> Directions:
    """Return the result of `make_directions` with b set to zero: the eigenvectors of `spectrum` only."""
    whitening, scaler, mean, variance, trend, residual_coefficients, rounding_variance, use_float32 = regression
    without_trend = Regression(
        whitening, scaler, mean, variance, zeros(len(trend)), residual_coefficients, rounding_variance, use_float32
    )
    return make_directions(spectrum, without_trend)


@internal_kernel
def _choose_dimension(problem: Problem, state: HessianState) -> DimensionChoice:
    """Run pHd's general tests on `state`, and add b if the trend test rejects at `problem.alpha`."""
    directions_with_trend, d, tests = phd_test.choose_dimension(problem, state)
    if len(tests) and d < len(state.statistics):
        t = map_rows(state.XY, empty(0, np.uint32), _make_influence_map(state.regression, state.spectrum, d)).t
        influence_gram, pooled_variance = _compute_influence_sums(t, empty(0))
        trailing_trend = _project_trend(state.regression, state.spectrum)[d:]
        if _compute_trend_tail(trailing_trend, float(len(t)), influence_gram, pooled_variance) <= problem.alpha:
            return DimensionChoice(directions_with_trend, d + 1, tests)
    return DimensionChoice(_make_directions_without_trend(state.spectrum, state.regression), d, tests)


def _compute_outside_trend_r2(d: int, analysis: HessianAnalysis) -> FloatArray:
    """Return, in an array, the fraction of var(y) that b explains outside the `d` leading Hessian directions."""
    trailing_trend = _project_trend(analysis.regression, analysis.spectrum)[d:]
    return np.array([(trailing_trend**2).sum() / analysis.regression.variance])


class _OlsPhdMethod(NamedMethod):
    """The method `ols_phd`, which follows pHd's dimension tests with a test of whether b adds a direction."""

    def describe_directions(self, non_eigenvector_count: int, dimension: int) -> tuple[str, ...]:
        """Return the source of each of `dimension` directions; the first `non_eigenvector_count` are b."""
        return (("least squares",) * non_eigenvector_count + ("the residuals' Hessian",) * dimension)[:dimension]

    def choose_dimension(self, analysis: HessianAnalysis, deduplicated_analysis: HessianAnalysis) -> SelectedDirections:
        """Choose the number of Hessian directions of `analysis`, and add b if it lies outside their span."""
        directions_with_trend, d, test = super().choose_dimension(analysis, deduplicated_analysis)
        if analysis.whitening.shrinkage and d < deduplicated_analysis.whitening.rank:
            compute_r2 = partial(_compute_outside_trend_r2, d)
            p_value = parallel_analysis.run_parallel_analysis(deduplicated_analysis, compute_r2)[0].p_value
        else:
            p_value = compute_trend_p_value(deduplicated_analysis, d)
        if p_value <= analysis.options.alpha:
            return SelectedDirections(directions_with_trend, d + 1, test)
        return SelectedDirections(_make_directions_without_trend(analysis.spectrum, analysis.regression), d, test)


OLS_PHD = _OlsPhdMethod(
    name="ols_phd",
    title="Least squares with pHd",
    assumes=CONSTANT_VARIANCE_CONDITION,
    has_eigenvalues=False,
    estimator=HessianEstimator(
        phd.accumulate_sums, phd.finalize_hessian, is_detrended=True, make_directions=make_directions
    ),
    test=phd.DIMENSION_TEST._replace(choose_dimension=_choose_dimension),
)
