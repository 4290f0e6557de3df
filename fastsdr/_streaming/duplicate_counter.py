"""Estimate, in one pass and bounded memory, how much duplicate rows increase the variance of each slice's mean.

That variance is proportional to the sum of the squared weights of the distinct rows. Two samples estimate the sum. One
selects rows by their values, so it counts every copy of a sampled row and reveals many small groups of duplicates. The
other selects rows at random, so it reveals a few large groups.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._data import Dataset
from .._moments.duplicates import HASH_RANGE, MAX_HASH, MIN_HASH, are_duplicates, compute_hash_quantile
from .._results.state import State, add_prefix, select_prefix
from .._typing import FloatArray, IntArray
from .duplicate_sketch import COMPACTION_RATIO, SKETCH_SIZE
from .forgetting import compute_decay_factors
from .row_sampling import (
    COUNT,
    ENTRY_COUNT,
    KEY,
    MAX_KEY,
    PREDICTOR_HASH,
    RESPONSE,
    ROW_HASH,
    SLOT_COUNT,
    SQUARED_WEIGHT,
    WEIGHT,
    SampleStorage,
    sample_rows,
)

RANDOM_SAMPLE_SIZE = 4096  # the expected number of rows in the random sample
_MAX_RANDOM_SAMPLE_SIZE = 5120  # the maximum number of its entries after compaction
RETAINED_HALFLIVES = 8  # with forgetting, a row is removed from the samples after this many half-lives
MIN_WEIGHT = 0.5**RETAINED_HALFLIVES
MIN_FREQUENT_ROW_DRAWS = 3  # a frequent row occurs at least this many times in the random sample...
MIN_FREQUENT_ROW_RATIO = 3  # ...and has this many times the 99th percentile of the counts in the sample by value
POOLED_PRIOR_WEIGHT = 0.1  # the weight of all slices' duplicate rate in one slice's, as a fraction of the sample
_SAMPLE_KEYS = ("max_key", "hashes", "values", "column_codes")  # the checkpoint keys of the fields of `RowSample`


class RowSample(NamedTuple):
    """The entries of the rows whose keys are at most `max_key`. `SampleStorage` describes the arrays."""

    max_key: int
    hashes: IntArray
    values: FloatArray
    column_codes: NDArray[np.uint16]

    @classmethod
    def from_storage(cls, storage: SampleStorage) -> Self:
        """Return a view of the entries in `storage`."""
        entry_count, max_key = storage.header.tolist()
        return cls(max_key, *(array[:entry_count] for array in storage[1:]))  # type: ignore[arg-type]

    def to_storage(self, capacity: int) -> SampleStorage:
        """Return a copy of the entries, in arrays with room for `capacity` entries."""
        sources: tuple[NDArray[Any], ...] = self[1:]
        arrays = [np.empty((capacity, source.shape[1]), source.dtype) for source in sources]
        storage = SampleStorage(np.array([len(self.hashes), self.max_key]), *arrays)
        for destination, source in zip(arrays, sources):
            destination[: len(source)] = source
        return storage

    @property
    def is_complete(self) -> bool:
        """Whether the sample includes every row."""
        return self.max_key == MAX_HASH

    @property
    def fraction(self) -> float:
        """The probability that a key is at most `max_key`."""
        return (self.max_key - MIN_HASH + 1) / HASH_RANGE

    def take(self, indices: IntArray) -> RowSample:
        """Return a copy of the entries at `indices`."""
        return RowSample(self.max_key, *(array.take(indices, 0) for array in self[1:]))  # type: ignore[arg-type]

    def drop_expired(self) -> RowSample:
        """Return the entries whose key is at most `max_key` and whose weight is at least `MIN_WEIGHT`."""
        return self.take(np.flatnonzero((self.hashes[:, KEY] <= self.max_key) & (self.values[:, WEIGHT] >= MIN_WEIGHT)))

    def group_by(self, identifiers: IntArray) -> tuple[RowSample, IntArray]:
        """Return one entry per distinct identifier with the counts and weights summed, and the size of each group."""
        order = np.argsort(identifiers)
        sorted_identifiers = identifiers[order]
        is_first = np.ones(len(order), bool)
        is_first[1:] = sorted_identifiers[1:] != sorted_identifiers[:-1]
        starts = np.flatnonzero(is_first)
        grouped = self.take(order[starts])
        if len(starts) < len(order):
            grouped.values[:, COUNT:] = np.add.reduceat(self.values[order, COUNT:], starts)
        return grouped, np.diff(starts, append=len(order))

    def compact(self, size: int) -> RowSample:
        """Return at most `size` unexpired entries with the smallest keys, with equal entries summed."""
        sample = self.drop_expired()
        # In the sample by value, the copies of a row can differ in their keys, because a checkpoint perturbs them.
        is_by_value = sample.column_codes.shape[1] > 0
        sample, _ = sample.group_by(sample.hashes[:, ROW_HASH] + (0 if is_by_value else sample.hashes[:, KEY]))
        if len(sample.hashes) <= size:
            return sample
        keys = sample.hashes[:, KEY]
        max_key = int(np.partition(keys, size - 1)[size - 1])
        return sample.take(np.flatnonzero(keys <= max_key)[:size])._replace(max_key=max_key)

    def concatenate(self, other: RowSample) -> RowSample:
        """Return the entries of both samples, under the smaller `max_key`."""
        return RowSample(
            min(self.max_key, other.max_key),
            np.concatenate([self.hashes, other.hashes]),
            np.concatenate([self.values, other.values]),
            np.concatenate([self.column_codes, other.column_codes]),
        )

    def compute_excess(self) -> FloatArray:
        """Return each entry's squared total weight minus its sum of squared weights, which is 0 for a single row."""
        return (self.values[:, WEIGHT] ** 2 - self.values[:, SQUARED_WEIGHT]) * (self.values[:, COUNT] > 1)


