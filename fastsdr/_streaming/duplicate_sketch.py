"""Detect duplicate rows in a stream. Rows are sampled by hash, so a sampled row comes with all its duplicates."""

from typing import NamedTuple

import numpy as np

from .._data import Dataset
from .._data.concatenation import concatenate_datasets
from .._jit.simd import HASH_MULTIPLIER
from .._moments.duplicates import (
    HASH_RANGE,
    MAX_HASH,
    MIN_HASH,
    NEGLIGIBLE_DUPLICATE_RATE,
    TIE_PROBE_ROW_COUNT,
    DuplicateGroups,
    compute_hash_quantile,
    compute_probe_stride,
    count_distinct,
    hash_dataset_rows,
)
from .._typing import FloatArray, IntArray

SKETCH_SIZE = 1024  # maximum number of hashes in a compacted sketch
MIN_SAMPLE_SIZE = 2**14  # lower bound on the planned size of the sample of distinct rows
MAX_SAMPLE_SIZE = 2**18  # upper bound on that size
MAX_SAMPLE_VALUE_COUNT = 2**22  # maximum rows * columns of that sample, unless MIN_SAMPLE_SIZE requires more
COMPACTION_RATIO = 3  # a sketch or sample is compacted when it exceeds this multiple of its nominal size


def _select_weighted(data: Dataset, hashes: IntArray) -> IntArray:
    """Return the `hashes` of the rows of `data` that have a positive weight."""
    return hashes[data.weights > 0] if len(data.weights) else hashes


