"""The estimators of the average Hessian of E[y | x]. One pass fits the linear trend, and a second accumulates sums.

In this module y is the last column of the scaled rows, so that the residual e is a linear function of a row.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from .._data import DEFAULT_SLICES, EMPTY, Dataset, Options, Response, SliceSpec, Table, TooFewRowsError, check_memory
from .._jit import empty, internal_kernel, kernel, make_kernel_type, zeros
from .._kernels import linear_algebra
from .._kernels.gram import pad_width
from .._kernels.moments import SliceMoments, compute_view_moments
from .._kernels.null_weights import compute_suffix_sums
from .._kernels.rows import ColumnScaler, RowRangeView, append_column, estimate_scaler
from .._kernels.slicing import SliceRule
from .._kernels.whitening import EPSILON
from .._moments.map_reduce import sum_over_views
from .._moments.precision import is_float32_accurate, is_float32_faster
from .._moments.sampling import MergeableSample, equalize_stratum_weights, find_dominant_value
from .._moments.slice_moments import compute_slice_moments
from .._moments.slicing import CONSTANT_Y_MESSAGE, NO_SLICE_REQUIREMENTS
from .._moments.source import Source
from .._typing import FloatArray, Matrix, Vector
from .analysis import Analysis, Estimator
from .compiled_solver import (
    DimensionChoice,
    Directions,
    Problem,
    Solution,
    Solver,
    Spectrum,
    is_whitening_usable,
    make_fallback_solution,
    make_untested_choice,
)
from .trend import compute_response_trend
from .whitening import Whitening, compute_checked_whitening, compute_whitening

PEAK_MATRIX_COUNT = 18  # The measured peak memory of a pHd fit, in p x p matrices.
# Bounds the error of solving for the trend b, as a multiple of the rounding error times sqrt(condition number).
SOLVER_ERROR_FACTOR = 32
NO_SLICES = SliceRule(NO_SLICE_REQUIREMENTS, EMPTY, max_class_count=0, slice_count=0)


class Regression(NamedTuple):
    """The linear regression of the scaled y on z. Its residual is `e = (scaled row - mean) @ residual_coefficients`."""

    whitening: Whitening
    scaler: ColumnScaler  # for rows (x, y)
    mean: Vector  # of the scaled rows (x, y)
    variance: float  # of the scaled y
    trend: Vector  # b = cov(z, y)
    residual_coefficients: Vector
    rounding_variance: float  # the variance below which e is rounding error
    use_float32: bool  # whether products may be computed in float32


class HessianSums(NamedTuple):
    """The weighted sums over rows from which a Hessian is computed."""

    products: Matrix
    residual_square_sum: float  # the sum of weight * e**2


class Hessian(NamedTuple):
    """An estimated average Hessian."""

    matrix: Matrix  # in z
    noise_variance: float  # the variance that scales the test statistics; exactly 0 if e is only rounding error


class HessianState(NamedTuple):
    """The counterpart of `HessianAnalysis` in compiled code, which is passed to the dimension tests."""

    XY: RowRangeView
    regression: Regression
    is_detrended: bool
    noise_variance: float
    spectrum: Spectrum
    directions: Directions
    statistics: Vector


type HessianDimensionKernel = Annotated[Any, make_kernel_type([Problem, HessianState], DimensionChoice)]
# (XY, weights, regression) -> sums
type AccumulateKernel = Annotated[Any, make_kernel_type([RowRangeView, Vector, Regression], HessianSums)]
# (sums, total weight, regression) -> Hessian
type FinalizeKernel = Annotated[Any, make_kernel_type([HessianSums, float, Regression], Hessian)]
type DirectionsKernel = Annotated[Any, make_kernel_type([Spectrum, Regression], Directions)]
# row count -> the maximum supported rank of X
type MaxRankKernel = Annotated[Any, make_kernel_type([int], int)]


def append_response(data: Dataset) -> Table:
    """Return `data.X` with y as its last column. Raises ValueError unless y is one numeric or boolean response."""
    y = data.y[0]
    if len(data.y) > 1:
        raise ValueError(f"pHd takes one response, but y has {len(data.y)}; use a sliced method or 'auto'")
    if y.is_categorical and (y.levels is None or y.levels.dtype != bool):
        raise ValueError("pHd needs a numeric y, but y is categorical; use a sliced method or 'auto'")
    return data.X.append_response(y.to_numeric())


def compute_joint_moments(data: Dataset) -> SliceMoments:
    """Return the mean and covariance of the rows (x, y) of `data`, as a single slice."""
    p = data.X.p
    check_memory(
        PEAK_MATRIX_COUNT * p * p,
        f"the covariance matrix of {p} predictors, with its Hessian,",
        "use fewer predictors",
    )
    return compute_slice_moments(data._replace(X=append_response(data)))


@kernel
def drop_response(joint_moments: SliceMoments) -> SliceMoments:
    """Return the moments of x alone, by removing the last column from `joint_moments`."""
    p = joint_moments.means.shape[1] - 1
    means, covariances = empty((1, p)), empty((1, p, p))
    for i in range(p):
        means[0, i] = joint_moments.means[0, i]
        for j in range(p):
            covariances[0, i, j] = joint_moments.covariances[0, i, j]
    scaler = ColumnScaler(joint_moments.scaler.shift[:p], joint_moments.scaler.scale[:p])
    return SliceMoments(
        scaler, joint_moments.row_counts, joint_moments.weights, joint_moments.weight_norms, means, covariances
    )


@kernel
def fit_linear_trend(joint_moments: SliceMoments, whitening: Whitening, is_detrended: bool) -> Regression:
    """Regress y on z. The residual e is `y - mean(y) - b'z` if `is_detrended`, and `y - mean(y)` otherwise."""
    matrix = whitening.matrix
    p, rank = matrix.shape
    scaler = joint_moments.scaler
    mean = joint_moments.means[0]
    covariance = joint_moments.covariances[0]
    trend = zeros(rank)
    for j in range(p):
        for k in range(rank):
            trend[k] += matrix[j, k] * covariance[p, j]
    residual_coefficients = zeros(p + 1)
    residual_coefficients[p] = 1.0
    if not is_detrended:
        return Regression(whitening, scaler, mean, covariance[p, p], trend, residual_coefficients, 0.0, False)

    inverse_trace = 0.0  # of the correlation matrix; it estimates the condition number
    for j in range(p):
        for k in range(rank):
            residual_coefficients[j] -= matrix[j, k] * trend[k]
            inverse_trace += matrix[j, k] ** 2 * abs(covariance[j, j])
    input_error = solver_error = 0.0  # in units of EPSILON
    for j in range(p + 1):
        input_error += abs(residual_coefficients[j] * (scaler.shift[j] * scaler.scale[j] + mean[j]))
        solver_error += abs(residual_coefficients[j]) * np.sqrt(abs(covariance[j, j]))
    rounding_variance = (EPSILON * (input_error + SOLVER_ERROR_FACTOR * solver_error * np.sqrt(inverse_trace))) ** 2
    return Regression(whitening, scaler, mean, covariance[p, p], trend, residual_coefficients, rounding_variance, False)


@kernel
def decompose_hessian(hessian: Hessian) -> Spectrum:
    """Return the eigendecomposition of `hessian.matrix`."""
    values, vectors = linear_algebra.decompose_symmetric(hessian.matrix, True)
    return Spectrum(values, vectors)


@kernel
def make_eigenvector_directions(spectrum: Spectrum, regression: Regression) -> Directions:
    """Return the eigenvectors as directions, with eigenvalues in the units of y and their magnitudes as importance."""
    eigenvalues, importance = empty(len(spectrum.values)), empty(len(spectrum.values))
    for k in range(len(eigenvalues)):
        eigenvalues[k] = spectrum.values[k] / regression.scaler.scale[-1]
        importance[k] = abs(eigenvalues[k])
    return Directions(spectrum.vectors, importance, eigenvalues, 0)


@kernel
def get_unrestricted_max_rank(n: int) -> int:
    """Return `n`, a maximum rank that no X of `n` rows exceeds."""
    return n


@kernel
def compute_statistic_divisor(noise_variance: float, n: float) -> float:
    """Return twice `noise_variance`, converted to the denominator `n - 1`."""
    return 2 * noise_variance * n / (n - 1)


@kernel
def compute_phd_statistics(spectrum: Spectrum, noise_variance: float, n: float) -> FloatArray:
    """Return `n * sum(values[m:] ** 2) / compute_statistic_divisor(...)` for each m; zeros if `noise_variance` is 0."""
    squared_values = empty(len(spectrum.values))
    for k in range(len(squared_values)):
        squared_values[k] = spectrum.values[k] ** 2
    factor = n / compute_statistic_divisor(noise_variance, n) if noise_variance else 0.0
    return compute_suffix_sums(squared_values, factor)


@internal_kernel
def _skip_dimension_tests(problem: Problem, state: HessianState) -> DimensionChoice:
    """Return the directions of `state` without running any test."""
    return make_untested_choice(state.directions)


@internal_kernel
def solve_hessian(
    problem: Problem,
    is_detrended: bool,
    accumulate_sums: AccumulateKernel,
    finalize_hessian: FinalizeKernel,
    make_directions: DirectionsKernel,
    get_max_rank: MaxRankKernel,
    choose_dimension: HessianDimensionKernel,
) -> Solution:
    """Solve `problem` with the kernels of a Hessian estimator, or mark it as unsolved if it needs the fallback."""
    XY = append_column(problem.X, problem.y)
    weights = problem.weights
    empty_vector = empty(0)
    scaler = estimate_scaler(XY, weights)
    is_stable, joint_moments = compute_view_moments(XY, empty_vector, weights, empty_vector, 1, scaler)
    if not (is_stable and joint_moments.covariances[0, -1, -1] > 0):
        return make_fallback_solution(problem)
    whitening = compute_whitening(drop_response(joint_moments), 0.0, False)
    if not is_whitening_usable(whitening) or whitening.matrix.shape[1] > get_max_rank(whitening.n):
        return make_fallback_solution(problem)
    regression = fit_linear_trend(joint_moments, whitening, is_detrended)
    hessian = finalize_hessian(accumulate_sums(XY, weights, regression), joint_moments.weights[0], regression)
    spectrum = decompose_hessian(hessian)
    statistics = compute_phd_statistics(spectrum, hessian.noise_variance, whitening.effective_n)
    directions = make_directions(spectrum, regression)
    state = HessianState(XY, regression, is_detrended, hessian.noise_variance, spectrum, directions, statistics)
    choice = choose_dimension(problem, state)
    trend = compute_response_trend(joint_moments)
    return Solution(True, whitening, choice, statistics, empty_vector, empty_vector, trend)


def _accumulate_batch(
    accumulate_sums: AccumulateKernel, regression: Regression, gram_width: int, data: Dataset
) -> HessianSums:
    """Return the total of `accumulate_sums` over the batch `data`, in float32 if that is faster and accurate."""
    covariance = regression.whitening.covariance
    if is_float32_faster(data.X) and is_float32_accurate(covariance, covariance.diagonal(), data.effective_n):
        regression = regression._replace(use_float32=True)

    def compute_partial_sum(XY: RowRangeView, rows: slice) -> HessianSums:
        return accumulate_sums(XY, data.weights[rows], regression)

    sums = sum_over_views(append_response(data), compute_partial_sum, gram_width, data.threads)
    if regression.use_float32:  # All batches must have the same padding to be merged.
        padded_width = pad_width(data.X.p)
        sums = sums._replace(products=sums.products[:padded_width, :padded_width].copy())
    return sums


@dataclass
class HessianEstimator(Estimator):
    """A principal Hessian directions (pHd) method, defined by the kernels that accumulate and finalize its Hessian."""

    accumulate_sums: AccumulateKernel
    finalize_hessian: FinalizeKernel
    is_detrended: bool  # whether the linear trend is subtracted from y
    make_directions: DirectionsKernel = make_eigenvector_directions
    get_max_rank: MaxRankKernel = get_unrestricted_max_rank
    max_rank_reason: str = ""  # ends the error message if the rank of X exceeds the maximum
    count_features: Callable[[int], int] = int  # maps p to the number of features that `accumulate_sums` computes
    solve: Solver = field(init=False)
    uses_slices = False

    def __post_init__(self) -> None:
        self.solve = self.make_solver(_skip_dimension_tests)

    def make_solver(self, choose_dimension: HessianDimensionKernel) -> Solver:
        """Return `solve_hessian` bound to this estimator's kernels and to `choose_dimension`."""
        # A kernel can close over local variables, but not over `self`.
        is_detrended = self.is_detrended
        accumulate_sums = self.accumulate_sums
        finalize_hessian = self.finalize_hessian
        make_directions = self.make_directions
        get_max_rank = self.get_max_rank

        @internal_kernel
        def solve(problem: Problem) -> Solution:
            return solve_hessian(
                problem,
                is_detrended,
                accumulate_sums,
                finalize_hessian,
                make_directions,
                get_max_rank,
                choose_dimension,
            )

        return solve

    def get_gram_width(self, p: int) -> int:
        """Return the number of features that `accumulate_sums` computes from `p` columns."""
        return self.count_features(p)

    def make_slice_rule(self, y: Response, p: int, options: Options) -> SliceRule | None:
        """Return the empty slice rule, or None if `y` is categorical or stored as codes of levels."""
        return None if y.is_categorical or y.levels is not None else NO_SLICES

    def analyze(
        self, source: Source, options: Options, needs_test: bool = False, whitening: Whitening | None = None
    ) -> HessianAnalysis:
        """Estimate the Hessian in two passes over `source`, and decompose it. See `Estimator.analyze`."""
        joint_moments = source.reduce(compute_joint_moments)
        if joint_moments.covariances.item(-1) <= 0:
            raise ValueError(CONSTANT_Y_MESSAGE)
        whitening = whitening or compute_checked_whitening(
            drop_response(joint_moments), options, source.is_standardized
        )
        if whitening.rank > (max_rank := self.get_max_rank(whitening.n)):
            raise TooFewRowsError(
                f"X has rank {whitening.rank}, but {whitening.n} rows allow at most {max_rank}: {self.max_rank_reason}"
            )
        regression = fit_linear_trend(joint_moments, whitening, self.is_detrended)
        total_weight = joint_moments.weights.item() / source.weight_scale
        gram_width = self.get_gram_width(len(whitening.mean))
        sums = source.reduce(partial(_accumulate_batch, self.accumulate_sums, regression, gram_width))
        hessian = self.finalize_hessian(sums, total_weight, regression)
        return HessianAnalysis(
            estimator=self,
            source=source,
            options=options,
            whitening=whitening,
            spectrum=decompose_hessian(hessian),
            total_weight=total_weight,
            slice_statistics=None,
            trend=compute_response_trend(joint_moments),
            regression=regression,
            noise_variance=hessian.noise_variance,
        )


