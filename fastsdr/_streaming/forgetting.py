"""Exponential forgetting: a row's weight halves with every `halflife` later rows of positive weight."""

from collections.abc import Iterator
from math import ceil, inf
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from .._data import Dataset
from .._kernels.moments import SliceMoments
from .._kernels.rows import ColumnScaler
from .._moments.slice_moments import change_scaler
from .._moments.slice_statistics import SliceStatistics
from .._moments.slicing import make_class_slicing
from .._typing import FloatArray, IntArray
from .response_histogram import WEIGHT, ResponseHistogram

type Statistics = SliceStatistics | ResponseHistogram

# A row is discarded after this many half-lives. Its weight is then 6e-61, whose square does not underflow.
MAX_AGE_IN_HALFLIVES = 200
# Rows are added in chunks of at most this many half-lives, because merging very unequal weights loses precision.
CHUNK_HALFLIVES = 16
# The scaler is replaced if the scaled X has a mean or standard deviation this many times too large or small.
MAX_SCALER_ERROR = 64.0
MAX_SCALE_EXPONENT = 996  # the largest magnitude of the binary exponent of a scale
# A fit treats a slice as empty if its fraction of the effective sample size is below this number of rows.
MIN_EFFECTIVE_ROW_COUNT = 0.5


def validate_halflife(halflife: object) -> float | None:
    """Return `halflife` as a float, or None. Raise TypeError or ValueError unless it is a finite number from 1."""
    if halflife is None:
        return None
    if isinstance(halflife, bool) or not isinstance(halflife, Real):
        raise TypeError(f"halflife must be a number of rows or None, not {type(halflife).__name__}")
    if not 1 <= float(halflife) < inf:
        raise ValueError(f"halflife must be a finite number of rows, at least 1, not {halflife}")
    return float(halflife)


def compute_decay_factors(data: Dataset, halflife: float) -> FloatArray:
    """Return 0.5 ** (number of later rows / `halflife`) for each row of `data`, and 0 for a row of weight 0."""
    if len(data.weights) == 0:
        return np.exp2(np.arange(1 - data.X.n, 1) / halflife)
    is_counted = data.weights > 0
    return np.exp2((np.cumsum(is_counted) - data.n) / halflife) * is_counted


def iterate_decayed_chunks(data: Dataset, halflife: float) -> Iterator[tuple[Dataset, float]]:
    """Yield the recent rows of `data` in chunks, each weighted by age and with the decay factor of all earlier rows."""
    chunk_size = ceil(CHUNK_HALFLIVES * halflife)
    if data.n <= chunk_size:
        yield _apply_decay(data, halflife), 0.5 ** (data.n / halflife)
        return
    data.X.check_finite()  # The pass that computes the moments does not read the discarded rows.
    row_indices = np.flatnonzero(data.weights) if len(data.weights) else np.arange(data.X.n)
    discarded_count = max(data.n - ceil(MAX_AGE_IN_HALFLIVES * halflife), 0)
    for start in range(discarded_count, data.n, chunk_size):
        rows = row_indices[start : start + chunk_size]
        weights = data.weights[rows] if len(data.weights) else data.weights
        chunk = data._replace(X=data.X.select_rows(rows), y=(data.y[0].take(rows),), weights=weights)
        elapsed_count = len(rows) + (discarded_count if start == discarded_count else 0)
        yield _apply_decay(chunk, halflife), 0.5 ** (elapsed_count / halflife)


def _apply_decay(data: Dataset, halflife: float) -> Dataset:
    """Return `data` with each weight multiplied by its decay factor."""
    weights = compute_decay_factors(data, halflife) * data.get_full_weights()
    max_weight = float(weights.max())
    return data._replace(weights=weights / max_weight, weight_scale=data.weight_scale * max_weight)


def _select_slices(moments: SliceMoments, indices: IntArray) -> SliceMoments:
    """Return the slices of `moments` at `indices`."""
    return SliceMoments(moments.scaler, *(array[indices] for array in moments[1:]))


