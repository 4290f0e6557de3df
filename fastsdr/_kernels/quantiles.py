"""Weighted order statistics in linear time. Empty `weights` mean equal weights."""

from typing import NamedTuple

import numpy as np

from .._jit import empty, internal_kernel, jitable, kernel, zeros
from .._jit.simd import mix_bits, select, to_bits
from .._typing import FloatArray, MutableIndexVector, MutableVector, UInt32Vector, Vector
from .hashing import HASH_BITS, hash_below, hash_integer

CHUNK_SIZE = 1024  # Values of y that are processed at a time, so that they stay in the L1 cache.
MAX_SPARE_SLOT_COUNT = 4096  # A long y gets a hash table this large, because each collision mispredicts a branch.
BIN_COUNT = 16384  # The number of histogram bins for a long y.


class Quantiles(NamedTuple):
    """For each target: the smallest y whose cumulative weight reaches it, and the weights below and at that y."""

    values: MutableVector
    weight_below: MutableVector
    weight_at: MutableVector


class Binning(NamedTuple):
    """Ordered bins. The bin of a value is its `_compute_bin_coordinate` minus `origin`, clipped and shifted right."""

    center: float
    linear_range: float
    origin: int
    max_offset: int
    shift: int


class _SelectionTasks(NamedTuple):
    """Quickselect tasks, each stored at the index of its first target.

    A task searches the values from `starts` to `stops` for the targets up to `target_stops`, which is 0 once the target
    is resolved.
    """

    starts: MutableIndexVector
    stops: MutableIndexVector
    target_stops: MutableIndexVector


@internal_kernel
def _insert_sorted(values: MutableVector, count: int, value: float) -> None:
    """Insert `value` into the sorted `values[:count]`, in place."""
    while count > 0 and values[count - 1] > value:
        values[count] = values[count - 1]
        count -= 1
    values[count] = value


