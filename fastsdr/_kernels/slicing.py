"""Cut points at exact weighted quantiles of y, without sorting.

Empty `weights` mean equal weights. `row_counts` is empty, or the number of rows that each entry of y represents.
"""

from typing import NamedTuple

import numpy as np

from .._jit import empty, internal_kernel, jitable, kernel, zeros
from .._jit.simd import COUNT_BLOCK_SIZE, count_below, select
from .._typing import FloatArray, MutableVector, UInt32Vector, Vector
from .quantiles import Quantiles, compute_quantiles, find_distinct_values

# Maximum number of distinct integers that get one slice each by default, if each has enough rows.
MAX_INTEGER_VALUE_COUNT = 50
MAX_HASHED_CLASS_COUNT = 1024  # Maximum number of distinct y values for which hashing is faster than sorting.
MAX_LINEAR_SEARCH_CUTS = 40  # Maximum number of cut points for which comparing with all is faster than bisection.
QUANTILE_TOLERANCE = 1e-11  # A cumulative weight fraction within this distance of its target has reached it.


class SliceRequirements(NamedTuple):
    """The constraints that a method places on its slices."""

    default_count: int  # Default slice count, if n is large enough.
    min_default_size: int  # Minimum rows per slice under default slicing.
    min_size: int = 1  # A slice with fewer rows raises an error.
    min_count: int = 2  # Minimum slice count for the requested dimension.
    needs_covariances: bool = False  # True for one covariance per slice, False for only the pooled covariance.


class SliceRule(NamedTuple):
    """The slicing that the caller requested.

    At most one of `cuts`, `max_class_count` and `slice_count` is set. If none is, `requirements` determines the slices.
    """

    requirements: SliceRequirements
    cuts: Vector
    max_class_count: int  # Maximum number of classes in y, or 0 for a numeric y.
    slice_count: int  # Requested number of slices, or 0.


@kernel
def write_slice_indices(y: Vector, cuts: Vector, slice_indices: UInt32Vector) -> None:
    """Set `slice_indices[i]` to the number of `cuts` below `y[i]`."""
    n = len(y)
    if len(cuts) <= MAX_LINEAR_SEARCH_CUTS:
        block_stop = n - n % COUNT_BLOCK_SIZE
        count_below(y, block_stop, cuts, slice_indices)
        y, slice_indices, n = y[block_stop:], slice_indices[block_stop:], n - block_stop
    for i in range(n):
        slice_indices[i] = 0
    search_size = len(cuts) + 1
    # Binary search, one level at a time for all rows, so that consecutive loads are independent.
    while search_size > 1:
        half_size = search_size // 2
        for i in range(n):
            slice_indices[i] += select(y[i] > cuts[np.uint64(slice_indices[i] + half_size - 1)], half_size, 0)
        search_size -= half_size


@internal_kernel
def _compute_cut_targets(quantiles: Quantiles, total_weight: float, slice_count: int) -> FloatArray:
    """Return the cumulative weights at which to cut, if some `quantiles` exceed `total_weight / slice_count` in weight.

    Each such value gets its own slice. Each segment between those values gets one slice, and the remaining slices are
    allocated to the segments by weight.
    """
    max_segment_count = 2 * slice_count + 2
    segment_ends = zeros(max_segment_count)
    segment_slice_counts = zeros(max_segment_count, np.int64)
    is_single_value = zeros(max_segment_count, np.int64)
    segment_count = target_count = 0
    for t in range(len(quantiles.values) + 1):
        weight_below, weight = (
            (quantiles.weight_below[t], quantiles.weight_at[t]) if t < len(quantiles.values) else (total_weight, 0.0)
        )
        if t < len(quantiles.values) and (
            weight <= total_weight * (1 / slice_count + QUANTILE_TOLERANCE)
            or weight_below + weight / 2 < segment_ends[segment_count]
        ):
            continue
        if weight_below > segment_ends[segment_count] + total_weight * QUANTILE_TOLERANCE:
            segment_count += 1
            segment_ends[segment_count] = weight_below
            segment_slice_counts[segment_count] = 1
        if weight > 0:
            segment_count += 1
            segment_ends[segment_count] = weight_below + weight
            segment_slice_counts[segment_count] = 1
            is_single_value[segment_count] = 1
    for _ in range(slice_count - segment_count):
        widest_segment = 0
        max_width = 0.0
        for segment in range(1, segment_count + 1):
            width = (segment_ends[segment] - segment_ends[segment - 1]) / segment_slice_counts[segment]
            if not is_single_value[segment] and width > max_width + total_weight * QUANTILE_TOLERANCE:
                widest_segment = segment
                max_width = width
        segment_slice_counts[widest_segment] += 1
    targets = empty(slice_count + segment_count)
    for segment in range(1, segment_count + 1):
        for i in range(1, segment_slice_counts[segment] + 1):
            targets[target_count] = (
                segment_ends[segment - 1]
                + (segment_ends[segment] - segment_ends[segment - 1]) * i / segment_slice_counts[segment]
                - total_weight * QUANTILE_TOLERANCE
            )
            target_count += 1
    return targets[: target_count - 1]


@internal_kernel
def _merge_small_slices(cuts: MutableVector, sizes: MutableVector, min_slice_size: int) -> FloatArray:
    """Merge each slice of fewer than `min_slice_size` rows into its smaller neighbor, and return the remaining cuts.

    At least two slices remain. `cuts` and `sizes` are overwritten.
    """
    cut_count = len(cuts)
    while cut_count > 1:
        smallest = 0
        for s in range(cut_count + 1):
            if sizes[s] < sizes[smallest]:
                smallest = s
        if sizes[smallest] >= min_slice_size:
            break
        removed_cut = (
            smallest - 1
            if smallest == cut_count or (smallest > 0 and sizes[smallest - 1] <= sizes[smallest + 1])
            else smallest
        )
        sizes[removed_cut] += sizes[removed_cut + 1]
        cut_count -= 1
        for s in range(removed_cut, cut_count):
            cuts[s] = cuts[s + 1]
            sizes[s + 1] = sizes[s + 2]
    return cuts[:cut_count]


