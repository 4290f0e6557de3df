"""Test whether predictors can be dropped.

With a conditioning factor, each level has a separate analysis, and the statistics of the levels are summed.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.linalg import null_space

from .._decomposition.analysis import Analysis
from .._decomposition.sliced import SlicedAnalysis
from .._decomposition.whitening import Whitening, compute_whitening
from .._kernels.moments import SliceMoments
from .._moments.slice_statistics import SliceStatistics
from .._results import CoordinateTest, DropOne, Selection
from .._typing import FloatArray, IntArray
from .null_distributions import HypothesisResult, StatisticWithNull, sum_statistics

# The result for predictors in the span of the other predictors, which leave nothing to test.
ALIASED_RESULT = HypothesisResult(np.nan, np.nan)
# The largest fraction of a column's direction that rounding error can put outside the span of the data.
ALIASING_TOLERANCE = 1e-7


def _compute_residual_basis(whitening: Whitening, column_indices: IntArray) -> FloatArray:
    """Return an orthonormal basis of the subspace of z that is uncorrelated with all columns but `column_indices`."""
    if whitening.rank == len(whitening.mean):
        return np.ascontiguousarray(np.linalg.qr(whitening.matrix[column_indices].T).Q)
    covariances = np.delete(whitening.covariance @ whitening.matrix, column_indices, axis=0)
    covariances = covariances[np.delete(whitening.matrix, column_indices, axis=0).any(axis=1)]
    if len(covariances) == 0:
        return np.eye(whitening.rank)
    unit_rows = covariances / np.linalg.norm(covariances, axis=1, keepdims=True)
    return np.ascontiguousarray(null_space(unit_rows, ALIASING_TOLERANCE))


def mask_columns(moments: SliceMoments, column_indices: IntArray) -> SliceMoments:
    """Return `moments` with the columns `column_indices` made constant."""
    is_kept = ~np.isin(np.arange(moments.means.shape[1]), column_indices)
    return moments._replace(means=moments.means * is_kept, covariances=moments.covariances * is_kept * is_kept[:, None])


def _drop_columns(analysis: SlicedAnalysis, column_indices: IntArray) -> SlicedAnalysis | None:
    """Return `analysis` without the columns `column_indices`, or None if the remaining columns have rank 0.

    The dropped columns are made constant in the slice moments, which needs no pass over the rows.
    """
    slicing, moments = analysis.slice_statistics
    moments = mask_columns(moments, column_indices)
    whitening = compute_whitening(moments, 0.0, False)
    if whitening.rank == 0:
        return None
    reduced_analysis = analysis.estimator.analyze_slice_statistics(
        SliceStatistics(slicing, moments), analysis.source, analysis.options, whitening, True
    )
    return replace(reduced_analysis, duplication_factor=analysis.duplication_factor)


class CoordinateStatistics(NamedTuple):
    """A method's statistics for the hypothesis that y does not depend on T'z.

    Each function takes the method's subclass of `Analysis`. The first two also take T, and whether to use the general
    null instead of the normal-theory one. `drop_columns` takes the indices of the columns to remove.
    """

    compute_joint: Callable[[Any, FloatArray, bool], StatisticWithNull]
    compute_per_column: Callable[[Any, FloatArray, bool], list[StatisticWithNull]]
    drop_columns: Callable[[Any, IntArray], Analysis | None] = _drop_columns


def _test_sum(statistics: list[StatisticWithNull]) -> HypothesisResult:
    """Test the sum of the independent `statistics`; return `ALIASED_RESULT` if there are none."""
    return sum_statistics(statistics).run_test() if statistics else ALIASED_RESULT


class CoordinateTester:
    """Run the coordinate tests of `method` under `null`, on `analyses`: one per level of the conditioning factor."""

    def __init__(self, method: str, statistics: CoordinateStatistics, analyses: list[Analysis], null: str) -> None:
        self.method = method
        self.statistics = statistics
        self.analyses = analyses
        self.null = null
        self.schema = analyses[0].source.metadata.schema
        self.names = self.schema.input_schema.names or ()
        self.p = self.schema.input_schema.p
        self.variable_columns = self.schema.get_variable_indices()  # the encoded columns of each input variable

    def _get_variable_index(self, key: object) -> int:
        """Return the non-negative index of the input variable whose name or index is `key`."""
        if isinstance(key, str) and key in self.names:
            return self.names.index(key)
        if isinstance(key, Integral) and not isinstance(key, bool) and -self.p <= int(key) < self.p:
            return int(key) % self.p
        names_clause = f" or names from {list(self.names)}" if self.names else ""
        raise ValueError(f"drop must contain column indices below {self.p}{names_clause}, not {key!r}")

    def _compute_joint_statistic(self, analysis: Analysis, column_indices: IntArray) -> list[StatisticWithNull]:
        """Return the statistic for dropping `column_indices` in a list, which is empty if those columns are aliased."""
        T = _compute_residual_basis(analysis.whitening, column_indices)
        if T.shape[1] == 0:
            return []
        return [self.statistics.compute_joint(analysis, T, self.null == "general").rescale(analysis.duplication_factor)]

    def test_columns(self, drop: str | int | Iterable[str | int]) -> CoordinateTest:
        """Test that y is independent of the variables named or indexed by `drop`, given the other variables."""
        keys = [drop] if isinstance(drop, str | Integral) else cast(Iterable[str | int], drop)
        variable_indices = sorted(set(map(self._get_variable_index, keys)))
        if not variable_indices:
            raise ValueError("drop must name at least one predictor")
        column_indices = np.concatenate([self.variable_columns[j] for j in variable_indices])
        level_statistics = [
            statistic
            for analysis in self.analyses
            for statistic in self._compute_joint_statistic(analysis, column_indices)
        ]
        statistic, p_value, _, is_approximate = _test_sum(level_statistics)
        dropped = self.schema.get_column_keys(variable_indices)
        return CoordinateTest(self.method, self.null, dropped, float(statistic), p_value, is_approximate)

    def _test_each_variable(self, analyses: list[Analysis]) -> list[HypothesisResult]:
        """Return, for each input variable, the test of dropping it alone from `analyses`."""
        statistics_by_variable: list[list[StatisticWithNull]] = [[] for _ in range(self.p)]
        variable_indices = self.schema.source_columns  # of each encoded column
        is_single_column = np.bincount(variable_indices)[variable_indices] == 1
        for analysis in analyses:
            whitening, W = analysis.whitening, analysis.whitening.matrix
            fraction_in_span = ((whitening.covariance @ W) * W).sum(axis=1)
            is_unaliased = (fraction_in_span > 1 - ALIASING_TOLERANCE) | (whitening.rank == len(variable_indices))
            testable_columns = np.flatnonzero(is_unaliased & is_single_column)
            if len(testable_columns):
                T = np.ascontiguousarray(W[testable_columns].T / np.linalg.norm(W[testable_columns], axis=1))
                column_statistics = self.statistics.compute_per_column(analysis, T, self.null == "general")
                for j, statistic in zip(testable_columns, column_statistics):
                    statistics_by_variable[variable_indices[j]].append(statistic.rescale(analysis.duplication_factor))
            for j in np.unique(variable_indices[~is_single_column & W.any(axis=1)]):
                statistics_by_variable[j] += self._compute_joint_statistic(analysis, self.variable_columns[j])
        return list(map(_test_sum, statistics_by_variable))

    def drop_one(self) -> DropOne:
        """Test each input variable, given all the other variables."""
        statistic, p_value, *_ = map(np.array, zip(*self._test_each_variable(self.analyses)))
        return DropOne(self.method, self.null, self.schema.get_column_keys(range(self.p)), statistic, p_value)

    def backward_select(self, alpha: float) -> Selection:
        """Drop the variable with the largest p-value until every p-value is at most `alpha`; aliased ones go first."""
        analyses = self.analyses
        kept_indices = list(range(self.p))
        dropped_indices: list[int] = []
        dropped_results: list[HypothesisResult] = []
        while kept_indices:
            results = self._test_each_variable(analyses)
            index = max(
                kept_indices[::-1], key=lambda j: np.inf if results[j] is ALIASED_RESULT else results[j].p_value
            )
            if results[index].p_value <= alpha:
                break
            kept_indices.remove(index)
            dropped_indices.append(index)
            dropped_results.append(results[index])
            column_indices = self.variable_columns[index]
            drop_columns = self.statistics.drop_columns
            analyses = [reduced for analysis in analyses if (reduced := drop_columns(analysis, column_indices))]
        return Selection(
            method=self.method,
            null=self.null,
            kept=self.schema.get_column_keys(kept_indices),
            dropped=self.schema.get_column_keys(dropped_indices),
            statistic=np.array([result.statistic for result in dropped_results]),
            p_value=np.array([result.p_value for result in dropped_results]),
        )
