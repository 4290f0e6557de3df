"""Define the interface of a method, and how a named method builds a `Fit` from its estimator and dimension test."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from .._data import EMPTY, DataMetadata, Dataset, Options, SliceSpec, TooFewRowsError
from .._decomposition.analysis import Analysis, Estimator
from .._decomposition.censored import CensoredEstimator
from .._decomposition.compiled_solver import (
    Directions,
    FitArrays,
    ReductionStack,
    Solver,
    fit_at_dimension,
    fit_with_dimension_tests,
)
from .._decomposition.dual_pca import DualPCA
from .._decomposition.partial import PartialEstimator
from .._decomposition.trend import compute_ordered_class_keys
from .._decomposition.whitening import convert_to_input_units
from .._inference import bootstrap, coordinate_tests, parallel_analysis
from .._inference.dimension_tests import (
    DimensionTestSpec,
    choose_dimension,
    convert_compiled_tests,
    iterate_normal_tests,
)
from .._inference.null_distributions import HypothesisResult
from .._moments.duplicates import merge_duplicates
from .._moments.map_reduce import estimate_gram_cycles
from .._moments.slice_statistics import SliceStatistics
from .._moments.slicing import GridSlicing, Slicing, make_slicing
from .._moments.source import InMemorySource, Source
from .._parallel import MAX_SMALL_MATRIX_ORDER, MIN_BLOCK_CYCLES, enter_public_call
from .._results import Bootstrap, DimensionTest, Fit
from .._typing import IntArray

LINEARITY_CONDITION = "E[X | reduced predictors] is linear, as for elliptical X"
CONSTANT_VARIANCE_CONDITION = "X is close to normal: E[X | reduced predictors] is linear and its variance is constant"
MAX_COUNT_TABLE_ROWS = 1000  # Integer weights on at most this many rows may be the counts of a table.
COUNT_TABLE_NOTE = (
    "The weights are integers, but each row counts as one observation; if they are numbers of observations, pass them"
    " as frequency_weights."
)


def _may_be_count_table(data: Dataset) -> bool:
    """Return whether `data` has few rows, with integer weights that were not declared to be frequencies."""
    if data.has_frequencies or data.n > MAX_COUNT_TABLE_ROWS or data.weight_scale <= 1:
        return False
    weights = data.weights * data.weight_scale
    return np.allclose(weights, weights.round(), rtol=1e-12, atol=0)


class Estimate(NamedTuple):
    """A `Fit`, with the slice moments if they exist, so that the caller can update them with more rows."""

    fit: Fit
    slice_statistics: SliceStatistics | None = None


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A dimension reduction method, selected by `name`. `title` and `assumes` are printed in a fit's summary."""

    name: str
    title: str
    assumes: str
    has_eigenvalues: bool = True

    @abstractmethod
    def accepts_argument(self, argument: str) -> bool:
        """Return whether the method supports `argument`: "slices", "select", "clusters", "given" or "events"."""

    @abstractmethod
    def check_options(self, options: Options) -> None:
        """Raise ValueError if `options` has a value that the method does not support."""

    @abstractmethod
    def estimate(self, source: Source, options: Options) -> Estimate:
        """Fit the method to the rows of `source`."""

    def estimate_in_memory(self, data: Dataset, options: Options) -> Estimate:
        """Fit the method to the in-memory rows of `data`, with BLAS threads limited as their size requires."""
        with enter_public_call(data.X.n, data.X.p, runs_tests=options.dimension is None):
            estimate = self._estimate_dataset(data, options)
        fit = estimate.fit
        if len(data.weights) and fit.dimension == 0 and options.dimension is None and _may_be_count_table(data):
            return estimate._replace(fit=replace(fit, notes=(*fit.notes, COUNT_TABLE_NOTE)))
        return estimate

    def _estimate_dataset(self, data: Dataset, options: Options) -> Estimate:
        """Fit the method to `data`. A subclass overrides this to choose an algorithm by the shape of X."""
        return self.estimate(InMemorySource(data), options)

    @abstractmethod
    def resample(self, data: Dataset, options: Options, seeds: IntArray) -> Bootstrap:
        """Return the fit to `data`, with one resample for each of `seeds` but the first, which is `IDENTITY_SEED`."""