class DuplicateSketch(NamedTuple):
    """A bottom-k sketch: the row hashes up to `max_hash`, and their counts. Hashes can repeat until `compact`."""

    hashes: IntArray
    counts: IntArray
    max_hash: int
    row_count: int
    pair_count: float  # ordered pairs of equal rows within a batch; detects a frequent row that is not sampled

    @classmethod
    def from_dataset(cls, data: Dataset) -> DuplicateSketch:
        """Return the sketch of the rows of `data` that have a positive weight."""
        return cls.from_hashes(_select_weighted(data, hash_dataset_rows(data)))

    @classmethod
    def from_hashes(cls, all_hashes: IntArray) -> DuplicateSketch:
        """Return the sketch of the rows with `all_hashes`."""
        probe_hashes = all_hashes[:: compute_probe_stride(len(all_hashes))]
        max_hash = (
            MAX_HASH
            if count_distinct(probe_hashes) < len(probe_hashes)
            else compute_hash_quantile(1.25 * SKETCH_SIZE / len(all_hashes))
        )
        hashes, counts = np.unique(all_hashes[all_hashes <= max_hash], return_counts=True)
        return cls(hashes, counts, max_hash, len(all_hashes), float(counts @ (counts - 1.0)))._truncate()

    def _truncate(self) -> DuplicateSketch:
        """Return the sketch of at most `SKETCH_SIZE` hashes up to `max_hash`. `hashes` must be sorted and distinct."""
        max_hash = (
            min(self.max_hash, int(self.hashes[SKETCH_SIZE - 1])) if len(self.hashes) > SKETCH_SIZE else self.max_hash
        )
        is_kept = self.hashes <= max_hash
        return self._replace(hashes=self.hashes[is_kept], counts=self.counts[is_kept], max_hash=max_hash)

    def compact(self) -> DuplicateSketch:
        """Return the sketch with the counts of equal hashes summed, truncated to `SKETCH_SIZE` hashes."""
        hashes, inverse_indices = np.unique(self.hashes, return_inverse=True)
        return self._replace(
            hashes=hashes, counts=np.bincount(inverse_indices, self.counts).astype(np.int64)
        )._truncate()

    def merge(self, other: DuplicateSketch) -> DuplicateSketch:
        """Return the sketch of the rows of both `self` and `other`."""
        is_in_range = other.hashes <= self.max_hash
        merged = DuplicateSketch(
            hashes=np.concatenate([self.hashes, other.hashes[is_in_range]]),
            counts=np.concatenate([self.counts, other.counts[is_in_range]]),
            max_hash=min(self.max_hash, other.max_hash),
            row_count=self.row_count + other.row_count,
            pair_count=self.pair_count + other.pair_count,
        )
        return merged.compact() if len(merged.hashes) > COMPACTION_RATIO * SKETCH_SIZE else merged

    @property
    def mean_duplicate_count(self) -> float:
        """The estimated mean number of other rows that equal a row."""
        return max(float(self.counts @ (self.counts - 1.0) / self.counts.sum()), self.pair_count / self.row_count)

    def plan_sample(self, p: int) -> tuple[int, float]:
        """Return the target size of a sample of distinct rows with `p` columns, and its estimated sampling fraction."""
        size = max(min(MAX_SAMPLE_VALUE_COUNT // p, MAX_SAMPLE_SIZE), MIN_SAMPLE_SIZE)
        distinct_count = len(self.hashes) * HASH_RANGE / (self.max_hash - MIN_HASH + 1)
        return size, min(size / distinct_count, 1.0)

    def has_repeats(self, p: int) -> bool:
        """Return whether the compacted sketch has enough equal rows to affect a test on `p` columns."""
        return self.mean_duplicate_count > (0 if self.plan_sample(p)[1] == 1 else NEGLIGIBLE_DUPLICATE_RATE / p)


class DuplicateScreen(NamedTuple):
    """A sketch of y alone if no batch shows ties in it, or of whole rows if every batch does; otherwise neither.

    Rows can be equal only if their y are, and hashing y costs far less than hashing X.
    """

    responses: DuplicateSketch | None
    rows: DuplicateSketch | None

    @classmethod
    def from_dataset(cls, data: Dataset, needs_rows: bool) -> DuplicateScreen:
        """Return the sketch of the rows of `data` if `needs_rows` or if y has ties, and otherwise that of y."""
        y = data.y[0]
        if not (needs_rows or y.is_categorical):
            hashes = _select_weighted(data, (y.to_batch_invariant() + 0.0).view(np.int64))  # -0.0 becomes 0.0.
            probe_hashes = hashes[:: len(hashes) // TIE_PROBE_ROW_COUNT + 1]
            if count_distinct(probe_hashes) == len(probe_hashes):
                hashes *= HASH_MULTIPLIER
                return cls(DuplicateSketch.from_hashes(hashes), None)
        return cls(None, DuplicateSketch.from_dataset(data))

    def merge(self, other: DuplicateScreen) -> DuplicateScreen:
        """Merge each sketch that both `self` and `other` have."""
        return DuplicateScreen._make(first and second and first.merge(second) for first, second in zip(self, other))

    def is_conclusive(self, p: int) -> bool:
        """Return whether there is a sketch of the rows, or y has too few ties to affect a test on `p` columns."""
        return bool(self.rows or (self.responses and not self.responses.compact().has_repeats(p)))


class DistinctRowSample(NamedTuple):
    """The distinct rows with the smallest hashes, each with the total weight and the count of the rows equal to it."""

    batches: list[Dataset]
    counts: list[FloatArray]
    size: int

    @classmethod
    def from_dataset(
        cls, fraction: float, size: int, data: Dataset, counts: FloatArray | None = None
    ) -> DistinctRowSample:
        """Return the distinct rows of `data` whose hashes are in the lowest `fraction` of the hash range.

        `counts` holds the number of original rows that each row of `data` represents, by default 1.
        """
        hashes = hash_dataset_rows(data)
        is_sampled = (hashes <= compute_hash_quantile(fraction)) & (data.get_full_weights() > 0)
        if not is_sampled.any():
            return cls([], [], size)
        sampled_rows = data.take(is_sampled)
        groups = DuplicateGroups.from_hashes(sampled_rows, hashes[is_sampled])
        if counts is None:
            total_counts = groups.counts + 0.0
        else:
            total_counts = DuplicateGroups.from_hashes(
                sampled_rows._replace(weights=counts[is_sampled]), hashes[is_sampled]
            ).weights
        return cls([groups.merge_weights(sampled_rows).take(groups.row_indices)], [total_counts], size)

    def compact(self) -> DistinctRowSample:
        """Return the sample as one batch, with equal rows merged."""
        return self.from_dataset(1.0, self.size, concatenate_datasets(self.batches), np.concatenate(self.counts))

    def merge(self, other: DistinctRowSample) -> DistinctRowSample:
        """Return the union of `self` and `other`, compacted if it has too many batches or rows."""
        merged = DistinctRowSample(self.batches + other.batches, self.counts + other.counts, self.size)
        needs_compaction = len(merged.batches) > 256 or sum(map(len, merged.counts)) > COMPACTION_RATIO * self.size
        return merged.compact() if needs_compaction else merged