@jitable
def compute_default_slice_count(n: float, requirements: SliceRequirements) -> int:
    """Return the slice count that leaves `2 * min_default_size` of `n` rows per slice, within the `requirements`."""
    return max(
        min(requirements.default_count, int(n + 1e-6) // (2 * requirements.min_default_size)), requirements.min_count
    )


@internal_kernel
def _are_integers(values: Vector) -> bool:
    """Return whether all `values` are integers."""
    for value in values:  # noqa: SIM110
        if value != np.floor(value):
            return False
    return True


@kernel
def compute_cut_points(
    y: Vector, weights: Vector, row_counts: Vector, slice_count: int, min_slice_size: int
) -> FloatArray:
    """Return the cut points that divide `y` into about `slice_count` slices; empty if `y` is constant.

    Slices of fewer than `min_slice_size` rows are merged. Pass 0 if the user specified `slice_count`.
    """
    max_value_count = max(slice_count, MAX_INTEGER_VALUE_COUNT if min_slice_size else 0)
    values, sizes = find_distinct_values(
        y, weights, row_counts, max(max_value_count, min(len(y) // 256, MAX_HASHED_CLASS_COUNT))
    )
    use_slice_per_value = 0 < len(values) <= max_value_count
    if use_slice_per_value and len(values) > slice_count:
        use_slice_per_value = _are_integers(values)
        for size in sizes:
            use_slice_per_value = use_slice_per_value and size >= min_slice_size
    if use_slice_per_value:
        return _merge_small_slices(values[:-1], sizes, min_slice_size)
    if len(values) and not len(weights):  # The distinct values, weighted by their row counts, replace the rows.
        y = values
        weights = sizes
        row_counts = sizes

    total_weight = float(len(y))
    if len(weights):
        total_weight = 0.0
        for i in range(len(weights)):
            total_weight += weights[i]
    targets = empty(slice_count - 1)
    for s in range(slice_count - 1):
        targets[s] = total_weight * ((s + 1) / slice_count - QUANTILE_TOLERANCE)
    quantiles = compute_quantiles(y, weights, targets)
    for s in range(slice_count - 1):
        if quantiles.weight_at[s] > total_weight * (1 / slice_count + QUANTILE_TOLERANCE):
            quantiles = compute_quantiles(y, weights, _compute_cut_targets(quantiles, total_weight, slice_count))
            break

    cuts = empty(len(quantiles.values))
    sizes = zeros(len(quantiles.values) + 1)
    cut_count = 0
    previous_weight = 0.0
    for t in range(len(quantiles.values)):
        cumulative_weight = quantiles.weight_below[t] + quantiles.weight_at[t]
        if (cut_count == 0 or quantiles.values[t] > cuts[cut_count - 1]) and cumulative_weight < total_weight * (
            1 - QUANTILE_TOLERANCE
        ):
            cuts[cut_count] = quantiles.values[t] + 0.0
            sizes[cut_count] = cumulative_weight - previous_weight
            previous_weight = cumulative_weight
            cut_count += 1
    sizes[cut_count] = total_weight - previous_weight
    if min_slice_size and len(weights):
        sizes = zeros(cut_count + 1)
        slice_indices = empty(len(y), np.uint32)
        write_slice_indices(y, cuts[:cut_count], slice_indices)
        for i in range(len(y)):
            sizes[slice_indices[i]] += row_counts[i] if len(row_counts) else weights[i] > 0
    return _merge_small_slices(cuts[:cut_count], sizes, min_slice_size)


@kernel
def compute_slice_edges(y: Vector, weights: Vector, row_counts: Vector, n: float, rule: SliceRule) -> Vector:
    """Return the cut points of `y` under `rule`, for the effective sample size `n`.

    If `rule.max_class_count` is set, return the class values instead, or an empty array if there are more than that.
    """
    if len(rule.cuts):
        return rule.cuts
    if rule.max_class_count:
        return find_distinct_values(y, weights, row_counts, rule.max_class_count)[0]
    if rule.slice_count:
        return compute_cut_points(y, weights, row_counts, max(min(rule.slice_count, len(y)), 2), 0)
    return compute_cut_points(
        y, weights, row_counts, compute_default_slice_count(n, rule.requirements), rule.requirements.min_default_size
    )


@kernel
def compute_per_value_cuts(y: Vector, weights: Vector, row_counts: Vector, rule: SliceRule, cuts: Vector) -> FloatArray:
    """Return cuts that separate the integer values of `y`, as class codes require, if the default `cuts` do not.

    The result is empty if `rule` is not the default, if `y` is not integer, or if its values have too few rows each.
    """
    if len(rule.cuts) or rule.max_class_count or rule.slice_count or not _are_integers(y[:64]):
        return empty(0)
    values, sizes = find_distinct_values(y, weights, row_counts, MAX_HASHED_CLASS_COUNT)
    total_row_count = 0.0
    for size in sizes:
        total_row_count += size
    if (
        len(values) <= len(cuts) + 1
        or total_row_count < rule.requirements.min_default_size * len(values)
        or not _are_integers(values)
    ):
        return empty(0)
    per_value_cuts = _merge_small_slices(values[:-1], sizes, rule.requirements.min_default_size)
    return per_value_cuts if len(per_value_cuts) > len(cuts) else per_value_cuts[:0]
