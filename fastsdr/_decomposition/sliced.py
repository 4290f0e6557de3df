"""The estimators that compare the moments of the whitened predictors z between slices of y."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from .._data import CLASS_SLICES, EMPTY, Dataset, Options, Response, SliceSpec
from .._jit import empty, internal_kernel, kernel, make_kernel_type
from .._kernels.moments import SliceMoments, compute_view_moments, normalize_to_unit_sum
from .._kernels.null_weights import compute_suffix_sums
from .._kernels.rows import estimate_scaler
from .._kernels.slicing import SliceRequirements, SliceRule, compute_per_value_cuts, compute_slice_edges
from .._kernels.weights import compute_effective_n
from .._moments.sampling import MergeableSample, equalize_stratum_weights
from .._moments.slice_moments import aggregate_slices, change_scaler
from .._moments.slice_statistics import SliceStatistics
from .._moments.slicing import (
    GridSlicing,
    Slicing,
    argsort_classes,
    check_class_count,
    check_slice_sizes,
    make_slice_rule,
)
from .._moments.source import Source
from .._parallel import MAX_SMALL_MATRIX_ORDER
from .._typing import (
    FloatArray,
    IntArray,
    MutableVector,
    Vector,
)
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
from .slice_weighting import SliceWeighting, compute_slice_weighting
from .sliced_spectrum import (
    MatrixFactorKernel,
    WhitenedSlices,
    compute_large_spectrum,
    compute_sliced_spectrum,
    whiten_slice_means,
)
from .trend import NO_SLICE_LEVELS, compute_slice_order_sign, compute_slice_trend
from .whitening import (
    Whitening,
    compute_checked_whitening,
    compute_whitened_covariance,
    compute_whitening,
)

# The minimum number of standard deviations by which per-value slices must increase the between-slice variance.
CLASS_CODE_MARGIN_SD = 4.0


class SlicedState(NamedTuple):
    """The counterpart of `SlicedAnalysis` in compiled code, which is passed to the dimension tests."""

    moments: SliceMoments
    whitening: Whitening
    slices: WhitenedSlices
    spectrum: Spectrum
    cuts: Vector
    directions: Directions


# Returns a method's test statistics for the null dimensions m = 0, 1, ...
type StatisticsKernel = Annotated[Any, make_kernel_type([WhitenedSlices, Spectrum, Whitening], MutableVector)]
type SlicedDimensionKernel = Annotated[Any, make_kernel_type([Problem, SlicedState], DimensionChoice)]


@kernel
def compute_eigenvalue_statistics(slices: WhitenedSlices, spectrum: Spectrum, whitening: Whitening) -> MutableVector:
    """Return the default test statistic, `effective_n * sum(spectrum.values[m:])`, for each null dimension m."""
    return compute_suffix_sums(spectrum.values, whitening.effective_n)


@internal_kernel
def _estimate_between_slice_variance(moments: SliceMoments, whitening: Whitening) -> tuple[float, float]:
    """Return the between-slice variance of z minus its null expectation, and the null variance of that estimate."""
    proportions = normalize_to_unit_sum(moments.weights)
    means = whiten_slice_means(moments, whitening)
    covariance = compute_whitened_covariance(whitening)
    trace = diagonal_square_sum = 0.0
    for j in range(len(covariance)):
        trace += covariance[j, j]
        diagonal_square_sum += covariance[j, j] ** 2
    between_variance = trace / whitening.effective_n
    null_variance = 0.0
    for s in range(len(proportions)):
        noise_factor = proportions[s] * (moments.weight_norms[s] / moments.weights[s]) ** 2
        between_variance -= noise_factor * trace
        null_variance += 2 * noise_factor**2 * diagonal_square_sum
        for j in range(len(covariance)):
            between_variance += proportions[s] * means[s, j] ** 2
    return between_variance, null_variance


@kernel
def needs_slice_per_value(default: SliceMoments, per_value: SliceMoments, whitening: Whitening) -> bool:
    """Return whether the `default` slices lose most of the between-slice variance of `per_value`, significantly.

    That happens if the values of y are class codes, whose order is arbitrary.
    """
    per_value_variance, null_variance = _estimate_between_slice_variance(per_value, whitening)
    lost_variance = per_value_variance - _estimate_between_slice_variance(default, whitening)[0]
    return lost_variance > per_value_variance / 2 and lost_variance > CLASS_CODE_MARGIN_SD * np.sqrt(null_variance)


@internal_kernel
def _skip_dimension_tests(problem: Problem, state: SlicedState) -> DimensionChoice:
    """Return the directions of `state` without running any test."""
    return make_untested_choice(state.directions)


@internal_kernel
def solve_sliced(
    problem: Problem,
    is_second_order: bool,
    compute_matrix_factor: MatrixFactorKernel,
    compute_statistics: StatisticsKernel,
    choose_dimension: SlicedDimensionKernel,
) -> Solution:
    """Solve `problem` with the kernels of a sliced estimator, or mark it as unsolved if it needs the fallback."""
    X, y, weights, rule, shared_whitening, needs_statistics, _ = problem
    empty_vector = empty(0)
    n = compute_effective_n(weights, weights) if len(weights) else X.n
    edges = compute_slice_edges(y, weights, empty_vector, n, rule)
    cuts = edges[:-1] if rule.max_class_count else edges
    scaler = shared_whitening.scaler if shared_whitening.n else estimate_scaler(X, weights)
    pooled_gram_count = 0 if shared_whitening.n else 1
    gram_count = len(cuts) + 1 if rule.requirements.needs_covariances else pooled_gram_count

    is_stable, moments = compute_view_moments(X, y, weights, cuts, gram_count, scaler)
    if not is_stable or len(cuts) == 0:
        return make_fallback_solution(problem)
    whitening = shared_whitening if shared_whitening.n else compute_whitening(moments, 0.0, False)
    if not is_whitening_usable(whitening):
        return make_fallback_solution(problem)
    per_value_cuts = compute_per_value_cuts(y, weights, empty_vector, rule, cuts)
    if len(per_value_cuts):
        per_value_moments = compute_view_moments(X, y, weights, per_value_cuts, 0, scaler)[1]
        if needs_slice_per_value(moments, per_value_moments, whitening):
            return make_fallback_solution(problem)
    min_size = max(rule.requirements.min_size, 2) if rule.max_class_count else rule.requirements.min_size
    for row_count in moments.row_counts:
        if row_count < min_size:
            return make_fallback_solution(problem)

    slices, spectrum = compute_sliced_spectrum(moments, whitening, compute_matrix_factor, is_second_order)
    max_dimension = len(spectrum.values) if is_second_order else min(len(spectrum.values), len(cuts))
    directions = Directions(spectrum.vectors, spectrum.values[:max_dimension], spectrum.values, 0)
    statistics = compute_statistics(slices, spectrum, whitening) if needs_statistics else empty_vector
    choice = choose_dimension(problem, SlicedState(moments, whitening, slices, spectrum, cuts, directions))
    order_sign = 0.0 if rule.max_class_count and len(edges) > 2 else 1.0
    trend = compute_slice_trend(moments, empty(0, np.int64), order_sign)
    return Solution(True, whitening, choice, statistics, edges, moments.row_counts, trend)


def _reorder_classes(slice_statistics: SliceStatistics, class_order: tuple[str, ...] | None) -> SliceStatistics:
    """Return `slice_statistics` with its class slices in `class_order`. Raises ValueError for several responses."""
    slicing, moments = slice_statistics
    if isinstance(slicing, GridSlicing):
        raise ValueError("this method needs the order of y, and several responses have none; use 'sir' or 'auto'")
    if slicing.classes is None or class_order is None:
        return slice_statistics
    old_indices = argsort_classes(slicing.classes, class_order)
    new_indices = np.argsort(old_indices)
    return SliceStatistics(
        GridSlicing((slicing,), new_indices + 0.0, slicing.size, slicing.classes[old_indices]),
        aggregate_slices(slicing.size, [(moments, new_indices)], moments.is_pooled, moments.scaler),
    )


@dataclass
class SlicedEstimator(Estimator):
    """An inverse regression method, defined by the kernel that computes the factor A of its candidate matrix A'A."""

    compute_matrix_factor: MatrixFactorKernel
    is_second_order: bool  # whether the factor uses the slice covariances
    default_slice_count: int
    min_default_slice_size: int  # in rows; a second-order method raises it to at least p
    compute_statistics: StatisticsKernel = compute_eigenvalue_statistics
    uses_slice_order: bool = False  # whether the factor depends on the order of the slices
    solve: Solver = field(init=False)
    uses_slices = True

    def __post_init__(self) -> None:
        self.solve = self.make_solver(_skip_dimension_tests)

    def make_solver(self, choose_dimension: SlicedDimensionKernel) -> Solver:
        """Return `solve_sliced` bound to this estimator's kernels and to `choose_dimension`."""
        # A kernel can close over local variables, but not over `self`.
        is_second_order = self.is_second_order
        compute_matrix_factor = self.compute_matrix_factor
        compute_statistics = self.compute_statistics

        @internal_kernel
        def solve(problem: Problem) -> Solution:
            return solve_sliced(problem, is_second_order, compute_matrix_factor, compute_statistics, choose_dimension)

        return solve

    def get_requirements(self, dimension: int | None, needs_test: bool, p: int) -> SliceRequirements:
        """Return the requirements for `dimension` directions of `p` columns, and a general test if `needs_test`."""
        if self.is_second_order:
            return SliceRequirements(
                default_count=self.default_slice_count,
                min_default_size=max(self.min_default_slice_size, p),
                min_size=2,
                needs_covariances=True,
            )
        return SliceRequirements(
            default_count=self.default_slice_count,
            min_default_size=self.min_default_slice_size,
            min_count=max(2, min(dimension or 0, p) + 1),
            needs_covariances=needs_test,
        )

    def make_slice_rule(self, y: Response, p: int, options: Options) -> SliceRule | None:
        """Return the slice rule to pass to `solve`, or None if the classes of `y` must be reordered first."""
        if self.uses_slice_order and y.class_order:
            return None
        requirements = self.get_requirements(options.dimension, options.dimension is None, p)
        return make_slice_rule(y, options.slices, requirements)

    def analyze(
        self, source: Source, options: Options, needs_test: bool = False, whitening: Whitening | None = None
    ) -> SlicedAnalysis:
        """Slice `source`, by value if y contains class codes, and decompose the result. See `Estimator.analyze`."""
        slice_statistics, per_value = source.compute_slice_statistics(
            options.slices, partial(self.get_requirements, options.dimension, needs_test)
        )
        check_class_count(slice_statistics.slicing, options.slices)
        min_size = 2 if self.is_second_order else 1
        check_slice_sizes(slice_statistics.slicing, slice_statistics.moments.sizes, min_size)
        if self.uses_slice_order:
            slice_statistics = _reorder_classes(slice_statistics, source.metadata.class_order)
        whitening = whitening or compute_checked_whitening(slice_statistics.moments, options, source.is_standardized)
        if per_value and needs_slice_per_value(
            slice_statistics.moments, change_scaler(per_value.moments, whitening.scaler), whitening
        ):
            if (self.is_second_order or needs_test) and per_value.moments.is_pooled:
                per_value = source.reduce(partial(SliceStatistics.from_dataset, per_value.slicing, True))
            slice_statistics = SliceStatistics(per_value.slicing, change_scaler(per_value.moments, whitening.scaler))
        return self.analyze_slice_statistics(slice_statistics, source, options, whitening, needs_test)

    def analyze_slice_statistics(
        self,
        slice_statistics: SliceStatistics,
        source: Source,
        options: Options,
        whitening: Whitening,
        needs_test: bool,
    ) -> SlicedAnalysis:
        """Return the analysis of the precomputed `slice_statistics` and `whitening`, without a pass over `source`."""
        moments = slice_statistics.moments
        if (self.is_second_order or needs_test) and moments.is_pooled:
            raise ValueError("these moments were accumulated for a given dimension, and have no slice covariances")
        arguments = moments, whitening, self.compute_matrix_factor, self.is_second_order
        if len(whitening.mean) <= MAX_SMALL_MATRIX_ORDER:
            slices, spectrum = compute_sliced_spectrum(*arguments)
        else:
            slices, spectrum = compute_large_spectrum(
                *arguments, needs_test=needs_test, k=options.dimension, threads=source.threads
            )
        order_sign = compute_slice_order_sign(slice_statistics.slicing, source.metadata.class_order)
        return SlicedAnalysis(
            estimator=self,
            source=source,
            options=options,
            whitening=whitening,
            spectrum=spectrum,
            total_weight=sum(moments.weights.tolist()) / source.weight_scale,
            slice_statistics=slice_statistics,
            trend=compute_slice_trend(moments, NO_SLICE_LEVELS, order_sign),
            slices=slices,
        )