@dataclass
class HessianAnalysis(Analysis):
    """The result of `HessianEstimator.analyze`."""

    estimator: HessianEstimator
    regression: Regression
    noise_variance: float

    @property
    def contrast_count(self) -> int:
        """Always 1, because the Hessian uses a single function of y."""
        return 1

    @property
    def max_dimension(self) -> int:
        """The rank of X."""
        return self.whitening.rank

    def get_directions(self) -> Directions:
        """Return the directions that the estimator derives from the spectrum and the linear trend."""
        return self.estimator.make_directions(self.spectrum, self.regression)

    def compute_statistics(self) -> FloatArray:
        """Return the pHd test statistic of each null dimension."""
        return compute_phd_statistics(self.spectrum, self.noise_variance, self.whitening.effective_n)

    def compute_eigenvalue_magnitudes(self) -> FloatArray:
        """Return the absolute eigenvalues, divided by the noise standard deviation unless it is 0."""
        return abs(self.spectrum.values) / (self.noise_variance**0.5 or 1.0)

    def get_solver_inputs(self, data: Dataset) -> tuple[FloatArray, SliceRule]:
        """Return the numeric y of `data`, or zeros if the residual is only rounding error, and the empty slice rule."""
        return data.y[0].to_numeric() if self.noise_variance else np.zeros(data.X.n), NO_SLICES

    def draw_balanced_sample(self, size: int) -> tuple[Dataset, SliceSpec]:
        """Return about `size` rows in which a dominant value of y is undersampled, and the default `slices`."""
        data = self.source.reduce(partial(MergeableSample.from_dataset, size=size, balance=True)).to_dataset()
        dominant_value, dominant_fraction = find_dominant_value(data)
        strata = (data.y[0].values == dominant_value) & (dominant_fraction > 0.5)
        return equalize_stratum_weights(data, strata.astype(np.intp)), DEFAULT_SLICES
