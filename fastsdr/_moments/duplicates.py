"""Detect and merge duplicate rows, such as those that a join, oversampling or a bootstrap produces."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._data import Dataset, Table
from .._jit.simd import HASH_MULTIPLIER
from .._kernels.row_hashes import hash_rows
from .._parallel import map_parallel, split_into_blocks
from .._typing import FloatArray, IntArray

MIN_HASH = -(2**63)
MAX_HASH = 2**63 - 1
HASH_RANGE = 2**64

# A column nearly identifies the distinct rows if it has at least this many distinct values per row...
MIN_IDENTIFYING_FRACTION = 0.9
# ...and at least this many in total. With fewer it is categorical, whatever the row count.
MIN_IDENTIFYING_VALUE_COUNT = 20
# Equal rows are duplicates if the expected number of random matches per row is below this.
MAX_RANDOM_MATCH_RATE = 0.3
# If (duplicates per row) * p is below this, no test statistic changes by half of its standard deviation.
NEGLIGIBLE_DUPLICATE_RATE = 0.5
# The screening sample is sized to contain this many pairs of equal rows at NEGLIGIBLE_DUPLICATE_RATE.
EXPECTED_PAIR_COUNT = 10
# The number of leading rows that are checked first for ties in y, which usually appear among them.
TIE_PROBE_ROW_COUNT = 512
# Up to this many hashes are all compared. Above it, they are subsampled at a stride of sqrt(count) / divisor.
MAX_EXHAUSTIVE_HASH_COUNT = 4096
PROBE_STRIDE_DIVISOR = 32


def count_distinct(values: NDArray[np.generic]) -> int:
    """Return the number of distinct elements of the nonempty vector `values`."""
    sorted_values = np.sort(values)
    return 1 + int(np.count_nonzero(sorted_values[1:] != sorted_values[:-1]))


def _is_repeated(values: NDArray[np.generic]) -> NDArray[np.bool_]:
    """Return a mask of the elements of `values` that occur more than once."""
    _, unique_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[unique_indices] > 1


def are_duplicates(
    X: Iterable[FloatArray],
    y: list[FloatArray],
    predictor_hashes: NDArray[np.generic],
    repeat_counts: FloatArray,
    sampled_fraction: float = 1.0,
) -> bool:
    """Return whether rows that repeat in X and y are duplicates rather than random matches of discrete data.

    `X` and `y` hold the columns of the distinct rows, or of a `sampled_fraction` of them. For each of these rows,
    `predictor_hashes` identifies its values of X and `repeat_counts` is its number of additional occurrences.

    A y that nearly identifies the rows would not repeat at random. Otherwise X must determine y, because independent
    rows with equal X would often differ in y, and X must have far more possible values than there are rows.
    """
    row_count = len(predictor_hashes)
    min_value_count = max(MIN_IDENTIFYING_FRACTION * row_count, MIN_IDENTIFYING_VALUE_COUNT)
    is_y_identifying = any(count_distinct(values) >= min_value_count for values in y)
    if not is_y_identifying and count_distinct(predictor_hashes) < MIN_IDENTIFYING_FRACTION * row_count:
        return False
    # At a point mass, such as zero insurance claims, rows match at random and share both X and y with other rows.
    is_random_match = np.logical_and.reduce([_is_repeated(values) for values in (predictor_hashes, *y)])
    if 2 * repeat_counts[is_random_match].sum() > repeat_counts.sum():
        return False
    if is_y_identifying:
        return True
    expected_matches = row_count / sampled_fraction
    for column in X:
        counts = np.unique(column, return_counts=True)[1]
        expected_matches *= float(counts @ counts) / len(column) ** 2
        if expected_matches < MAX_RANDOM_MATCH_RATE or len(counts) >= min_value_count:
            return True
    return False


def _hash_columns(data: Dataset, *extra_columns: FloatArray) -> IntArray:
    """Return one hash per row, over `data.X`, `extra_columns` and the conditioning factor."""
    columns = extra_columns if data.conditioning_factor is None else (*extra_columns, data.conditioning_factor.values)
    table = Table([*data.X.blocks, *(column[:, None] for column in columns)])
    hashes = np.empty(table.n, np.int64)
    row_cycles = 10 + 3 * table.p

    def hash_block(row_range: tuple[int, int]) -> None:
        for view, rows in table.iterate_views(*row_range, row_cycles):
            hash_rows(view, hashes[rows])

    map_parallel(hash_block, split_into_blocks(table.n, row_cycles), data.threads)
    return hashes


def hash_predictor_rows(data: Dataset) -> IntArray:
    """Return one hash per row, over `data.X` and the conditioning factor."""
    return _hash_columns(data)


def hash_dataset_rows(data: Dataset) -> IntArray:
    """Return one hash per row, over X, y and the conditioning factor. A row has the same hash in every batch."""
    return _hash_columns(data, *(column for y in data.y for column in (y.to_batch_invariant(), *y.key_columns[1:])))


def compute_hash_quantile(fraction: float) -> int:
    """Return the hash value at or below which `fraction` of uniformly distributed hashes lie."""
    return min(MIN_HASH + int(fraction * HASH_RANGE), MAX_HASH)


def compute_probe_stride(hash_count: int) -> int:
    """Return the stride at which `hash_count` hashes are subsampled in the search for repeats; 1 selects all."""
    return int(hash_count**0.5 / PROBE_STRIDE_DIVISOR) if hash_count > MAX_EXHAUSTIVE_HASH_COUNT else 1


def may_have_repeats(hashes: IntArray) -> bool:
    """Return whether `hashes`, or a subsample of them if there are many, contains a repeated value.

    The smallest hashes reveal many small groups of duplicates, and a strided sample reveals one large group.
    Duplicates that both subsamples miss are too few to affect a test.
    """
    stride = compute_probe_stride(len(hashes))
    samples = [hashes] if stride == 1 else [hashes[::stride], hashes[hashes <= compute_hash_quantile(1 / stride)]]
    return any(count_distinct(sample) < len(sample) for sample in samples)


def has_duplicates(
    data: Dataset, row_indices: IntArray, repeat_counts: FloatArray, sampled_fraction: float = 1.0
) -> bool:
    """Return the result of `are_duplicates` for the distinct rows of `data` at `row_indices`."""

    def iterate_columns() -> Iterator[FloatArray]:
        for chunk in data.X.iterate_column_chunks():
            yield from chunk[row_indices].T

    responses = [column[row_indices] for column in data.response_key_columns]
    predictor_hashes = hash_predictor_rows(data)[row_indices]
    return are_duplicates(iterate_columns(), responses, predictor_hashes, repeat_counts, sampled_fraction)


class DuplicateGroups(NamedTuple):
    """Groups of rows with equal hashes. Each field has one element per group."""

    row_indices: IntArray  # the index of one representative row
    counts: IntArray  # the number of rows
    weights: FloatArray  # the total weight of the rows

    @classmethod
    def from_hashes(cls, data: Dataset, hashes: IntArray) -> Self:
        """Group the rows of `data` that have positive weight by their `hashes`."""
        order = np.argsort(hashes)
        order = order[data.weights[order] > 0] if len(data.weights) else order
        sorted_hashes = hashes[order]
        starts = np.flatnonzero(np.r_[True, sorted_hashes[1:] != sorted_hashes[:-1]])
        counts = np.diff(starts, append=len(order))
        weights = np.add.reduceat(data.weights[order], starts) if len(data.weights) else counts + 0.0
        return cls(order[starts], counts, weights)

    def merge_weights(self, data: Dataset) -> Dataset:
        """Return `data` with each group's total weight on its representative row, and weight 0 on all other rows."""
        max_weight = float(self.weights.max())
        weights = np.zeros(data.X.n)
        weights[self.row_indices] = self.weights / max_weight
        return data._replace(weights=weights, weight_scale=data.weight_scale * max_weight)