def _sample_by_slice(
    slicing: Slicing | GridSlicing, slice_proportions: FloatArray, size: int, data: Dataset
) -> MergeableSample:
    """Sample about `size` rows of `data` with equally many draws per slice, and replace y by the slice index."""
    slice_indices = slicing.assign_slices(data.y)
    weights = data.get_full_weights() * (slice_proportions.min() / slice_proportions)[slice_indices]
    y = (Response(slice_indices + 0.0, is_categorical=True),)
    return MergeableSample.from_dataset(data._replace(y=y, weights=weights), size)


@dataclass
class SlicedAnalysis(Analysis):
    """The result of `SlicedEstimator.analyze`."""

    estimator: SlicedEstimator
    slice_statistics: SliceStatistics
    slices: WhitenedSlices
    slice_levels: IntArray | None = None  # each slice's level index, if y was sliced within the levels of a factor

    @property
    def contrast_count(self) -> int:
        """The number of slices minus the number of levels of the conditioning factor, or minus 1 without a factor."""
        return len(self.slices.proportions) - (1 if self.slice_levels is None else int(self.slice_levels[-1]) + 1)

    @property
    def max_dimension(self) -> int:
        """The rank of X, limited to `contrast_count` for a first-order method."""
        return self.whitening.rank if self.estimator.is_second_order else min(self.whitening.rank, self.contrast_count)

    @cached_property
    def weighting(self) -> SliceWeighting:
        """The slice proportions and weight corrections that the tests use."""
        return compute_slice_weighting(
            self.slice_statistics.moments,
            self.whitening,
            NO_SLICE_LEVELS if self.slice_levels is None else self.slice_levels,
        )

    def get_directions(self) -> Directions:
        """Return the eigenvectors as directions, with the eigenvalues as their importance."""
        values, vectors = self.spectrum
        return Directions(vectors, importance=values, eigenvalues=values, non_eigenvector_count=0)

    def compute_statistics(self) -> FloatArray:
        """Return the estimator's test statistic for each null dimension."""
        return self.estimator.compute_statistics(self.slices, self.spectrum, self.whitening)

    def compute_eigenvalue_magnitudes(self) -> FloatArray:
        """Return the first `max_dimension` eigenvalues, which are nonnegative."""
        return self.spectrum.values[: self.max_dimension]

    def get_solver_inputs(self, data: Dataset) -> tuple[FloatArray, SliceRule]:
        """Return the slice keys of `data`, and a rule that slices a permutation of them as this analysis did."""
        slicing = self.slice_statistics.slicing
        requirements = self.estimator.get_requirements(self.options.dimension, False, data.X.p)
        keys, cuts = slicing.get_keys_and_cuts(data.y)
        # Weighted quantiles change under a permutation, so cut points that are quantiles must be recomputed.
        if self.whitening.is_weighted and slicing.cut_points is not None:
            rule = make_slice_rule(data.y[0], self.options.slices, requirements)
            if np.array_equal(compute_slice_edges(keys, data.weights, EMPTY, data.effective_n, rule), cuts):
                return keys, rule
        return keys, SliceRule(requirements, cuts, max_class_count=0, slice_count=0)

    def draw_balanced_sample(self, size: int) -> tuple[Dataset, SliceSpec]:
        """Return about `size` rows, drawn equally from all slices with the slice index as y, and class `slices`."""
        sample_batch = partial(_sample_by_slice, self.slice_statistics.slicing, self.slices.proportions, size)
        data = self.source.reduce(sample_batch).to_dataset()
        return equalize_stratum_weights(data, data.y[0].values.astype(np.intp)), CLASS_SLICES
