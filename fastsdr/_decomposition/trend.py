"""The trends that determine the signs of the directions.

A trend is the covariance of each scaled column of X with an increasing function of y that has variance 1. It is zero if
y has no order, which is the case for several responses and for more than two classes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._data import EMPTY, Response
from .._jit import empty, kernel, zeros
from .._kernels.moments import SliceMoments, normalize_to_unit_sum
from .._moments.slicing import GridSlicing, Slicing, argsort_classes
from .._typing import FloatArray, IndexVector

NO_SLICE_LEVELS = np.empty(0, np.int64)


@kernel
def compute_slice_trend(moments: SliceMoments, slice_levels: IndexVector, order_sign: float) -> FloatArray:
    """Return the trend for the midranks of the slices of `moments`, times `order_sign`.

    `slice_levels` holds each slice's level of the conditioning factor in ascending order, or is empty without a factor.
    Slices are ranked within their level.
    """
    h, p = moments.means.shape
    proportions = normalize_to_unit_sum(moments.weights)
    trend = zeros(p)
    rank_variance = 0.0
    start = 0
    while start < h:
        stop = start
        level_proportion = 0.0
        while stop < h and (len(slice_levels) == 0 or slice_levels[stop] == slice_levels[start]):
            level_proportion += proportions[stop]
            stop += 1
        proportion_below = 0.0
        for s in range(start, stop):
            centered_rank = (2 * proportion_below + proportions[s]) / level_proportion - 1
            proportion_below += proportions[s]
            rank_variance += proportions[s] * centered_rank**2
            for j in range(p):
                trend[j] += proportions[s] * centered_rank * (moments.means[s, j] - moments.means[start, j])
        start = stop
    factor = order_sign / np.sqrt(rank_variance) if rank_variance > 0 else 0.0
    for j in range(p):
        trend[j] *= factor
    return trend


@kernel
def compute_response_trend(joint_moments: SliceMoments) -> FloatArray:
    """Return the trend for y itself, which is the last column of `joint_moments` and must not be constant."""
    covariance = joint_moments.covariances[0]
    p = len(covariance) - 1
    trend = empty(p)
    for j in range(p):
        trend[j] = covariance[p, j] / np.sqrt(covariance[p, p])
    return trend


def compute_class_order_sign(classes: NDArray[Any], class_order: tuple[str, ...] | None) -> float:
    """Return 1 if two `classes` are in `class_order` or it is None, -1 if they are reversed, and 0 for other counts."""
    if len(classes) != 2:
        return 0.0
    return -1.0 if class_order and argsort_classes(classes, class_order)[0] else 1.0


def compute_slice_order_sign(slicing: Slicing | GridSlicing, class_order: tuple[str, ...] | None) -> float:
    """Return 1 if y increases with the slice index of `slicing`, -1 if it decreases, and 0 if y has no order."""
    if slicing.classes is not None:
        return compute_class_order_sign(slicing.classes, class_order)
    return float(isinstance(slicing, Slicing))


def compute_ordered_class_keys(y: Response) -> FloatArray:
    """Return the distinct `y.values` in the order of `y.class_order`, or an empty array if that is None."""
    if not y.class_order:
        return EMPTY
    keys = np.unique(y.values) if y.levels is None else np.arange(len(y.levels), dtype=np.float64)
    return keys[argsort_classes(y._replace(values=keys).to_original(), y.class_order)]


def compute_trend_z_scores(reduced: FloatArray, response: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the weighted correlation of each column of `reduced` with `response`, times sqrt(effective n)."""
    normalized_weights = weights / weights.sum()
    reduced = reduced - normalized_weights @ reduced
    response = response - normalized_weights @ response
    null_variances = (
        (normalized_weights @ reduced**2)
        * (normalized_weights @ response**2)
        * (normalized_weights @ normalized_weights)
    )
    return (normalized_weights * response) @ reduced / np.sqrt(np.where(null_variances > 0, null_variances, np.inf))