@kernel
def find_distinct_values(
    y: Vector, weights: Vector, row_counts: Vector, max_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the sorted distinct values of `y` with nonzero weight, and the number of rows of each.

    Both arrays are empty if there are more than `max_count` values. `row_counts` is empty, or the number of rows that
    each entry of `y` represents.
    """
    slot_bits = 6
    while 1 << slot_bits < max(4 * max_count, min(len(y) // 64, MAX_SPARE_SLOT_COUNT)):
        slot_bits += 1
    keys = empty(1 << slot_bits)
    for i in range(len(keys)):
        keys[i] = np.nan  # Marks an empty slot.
    slot_sizes = zeros(len(keys), np.int64)  # Repeated increments of one integer are faster than those of a float.
    slot_row_counts = zeros(len(keys) if len(row_counts) else 0)
    used_slots = empty(max_count, np.uint64)
    distinct_count = 0
    for i in range(len(y)):
        if len(weights) and weights[i] == 0:
            continue
        value = y[i] + 0.0  # Converts -0.0 to 0.0.
        slot = np.uint64(mix_bits(to_bits(value)) >> (64 - slot_bits) & (len(keys) - 1))
        while keys[slot] != value:
            if slot_sizes[slot]:
                slot = np.uint64((np.int64(slot) + 1) & (len(keys) - 1))
                continue
            if distinct_count == max_count:
                return keys[:0], keys[:0]
            keys[slot] = value
            used_slots[distinct_count] = slot
            distinct_count += 1
            break
        slot_sizes[slot] += 1
        if len(row_counts):
            slot_row_counts[slot] += row_counts[i]
    values = empty(distinct_count)
    sizes = empty(distinct_count)
    for count in range(distinct_count):
        slot = used_slots[count]
        index = count
        while index > 0 and values[index - 1] > keys[slot]:
            values[index], sizes[index] = values[index - 1], sizes[index - 1]
            index -= 1
        values[index] = keys[slot]
        sizes[index] = slot_row_counts[slot] if len(row_counts) else slot_sizes[slot]
    return values, sizes


@jitable
def _compute_bin_coordinate(y: float, center: float, linear_range: float) -> int:
    """Return a nondecreasing function of `y`: linear within `linear_range` of `center`, and logarithmic beyond.

    This spreads values of any scale over the bins.
    """
    distance = np.int64(np.uint64(to_bits(abs(y - center) + linear_range) - to_bits(linear_range)) >> np.uint64(2))
    return select(y < center, -distance, distance)


@kernel
def estimate_binning(y: Vector, bin_count: int) -> Binning:
    """Return `bin_count` ordered bins of similar size, estimated from a small sample of `y`."""
    n = len(y)
    sample_size = min(8 + n // 128, 128)
    sample = empty(sample_size)
    for i in range(sample_size):
        _insert_sorted(sample, i, y[int((i + hash_integer(i) / 2**HASH_BITS) * n / sample_size)])
    center = min(max(0.0, sample[0]), sample[-1])
    linear_range = np.inf
    for i in range(sample_size):
        if sample[i] != center:
            linear_range = min(linear_range, abs(sample[i] - center))
    linear_range = linear_range if linear_range < np.inf else 1.0
    low = _compute_bin_coordinate(sample[0], center, linear_range)
    shift = 0
    span = max(_compute_bin_coordinate(sample[-1], center, linear_range) - low, 1 << 50)
    while span >> shift >= bin_count - 2:
        shift += 1
    # Values below the sample minimum get a separate bin.
    return Binning(center, linear_range, low - (1 << shift), (bin_count - 1) << shift, shift)


@internal_kernel
def _write_bins(y: Vector, binning: Binning, bins: MutableIndexVector) -> None:
    """Set `bins[i]` to the index of the bin of `y[i]`."""
    center, linear_range, origin, max_offset, shift = binning
    for i in range(len(y)):
        offset = min(max(_compute_bin_coordinate(y[i], center, linear_range) - origin, 0), max_offset)
        bins[i] = np.uint64(offset) >> np.uint64(shift)


@kernel
def count_bins(
    y: Vector, weights: Vector, binning: Binning, bin_sizes: MutableIndexVector, bin_weights: MutableVector
) -> None:
    """Add the number of rows with positive weight in each bin to `bin_sizes`, and any `weights` to `bin_weights`."""
    bins = empty(min(len(y), CHUNK_SIZE), np.int64)
    for start in range(0, len(y), CHUNK_SIZE):
        y_chunk = y[start : start + CHUNK_SIZE]
        _write_bins(y_chunk, binning, bins)
        if len(weights):
            for i in range(len(y_chunk)):
                bin_sizes[np.uint64(bins[i])] += weights[start + i] > 0
                bin_weights[np.uint64(bins[i])] += weights[start + i]
        else:
            for i in range(len(y_chunk)):
                bin_sizes[np.uint64(bins[i])] += 1


@kernel
def collect_bins(y: Vector, binning: Binning, is_selected: UInt32Vector, out: MutableVector) -> None:
    """Write to `out` the values of `y` whose bin `is_selected`. The length of `out` must be their number."""
    bins = empty(min(len(y), CHUNK_SIZE), np.int64)
    count = 0
    for start in range(0, len(y), CHUNK_SIZE):
        y_chunk = y[start : start + CHUNK_SIZE]
        _write_bins(y_chunk, binning, bins)
        for i in range(len(y_chunk)):
            if is_selected[np.uint64(bins[i])] and count < len(out):  # Another thread may write to the caller's y.
                out[count] = y_chunk[i]
                count += 1


@internal_kernel
def _run_quickselect(
    values: MutableVector, weights: MutableVector, targets: Vector, tasks: _SelectionTasks, quantiles: Quantiles
) -> None:
    """Resolve all `tasks` by a multi-target quickselect that overwrites `values` and `weights`, and fill `quantiles`.

    On entry, `quantiles.weight_below` at the first target of a task is the weight below that task's values.
    """
    first = 0
    draw_index = 1
    while first < len(targets):
        start = tasks.starts[first]
        stop = tasks.stops[first]
        target_stop = tasks.target_stops[first]
        weight_below = quantiles.weight_below[first]
        draw_index += 1
        pivot = values[start + hash_below(stop - start, draw_index)]
        less_stop = start
        weight_less = 0.0
        weight_equal = 0.0
        for i in range(start, stop):  # Move values below the pivot to the front, without a branch to mispredict.
            index = np.uint64(i)
            destination = np.uint64(less_stop)
            value = values[index]
            weight = weights[index]
            values[index], weights[index] = values[destination], weights[destination]
            values[destination], weights[destination] = value, weight
            less_stop += value < pivot
            weight_less += weight * (value < pivot)
            weight_equal += weight * (value == pivot)
        greater_stop = less_stop
        for i in range(less_stop, stop):  # Append the values above the pivot.
            value = values[np.uint64(i)]
            values[np.uint64(greater_stop)], weights[np.uint64(greater_stop)] = value, weights[np.uint64(i)]
            greater_stop += value > pivot
        equal_target_start = first
        while (
            equal_target_start < target_stop
            and less_stop > start
            and targets[equal_target_start] <= weight_below + weight_less
        ):
            equal_target_start += 1
        equal_target_stop = equal_target_start
        while equal_target_stop < target_stop and (
            greater_stop == less_stop or targets[equal_target_stop] <= weight_below + weight_less + weight_equal
        ):
            quantiles.values[equal_target_stop] = pivot
            quantiles.weight_below[equal_target_stop] = weight_below + weight_less
            quantiles.weight_at[equal_target_stop] = weight_equal
            tasks.target_stops[equal_target_stop] = 0
            equal_target_stop += 1
        if equal_target_stop < target_stop:
            tasks.starts[equal_target_stop] = less_stop
            tasks.stops[equal_target_stop] = greater_stop
            tasks.target_stops[equal_target_stop] = target_stop
            quantiles.weight_below[equal_target_stop] = weight_below + weight_less + weight_equal
        if first < equal_target_start:
            tasks.stops[first], tasks.target_stops[first] = less_stop, equal_target_start
        while first < len(targets) and tasks.target_stops[first] == 0:
            first += 1


@kernel
def compute_quantiles(y: Vector, weights: Vector, targets: Vector) -> Quantiles:
    """Return the quantiles of `y` at the increasing cumulative weights `targets`.

    A histogram locates the few bins that contain a target, and only the rows in those bins are searched.
    """
    n = len(y)
    is_weighted = len(weights) > 0
    bin_count = 16 + min(n // 2, BIN_COUNT if len(targets) < 4096 else 65000)
    binning = estimate_binning(y, bin_count)
    bins = empty(min(n, CHUNK_SIZE), np.int64)  # Both passes compute the bins, so that no array has length n.
    bin_sizes = zeros(bin_count, np.int64)
    bin_weights = zeros(bin_count if is_weighted else 0)
    count_bins(y, weights, binning, bin_sizes, bin_weights)
    last_bin = bin_count - 1
    while bin_sizes[last_bin] == 0:
        last_bin -= 1

    k = len(targets)
    tasks = _SelectionTasks(zeros(k, np.int64), zeros(k, np.int64), zeros(k, np.int64))
    quantiles = Quantiles(zeros(k), zeros(k), zeros(k))
    bin_tasks = zeros(bin_count, np.int64)  # For each bin: 1 + the index of its first target, or 0 if it has none.
    candidate_count = 0
    target = 0
    weight_below = 0.0
    for b in range(last_bin + 1):
        first = target
        cumulative_weight = weight_below + (bin_weights[b] if is_weighted else bin_sizes[b])
        while target < len(targets) and bin_sizes[b] and (targets[target] <= cumulative_weight or b == last_bin):
            target += 1
        if target > first:
            tasks.starts[first] = candidate_count
            tasks.stops[first] = candidate_count
            tasks.target_stops[first] = target
            bin_tasks[b] = first + 1
            quantiles.weight_below[first] = weight_below
            candidate_count += bin_sizes[b]
        weight_below = cumulative_weight

    values = empty(candidate_count)
    value_weights = empty(candidate_count)
    # A repeated value adds its weight to the stored occurrence, so ties use no additional memory.
    tie_value = np.nan
    tie_index = 0
    tie_weight = 0.0
    for start in range(0, n, CHUNK_SIZE):
        y_chunk = y[start : start + CHUNK_SIZE]
        _write_bins(y_chunk, binning, bins)
        for i in range(len(y_chunk)):
            task = bin_tasks[np.uint64(bins[i])] - 1
            if task < 0:
                continue
            weight = weights[start + i] if is_weighted else 1.0
            if y_chunk[i] == tie_value:
                tie_weight += weight
            elif weight:
                index = tasks.stops[task]
                if index > tasks.starts[task] and values[index - 1] == y_chunk[i]:
                    value_weights[tie_index] += tie_weight
                    tie_value = y_chunk[i]
                    tie_index = index - 1
                    tie_weight = weight
                else:
                    values[index] = y_chunk[i]
                    value_weights[index] = weight
                    tasks.stops[task] = index + 1
    value_weights[tie_index] += tie_weight
    _run_quickselect(values, value_weights, targets, tasks, quantiles)
    return quantiles
