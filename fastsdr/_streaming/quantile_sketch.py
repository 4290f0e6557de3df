"""A bounded-memory summary of a stream's y, from which the cut points are computed. It is exact for small streams."""

from typing import NamedTuple

import numpy as np

from .._data import Dataset, SliceSpec, Table
from .._data.concatenation import concatenate_datasets
from .._data.response import read_response
from .._moments.sampling import MAX_PENDING_BATCHES, MergeableSample
from .._typing import FloatArray, IntArray

MAX_EXACT_ROW_COUNT = 2**20  # maximum number of values of y that are stored exactly
BIN_COUNT = 2**14  # number of quantile bins of y in a summary
SUMMARY_ROW_COUNT = 2**16  # approximate number of rows in a summary
MAX_SLICE_COUNT = BIN_COUNT // 64  # maximum number of slices for which a summary gives accurate cut points


def _make_empty_table(n: int) -> Table:
    """Return a table with `n` rows and no columns."""
    return Table([np.empty((n, 0))])


def _sort_response(data: Dataset) -> tuple[FloatArray, FloatArray | None]:
    """Return the sorted y of `data`, and its n + 1 cumulative weights starting at 0 (None if unweighted)."""
    if len(data.weights) == 0:
        return np.sort(data.y[0].values), None
    order = np.argsort(data.y[0].values)
    return data.y[0].values[order], np.r_[0.0, data.weights[order].cumsum()]


def _compute_bin_bounds(cumulative_weights: FloatArray | IntArray) -> IntArray:
    """Return the bin boundaries as indices of the distinct values, given their `cumulative_weights` starting at 0.

    Each bin has either few values and little weight, or a single value. Both frequent and rare values are thus kept.
    """
    bin_indices = np.arange(BIN_COUNT + 1)
    value_count = len(cumulative_weights) - 1
    quantile_indices = (
        np.searchsorted(
            cumulative_weights,
            (bin_indices[:-1] * cumulative_weights[-1] / BIN_COUNT).astype(cumulative_weights.dtype),
            "right",
        )
        - 1
    )
    return np.unique(np.r_[bin_indices * value_count // BIN_COUNT, quantile_indices, quantile_indices + 1])


def summarize_response(data: Dataset) -> Dataset:
    """Return a small weighted dataset that gives nearly the same slices as `data`.

    The middle distinct value of each bin represents the bin, with its total weight.
    """
    y, row_cumulative_weights = _sort_response(data)
    starts = np.flatnonzero(np.r_[True, y[1:] != y[:-1], True])
    cumulative_weights = starts if row_cumulative_weights is None else row_cumulative_weights[starts]
    bounds = _compute_bin_bounds(cumulative_weights)
    middle_values = y[starts[(bounds[:-1] + bounds[1:] - 1) // 2]]
    row_counts = np.diff(starts[bounds])
    if data.has_frequencies:
        sorted_frequencies = data.frequencies[np.argsort(data.y[0].values)].astype(np.int64)
        row_counts = np.add.reduceat(sorted_frequencies, starts[bounds[:-1]])
    weights = np.diff(cumulative_weights[bounds])
    # Slicing also depends on row counts, so a bin keeps an equal fraction of the rows, or more if its weight is larger.
    kept_counts = np.minimum(
        row_counts,
        np.ceil(SUMMARY_ROW_COUNT * np.maximum(weights / cumulative_weights[-1], 1 / len(row_counts))).astype(np.int64),
    )
    values = np.repeat(middle_values, kept_counts)
    weights = np.repeat(weights / kept_counts, kept_counts)
    response = read_response(data.y[0]._replace(values=values).to_original())
    max_weight = weights.max()
    return Dataset(
        _make_empty_table(len(values)), (response,), weights / max_weight, data.weight_scale * max_weight, data.threads
    )


def _count_rows(datasets: list[Dataset]) -> int:
    """Return the total number of rows in `datasets`."""
    return sum(dataset.X.n for dataset in datasets)


class QuantileSketch(NamedTuple):
    """The responses of a stream: recent batches stored exactly, and summaries of the earlier ones."""

    exact_batches: list[Dataset]
    summaries: list[Dataset]

    @classmethod
    def from_dataset(cls, data: Dataset) -> QuantileSketch:
        """Return the sketch of the rows of `data` that have positive weight. X must have no columns."""
        return cls([], []).merge(cls([data.drop_zero_weight_rows()] if data.n else [], []))

    def merge(self, other: QuantileSketch) -> QuantileSketch:
        """Return the sketch of both `self` and `other`, summarizing values beyond `MAX_EXACT_ROW_COUNT`."""
        exact_batches = self.exact_batches + other.exact_batches
        summaries = self.summaries + other.summaries
        if _count_rows(exact_batches) > MAX_EXACT_ROW_COUNT:
            exact_batches, summaries = [], [*summaries, summarize_response(concatenate_datasets(exact_batches))]
        if _count_rows(summaries) > MAX_EXACT_ROW_COUNT:
            summaries = [summarize_response(concatenate_datasets(summaries))]
        return QuantileSketch(
            [concatenate_datasets(exact_batches)] if len(exact_batches) > MAX_PENDING_BATCHES else exact_batches,
            summaries,
        )

    def to_dataset(self) -> Dataset:
        """Return all responses as one dataset: exact if nothing has been summarized, otherwise one summary."""
        if not self.summaries:
            return concatenate_datasets(self.exact_batches)
        pending_summaries = [summarize_response(concatenate_datasets(self.exact_batches))] if self.exact_batches else []
        return summarize_response(concatenate_datasets(self.summaries + pending_summaries))


def sketch_responses(data: Dataset, slices: SliceSpec) -> QuantileSketch | MergeableSample:
    """Return a mergeable summary of the responses of `data`, from which `slices` can be computed.

    Multiple responses, or more than `MAX_SLICE_COUNT` slices, need a row sample, which is slower than a sketch.
    """
    data = data._replace(X=_make_empty_table(data.X.n))
    if len(data.y) > 1 or (slices.slice_count or 0) > MAX_SLICE_COUNT:
        return MergeableSample.from_dataset(data, MAX_EXACT_ROW_COUNT)
    return QuantileSketch.from_dataset(data)
