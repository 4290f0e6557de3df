"""One-pass slice moments for a y of unknown distribution: adaptive bins of y, grouped into slices when fitting.

Rows are assigned to the existing bins by y, so every batch contributes to each bin in proportion, and drift in X
between batches is not mistaken for dependence on y. A bin is split only when its weight exceeds a limit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._data import DEFAULT_SLICES, EMPTY, Dataset, Response, SliceSpec
from .._kernels import histogram as kernels
from .._kernels.moments import SliceMoments
from .._kernels.quantiles import compute_quantiles, find_distinct_values
from .._kernels.slicing import SliceRequirements, compute_per_value_cuts, compute_slice_edges
from .._moments.slice_moments import aggregate_slices, compute_slice_moments
from .._moments.slice_statistics import SliceStatistics, SlicingCandidates
from .._moments.slicing import Slicing, assign_slices, make_slice_rule, require_slice_count
from .._typing import FloatArray

LOW, HIGH, WEIGHT = range(3)  # the columns of a bin array: minimum y, maximum y and total weight
MAX_BIN_WEIGHT_RATIO = 2.5  # a bin is split if its weight exceeds this multiple of total weight / max_bin_count


def _merge_bins(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the row-wise union of the bin arrays `first` and `second`: combined ranges and summed weights."""
    merged = np.maximum(first, second)
    merged[:, LOW] = np.minimum(first[:, LOW], second[:, LOW])
    merged[:, WEIGHT] = first[:, WEIGHT] + second[:, WEIGHT]
    return merged


def _make_isolating_edges(values: FloatArray) -> FloatArray:
    """Return the edges that put each of `values` in a bin of its own."""
    return np.concatenate([np.nextafter(values, -np.inf), values])