def _make_empty_sample(code_count: int) -> RowSample:
    """Return a sample that has no entries and accepts every key, with `code_count` column codes per entry."""
    return RowSample(MAX_HASH, np.empty((0, 3), np.int64), np.empty((0, 4)), np.empty((0, code_count), np.uint16))


class DuplicateCounts(NamedTuple):
    """Both samples of a stream of `row_count` rows."""

    row_count: int
    by_value: RowSample
    by_index: RowSample

    @classmethod
    def make_empty(cls, p: int) -> Self:
        """Return the counts of a stream of `p` columns without rows."""
        return cls(0, _make_empty_sample(p), _make_empty_sample(0))

    def to_dict(self) -> State:
        """Return the counts under their checkpoint keys."""
        state: State = {"row_count": self.row_count}
        for prefix, sample in (("by_value", self.by_value), ("by_index", self.by_index)):
            state |= add_prefix(prefix, dict(zip(_SAMPLE_KEYS, sample, strict=True)))
        return state

    @classmethod
    def from_dict(cls, state: State) -> Self:
        """Return the counts that `to_dict` stored in `state`."""
        stored_samples = (select_prefix(prefix, state) for prefix in ("by_value", "by_index"))
        return cls(state["row_count"], *(RowSample._make(map(stored.get, _SAMPLE_KEYS)) for stored in stored_samples))

    def merge(self, other: DuplicateCounts) -> DuplicateCounts:
        """Return the counts of the rows of both `self` and `other`."""
        row_count = self.row_count + other.row_count
        by_index = self.by_index.concatenate(other.by_index)
        max_key = min(by_index.max_key, compute_hash_quantile(RANDOM_SAMPLE_SIZE / max(row_count, 1)))
        return DuplicateCounts(
            row_count,
            self.by_value.concatenate(other.by_value).compact(SKETCH_SIZE),
            by_index._replace(max_key=max_key).compact(_MAX_RANDOM_SAMPLE_SIZE),
        )

    def select_columns(self, column_indices: list[int]) -> DuplicateCounts:
        """Return the counts with the column codes in the order `column_indices`. The row hashes do not change."""
        column_codes = self.by_value.column_codes.take(column_indices, 1)
        return self._replace(by_value=self.by_value._replace(column_codes=column_codes))

    def _find_frequent_rows(self) -> RowSample:
        """Return the rows of the random sample with far more copies than those sampled by value, scaled to the stream.

        The estimated square of a row's weight is biased upward, which makes a test conservative.
        """
        fraction = self.by_index.fraction
        rows, draw_counts = self.by_index.group_by(self.by_index.hashes[:, ROW_HASH])
        counts = self.by_value.values[:, COUNT]
        typical_count = np.quantile(counts, 0.99, method="lower") if len(counts) else 1.0
        is_frequent = (draw_counts >= MIN_FREQUENT_ROW_DRAWS) & (
            (rows.values[:, COUNT] - 1) / fraction > MIN_FREQUENT_ROW_RATIO * typical_count
        )
        rows = rows.take(np.flatnonzero(is_frequent & (not self.by_value.is_complete)))
        rows.values[:, COUNT:] /= fraction
        return rows

    def find_duplicates(self) -> Duplicates | None:
        """Return the duplicates; None if no row repeats, or if the repeats are random matches of discrete data."""
        frequent = self._find_frequent_rows()
        is_frequent = np.isin(self.by_value.hashes[:, ROW_HASH], frequent.hashes[:, ROW_HASH])
        sampled = self.by_value.take(np.flatnonzero(~is_frequent))
        values = np.concatenate([sampled.values, frequent.values])
        repeat_counts = values[:, COUNT] - 1
        repeat_counts[: len(sampled.values)] /= sampled.fraction
        if not (repeat_counts.any() and len(sampled.values)):
            return None
        predictor_hashes = np.r_[sampled.hashes[:, PREDICTOR_HASH], frequent.hashes[:, PREDICTOR_HASH]]
        columns = (codes.astype(float) for codes in sampled.column_codes.T)
        if not are_duplicates(columns, [values[:, RESPONSE]], predictor_hashes, repeat_counts, sampled.fraction):
            return None
        return Duplicates(sampled, frequent)


