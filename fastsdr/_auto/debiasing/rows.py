"""The rows from which intervals are estimated, read in chunks that never split a cluster."""

from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..._data import Dataset, Response
from ..._moments.duplicates import merge_duplicates
from ..._parallel import map_parallel, raise_if_cancelled
from ..._typing import FloatArray, IntArray
from ..preprocessing import SearchSample

CHUNK_SIZE = 2**19  # values in the widest array of a chunk
MIN_CHUNK_ROW_COUNT = 256
MAX_CHUNK_GROUP_COUNT = 8  # groups of chunks that are summed in parallel; fixed, so sums do not depend on `threads`


class Chunk(NamedTuple):
    """Consecutive units of `Rows`. A unit is a cluster, or a row if there are no clusters."""

    X: FloatArray  # standardized
    indices: IntArray  # of these rows in `Rows.y`
    weights: FloatArray
    frequencies: FloatArray
    unit_starts: IntArray
    unit_counts: FloatArray  # the number of equal, independent observations that each unit represents

    def sum_by_unit(self, values: FloatArray) -> FloatArray:
        """Sum `values` over the rows of each unit. The rows are the second to last axis."""
        return values if len(self.unit_starts) == len(self.X) else np.add.reduceat(values, self.unit_starts, axis=-2)


class Rows(NamedTuple):
    """The rows at `indices` of a table whose columns are standardized by `mean` and `sd`."""

    read_X: Callable[[IntArray], FloatArray]
    mean: FloatArray
    sd: FloatArray
    y: tuple[Response, ...]  # of the whole table
    indices: IntArray  # sorted by unit
    weights: FloatArray  # one per entry of `indices`, with sum 1
    unit_ids: IntArray  # one per entry of `indices`
    frequencies: FloatArray  # one per entry of `indices`
    has_clusters: bool
    threads: int | None

    @classmethod
    def from_sample(cls, sample: SearchSample, threads: int | None) -> Self:
        """Return the rows of `sample`."""
        unit_ids = np.arange(len(sample.X)) if sample.clusters is None else sample.clusters
        order = np.argsort(unit_ids, kind="stable")
        weights = sample.weights[order] / sample.weights.sum()
        units = unit_ids[order], np.ones(len(order)), sample.clusters is not None
        return cls(np.asarray(sample.X).__getitem__, sample.mean, sample.sd, sample.y, order, weights, *units, threads)

    @classmethod
    def from_dataset(cls, data: Dataset, sample: SearchSample, mean: FloatArray, sd: FloatArray) -> Self:
        """Return the distinct rows of `data` that have a weight and lie within the outlier bounds of `sample`."""
        data = merge_duplicates(data) or data
        n, step = data.X.n, CHUNK_SIZE // data.X.p + 1
        blocks = (data.X.take(slice(start, start + step)) for start in range(0, n, step))
        has_outlier = np.concatenate([sample.outlier_bounds.find_outliers(block).any(axis=1) for block in blocks])
        unit_ids = np.arange(n) if data.clusters is None else np.unique(data.clusters.values, return_inverse=True)[1]
        order = np.argsort(unit_ids, kind="stable")
        weights = data.get_full_weights()[order]
        divisors = np.where(sd > 0, sd, np.inf)

        def read_X(indices: IntArray) -> FloatArray:
            """Return the standardized rows at `indices`."""
            return (data.X.take(indices) - mean) / divisors

        frequencies = data.frequencies[order] if data.has_frequencies else np.ones(n)
        units = unit_ids[order], frequencies, data.clusters is not None
        rows = cls(read_X, mean, sd, data.y, order, weights, *units, data.threads).select(weights > 0)
        is_inlier = ~has_outlier[rows.indices]
        return rows.select(is_inlier) if is_inlier.any() else rows

    @property
    def observation_count(self) -> int:
        """The number of observations."""
        return int(self.frequencies.sum())

    @property
    def unit_count(self) -> int:
        """The number of clusters, or of observations if there are no clusters."""
        return int(np.count_nonzero(np.diff(self.unit_ids))) + 1 if self.has_clusters else self.observation_count

    @property
    def effective_count(self) -> float:
        """Kish's effective number of observations."""
        return float(1 / (self.weights / self.frequencies @ self.weights))

    def restandardize(self, mean: FloatArray, sd: FloatArray) -> Self:
        """Return these rows with their columns standardized by `mean` and `sd`."""
        divisors = np.where(sd > 0, sd, np.inf)
        factors, offsets = self.sd / divisors, (self.mean - mean) / divisors
        return self._replace(read_X=lambda indices: self.read_X(indices) * factors + offsets, mean=mean, sd=sd)

    def select(self, is_selected: NDArray[np.bool_]) -> Self:
        """Return the rows for which `is_selected` is True."""
        weights = self.weights[is_selected]
        return self._replace(
            indices=self.indices[is_selected],
            weights=weights / weights.sum(),
            unit_ids=self.unit_ids[is_selected],
            frequencies=self.frequencies[is_selected],
        )

    def thin_units(self, max_count: int) -> tuple[Self, int]:
        """Return at most `max_count` evenly spaced units with their present weights, and the stride between them."""
        unit_indices = np.r_[0, np.cumsum(np.diff(self.unit_ids) != 0)]
        stride = int(unit_indices[-1]) // max_count + 1
        is_selected = unit_indices % stride == 0
        return self.select(is_selected)._replace(weights=self.weights[is_selected]), stride

    def sum_over_chunks(self, compute_terms: Callable[[Chunk], list[FloatArray]], width: int) -> list[FloatArray]:
        """Return the sums of the arrays `compute_terms(chunk)`, which needs about `width` values per row."""
        starts = np.r_[0, np.flatnonzero(np.diff(self.unit_ids)) + 1, len(self.indices)]
        row_bounds = np.r_[0 : starts[-1] : max(CHUNK_SIZE // width, MIN_CHUNK_ROW_COUNT), starts[-1]]
        unit_ranges = list(pairwise(np.unique(np.searchsorted(starts, row_bounds))))

        def compute_chunk_terms(unit_range: tuple[int, int]) -> list[FloatArray]:
            """Return the terms of the units in `unit_range`."""
            raise_if_cancelled()
            first, last = unit_range
            rows = slice(starts[first], starts[last])
            indices, frequencies = self.indices[rows], self.frequencies[rows]
            units = starts[first:last] - rows.start, np.ones(last - first) if self.has_clusters else frequencies
            return compute_terms(Chunk(self.read_X(indices), indices, self.weights[rows], frequencies, *units))

        groups = [unit_ranges[i::MAX_CHUNK_GROUP_COUNT] for i in range(min(len(unit_ranges), MAX_CHUNK_GROUP_COUNT))]
        sums = map_parallel(lambda group: reduce(_add_terms, map(compute_chunk_terms, group)), groups, self.threads)
        return reduce(_add_terms, sums)


def _add_terms(left: list[FloatArray], right: list[FloatArray]) -> list[FloatArray]:
    """Return the sums of the corresponding arrays of `left` and `right`."""
    return [a + b for a, b in zip(left, right, strict=True)]
