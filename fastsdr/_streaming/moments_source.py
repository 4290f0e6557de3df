"""The source through which the sliced methods and their tests read the state of `Moments`."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._data import DataMetadata, Dataset, Response, SliceSpec
from .._data.response import read_response
from .._kernels.slicing import SliceRequirements
from .._moments.slice_statistics import SliceStatistics, SlicingCandidates
from .._moments.slicing import Slicing, check_class_count
from .._moments.stored_source import StoredMomentsSource
from .._typing import FloatArray, IntArray
from .duplicate_counter import DuplicateCounts
from .forgetting import Statistics
from .response_histogram import HIGH, LOW, ResponseHistogram


def _convert_to_numeric(values: NDArray[Any]) -> FloatArray:
    """Return `values` of y as floats, with times in seconds."""
    return Response(np.arange(len(values)) + 0.0, values).to_numeric()


def compute_slice_ranges(state: Statistics) -> FloatArray | None:
    """Return the smallest and largest y of each bin or slice of `state`, as rows; None if the slices are classes.

    y is encoded as by `Response.to_batch_invariant`. An unbounded slice gets an arbitrary finite range.
    """
    if isinstance(state, ResponseHistogram):
        origin = 0.0 if state.origin is None else _convert_to_numeric(state.origin)
        low, high = state.bins[:, LOW] + origin, state.bins[:, HIGH] + origin
    elif isinstance(state.slicing, Slicing) and state.slicing.classes is None:
        edges = _convert_to_numeric(state.slicing.edges)
        span = min(float(abs(edges).max(initial=1.0)), 1e300)
        low = np.r_[edges[:1].sum() - span, edges]
        high = np.r_[edges, edges[-1:].sum() + span]
    else:
        return None
    low[1:] = np.maximum(low[1:], np.nextafter(high[:-1], np.inf))
    return np.column_stack([np.minimum(low, high), high])


class MomentsSource(StoredMomentsSource):
    """A source that provides stored slice statistics.

    `row_weight` is the weight that the caller gave to every row, or NaN if the weights differ.
    """

    def __init__(
        self,
        state: Statistics,
        slices: SliceSpec,
        metadata: DataMetadata,
        threads: int | None,
        duplicate_counts: DuplicateCounts | None,
        row_weight: float,
        is_categorical: bool,
    ) -> None:
        self.state = state
        self.slices = slices
        self.threads = threads
        self.metadata = metadata
        self.p = metadata.schema.p
        self.duplicate_counts = duplicate_counts
        self.row_weight = row_weight
        self.has_unequal_weights = bool(np.isnan(row_weight))
        self.is_categorical = is_categorical

    def reduce[PartialResult](self, map_function: Callable[[Dataset], PartialResult]) -> PartialResult:
        """Raise ValueError, because there are no rows to apply `map_function` to."""
        raise ValueError(
            "this needs another pass over the rows, which Moments does not store: use fit_batches. Moments can fit"
            " the sliced methods at a given dimension, run SIR's general test without weights, and run the tests"
            " with null='normal'"
        )

    def compute_slice_statistics(
        self, slices: SliceSpec, get_requirements: Callable[[int], SliceRequirements]
    ) -> SlicingCandidates:
        """Return the stored statistics, with histogram bins grouped into slices that satisfy `get_requirements`."""
        if isinstance(self.state, ResponseHistogram):
            return self.state.to_slicing_candidates(self.slices, get_requirements(self.p))
        check_class_count(self.state.slicing, self.slices)
        return SlicingCandidates(self.state)

    def _assign_slices(self, y: FloatArray) -> IntArray:
        """Return the index of the stored bin or slice of each of `y`, as `Response.to_batch_invariant` encodes it."""
        state = self.state
        if (slice_ranges := compute_slice_ranges(state)) is not None:
            return np.searchsorted(slice_ranges[:-1, 1], y)
        assert isinstance(state, SliceStatistics) and state.slicing.classes is not None
        class_keys = read_response(state.slicing.classes, "y", self.is_categorical).to_batch_invariant()
        order = np.argsort(class_keys)
        return order[np.searchsorted(class_keys[order[:-1]], y)]

    def deduplicate(self) -> MomentsSource | None:
        """Return a source whose weight norms count each group of duplicates as one row; None if there are none."""
        if not self.duplicate_counts or self.has_unequal_weights:
            return None
        if not (duplicates := self.duplicate_counts.find_duplicates()):
            return None
        moments = self.state.moments
        squares = duplicates.merge_squared_weights((moments.weight_norms / self.row_weight) ** 2, self._assign_slices)
        source = copy(self)
        source.state = self.state._replace(moments=moments._replace(weight_norms=np.sqrt(squares) * self.row_weight))
        source.duplicate_counts = None
        source.has_ignorable_weights = True
        return source
