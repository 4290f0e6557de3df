"""Cut points of a long, unweighted y without heavy ties, computed on several threads."""

from itertools import pairwise

import numpy as np

from .._data import EMPTY
from .._kernels.quantiles import BIN_COUNT, collect_bins, count_bins, estimate_binning, find_distinct_values
from .._kernels.slicing import MAX_INTEGER_VALUE_COUNT, QUANTILE_TOLERANCE, SliceRule, compute_default_slice_count
from .._parallel import get_default_thread_count, map_parallel
from .._typing import FloatArray

MIN_BLOCK_SIZE = 2**17  # The minimum number of rows per thread.
MAX_SLICE_COUNT = 256  # With more slices, the bins that contain a cut point hold too large a fraction of y.
PROBE_ROW_COUNT = 4096  # The approximate size of the sample that must show that y has many distinct values.


def find_untied_cut_points(y: FloatArray, rule: SliceRule, threads: int | None) -> FloatArray | None:
    """Return the result of `compute_slice_edges` for an unweighted `y`, if it consists of plain order statistics.

    Return None if `y` is too short for `threads` to help, or if ties or small slices may move a cut point. The result
    is exact, so it does not depend on how the rows are split.
    """
    n = len(y)
    if n < 2 * MIN_BLOCK_SIZE or len(rule.cuts) or rule.max_class_count:
        return None
    block_count = min(threads or get_default_thread_count(), n // MIN_BLOCK_SIZE)
    slice_count = rule.slice_count or compute_default_slice_count(n, rule.requirements)
    if block_count < 2 or not 2 <= slice_count <= min(MAX_SLICE_COUNT, n // (2 * rule.requirements.min_default_size)):
        return None
    sample = y[:: n // PROBE_ROW_COUNT].copy()
    if len(find_distinct_values(sample, EMPTY, EMPTY, max(slice_count, MAX_INTEGER_VALUE_COUNT))[0]):
        return None
    max_bin_fraction = 1 / (4 * slice_count)
    if np.unique_counts(sample).counts.max() > max_bin_fraction * len(sample):
        return None

    blocks = np.array_split(y, block_count)
    binning = estimate_binning(y, BIN_COUNT)
    histograms = np.zeros((block_count, BIN_COUNT), np.int64)
    no_weights = np.empty(0)
    map_parallel(
        lambda b: count_bins(blocks[b], EMPTY, binning, histograms[b], no_weights), range(block_count), threads
    )
    bin_sizes = histograms.sum(axis=0)
    bin_stops = bin_sizes.cumsum()
    ranks = np.ceil(n * (np.arange(1, slice_count) / slice_count - QUANTILE_TOLERANCE)).astype(np.int64) - 1
    cut_bins = np.searchsorted(bin_stops, ranks, side="right")
    if bin_sizes[cut_bins].max() > max_bin_fraction * n:
        return None

    # The bins are much smaller than the slices, so each cut point is in a different one.
    is_selected = np.zeros(BIN_COUNT, np.uint32)
    is_selected[cut_bins] = 1
    offsets = np.cumulative_sum(histograms[:, cut_bins].sum(axis=1), include_initial=True)
    candidates = np.empty(offsets[-1])
    outputs = [candidates[start:stop] for start, stop in pairwise(offsets)]
    map_parallel(lambda b: collect_bins(blocks[b], binning, is_selected, outputs[b]), range(block_count), threads)
    candidates.sort()
    cut_points: FloatArray = candidates[bin_sizes[cut_bins].cumsum() - (bin_stops[cut_bins] - ranks)] + 0.0
    return cut_points
