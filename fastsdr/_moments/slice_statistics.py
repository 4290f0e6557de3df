"""A slicing together with its moments. Merging is exact if the slices are classes or have fixed cut points."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._data import Dataset
from .._data.concatenation import concatenate_responses
from .._kernels.moments import SliceMoments
from .slice_moments import aggregate_slices, compute_slice_moments, merge_moments
from .slicing import GridSlicing, Slicing, make_class_slicing


class SliceStatistics(NamedTuple):
    """A slicing of y, and the moments of X in its slices."""

    slicing: Slicing | GridSlicing
    moments: SliceMoments

    @classmethod
    def from_dataset(cls, slicing: Slicing | GridSlicing, needs_covariances: bool, data: Dataset) -> Self:
        """Compute the moments of `data` under `slicing`, with one covariance per slice if `needs_covariances`."""
        return cls(slicing, compute_slice_moments(data, *slicing.get_keys_and_cuts(data.y), needs_covariances))

    def merge(self, other: SliceStatistics) -> SliceStatistics:
        """Return the statistics of both sets of rows. For class slicings, the classes are the union of both."""
        classes, other_classes = self.slicing.classes, other.slicing.classes
        if classes is None or other_classes is None:
            return SliceStatistics(self.slicing, merge_moments(self.moments, other.moments))
        labels = concatenate_responses([classes, other_classes], True).to_original()
        merged_classes, new_indices = np.unique(labels, return_inverse=True)
        mapped_moments = [(self.moments, new_indices[: len(classes)]), (other.moments, new_indices[len(classes) :])]
        return SliceStatistics(
            make_class_slicing(merged_classes),
            aggregate_slices(len(merged_classes), mapped_moments, self.moments.is_pooled or other.moments.is_pooled),
        )

    def coarsen(self, edges: NDArray[Any]) -> SliceStatistics:
        """Return the statistics for `edges`, a subset of the current cut points, by merging adjacent slices."""
        assert isinstance(self.slicing, Slicing)
        new_indices = np.append(np.searchsorted(edges, self.slicing.edges), len(edges))
        return SliceStatistics(
            Slicing(edges), aggregate_slices(len(edges) + 1, [(self.moments, new_indices)], self.moments.is_pooled)
        )


class SlicingCandidates(NamedTuple):
    """The statistics of the default slicing and, if y may contain class codes, of one slice per value of y."""

    default: SliceStatistics
    per_value: SliceStatistics | None = None

    @classmethod
    def from_dataset(
        cls, default: Slicing | GridSlicing, per_value: Slicing | None, needs_covariances: bool, data: Dataset
    ) -> Self:
        """Compute the moments of `data` under both slicings. `needs_covariances` applies to `default` only."""
        if per_value and isinstance(default, Slicing) and not needs_covariances:
            # One pass over the common refinement serves both slicings.
            refined = SliceStatistics.from_dataset(Slicing(np.union1d(default.edges, per_value.edges)), False, data)
            return cls(refined.coarsen(default.edges), refined.coarsen(per_value.edges))
        return cls(
            SliceStatistics.from_dataset(default, needs_covariances, data),
            per_value and SliceStatistics.from_dataset(per_value, False, data),
        )

    def merge(self, other: SlicingCandidates) -> SlicingCandidates:
        """Merge each candidate with that of `other`. `per_value` is None unless both have it."""
        per_value = self.per_value and other.per_value and self.per_value.merge(other.per_value)
        return SlicingCandidates(self.default.merge(other.default), per_value)
