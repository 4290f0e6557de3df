"""The dimension and coordinate tests of SIR for censored times.

Each statistic is the squared norm of L'AR, where A has the rows sqrt(d_s) b_s, and L and R have orthonormal columns.
Its general null is the weighted sum of chi-squares that the covariance of A implies.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import orth

from .._data import Dataset, TooFewRowsError, check_memory
from .._decomposition.censored import CensoredAnalysis
from .._decomposition.whitening import compute_whitening
from .._moments.map_reduce import Projection
from .._moments.risk_sets import TimeGrid
from .._moments.slice_statistics import SliceStatistics
from .._typing import FloatArray, IntArray
from .coordinate_tests import ALIASING_TOLERANCE, mask_columns
from .null_distributions import (
    MAX_WEIGHT_COUNT,
    CumulantApproximation,
    HypothesisResult,
    NullDistribution,
    StatisticWithNull,
    WeightedChiSquare,
)


def compute_normal_df(rank: int, contrast_count: int, m: int) -> int:
    """Return the degrees of freedom for dimension `m`: (p - m)(h - m), with p = `rank` and h = `contrast_count`."""
    return (rank - m) * (contrast_count - m)


def _sum_score_products(
    grid: TimeGrid, projection: Projection, residuals: FloatArray, offsets: FloatArray, data: Dataset
) -> FloatArray:
    """Return the sum over `data` of w^2 v v', where v stacks `residuals[i, s] * u - offsets[i, s]` over the slices s.

    u is the `projection` of the row, and i is its group.
    """
    indices = grid.assign_groups(data)
    weights = data.weight_norms if len(data.weight_norms) else np.ones(data.X.n)

    def sum_chunk(u: FloatArray, rows: slice) -> FloatArray:
        scores = residuals[indices[rows], :, None] * u[:, None] - offsets[indices[rows]]
        scores = scores.reshape(len(u), -1) * weights[rows, None]
        return scores.T @ scores

    return projection.accumulate_sums(data.X, sum_chunk, data.threads, offsets[0].size ** 2 / 8)


def _estimate_sandwich(analysis: CensoredAnalysis) -> FloatArray:
    """Return the covariance of the scores d_s g_s from the contribution of each row, in one more pass.

    A row's contribution is the sum over the bins of (event - at risk * hazard) * (x - mean of the risk set). This is
    valid for weights that depend on the outcome, as they do if events are oversampled.
    """
    risk_sets, whitening, basis = analysis.risk_sets, analysis.whitening, analysis.slopes.basis
    h, rank = analysis.slopes.scaled_slopes.shape
    # With a leading 1 in each mean, the same sums give the coefficient of x.
    means = np.insert(risk_sets.risk_means @ whitening.matrix @ basis, 0, 1.0, axis=1)
    check_memory(4 * len(means) * h * rank, "the test with weights and events", "pass a dimension or use fewer slices")
    terms = (risk_sets.grid.get_bin_slices()[:, None] == np.arange(h))[:, :, None] * means[:, None]
    sums = np.repeat(-(risk_sets.hazards[:, None, None] * terms).cumsum(axis=0), 2, axis=0)
    sums[1::2] += terms
    products = analysis.source.reduce(
        partial(_sum_score_products, risk_sets.grid, whitening.make_projection(basis), sums[:, :, 0], sums[:, :, 1:])
    )
    return risk_sets.weight_factor**2 * products.reshape(h, rank, h, rank).transpose(0, 2, 1, 3)


def _estimate_martingale_covariance(analysis: CensoredAnalysis) -> FloatArray:
    """Return the covariance of the scores d_s g_s of equally weighted rows, which are uncorrelated between slices."""
    risk_sets = analysis.risk_sets
    matrix = analysis.whitening.matrix @ analysis.slopes.basis
    # Tied events are drawn from their risk set without replacement, which lowers their variance.
    at_risk = risk_sets.event_weights / np.where(risk_sets.hazards > 0, risk_sets.hazards, 1.0)
    tie_factors = 1 - (risk_sets.event_weights - 1) / np.maximum(at_risk - 1, 1)
    factors = risk_sets.slice_event_weights * risk_sets.average_over_events(tie_factors)
    return np.diag(factors)[:, :, None, None] * (matrix.T @ risk_sets.compute_event_covariances() @ matrix)


def _get_slope_covariance(analysis: CensoredAnalysis) -> FloatArray:
    """Return the covariances of rows s and t of A as entry [s, t]. The result is cached in `analysis`."""
    if analysis.slope_covariance is None:
        h, rank = analysis.slopes.scaled_slopes.shape
        description = f"the test of {rank} predictors in {h} slices"
        check_memory(4 * (h * rank) ** 2, description, "use fewer slices or predictors, or pass a dimension to fit")
        estimate = _estimate_sandwich if analysis.whitening.is_weighted else _estimate_martingale_covariance
        assert analysis.slopes.inverse_covariances is not None
        maps = analysis.slopes.inverse_covariances / np.sqrt(analysis.risk_sets.slice_event_weights)[:, None, None]
        analysis.slope_covariance = maps[:, None] @ estimate(analysis) @ maps
    return analysis.slope_covariance


def _make_general_null(analysis: CensoredAnalysis, left: FloatArray, right: FloatArray) -> NullDistribution:
    """Return the distribution of the squared norm of `left.T @ A @ right`, if its expectation is the zero matrix."""
    blocks = np.tensordot(left, right.T @ _get_slope_covariance(analysis) @ right, (0, 0))
    size = left.shape[1] * right.shape[1]
    covariance = np.tensordot(blocks, left, (1, 0)).transpose(0, 1, 3, 2).reshape(size, size)
    if size <= MAX_WEIGHT_COUNT:
        return WeightedChiSquare(np.maximum(np.linalg.eigvalsh(covariance), 0))
    return CumulantApproximation(
        covariance.trace(), (covariance**2).sum(), (covariance @ covariance * covariance).sum()
    )


def iterate_dimension_tests(analysis: CensoredAnalysis) -> Iterator[HypothesisResult]:
    """Yield the general tests of m = 0, 1, ..., in which L and R are the singular vectors of A after the first m."""
    left, _, right = np.linalg.svd(analysis.slopes.scaled_slopes)
    for m, statistic in enumerate(analysis.compute_statistics()[: analysis.max_dimension].tolist()):
        yield _make_general_null(analysis, left[:, m:], right[m:].T).run_test(statistic)


def compute_joint_statistic(analysis: CensoredAnalysis, T: FloatArray, is_general: bool) -> StatisticWithNull:
    """Return the statistic for the hypothesis that every slope in z is orthogonal to the columns of `T`."""
    basis, _, A = analysis.slopes
    span = basis / np.linalg.norm(basis, axis=0)
    if np.linalg.norm(span.T @ T) < ALIASING_TOLERANCE:  # T'z is constant in the risk sets.
        return StatisticWithNull(0.0, WeightedChiSquare(np.ones(1)))
    right = orth(basis.T @ T, ALIASING_TOLERANCE)
    if is_general:
        null = _make_general_null(analysis, np.eye(len(A)), right)
    else:
        null = WeightedChiSquare(np.ones(1), len(A) * right.shape[1])
    return StatisticWithNull(float(((A @ right) ** 2).sum()), null)


def compute_column_statistics(analysis: CensoredAnalysis, T: FloatArray, is_general: bool) -> list[StatisticWithNull]:
    """Return `compute_joint_statistic` for each column of `T`."""
    return [compute_joint_statistic(analysis, column[:, None], is_general) for column in T.T]


def drop_columns(analysis: CensoredAnalysis, column_indices: IntArray) -> CensoredAnalysis | None:
    """Return `analysis` without the columns `column_indices`, or None if the remaining columns have rank 0."""
    assert analysis.slice_statistics
    slicing, moments = analysis.slice_statistics
    moments = mask_columns(moments, column_indices)
    whitening = compute_whitening(moments, 0.0, False)
    try:
        reduced_analysis = analysis.estimator.analyze_risk_sets(analysis.risk_sets, analysis.options, whitening)
    except TooFewRowsError:
        return None
    return replace(
        reduced_analysis,
        slice_statistics=SliceStatistics(slicing, moments),
        duplication_factor=analysis.duplication_factor,
    )
