"""The interface through which the named methods and their tests read rows, so that they run unchanged on batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from .._data import DataMetadata, Dataset, SliceSpec
from .._kernels.slicing import SliceRequirements
from .duplicates import merge_duplicates
from .slice_statistics import SlicingCandidates
from .slicing import choose_slicing


class Source(ABC):
    """A provider of map-reduce passes over rows.

    `metadata` and `weight_scale` are set once a pass has run. Later passes receive weights divided by `weight_scale`.
    """

    metadata: DataMetadata
    weight_scale: float = 1.0
    threads: int | None = None
    is_standardized = False  # whether X is already in the units in which shrinkage is applied
    has_frequencies = False  # whether any batch has frequencies; set once a pass has run
    is_censored = False  # whether a row of positive weight is censored; if so, `metadata` is set
    data: Dataset | None = None  # all rows, if they are in memory

    @abstractmethod
    def reduce[PartialResult](self, map_function: Callable[[Dataset], PartialResult]) -> PartialResult:
        """Run one pass: apply `map_function` to each batch, and combine the results with `merge_results`."""

    @abstractmethod
    def compute_slice_statistics(
        self, slices: SliceSpec, get_requirements: Callable[[int], SliceRequirements]
    ) -> SlicingCandidates:
        """Return the candidate slicings and their moments. `get_requirements(p)` gives the method's requirements."""

    def summarize_times(self) -> tuple[Dataset, Dataset]:
        """Return datasets whose y and weights have the quantiles of all times, and those of the event times."""
        assert self.data
        return self.data.split_times()

    def deduplicate(self) -> Source | None:
        """Return a source of the distinct rows, each with its duplicates' total weight; None if none are detected."""
        return None

    def replace_dataset(self, data: Dataset) -> InMemorySource:
        """Return a source of `data`, which has the same columns, with this source's class order and standardization."""
        y = data.y[0]._replace(class_order=self.metadata.class_order)
        return InMemorySource(data._replace(y=(y, *data.y[1:])), self.is_standardized)


class InMemorySource(Source):
    """A source whose rows are one in-memory dataset."""

    data: Dataset

    def __init__(self, data: Dataset, is_standardized: bool = False) -> None:
        self.data = data
        self.is_standardized = is_standardized
        self.metadata = data.metadata
        self.weight_scale = data.weight_scale
        self.threads = data.threads
        self.has_frequencies = data.has_frequencies
        self.is_censored = data.is_censored

    def reduce[PartialResult](self, map_function: Callable[[Dataset], PartialResult]) -> PartialResult:
        """Apply `map_function` to the whole dataset as one batch."""
        return map_function(self.data)

    def compute_slice_statistics(
        self, slices: SliceSpec, get_requirements: Callable[[int], SliceRequirements]
    ) -> SlicingCandidates:
        """Choose the candidate slicings from all values of y, and return them with their moments."""
        requirements = get_requirements(self.data.X.p)
        default, per_value = choose_slicing(self.data, slices, requirements)
        return SlicingCandidates.from_dataset(default, per_value, requirements.needs_covariances, self.data)

    def deduplicate(self) -> Source | None:
        """Return a source in which duplicate rows are merged, or None if there are no duplicates."""
        data = merge_duplicates(self.data)
        return data and self.replace_dataset(data)
