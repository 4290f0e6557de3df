"""Carry the order of the rows through sampling by value, in `Dataset.clusters`."""

from typing import Literal, NamedTuple, Self

import numpy as np

from .._data import Dataset, Response
from .._data.concatenation import concatenate_datasets
from .._moments.sampling import MergeableSample
from .serial_dependence import compute_probe_size, detect_row_dependence

type DependenceType = Literal["serial", "replicates"]


def attach_row_indices(data: Dataset) -> Dataset:
    """Return `data` with the index of each row as its cluster."""
    return data._replace(clusters=Response(np.arange(data.X.n, dtype=np.float64)))


def attach_automatic_clusters(data: Dataset) -> tuple[Dataset, DependenceType | None]:
    """Return `data` and the type of dependence that its row order shows; None if it shows none or has clusters.

    The clusters of the result are the groups of replicates, or for serial dependence the row indices.
    """
    if data.clusters is not None or not (dependence := detect_row_dependence(data)):
        return data, None
    if dependence.replicate_metric is None:
        return attach_row_indices(data), "serial"
    groups = dependence.replicate_metric.assign_groups(data.X)
    return data._replace(clusters=Response(groups.astype(np.float64))), "replicates"


def _offset_row_indices(data: Dataset, offset: int) -> Dataset:
    """Return `data` with `offset` added to the row indices in its clusters."""
    assert data.clusters is not None
    return data._replace(clusters=Response(data.clusters.values + offset))


class OrderedSample(NamedTuple):
    """A sample of a stream whose clusters are row indices, and the first rows of the stream, to test their order."""

    sample: MergeableSample
    first_rows: Dataset
    row_count: int  # of the stream, including rows of weight 0

    @classmethod
    def from_batch(cls, sample: MergeableSample, batch: Dataset) -> Self:
        """Combine `sample`, drawn from `attach_row_indices(batch)`, with the first rows of `batch`."""
        first_indices = np.flatnonzero(batch.get_full_weights())[: compute_probe_size(batch.X.p)]
        return cls(sample, batch.take(first_indices), batch.X.n)

    def merge(self, other: OrderedSample) -> OrderedSample:
        """Return the sample of the rows of `self` followed by those of `other`."""
        batches = [_offset_row_indices(batch, self.row_count) for batch in other.sample.batches]
        first_rows = self.first_rows
        if missing_count := compute_probe_size(first_rows.X.p) - first_rows.X.n:
            first_rows = concatenate_datasets([first_rows, other.first_rows.take(slice(missing_count))])
        sample = self.sample.merge(other.sample._replace(batches=batches))
        return OrderedSample(sample, first_rows, self.row_count + other.row_count)

    def to_dataset(self, population_size: int) -> tuple[Dataset, DependenceType | None]:
        """Return the sample of `population_size` rows and its dependence, as `attach_automatic_clusters` does.

        A subsample does not show which rows were replicates, so they are treated as serially dependent.
        """
        data = self.sample.to_dataset()
        if population_size == data.X.n:
            return attach_automatic_clusters(data._replace(clusters=None))
        dependence = detect_row_dependence(self.first_rows)
        if dependence and not dependence.is_sorted_by_response:
            return data, "serial"
        return data._replace(clusters=None), None