def _plan_bins(
    old_bins: FloatArray,
    max_bin_count: int,
    y: FloatArray,
    weights: FloatArray,
    weight_scale: float,
    compute_new_bins: Callable[[FloatArray], FloatArray],
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Choose at most `max_bin_count` bins for `old_bins` together with the new values `y`.

    Return the edges, the fraction of each old bin in each new bin, and the new bin array. `compute_new_bins(edges)`
    returns the bin array of the new values alone, with weights in units of `weight_scale`.
    """

    def combine_bins(edges: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return, for `edges`: the fractions of the old bins, the combined bin array, and the new data's weights."""
        fractions, bins = kernels.redistribute_bins(old_bins, edges)
        new_bins = compute_new_bins(edges)
        new_bins[:, WEIGHT] *= weight_scale
        return fractions, _merge_bins(bins, new_bins), new_bins[:, WEIGHT]

    is_single_valued = old_bins[:, LOW] == old_bins[:, HIGH]
    if is_single_valued.all() and len(values := find_distinct_values(y, weights, EMPTY, max_bin_count)[0]):
        edges = np.union1d(old_bins[:, HIGH], values)[:-1]
        if len(edges) < max_bin_count:
            return edges, *combine_bins(edges)[:2]
    is_frequent_value = is_single_valued & (old_bins[:, WEIGHT] > old_bins[:, WEIGHT].sum() / max_bin_count)
    edges = (
        np.union1d(old_bins[:, HIGH], _make_isolating_edges(old_bins[is_frequent_value, HIGH]))
        if is_frequent_value.any()
        else old_bins[:-1, HIGH].copy()
    )
    fractions, bins, new_weights = combine_bins(edges)
    target_weight = bins[:, WEIGHT].sum() / max_bin_count
    is_overweight = (
        (bins[:, WEIGHT] > MAX_BIN_WEIGHT_RATIO * target_weight) & (bins[:, LOW] < bins[:, HIGH]) & (new_weights > 0)
    )
    if is_overweight.any():
        is_in_overweight_bin = is_overweight[assign_slices(y, edges)]
        split_count = max(round(new_weights[is_overweight].sum() / target_weight), 2)
        quantiles = compute_quantiles(
            y[is_in_overweight_bin],
            weights[is_in_overweight_bin] if len(weights) else EMPTY,
            (np.arange(split_count) + 0.5) * (new_weights[is_overweight].sum() / weight_scale / split_count),
        )
        frequent_values = quantiles.values[quantiles.weight_at * weight_scale > target_weight]
        edges = np.unique(np.concatenate([edges, quantiles.values, _make_isolating_edges(frequent_values)]))
        fractions, bins, _ = combine_bins(edges)
    if len(kept_edges := kernels.merge_lightest_bins(edges, bins[:, WEIGHT].copy(), max_bin_count)) < len(edges):
        edges = kept_edges
        fractions, bins, _ = combine_bins(kept_edges)
    return edges, fractions, bins


class ResponseHistogram(NamedTuple):
    """Adaptive bins of y, and the moments of X in each bin."""

    bins: FloatArray  # shape (bin_count, 3), sorted by y
    moments: SliceMoments
    origin: NDArray[Any] | None  # for dates and large integers, the value relative to which the bins are stored

    @classmethod
    def add_batch(cls, histogram: ResponseHistogram | None, data: Dataset, max_bin_count: int) -> ResponseHistogram:
        """Return `histogram`, or a new one if it is None, with `data` added in at most `max_bin_count` bins."""
        levels = data.y[0].levels
        origin = histogram.origin if histogram else None if levels is None else levels[:1].copy()
        y = data.y[0].to_numeric(origin)
        old_bins = histogram.bins if histogram else np.empty((0, 3))
        compute_new_bins = partial(kernels.compute_bins, y, data.weights)
        edges, fractions, bins = _plan_bins(
            old_bins, max_bin_count, y, data.weights, data.weight_scale, compute_new_bins
        )
        new_moments = compute_slice_moments(data, y, edges, per_slice_covariances=True)
        moments = (
            aggregate_slices(len(bins), [(histogram.moments, fractions), (new_moments, None)])
            if histogram
            else new_moments
        )
        return cls(bins, moments, origin)

    def merge(self, other: ResponseHistogram, max_bin_count: int) -> ResponseHistogram:
        """Return the histogram of the rows of both `self` and `other`, with at most `max_bin_count` bins."""
        heavier, lighter = sorted((self, other), key=lambda histogram: -histogram.moments.weights.sum())
        new_bins = lighter.bins.copy()
        new_bins[:, :WEIGHT] += Response(np.zeros(1), lighter.origin).to_numeric(heavier.origin)
        y = new_bins[:, HIGH].copy()
        weights = new_bins[:, WEIGHT].copy()
        edges, fractions, bins = _plan_bins(
            heavier.bins,
            max_bin_count,
            y,
            weights,
            1.0,
            lambda new_edges: kernels.redistribute_bins(new_bins, new_edges)[1],
        )
        weighted_moments = [
            (heavier.moments, fractions),
            (lighter.moments, kernels.redistribute_bins(new_bins, edges)[0]),
        ]
        return ResponseHistogram(bins, aggregate_slices(len(bins), weighted_moments), heavier.origin)

    @property
    def is_exact(self) -> bool:
        """Whether each bin holds a single value of y."""
        return bool((self.bins[:, LOW] == self.bins[:, HIGH]).all())

    def _aggregate_bins(self, upper_bounds: FloatArray, edges: FloatArray) -> SliceStatistics:
        """Return the statistics of the slices between `edges`, assigning each bin by its entry in `upper_bounds`."""
        slicing, moments = SliceStatistics(Slicing(upper_bounds[:-1]), self.moments).coarsen(edges)
        return SliceStatistics(
            slicing, moments._replace(row_counts=np.diff(np.round(np.cumsum(moments.row_counts)), prepend=0))
        )

    def to_slicing_candidates(self, slices: SliceSpec, requirements: SliceRequirements) -> SlicingCandidates:
        """Group the bins into `slices`. If `is_exact`, the slices equal those computed from the individual rows."""
        moments = self.moments
        upper_bounds = self.bins[:, HIGH].copy()
        if not self.is_exact:
            # Bins are not values of y, so a small bin must not become a small slice.
            upper_bounds = np.arange(len(upper_bounds)) + 0.5
            if slice_count := slices.slice_count:
                min_slice_size = max(int(moments.row_counts.sum()) // (slice_count * len(upper_bounds)), 2)
                slices = DEFAULT_SLICES
                requirements = require_slice_count(slice_count, min_slice_size)
        rule = make_slice_rule(Response(upper_bounds), slices, requirements)
        weights = moments.weights / moments.weights.max()
        edges = compute_slice_edges(upper_bounds, weights, moments.row_counts, moments.effective_n, rule)
        per_value_edges = compute_per_value_cuts(upper_bounds, weights, moments.row_counts, rule, edges)
        return SlicingCandidates(
            self._aggregate_bins(upper_bounds, edges),
            self._aggregate_bins(upper_bounds, per_value_edges) if len(per_value_edges) else None,
        )