def _remove_slices(state: Statistics, is_kept: NDArray[np.bool_]) -> Statistics:
    """Return `state` without the bins or classes outside `is_kept`. A slice between cut points is emptied instead."""
    if is_kept.all():
        return state
    indices = np.flatnonzero(is_kept)
    if isinstance(state, ResponseHistogram):
        return state._replace(bins=state.bins[indices], moments=_select_slices(state.moments, indices))
    if state.slicing.classes is not None:
        slicing = make_class_slicing(state.slicing.classes[indices])
        return SliceStatistics(slicing, _select_slices(state.moments, indices))
    arrays = [array.copy() for array in state.moments[1:]]
    for array in arrays:
        array[~is_kept] = 0.0
    return state._replace(moments=SliceMoments(state.moments.scaler, *arrays))


def decay_statistics(state: Statistics, factor: float) -> Statistics | None:
    """Return `state` with all weights multiplied by `factor`, or None if they become negligible."""
    min_fraction = 0.5**MAX_AGE_IN_HALFLIVES
    if factor < min_fraction:
        return None
    moments = state.moments
    state = state._replace(
        moments=moments._replace(weights=moments.weights * factor, weight_norms=moments.weight_norms * factor)
    )
    if isinstance(state, ResponseHistogram):
        bins = state.bins.copy()
        bins[:, WEIGHT] *= factor
        state = state._replace(bins=bins)
    return _remove_slices(state, moments.weights >= min_fraction * moments.weights.max())


def recenter_statistics(state: Statistics) -> Statistics:
    """Return `state` under a scaler that suits its current mean and spread, so that drift in X costs no precision."""
    moments = state.moments
    proportions = moments.weights / moments.weights.sum()
    mean = proportions @ moments.means
    sd = np.sqrt(proportions @ (abs(moments.covariances.diagonal(0, 1, 2)) + (moments.means - mean) ** 2))
    shift = moments.scaler.inverse_transform(mean)
    # A column that has become constant keeps a spread of its rounding error, or else its scale.
    spread = np.maximum(sd, np.spacing(abs(shift)) * moments.scaler.scale * (shift != 0))
    spread[spread == 0] = 1.0
    if (np.maximum(abs(mean) / spread, np.maximum(spread, 1 / spread)) < MAX_SCALER_ERROR).all():
        return state
    exponents = np.frexp(moments.scaler.scale)[1] - np.frexp(spread)[1]
    scaler = ColumnScaler(shift, np.ldexp(1.0, exponents.clip(-MAX_SCALE_EXPONENT, MAX_SCALE_EXPONENT)))
    return state._replace(moments=change_scaler(moments, scaler))


def convert_to_effective_counts(state: Statistics) -> Statistics:
    """Return `state` with row counts that sum to about the effective sample size, and without its forgotten slices.

    A forgotten class or value of y is removed. A forgotten slice between cut points is merged with an adjacent one.
    """

    def compute_counts(moments: SliceMoments) -> FloatArray:
        return moments.weights / moments.weights.sum() * moments.effective_n

    counts = compute_counts(state.moments)
    if isinstance(state, ResponseHistogram) and not state.is_exact:
        return state._replace(moments=state.moments._replace(row_counts=counts))
    is_kept = counts >= min(MIN_EFFECTIVE_ROW_COUNT, float(counts.max()))
    if isinstance(state, SliceStatistics) and (cut_points := state.slicing.cut_points) is not None:
        state = state.coarsen(cut_points[np.flatnonzero(is_kept)[:-1]])
    else:
        state = _remove_slices(state, is_kept)
    # A second-order method needs two rows per slice, which a slice still has while its weight decays.
    counts = np.minimum(np.maximum(np.round(compute_counts(state.moments)), 2.0), np.ceil(state.moments.row_counts))
    return state._replace(moments=state.moments._replace(row_counts=counts))