class Duplicates(NamedTuple):
    """The distinct rows that were sampled by value, and the frequent rows, which that sample excludes."""

    sampled: RowSample
    frequent: RowSample

    def merge_squared_weights(
        self, squared_weights: FloatArray, assign_slices: Callable[[FloatArray], IntArray]
    ) -> FloatArray:
        """Return each slice's sum of squared weights after the copies of a row are merged into one.

        `squared_weights` holds those sums before merging, in units in which a new row has weight 1. `assign_slices`
        maps values of y to slice indices.
        """

        def sum_by_slice(sample: RowSample, terms: FloatArray) -> FloatArray:
            return np.bincount(assign_slices(sample.values[:, RESPONSE]), terms, len(squared_weights))

        excess = sum_by_slice(self.sampled, self.sampled.compute_excess())
        if not self.sampled.is_complete:
            sampled_squares = sum_by_slice(self.sampled, self.sampled.values[:, SQUARED_WEIGHT])
            # The prior is shared among the slices, and determines the rate of a slice that has few sampled rows.
            prior = POOLED_PRIOR_WEIGHT / len(squared_weights)
            rates = (excess + prior * excess.sum()) / (sampled_squares + prior * sampled_squares.sum())
            excess = rates * squared_weights
        return squared_weights + excess + sum_by_slice(self.frequent, self.frequent.compute_excess())


class DuplicateCounter:
    """The mutable form of `DuplicateCounts`, to which rows are added without allocating memory."""

    def __init__(self, counts: DuplicateCounts) -> None:
        self.row_count = counts.row_count
        self._by_value = counts.by_value.to_storage(COMPACTION_RATIO * SKETCH_SIZE)
        self._by_index = counts.by_index.to_storage(3 * RANDOM_SAMPLE_SIZE)
        self._slots = np.zeros(SLOT_COUNT, np.int64)

    def get_counts(self) -> DuplicateCounts:
        """Return a compacted copy of the samples."""
        return DuplicateCounts(
            self.row_count,
            RowSample.from_storage(self._by_value).compact(SKETCH_SIZE),
            RowSample.from_storage(self._by_index).compact(_MAX_RANDOM_SAMPLE_SIZE),
        )

    def copy(self) -> DuplicateCounter:
        """Return an independent counter with the same entries."""
        samples = map(RowSample.from_storage, (self._by_value, self._by_index))
        return DuplicateCounter(DuplicateCounts(self.row_count, *samples))

    def add_rows(self, data: Dataset, halflife: float | None) -> None:
        """Sample the rows of `data` that have a positive weight. With `halflife`, weight each by its age."""
        first_index, row_count = self.row_count, data.n
        self.row_count += row_count
        retained_count = min(self.row_count, RETAINED_HALFLIVES * halflife) if halflife else self.row_count
        max_key = compute_hash_quantile(RANDOM_SAMPLE_SIZE / retained_count)
        self._by_index.header[MAX_KEY] = min(max_key, self._by_index.header[MAX_KEY])
        weights = np.sign(data.weights)
        if halflife:
            weights = compute_decay_factors(data, halflife)
            weights[weights < MIN_WEIGHT] = 0.0
            factor = 0.5 ** (row_count / halflife)
            for storage in (self._by_value, self._by_index):
                values = storage.values[: storage.header[ENTRY_COUNT]]
                values[:, WEIGHT] *= factor
                values[:, SQUARED_WEIGHT] *= factor**2
        y, start = data.y[0].to_batch_invariant(), 0
        for view, rows in data.X.iterate_views(0, data.X.n, 10 + 3 * data.X.p):
            while True:
                remaining = slice(start, rows.stop)
                start += sample_rows(
                    view,
                    y[remaining],
                    weights[remaining],
                    first_index + start,
                    self._by_value,
                    self._by_index,
                    self._slots,
                )
                if start == rows.stop:
                    break
                self._compact_full_samples()
                view = view._replace(first_row=view.first_row + view.n - (rows.stop - start), n=rows.stop - start)

    def _compact_full_samples(self) -> None:
        """Compact each sample that has no room for another entry."""
        if self._by_value.header[ENTRY_COUNT] == (capacity := len(self._by_value.hashes)):
            self._by_value = RowSample.from_storage(self._by_value).compact(SKETCH_SIZE).to_storage(capacity)
            self._slots[:] = 0
        if self._by_index.header[ENTRY_COUNT] == (capacity := len(self._by_index.hashes)):
            sample = RowSample.from_storage(self._by_index).drop_expired()
            if len(sample.hashes) > _MAX_RANDOM_SAMPLE_SIZE:
                sample = sample.compact(_MAX_RANDOM_SAMPLE_SIZE)
            self._by_index = sample.to_storage(capacity)
