"""Detect outliers in X, such as -999 for a missing value: a few values far beyond the tail of their column."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from .._prediction.outlier_bounds import OutlierBounds
from .._typing import FloatArray
from .conventions import DIAGNOSTIC_ALPHA, MIN_ROWS_PER_TERM

MAX_OUTLIER_FRACTION = 0.1  # maximum fraction of a column's values that can be outliers
MIN_DISTANCE_RATIO = 10  # minimum distance of an outlier from the median, relative to that of the end of the tail
TAIL_SIZE = 10  # number of spacings from which the tail index is estimated
CHUNK_SIZE = 2**17  # approximate number of values sorted at a time


def _estimate_max_distance(distances: FloatArray) -> FloatArray:
    """Return a bound on the next larger value, for each column of descending `distances` from the median."""
    logs = np.where(distances > 0, np.log(distances), np.nan)
    # Hill's (1975) estimator of the tail index, from the spacings of the log distances.
    spacings = (logs[:-1] - logs[1:]) * np.arange(1, len(logs))[:, None]
    spacing_counts = np.isfinite(spacings).sum(axis=0)
    # Under a power law, the next spacing is exponential, and its mean is the tail index.
    log_ratios = -np.log(DIAGNOSTIC_ALPHA) * np.nansum(spacings, axis=0) / spacing_counts
    max_distance = distances[0] * np.maximum(MIN_DISTANCE_RATIO, np.exp(log_ratios))
    # With too few spacings to estimate one parameter, a column is a rare indicator and has no outliers.
    return np.where(spacing_counts >= MIN_ROWS_PER_TERM, max_distance, np.inf)


def _estimate_inlier_max_distance(distances: FloatArray, max_outlier_count: int) -> FloatArray:
    """Return each column's maximum inlier distance, with at most `max_outlier_count` of `distances` beyond it."""
    max_distance = _estimate_max_distance(distances[: TAIL_SIZE + 1])
    next_distances = distances[1 : max_outlier_count + 1]
    is_large_spacing = distances[:max_outlier_count] > MIN_DISTANCE_RATIO * next_distances
    is_large_spacing &= next_distances > 0  # the median itself is no tail
    for last_index, j in np.argwhere(is_large_spacing):  # the innermost qualifying spacing determines the bound
        extreme_distances = distances[: last_index + 1, j]
        inlier_max_distance = _estimate_max_distance(distances[last_index + 1 : last_index + TAIL_SIZE + 2, j, None])[0]
        # Many distinct extreme values suggest a second population, so they must be more distant.
        if extreme_distances[last_index // 2] > inlier_max_distance * np.sqrt(len(np.unique(extreme_distances))):
            max_distance[j] = inlier_max_distance
    return max_distance


def _compute_chunk_bounds(X: FloatArray) -> OutlierBounds:
    """Return the outlier bounds of the columns of `X`.

    Each bound uses both its one-sided tail and the two-sided tail, because one side may have no tail.
    """
    n, sorted_X = len(X), np.sort(np.ascontiguousarray(X.T)).T
    max_outlier_count = max(int(MAX_OUTLIER_FRACTION * n), 1)
    median = sorted_X[n // 2]
    tail_length = min(max_outlier_count + TAIL_SIZE + 1, n // 2)
    below = median - sorted_X[:tail_length]
    above = sorted_X[: -tail_length - 1 : -1] - median
    two_sided = np.sort(np.concatenate([below, above]), axis=0)[: -tail_length - 1 : -1]
    lower_limit, upper_limit, two_sided_limit = _estimate_inlier_max_distance(
        np.concatenate([below, above, two_sided], axis=1), max_outlier_count
    ).reshape(3, -1)
    return OutlierBounds(
        median - np.minimum(lower_limit, two_sided_limit), median, median + np.minimum(upper_limit, two_sided_limit)
    )


def compute_outlier_bounds(X: FloatArray) -> OutlierBounds:
    """Return the median of each column of `X`, and the bounds outside which a value is an outlier."""
    n, p = X.shape
    if n <= 2 * MIN_ROWS_PER_TERM:
        return OutlierBounds(np.full(p, -np.inf), X[0].copy(), np.full(p, np.inf))
    chunk_width = CHUNK_SIZE // n + 1
    with np.errstate(all="ignore"):
        chunk_bounds = [_compute_chunk_bounds(X[:, start : start + chunk_width]) for start in range(0, p, chunk_width)]
    return OutlierBounds(*map(np.concatenate, zip(*chunk_bounds)))


def are_informative(values: FloatArray, value_labels: NDArray[np.uint32], labels: NDArray[np.uint32]) -> bool:
    """Return whether the extreme `values` identify a subpopulation, and so must not be treated as outliers.

    They do if they are concentrated in one slice of y and either vary or make up most of it, or if they fill a slice.
    `labels` holds the slice of every row, and `value_labels` the slices of the rows with `values`.
    """
    slice_sizes = np.bincount(labels)
    counts = np.bincount(value_labels, minlength=len(slice_sizes))
    p_values = bdtrc(counts - 1, len(value_labels), slice_sizes / len(labels))
    is_concentrated = p_values * len(slice_sizes) < DIAGNOSTIC_ALPHA
    is_varied = 2 * len(np.unique(values)) > len(values)  # codes for missing values repeat, and measurements do not
    return bool(
        (is_concentrated & (is_varied | (2 * counts > slice_sizes))).any()
        or (counts == slice_sizes)[slice_sizes > 0].any()
    )


def find_isolated_values(values: FloatArray) -> NDArray[np.bool_]:
    """Return which `values` are outliers with no other value of a similar size, as a mistyped one is.

    A group of large values, such as a separate mode, is not isolated.
    """
    bounds = compute_outlier_bounds(values[:, None])
    is_outlier = bounds.find_outliers(values[:, None])[:, 0]
    is_isolated = np.zeros(len(values), bool)
    if is_outlier.any():
        distances = abs(values / 2 - bounds.median / 2)
        order = np.argsort(-distances)
        for index, next_index in pairwise(order):
            if not (is_outlier[index] and distances[index] / MIN_DISTANCE_RATIO > distances[next_index]):
                break
            is_isolated[index] = True
    return is_isolated
