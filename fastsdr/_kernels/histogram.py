"""The adaptive histogram of a streamed response. A bin is stored as a row (minimum y, maximum y, weight)."""

import numpy as np

from .._jit import empty, internal_kernel, kernel, zeros
from .._typing import FloatArray, Matrix, Vector
from .slicing import write_slice_indices


@internal_kernel
def _allocate_bins(bin_count: int) -> FloatArray:
    """Return `bin_count` empty bins, each with minimum inf, maximum -inf and weight 0."""
    bins = zeros((bin_count, 3))
    for bin_index in range(bin_count):
        bins[bin_index, 0], bins[bin_index, 1] = np.inf, -np.inf
    return bins


@kernel
def compute_bins(y: Vector, weights: Vector, edges: Vector) -> FloatArray:
    """Return the (minimum, maximum, weight) of `y` in each bin of `edges`. Empty `weights` mean equal weights."""
    bins = _allocate_bins(len(edges) + 1)
    bin_indices = empty(len(y), np.uint32)
    write_slice_indices(y, edges, bin_indices)
    for i in range(len(y)):
        bin_index = bin_indices[i]
        weight = weights[i] if len(weights) else 1.0
        if weight > 0:
            bins[bin_index, 0] = min(bins[bin_index, 0], y[i])
            bins[bin_index, 1] = max(bins[bin_index, 1], y[i])
            bins[bin_index, 2] += weight
    return bins


@kernel
def redistribute_bins(old_bins: Matrix, edges: Vector) -> tuple[FloatArray, FloatArray]:
    """Split `old_bins` at the new `edges`, assuming that y is uniform within each old bin.

    Return the matrix whose entry (i, j) is the fraction of old bin j that falls in new bin i, and the new bins.
    """
    fractions = zeros((len(edges) + 1, len(old_bins)))
    bins = _allocate_bins(len(edges) + 1)
    bin_index = 0
    for source in range(len(old_bins)):
        low = old_bins[source, 0]
        high = old_bins[source, 1]
        weight = old_bins[source, 2]
        while bin_index < len(edges) and edges[bin_index] < low:
            bin_index += 1
        start = low
        assigned_fraction = 0.0
        while True:
            stop = edges[bin_index] if bin_index < len(edges) and edges[bin_index] < high else high
            cumulative_fraction = (stop / 2 - low / 2) / (high / 2 - low / 2) if stop < high else 1.0
            if cumulative_fraction > assigned_fraction + 1e-9 or stop == high:
                fractions[bin_index, source] = cumulative_fraction - assigned_fraction
                bins[bin_index, 0] = min(bins[bin_index, 0], start)
                bins[bin_index, 1] = max(bins[bin_index, 1], stop)
                bins[bin_index, 2] += (cumulative_fraction - assigned_fraction) * weight
                assigned_fraction = cumulative_fraction
            if stop == high:
                break
            start = np.nextafter(stop, np.inf)
            bin_index = bin_index + 1
    return fractions, bins


@kernel
def merge_lightest_bins(edges: Vector, weights: Vector, max_bin_count: int) -> FloatArray:
    """Return the `edges` that remain after repeatedly merging the adjacent bins with the smallest sum of `weights`.

    Merging stops when there are at most `max_bin_count` bins and none of them is empty.
    """
    kept_edges = empty(len(edges))
    bin_weights = empty(len(weights))
    edge_count = len(edges)
    for e in range(edge_count + 1):
        bin_weights[e] = weights[e]
        if e < edge_count:
            kept_edges[e] = edges[e]
    while edge_count:
        removed_index = 0
        min_pair_weight = np.inf
        for e in range(edge_count):
            pair_weight = bin_weights[e] + bin_weights[e + 1] if bin_weights[e] and bin_weights[e + 1] else -1.0
            if pair_weight < min_pair_weight:
                removed_index = e
                min_pair_weight = pair_weight
        if edge_count < max_bin_count and min_pair_weight >= 0:
            break
        bin_weights[removed_index] += bin_weights[removed_index + 1]
        edge_count -= 1
        for e in range(removed_index, edge_count):
            kept_edges[e] = kept_edges[e + 1]
            bin_weights[e + 1] = bin_weights[e + 2]
    return kept_edges[:edge_count]
