"""Systematic subsampling that depends on neither the order of the rows nor the units of the columns.

Rows are sorted by a fixed linear combination of their standardized values, and drawn at equal intervals of cumulative
weight.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._data import EMPTY, Dataset, Response, Table
from .._data.concatenation import concatenate_datasets
from .._kernels.quantiles import compute_quantiles, find_distinct_values
from .._kernels.rows import ColumnScaler
from .._kernels.slicing import MAX_HASHED_CLASS_COUNT
from .._kernels.whitening import compute_rounding_error
from .._typing import FloatArray, IntArray
from .map_reduce import Projection
from .slice_moments import compute_slice_moments
from .slicing import assign_slices

# The offset of the first draw, in sampling intervals. It is irrational so that no draw falls between two rows.
SYSTEMATIC_OFFSET = (5**0.5 - 1) / 2
# The maximum number of batches that are held before they are concatenated.
MAX_PENDING_BATCHES = 256
# The bits of a sort key that index the lookup table of `_find_rows_with_keys`.
LOW_BITS_MASK = 2**18 - 1


def make_standardizer(scaler: ColumnScaler, mean: FloatArray, covariance: FloatArray) -> ColumnScaler:
    """Return the scaler that gives each column mean 0 and variance 1, and maps a constant column to 0.

    `mean` and `covariance` are those of the columns after `scaler` is applied.
    """
    shift = scaler.inverse_transform(mean)
    sd = np.sqrt(abs(covariance.diagonal())) / scaler.scale
    return ColumnScaler(shift, np.divide(1, sd, np.zeros_like(sd), where=sd > compute_rounding_error(shift)))


def _compute_standardizer(X: Table, data: Dataset) -> ColumnScaler:
    """Return the scaler that standardizes the columns of `X` under the weights of `data`."""
    moments = compute_slice_moments(data._replace(X=X))
    return make_standardizer(moments.scaler, moments.means[0], moments.covariances[0])


def make_projection_vector(p: int) -> FloatArray:
    """Return a fixed (p, 1) matrix of pseudorandom coefficients, so that distinct rows rarely project to one value."""
    return np.sin(np.arange(1.0, p + 1) ** 2)[:, None]


def _compute_sort_keys(data: Dataset, standardizer: ColumnScaler | None) -> FloatArray:
    """Return one key per row: a fixed projection of the standardized X and y. `standardizer` is that of X, if known."""
    responses = Table([column[:, None] for column in data.response_key_columns])
    y_scaler = _compute_standardizer(responses, data)
    if data.X.p == 0:
        return Projection(y_scaler, make_projection_vector(responses.p))(responses, data.threads)[:, 0]
    x_scaler = standardizer or _compute_standardizer(data.X, data)
    XY = Table([*data.X.blocks, *responses.blocks])
    joint_scaler = ColumnScaler(np.r_[x_scaler.shift, y_scaler.shift], np.r_[x_scaler.scale, y_scaler.scale])
    return Projection(joint_scaler, make_projection_vector(XY.p))(XY, data.threads)[:, 0]


def find_dominant_value(data: Dataset) -> tuple[float, float]:
    """Return the weighted median of y and its fraction of the total weight. Above 0.5, it is also the mode."""
    total_weight = data.weights.sum() if len(data.weights) else data.X.n
    median = compute_quantiles(data.y[0].values, data.weights, np.array([total_weight / 2]))
    return median.values[0], median.weight_at[0] / total_weight


def _find_rows_with_keys(sampled_keys: FloatArray, keys: FloatArray) -> tuple[IntArray, NDArray[np.uint32]]:
    """Return the indices of the `keys` that occur in the sorted `sampled_keys`, and their indices in `sampled_keys`."""
    # A lookup table on the low bits excludes most rows before the search.
    has_low_bits = np.zeros(LOW_BITS_MASK + 1, bool)
    has_low_bits[sampled_keys.view(np.int64) & LOW_BITS_MASK] = True
    row_indices = np.flatnonzero(has_low_bits.take(keys.view(np.int64) & LOW_BITS_MASK))
    key_indices = assign_slices(keys[row_indices], sampled_keys[:-1])
    is_match = sampled_keys[key_indices] == keys[row_indices]
    return row_indices[is_match], key_indices[is_match]


def _find_unsampled_values(data: Dataset, keys: FloatArray, sampled_y: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return one row index and the total weight for each value of y that is absent from `sampled_y`.

    The row is the median by `keys` among those with that value. The result is empty if y has many distinct values.
    """
    y = data.y[0]
    max_value_count = max(MAX_HASHED_CLASS_COUNT, len(y.levels) if y.is_categorical and y.levels is not None else 0)
    unsampled_values = np.setdiff1d(find_distinct_values(y.values, data.weights, EMPTY, max_value_count)[0], sampled_y)
    if len(unsampled_values) == 0:
        return np.empty(0, np.int64), EMPTY
    weights = data.get_full_weights()
    candidates = unsampled_values.take(assign_slices(y.values, unsampled_values[:-1]))
    row_indices = np.flatnonzero((candidates == y.values) & (weights > 0))
    row_indices = row_indices[np.lexsort([keys[row_indices], y.values[row_indices]])]
    _, starts, counts = np.unique(y.values[row_indices], return_index=True, return_counts=True)
    return row_indices[starts + counts // 2], np.add.reduceat(weights[row_indices], starts)


def draw_systematic_sample(
    data: Dataset, size: int, standardizer: ColumnScaler | None = None, balance: bool = False
) -> Dataset:
    """Return at most about `size` rows of `data`, each weighted by the total weight that it represents.

    `standardizer` standardizes X; it is computed if it is None. With `balance`, a value of y that has more than half
    of the weight receives only half of the draws, and if y has few values, one row is added for each unsampled value.
    For censored y, that applies to the censored rows, so that rare events are retained.
    If `data` has frequencies, the sample is that of the expanded table, so each of its rows is one observation.
    """
    if data.n <= size:
        return data.expand_rows()
    events = data.y[0].events
    balanced = data if events is None else data._replace(y=(Response(events.astype(np.float64)),))
    y = balanced.y[0].values
    sampling_weights = data.weights
    total_weight = float(sampling_weights.sum() if len(sampling_weights) else len(y))
    dominant_value = np.nan
    dominant_factor = 1.0  # multiplies the sampling weight of rows with the dominant value
    if balance:
        dominant_value, dominant_fraction = find_dominant_value(balanced)
        if 0.5 < dominant_fraction < 1 - 1e-12 and (events is None or dominant_value == 0):
            dominant_factor = (1 - dominant_fraction) / dominant_fraction
            total_weight = 2 * (1 - dominant_fraction) * total_weight
            sampling_weights = np.where(y == dominant_value, dominant_factor, 1.0) * data.get_full_weights()

    keys = _compute_sort_keys(data, standardizer)
    interval = total_weight / size
    quantiles = compute_quantiles(keys, sampling_weights, (np.arange(size) + SYSTEMATIC_OFFSET) * interval)
    sampled_keys, draw_counts = np.unique(quantiles.values, return_counts=True)
    matching_rows, key_indices = _find_rows_with_keys(sampled_keys, keys)
    if len(data.weights):
        # A row of weight 0 can share a sampled key and still differ, in a column that is constant over the other rows.
        has_weight = data.weights[matching_rows] > 0
        matching_rows, key_indices = matching_rows[has_weight], key_indices[has_weight]

    # Rows with equal keys are duplicates. One is retained per draw, so that they still count as separate rows.
    row_counts = data.frequencies[matching_rows] if data.has_frequencies else None
    duplicate_counts = np.bincount(key_indices, row_counts, len(sampled_keys)).astype(np.int64)
    representative_rows = np.empty(len(sampled_keys), np.int64)
    representative_rows[key_indices] = matching_rows
    sampled_y = y[representative_rows]
    retained_counts = np.minimum(draw_counts, duplicate_counts)
    key_weights = draw_counts / retained_counts / np.where(sampled_y == dominant_value, dominant_factor, 1.0)
    weights = np.repeat(key_weights, retained_counts)
    row_indices = np.repeat(representative_rows, retained_counts)
    if balance:
        rare_rows, rare_weights = _find_unsampled_values(balanced, keys, sampled_y)
        row_indices = np.r_[row_indices, rare_rows]
        weights = np.r_[weights, rare_weights * (size / total_weight)]

    max_weight = weights.max()
    sample = data._replace(weights=EMPTY, weight_scale=data.weight_scale * interval * max_weight).take(row_indices)
    if data.has_frequencies:
        sample = sample._replace(frequencies=np.ones(len(row_indices)))
    return sample if weights.min() == max_weight else sample._replace(weights=weights / max_weight)


def equalize_stratum_weights(data: Dataset, strata: IntArray) -> Dataset:
    """Return `data` reweighted to the same mean weight in each of `strata`, as in a case-control study."""
    weights = data.get_full_weights()
    weights = weights / np.bincount(strata, weights)[strata] * np.bincount(strata)[strata]
    return data._replace(weights=EMPTY if np.ptp(weights) < 1e-12 else weights / weights.max())


class MergeableSample(NamedTuple):
    """A systematic sample that can be merged across batches in bounded memory."""

    batches: list[Dataset]
    row_count: int  # the total over `batches`
    size: int  # the requested row count
    balance: bool  # as in `draw_systematic_sample`

    @classmethod
    def from_dataset(
        cls, data: Dataset, size: int, standardizer: ColumnScaler | None = None, balance: bool = False
    ) -> Self:
        """Sample `data` with `draw_systematic_sample`."""
        sample = draw_systematic_sample(data, size, standardizer, balance)
        return cls([sample], sample.X.n, size, balance)

    def merge(self, other: MergeableSample) -> MergeableSample:
        """Return the union with `other`, subsampled again if it has more than `3 * size` rows."""
        merged = self._replace(batches=self.batches + other.batches, row_count=self.row_count + other.row_count)
        if merged.row_count > 3 * self.size:
            return MergeableSample.from_dataset(concatenate_datasets(merged.batches), self.size, None, self.balance)
        if len(merged.batches) > MAX_PENDING_BATCHES:
            return merged._replace(batches=[concatenate_datasets(merged.batches)])
        return merged

    def to_dataset(self) -> Dataset:
        """Return the sample as one dataset. Several batches are concatenated and subsampled to about `size` rows."""
        if len(self.batches) == 1:
            return self.batches[0]
        return draw_systematic_sample(concatenate_datasets(self.batches), self.size, None, self.balance)
