"""The moments of X over the rows that are at risk at each event time, from one pass over y and one over X.

Times are grouped into bins, and the times in one bin count as tied. A row is at risk in its own bin and in all earlier
ones. Each slice is a range of bins. The censored rows of bin k form group 2k, and its events form group 2k + 1. A row's
exposure is the increase of the Nelson-Aalen cumulative hazard from the start of its slice through its own bin.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import iadd
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._data import Dataset, SliceSpec, TooFewRowsError
from .._kernels.gram import pad_width
from .._kernels.merging import combine_scalers
from .._kernels.moments import RawSums, SliceMoments, center_sums, compute_total_moments, is_scaling_stable
from .._kernels.risk_sets import RiskPassPlan, RiskSums, accumulate_risk_sums
from .._kernels.rows import ColumnScaler
from .._parallel import map_parallel, split_into_blocks
from .._typing import FloatArray, IntArray
from .map_reduce import estimate_gram_cycles
from .slice_moments import aggregate_slices, check_covariance_memory, compute_slice_moments, estimate_dataset_scaler
from .slice_statistics import SliceStatistics
from .slicing import Slicing, slice_response
from .source import Source

# With more distinct times than this, the bins are quantiles. The bias of a slice's score is then about 1 / BIN_COUNT
# standard deviations of X, which is below its standard error up to about BIN_COUNT**2 events.
BIN_COUNT = 4096

type GroupAssigner = Callable[[Dataset], NDArray[np.uint32]]


class TimeGrid(NamedTuple):
    """The slices of the event times, and the bins that subdivide them."""

    slices: Slicing
    bins: Slicing

    @classmethod
    def from_source(cls, source: Source, slices: SliceSpec) -> Self:
        """Slice the event times of `source` as `slices` specifies, and bin all of its times."""
        times, event_times = source.summarize_times()
        bins = slice_response(times.y[0], times.weights, SliceSpec(slice_count=BIN_COUNT))
        if slices.slice_count == 1:  # `slice_response` returns at least two slices.
            return cls(Slicing(bins.edges[:0]), bins)
        slicing = slice_response(event_times.y[0], event_times.weights, slices)
        return cls(slicing, Slicing(np.union1d(bins.edges, slicing.edges)))

    def get_bin_slices(self) -> IntArray:
        """Return the slice index of each bin."""
        return np.append(np.searchsorted(self.slices.edges, self.bins.edges), self.slices.size - 1)

    def get_bin_ranges(self) -> list[slice]:
        """Return the bins of each slice."""
        bounds = np.searchsorted(self.get_bin_slices(), np.arange(self.slices.size + 1)).tolist()
        return list(map(slice, bounds[:-1], bounds[1:]))

    def assign_groups(self, data: Dataset) -> NDArray[np.uint32]:
        """Return the group index of each row of `data`."""
        groups = self.bins.assign_slices(data.y)
        groups <<= 1
        groups |= data.y[0].events  # type: ignore[arg-type]
        return groups


class _GroupTotals(NamedTuple):
    """The totals of each group that do not depend on X, and an estimated scaler of X."""

    totals: FloatArray  # The rows are the observation counts, the weights and the squared weights.
    scaler: ColumnScaler

    @classmethod
    def from_dataset(cls, assign_groups: GroupAssigner, group_count: int, data: Dataset) -> Self:
        """Compute the totals of the `group_count` groups of `data`."""
        sum_by_group = partial(np.bincount, assign_groups(data), minlength=group_count)
        if len(data.weight_norms) == 0:
            return cls(np.tile(sum_by_group() + 0.0, (3, 1)), estimate_dataset_scaler(data))
        counts = data.row_counts if data.has_frequencies else data.weights > 0
        totals = [sum_by_group(values) for values in (counts, data.get_full_weights(), data.weight_norms**2)]
        return cls(np.array(totals), estimate_dataset_scaler(data))

    def merge(self, other: _GroupTotals) -> _GroupTotals:
        """Return the totals of both sets of rows."""
        return _GroupTotals(self.totals + other.totals, combine_scalers(self.scaler, other.scaler))


def _compute_risk_sums(assign_groups: GroupAssigner, plan: RiskPassPlan, data: Dataset) -> RiskSums:
    """Return the sums of the rows of `data` under `plan`."""
    groups, width = assign_groups(data), pad_width(data.X.p)
    group_count, gram_count = len(plan.gram_indices), int(plan.gram_indices[-1]) + 1
    check_covariance_memory(2 * gram_count, data.X.p, "use fewer slices or predictors")
    row_cycles = 2 * estimate_gram_cycles(width)

    def accumulate_block(row_range: tuple[int, int]) -> RiskSums:
        block_sums = RiskSums(np.zeros((group_count, width)), *np.zeros((2, gram_count, width, width)))
        for view, rows in data.X.iterate_views(*row_range, row_cycles):
            accumulate_risk_sums(view, groups[rows], data.weights[rows], plan, block_sums)
        return block_sums

    # Each block allocates its own sums, so it needs enough rows to amortize their cost.
    row_ranges = split_into_blocks(data.X.n, row_cycles, 12 * (group_count + gram_count * width))
    block_sums = map_parallel(accumulate_block, row_ranges, data.threads)
    with np.errstate(all="ignore"):  # `is_scaling_stable` detects overflow.
        return RiskSums(*(reduce(iadd, field_values) for field_values in zip(*block_sums)))


def _sum_by_slice(grid: TimeGrid, values: FloatArray) -> FloatArray:
    """Return the sums of `values`, which has one entry or row per group, by slice and then by event status."""
    by_bin = values.reshape(grid.bins.size, 2, *values.shape[1:])
    return np.concatenate([by_bin[bins].sum(axis=0) for bins in grid.get_bin_ranges()])


def _sum_from_end(values: FloatArray) -> FloatArray:
    """Return the sums of `values[k:]` for each k."""
    return values[::-1].cumsum(axis=0)[::-1]


def _divide_by_weights(sums: FloatArray, weights: FloatArray) -> FloatArray:
    """Return `sums / weights`, with 0 where the weight is 0."""
    return sums / np.where(weights > 0, weights, np.inf)


@dataclass
class RiskSets:
    """The risk sets of the bins of `grid`. X is scaled by `moments.scaler`, and centered except in the moments.

    Outside the moments, weights are multiplied by `weight_factor`, so that they sum to the effective sample size.
    """

    source: Source
    grid: TimeGrid
    moments: SliceMoments  # of the censored rows and of the events in each slice
    exposure_moments: SliceMoments  # the same, with each weight multiplied by the row's exposure
    mean: FloatArray  # of the scaled X
    weight_factor: float
    event_weights: FloatArray  # of each bin
    hazards: FloatArray  # the Nelson-Aalen increment of each bin
    event_means: FloatArray  # the mean of X over the events of each bin
    risk_means: FloatArray  # the mean of X over the rows at risk in each bin

    @classmethod
    def from_source(cls, source: Source, slices: SliceSpec, stable_scaler: ColumnScaler | None = None) -> Self:
        """Compute the risk sets of `source`, under `stable_scaler` if one is known.

        Raises TooFewRowsError if a slice has no event, and ValueError if X has a non-finite value.
        """
        grid = TimeGrid.from_source(source, slices)
        assign_groups: GroupAssigner = grid.assign_groups
        if source.data:  # Both passes read the same rows.
            groups = grid.assign_groups(source.data)
            assign_groups = lambda data: groups  # noqa: E731
        totals, scaler = source.reduce(partial(_GroupTotals.from_dataset, assign_groups, 2 * grid.bins.size))
        weights = totals[1]
        if not (slice_event_weights := _sum_by_slice(grid, weights)[1::2]).all():
            description = grid.slices.describe_slice(int(slice_event_weights.argmin()))
            raise TooFewRowsError(f"{description} has no event; remove one of its cut points from slices")
        risk_weights = _sum_from_end(weights)[::2]
        hazards = _divide_by_weights(weights[1::2], risk_weights)
        exposures = np.repeat(np.concatenate([hazards[bins].cumsum() for bins in grid.get_bin_ranges()]), 2)
        gram_indices = (2 * grid.get_bin_slices()[:, None] + [0, 1]).ravel().astype(np.uint32)

        @np.errstate(all="ignore")  # `is_scaling_stable` detects overflow.
        def accumulate_sums(scaler: ColumnScaler) -> tuple[FloatArray, RawSums, RawSums]:
            """Return the sums of x in each group, and the raw sums of `moments` and `exposure_moments`."""
            plan = RiskPassPlan(gram_indices, np.sqrt(exposures), scaler)
            sums, grams, exposure_grams = source.reduce(partial(_compute_risk_sums, assign_groups, plan))
            slice_sums, exposure_sums = (
                [_sum_by_slice(grid, values) for values in (*(totals * factors), sums * factors[:, None])]
                for factors in (np.ones(len(exposures)), exposures)
            )
            return sums, RawSums._make([*slice_sums, grams]), RawSums._make([*exposure_sums, exposure_grams])

        scaler = stable_scaler or scaler
        sums, raw_sums, raw_exposure_sums = accumulate_sums(scaler)
        if not (stable_scaler or is_scaling_stable(raw_sums)):
            total = source.reduce(compute_slice_moments)
            scaler = ColumnScaler(total.scaler.inverse_transform(total.means[0]), total.scaler.scale)
            sums, raw_sums, raw_exposure_sums = accumulate_sums(scaler)
        moments = center_sums(raw_sums, scaler)
        mean = compute_total_moments(moments).mean
        sums = sums[:, : len(mean)] - weights[:, None] * mean
        weight_factor = moments.effective_n / float(weights.sum())
        return cls(
            source=source,
            grid=grid,
            moments=moments,
            exposure_moments=center_sums(raw_exposure_sums, scaler),
            mean=mean,
            weight_factor=weight_factor,
            event_weights=weight_factor * weights[1::2],
            hazards=hazards,
            event_means=_divide_by_weights(sums[1::2], weights[1::2, None]),
            risk_means=_divide_by_weights(_sum_from_end(sums[::2] + sums[1::2]), risk_weights[:, None]),
        )

    @cached_property
    def slice_event_weights(self) -> FloatArray:
        """The total weight of the events in each slice, which is their number if the weights are equal."""
        return self.weight_factor * self.moments.weights[1::2]

    def get_slice_statistics(self) -> SliceStatistics:
        """Return the slices, with the moments of the rows whose times are in each."""
        h = self.grid.slices.size
        moments = aggregate_slices(h, [(self.moments, np.repeat(np.arange(h), 2))], True, self.moments.scaler)
        return SliceStatistics(self.grid.slices, moments)

    def average_over_events(self, values: FloatArray) -> FloatArray:
        """Return the mean over the events of each slice of `values`, which has one entry or row per bin."""
        weights = self.event_weights
        return np.array([weights[bins] @ values[bins] / weights[bins].sum() for bins in self.grid.get_bin_ranges()])

    def _average_outer_products(self, vectors: FloatArray) -> FloatArray:
        """Return the mean over the events of each slice of v v', for the rows v of `vectors`, one per bin."""
        rows = vectors * np.sqrt(self.event_weights / self.slice_event_weights[self.grid.get_bin_slices()])[:, None]
        return np.array([rows[bins].T @ rows[bins] for bins in self.grid.get_bin_ranges()])

    def _sum_outer_products(self, moments: SliceMoments) -> FloatArray:
        """Return the weighted sums of x x' from `moments`, indexed by slice and by event status."""
        means = moments.means - self.mean
        products = moments.covariances + means[:, :, None] * means[:, None]
        return (self.weight_factor * moments.weights[:, None, None] * products).reshape(-1, 2, *products.shape[1:])

    def compute_risk_covariances(self) -> FloatArray:
        """Return, for each slice, the mean over its events of the covariance of X in the event's risk set."""
        in_slice = self._sum_outer_products(self.moments).sum(axis=1)
        after_slice = _sum_from_end(in_slice) - in_slice
        slice_hazards = np.bincount(self.grid.get_bin_slices(), self.hazards)[:, None, None]
        at_risk = self._sum_outer_products(self.exposure_moments).sum(axis=1) + slice_hazards * after_slice
        return at_risk / self.slice_event_weights[:, None, None] - self._average_outer_products(self.risk_means)

    def compute_event_covariances(self) -> FloatArray:
        """Return, for each slice, the mean over its events of r r', where r is x minus the mean of the risk set."""
        products = self._sum_outer_products(self.moments)[:, 1] / self.slice_event_weights[:, None, None]
        within_bins = products - self._average_outer_products(self.event_means)
        return within_bins + self._average_outer_products(self.event_means - self.risk_means)
