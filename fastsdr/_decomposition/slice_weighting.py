"""Slice proportions and corrections for unequal row weights, in the forms that the tests use."""

from typing import NamedTuple

import numpy as np

from .._jit import empty, kernel, zeros
from .._kernels.moments import SliceMoments, normalize_to_unit_sum
from .._typing import IndexVector, Matrix, Vector
from .whitening import Whitening


class SliceWeighting(NamedTuple):
    """The weighting of the slices. Each vector has one element per slice."""

    # The fraction f_s of the total weight.
    proportions: Vector
    # The fraction of the weight of the slice's level of the conditioning factor.
    within_level_proportions: Vector
    # The variance of the slice mean, relative to that under equal weights and the same effective n.
    variance_inflation: Vector
    # The factor that scales the slice's mean squared weight to that of all rows.
    weight_balance_factor: Vector
    # One orthonormal row per level: the linear combinations of the sqrt(f_s) m_s that centering sets to 0.
    centering: Matrix
    # n / (n - level count), for a variance about each level's mean. Rows of large weight remove more than that from n.
    df_correction: float


@kernel
def compute_slice_weighting(moments: SliceMoments, whitening: Whitening, slice_levels: IndexVector) -> SliceWeighting:
    """Return the weighting of the slices of `moments`.

    `slice_levels` holds each slice's level of the conditioning factor in ascending order, or is empty without a factor.
    """
    proportions = normalize_to_unit_sum(moments.weights)
    n = whitening.effective_n
    h = len(proportions)
    level_proportions = zeros(slice_levels[-1] + 1 if len(slice_levels) else 1)
    for s in range(h):
        level_proportions[slice_levels[s] if len(slice_levels) else 0] += proportions[s]
    within_level_proportions = empty(h)
    variance_inflation = empty(h)
    balance_factor = empty(h)
    centering = zeros((len(level_proportions), h))
    model_df = 0.0
    for s in range(h):
        level = slice_levels[s] if len(slice_levels) else 0
        within_level_proportions[s] = proportions[s] / level_proportions[level]
        variance_inflation[s] = (moments.weight_norms[s] / moments.weights[s]) ** 2 * proportions[s] * n
        balance_factor[s] = moments.row_counts[s] / whitening.n / (variance_inflation[s] * proportions[s])
        centering[level, s] = np.sqrt(within_level_proportions[s])
        model_df += variance_inflation[s] * within_level_proportions[s]
    df_correction = n / max(n - model_df, 1.0)
    return SliceWeighting(
        proportions, within_level_proportions, variance_inflation, balance_factor, centering, df_correction
    )
