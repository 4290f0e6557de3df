"""SIR's coordinate tests of the hypothesis that the slice means are equal along T (Cook 2004).

The statistic is n tr(T'VT), where V is SIR's matrix. Its general chi-square weights are the eigenvalues of
var(u kron v), where v = T'z and u_s = (1[slice s] - f_s - f_s m_s'z) / sqrt(f_s).
"""

from typing import NamedTuple

import numpy as np

from .._data import Dataset, check_memory
from .._decomposition.sliced import SlicedAnalysis
from .._kernels import linear_algebra
from .._kernels.products import compute_kronecker_grams
from .._typing import FloatArray
from .null_distributions import StatisticWithNull, WeightedChiSquare


class _KroneckerSums(NamedTuple):
    """Sums over rows, each term times the squared row weight. There is one entry per group of columns v = T'z."""

    grams: FloatArray  # the Gram matrix of u kron v
    squared_norms: FloatArray  # |v|^2 times the weight balance factor of the row's slice
    fourth_powers: FloatArray  # |v|^4


def _accumulate_sums(analysis: SlicedAnalysis, T: FloatArray, r: int) -> _KroneckerSums:
    """Read the rows of `analysis`, and return the `_KroneckerSums` for each group of `r` adjacent columns of `T`."""
    sqrt_f = np.sqrt(analysis.slices.proportions)
    h, group_count = len(sqrt_f), T.shape[1] // r
    check_memory(
        8 * group_count * (h * r) ** 2, f"the general test with {h} slices", "use fewer slices or null='normal'"
    )
    projection = analysis.whitening.make_projection(np.c_[-analysis.slices.means.T * sqrt_f, T])
    indicators = np.eye(h) / sqrt_f - sqrt_f
    balance_factors = analysis.weighting.weight_balance_factor

    def sum_batch(data: Dataset) -> _KroneckerSums:
        """Return the sums over the rows of `data`."""
        slice_indices = analysis.slice_statistics.slicing.assign_slices(data.y)
        weight_norms = data.weight_norms

        def sum_chunk(t: FloatArray, rows: slice) -> _KroneckerSums:
            """Return the sums for `t`, the projection of `rows`."""
            return _KroneckerSums(
                *compute_kronecker_grams(t, slice_indices[rows], indicators, balance_factors, weight_norms[rows], r)
            )

        return projection.accumulate_sums(data.X, sum_chunk, data.threads, group_count * (h * r) ** 2 / 16)

    return analysis.source.reduce(sum_batch)


def compute_group_statistics(
    analysis: SlicedAnalysis, T: FloatArray, r: int, use_general_null: bool
) -> list[StatisticWithNull]:
    """Return SIR's coordinate statistic, with its null, for each group of `r` adjacent columns of `T`."""
    f, n, eigenvalues = analysis.slices.proportions, analysis.whitening.effective_n, analysis.spectrum.values
    statistics = n * (f @ (analysis.slices.means @ T) ** 2).reshape(-1, r).sum(axis=1)
    if not use_general_null:
        normal_null = WeightedChiSquare(1 - np.r_[eigenvalues, np.zeros(len(f))][: analysis.contrast_count], r)
        return [StatisticWithNull(statistic, normal_null) for statistic in statistics]
    sums = _accumulate_sums(analysis, T, r)
    squared_weight_sum = analysis.total_weight**2 / n
    # u is the residual of the slice indicators on all of z. Under the hypothesis, the part that v explains is noise.
    explained = statistics / n
    per_row_means = (np.trace(sums.grams, axis1=1, axis2=2) + sums.fourth_powers * explained / r) / squared_weight_sum
    residual_fraction = 1 - (eigenvalues.sum() - explained) / analysis.contrast_count
    residual_fraction *= n / max(n - 1 - analysis.whitening.rank + r, 1)  # degrees-of-freedom correction
    pooled_means = (
        (1 - f) @ analysis.weighting.variance_inflation * residual_fraction * sums.squared_norms / squared_weight_sum
    )
    alternative_means = np.maximum(per_row_means, pooled_means)
    # u is orthogonal to z by construction, so u kron v has mean 0 and its Gram matrix needs no centering.
    nulls = (
        WeightedChiSquare(linear_algebra.decompose_symmetric(gram / squared_weight_sum, False)[0])
        for gram in sums.grams
    )
    return [
        StatisticWithNull(statistic, null, alternative_mean, is_published_test=not analysis.whitening.is_weighted)
        for statistic, null, alternative_mean in zip(statistics, nulls, alternative_means)
    ]


def compute_joint_statistic(analysis: SlicedAnalysis, T: FloatArray, use_general_null: bool) -> StatisticWithNull:
    """Return SIR's coordinate statistic for all columns of `T` jointly, with its general or normal-theory null."""
    return compute_group_statistics(analysis, T, T.shape[1], use_general_null)[0]


def compute_column_statistics(
    analysis: SlicedAnalysis, T: FloatArray, use_general_null: bool
) -> list[StatisticWithNull]:
    """Return SIR's coordinate statistic for each column of `T` separately, with its general or normal-theory null."""
    return compute_group_statistics(analysis, T, 1, use_general_null)