def _is_sample_duplicate_free(data: Dataset) -> bool:
    """Return whether a random sample shows that `data` has too few duplicates to affect a test.

    The result is False, without sampling, if `data` is weighted or not much larger than the sample.
    """
    n = data.X.n
    sample_size = int((2 * EXPECTED_PAIR_COUNT * n * data.X.p / NEGLIGIBLE_DUPLICATE_RATE) ** 0.5)
    if len(data.weights) or 8 * sample_size > n:
        return False
    row_indices = np.sort(np.random.default_rng(0).integers(n, size=sample_size))
    row_indices = row_indices[np.diff(row_indices, prepend=-1) > 0]
    if count_distinct(data.y[0].values[row_indices]) == len(row_indices):
        return True
    sample = data._replace(
        X=data.X.to_kernel_readable(row_indices),
        y=tuple(response.take(row_indices) for response in data.y),
        conditioning_factor=data.conditioning_factor and data.conditioning_factor.take(row_indices),
    )
    return count_distinct(hash_dataset_rows(sample)) == len(row_indices)


def merge_duplicates(data: Dataset) -> Dataset | None:
    """Return `data` with the weight of each group of duplicates on one row, or None if it has no duplicates."""
    if data.has_frequencies or _is_sample_duplicate_free(data):
        return None
    y = data.y[0].values
    if not may_have_repeats(y[:TIE_PROBE_ROW_COUNT].view(np.int64)) and (
        len(y) <= TIE_PROBE_ROW_COUNT or not may_have_repeats(y.view(np.int64) * HASH_MULTIPLIER)
    ):
        return None
    hashes = hash_dataset_rows(data)
    if not may_have_repeats(hashes[data.weights > 0] if len(data.weights) else hashes):
        return None
    groups = DuplicateGroups.from_hashes(data, hashes)
    return groups.merge_weights(data) if has_duplicates(data, groups.row_indices, groups.counts - 1.0) else None