def _restore_full_statistics(
    results: Iterator[HypothesisResult], deduplicated_analysis: Analysis, analysis: Analysis
) -> Iterator[HypothesisResult]:
    """Replace the statistics in `results`, which come from `deduplicated_analysis`, by those of `analysis`.

    Duplicate rows then affect only the p-values, and the statistics match their published definitions.
    """
    if deduplicated_analysis is analysis:
        return results
    statistics = chain(analysis.compute_general_statistics().tolist(), repeat(0.0))
    return (result._replace(statistic=statistic) for result, statistic in zip(results, statistics))


class SelectedDirections(NamedTuple):
    """All candidate directions, the number of leading ones to report, and the test that chose that number."""

    directions: Directions
    dimension: int
    test: DimensionTest | None = None


@dataclass(frozen=True, kw_only=True)
class NamedMethod(Method):
    """A published estimator with its tests. If `test` is None, permutation tests choose the dimension."""

    estimator: Estimator
    test: DimensionTestSpec | None = None
    coordinate_tests: coordinate_tests.CoordinateStatistics | None = None
    partial_method: NamedMethod | None = None  # Used instead of this method when `given` is set.
    censored_method: NamedMethod | None = None  # Used instead of this method when y is censored.
    testing_solver: Solver | None = field(init=False)  # Like `estimator.solve`, but `test` chooses the dimension.

    def __post_init__(self) -> None:
        """Build `testing_solver`, which is None if `test` has no kernel."""
        kernel = self.test.choose_dimension if self.test else None
        object.__setattr__(self, "testing_solver", self.estimator.make_solver(kernel) if kernel else None)

    def accepts_argument(self, argument: str) -> bool:
        """Return whether `argument` is "slices" for a sliced method, or is one for which it has a variant."""
        if argument == "slices":
            return self.estimator.uses_slices
        if argument == "events":
            return self.censored_method is not None
        return argument == "given" and self.partial_method is not None

    def check_options(self, options: Options) -> None:
        """Raise ValueError for `slices="numbers"` and for `options` that the estimator does not support."""
        if options.slices.response_type == "numbers":
            raise ValueError(f"slices='numbers' applies to 'auto' only; for {self.name!r}, pass a count of slices")
        self.estimator.check_options(options)

    def get_variant(self, is_censored: bool) -> NamedMethod:
        """Return the method that fits a censored response if `is_censored`, and otherwise this method."""
        if not is_censored or isinstance(self.estimator, CensoredEstimator):
            return self
        if self.censored_method is None:
            raise ValueError(f"{self.name!r} cannot use events; use method 'auto' or 'sir'")
        return self.censored_method

    def attach_partial_method(self, assumes: str) -> NamedMethod:
        """Return a copy that has a `partial_method`, whose assumption is `assumes`.

        The method must be sliced, and its tests must account for the levels of the conditioning factor.
        """
        names = [estimator_field.name for estimator_field in fields(PartialEstimator) if estimator_field.init]
        estimator = PartialEstimator(**{name: getattr(self.estimator, name) for name in names})
        title = f"Partial {self.title[0].lower()}{self.title[1:]}"
        return replace(self, partial_method=replace(self, title=title, assumes=assumes, estimator=estimator))

    def iterate_dimension_tests(
        self, analysis: Analysis, null: str, deduplicated_analysis: Analysis | None = None
    ) -> Iterator[HypothesisResult]:
        """Return an iterator over the asymptotic tests of dimension m = 0, 1, ... under the `null` distribution.

        The "general" tests use `deduplicated_analysis`, which is computed if it is None. The "normal" tests treat
        duplicate rows as independent.
        """
        if self.test is None:
            raise ValueError(f"{self.name!r} has no large-sample test; its test needs permutations of the rows")
        if null == "general":
            deduplicated_analysis = deduplicated_analysis or analysis.deduplicate(needs_test=True)
            results = self.test.iterate_general_tests(deduplicated_analysis)
            return _restore_full_statistics(results, deduplicated_analysis, analysis)
        if self.test.compute_normal_df is None:
            raise ValueError(f"{self.name!r} has no normal-theory test; null must be 'general' or 'permutation'")
        return iterate_normal_tests(analysis, self.test.compute_normal_df)

    def describe_directions(self, non_eigenvector_count: int, dimension: int, /) -> tuple[str, ...] | None:
        """Return `Fit.found_by` for `dimension` directions, or None if all of them are computed in the same way."""
        return None

    # The parameters are `Any` because an override narrows them to its estimator's subclass of `Analysis`.
    def choose_dimension(self, analysis: Any, deduplicated_analysis: Any, /) -> SelectedDirections:
        """Choose the dimension of `analysis` by sequential tests on `deduplicated_analysis`."""
        results: Iterable[HypothesisResult]
        if analysis.whitening.shrinkage:
            null = "parallel analysis"
            compute_magnitudes = type(deduplicated_analysis).compute_eigenvalue_magnitudes
            results = parallel_analysis.run_parallel_analysis(deduplicated_analysis, compute_magnitudes)
        elif self.test is None:
            null = "permutation"
            results = parallel_analysis.iterate_permutation_tests(deduplicated_analysis)
        else:
            null = "general"
            results = self.iterate_dimension_tests(analysis, null, deduplicated_analysis)
        dimension, test = choose_dimension(self.name, null, results, analysis.options.alpha)
        return SelectedDirections(analysis.get_directions(), min(dimension, analysis.max_dimension), test)

    def _analyze_and_select(self, source: Source, options: Options) -> tuple[Analysis, FitArrays, DimensionTest | None]:
        """Run the estimator on `source`, and select its leading directions.

        Return the analysis, the arrays of the fit, and the test that chose the dimension, which is None if
        `options.dimension` is set.
        """
        dimension = options.dimension
        needs_general_test = dimension is None and self.test is not None and not options.shrinkage
        analysis = self.estimator.analyze(source, options, needs_general_test)
        if dimension is None:
            directions, dimension, test = self.choose_dimension(analysis, analysis.deduplicate(needs_general_test))
        elif dimension <= analysis.max_dimension:
            directions, test = analysis.get_directions(), None
        else:
            error_type = TooFewRowsError if dimension <= len(analysis.whitening.mean) else ValueError
            reason = analysis.explain_max_dimension()
            raise error_type(f"dimension can be at most {analysis.max_dimension}, not {dimension}: {reason}")
        arrays = FitArrays(
            n=analysis.whitening.n,
            rank=analysis.whitening.rank,
            non_eigenvector_count=directions.non_eigenvector_count,
            reduction=convert_to_input_units(analysis.whitening, directions.vectors, dimension, analysis.trend),
            importance=directions.importance[:dimension],
            eigenvalues=directions.eigenvalues,
            edges=EMPTY,
            slice_sizes=analysis.slice_statistics.moments.row_counts if analysis.slice_statistics else EMPTY,
        )
        return analysis, arrays, test

    def estimate(self, source: Source, options: Options) -> Estimate:
        """Fit the method to the rows of `source`, in one compiled call if the problem is small."""
        if (variant := self.get_variant(source.is_censored)) is not self:
            return variant.estimate(source, options)
        if fit := self._fit_compiled(source, options):
            return Estimate(fit)
        analysis, arrays, test = self._analyze_and_select(source, options)
        slicing = analysis.slice_statistics.slicing if analysis.slice_statistics else None
        fit = self.make_fit(arrays, slicing, source.metadata, test, analysis.whitening.shrinkage)
        return Estimate(fit, None if source.is_censored else analysis.slice_statistics)

    def _estimate_dataset(self, data: Dataset, options: Options) -> Estimate:
        """Fit the method to `data`. If p >= n, fit its principal component scores, which avoids a p x p matrix."""
        if data.X.p < data.X.n or data.X.p < data.n or data.conditioning_factor:
            return self.estimate(InMemorySource(data), options)
        if (variant := self.get_variant(data.is_censored)) is not self:
            return variant._estimate_dataset(data, options)
        pca = DualPCA(data)
        analysis, arrays, test = self._analyze_and_select(pca.make_source(), pca.resolve_options(options))
        score_directions = arrays.reduction.directions
        trend_z_scores = analysis.compute_trend_z_scores(score_directions)
        arrays = arrays._replace(reduction=pca.convert_to_input_units(score_directions, trend_z_scores))
        slicing = analysis.slice_statistics.slicing if analysis.slice_statistics else None
        # The slice moments are those of the scores, so they cannot be updated with rows of X.
        return Estimate(self.make_fit(arrays, slicing, data.metadata, test, analysis.whitening.shrinkage))

    def resample(self, data: Dataset, options: Options, seeds: IntArray) -> Bootstrap:
        """Return the fit to `data`, and its refits under the bootstrap weights drawn from `seeds`.

        Every resample uses the dimension and the shrinkage of the fit and, for a single response, its slices.
        """
        fit = self.estimate_in_memory(data, options).fit
        if fit.dimension and fit.event_count is not None and fit.event_count < bootstrap.MIN_EVENT_COUNT:
            raise ValueError(
                f"bootstrap needs at least {bootstrap.MIN_EVENT_COUNT} events, not {fit.event_count}: with fewer, its"
                " intervals are too narrow"
            )
        reductions = ReductionStack.zeros(len(seeds), data.X.p, fit.dimension)
        if fit.dimension == 0:
            return bootstrap.align_resamples(fit, reductions)
        data = merge_duplicates(data) or data
        options = options._replace(dimension=fit.dimension, shrinkage=fit.shrinkage)
        if fit.cut_points is not None:
            options = options._replace(slices=SliceSpec(cuts=fit.cut_points))
        can_run_compiled = len(data.y) == 1 and data.X.is_kernel_readable and data.X.p < data.n and not fit.shrinkage
        can_run_compiled &= not (data.has_frequencies or data.is_censored)
        if can_run_compiled and (rule := self.estimator.make_slice_rule(data.y[0], data.X.p, options)):
            bootstrap.run_compiled_resamples(self.estimator, data, data.y[0].values, rule, seeds, reductions)
        unit_ids = bootstrap.get_resampling_unit_ids(data)

        def fit_resample(seed: int) -> Fit:
            """Fit `data` with the bootstrap weights drawn from `seed`."""
            weights = bootstrap.draw_resample_weights(data, unit_ids, seed)
            return self.estimate_in_memory(data._replace(weights=weights / weights.max(), threads=1), options).fit

        bootstrap.run_remaining_resamples(fit_resample, seeds, reductions, data.threads)
        return bootstrap.align_resamples(fit, reductions)

    def has_compiled_solver(self, options: Options, is_weighted: bool) -> bool:
        """Return whether a small problem with these `options` can be solved entirely in compiled code."""
        if options.shrinkage:
            return False
        return options.dimension is not None or (self.test is not None and not is_weighted)

    def get_compiled_row_limit(self, p: int) -> float:
        """Return the row count below which a problem of `p` columns is small enough for one compiled call."""
        gram_width = self.estimator.get_gram_width(p)
        return MIN_BLOCK_CYCLES / estimate_gram_cycles(gram_width) if gram_width <= MAX_SMALL_MATRIX_ORDER else 0

    def _fit_compiled(self, source: Source, options: Options) -> Fit | None:
        """Fit a small in-memory `source` in one compiled call. Return None if it needs the general implementation."""
        data = source.data
        if (
            not data
            or source.is_standardized
            or source.is_censored
            or data.has_frequencies
            or options.keep_moments
            or not self.has_compiled_solver(options, len(data.weights) > 0)
        ):
            return None
        X, y = data.X, data.y[0]
        if not (X.n < self.get_compiled_row_limit(X.p) and X.is_kernel_readable and len(data.y) == 1):
            return None
        rule = self.estimator.make_slice_rule(y, X.p, options)
        if rule is None:
            return None
        rows = X.view_all_rows()
        class_keys = compute_ordered_class_keys(y)
        if options.dimension is None:
            arrays, tests = fit_with_dimension_tests(
                self.testing_solver, rows, y.values, rule, class_keys, options.alpha
            )
        else:
            k = min(options.dimension, X.p + 1)  # Any value above p is unsolvable, and this one fits in an int64.
            arrays = fit_at_dimension(self.estimator.solve, rows, y.values, data.weights, rule, class_keys, k)
        if arrays.n == 0:
            return None
        test = convert_compiled_tests(self.name, tests) if options.dimension is None else None
        slicing = make_slicing(arrays.edges, y, options.slices, rule) if self.estimator.uses_slices else None
        return self.make_fit(arrays, slicing, source.metadata, test)

    def make_fit(
        self,
        arrays: FitArrays,
        slicing: Slicing | GridSlicing | None,
        metadata: DataMetadata,
        test: DimensionTest | None = None,
        shrinkage: float = 0.0,
    ) -> Fit:
        """Build a `Fit` from the solver's `arrays`. `slicing` is None for a method that does not slice y."""
        return Fit._from_reduction(
            arrays.reduction,
            metadata,
            method=self.name,
            n=arrays.n,
            rank=arrays.rank,
            importance=arrays.importance,
            eigenvalues=arrays.eigenvalues if self.has_eigenvalues else None,
            cut_points=slicing.cut_points if slicing else None,
            classes=slicing.classes if slicing else None,
            slice_sizes=arrays.slice_sizes.astype(np.int64) if slicing else None,
            test=test,
            found_by=self.describe_directions(arrays.non_eigenvector_count, len(arrays.importance)),
            shrinkage=shrinkage,
            title=self.title,
            assumes=self.assumes,
        )
