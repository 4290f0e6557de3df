"""Fit any method to data that is read in batches, in a few map-reduce passes."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from .._data import (
    CLASS_SLICES,
    ColumnSchema,
    DataMetadata,
    Dataset,
    MissingPolicy,
    Options,
    SliceSpec,
    validate_options,
)
from .._data.encoding_statistics import EncodingStatistics
from .._data.events import check_has_events
from .._data.options import check_boolean
from .._estimators import NamedMethod, get_method
from .._kernels.slicing import SliceRequirements
from .._moments.duplicates import has_duplicates
from .._moments.sampling import MergeableSample
from .._moments.slice_statistics import SliceStatistics, SlicingCandidates
from .._moments.slicing import choose_slicing, slice_response
from .._moments.source import Source
from .._optional import import_optional
from .._parallel import MAX_SMALL_MATRIX_ORDER, enter_public_call, release_blas_limit
from .._results import Fit
from .batch_reader import Batch, BatchReader, BatchResult, is_censored_batch
from .coalescing import concatenate_batches, group_small_batches
from .duplicate_sketch import DistinctRowSample, DuplicateScreen
from .quantile_sketch import QuantileSketch, sketch_responses


def _summarize_first_pass(
    slices: SliceSpec, needs_covariances: bool, data: Dataset
) -> SliceStatistics | QuantileSketch | MergeableSample:
    """Return the slice statistics of `data` if the slices are already determined; otherwise a summary of y."""
    y = data.y[0]
    if len(data.y) == 1 and (y.is_categorical or slices.response_type or slices.cuts is not None):
        slicing = slice_response(y, data.weights, CLASS_SLICES if slices.cuts is None else slices)
        return SliceStatistics.from_dataset(slicing, needs_covariances, data)
    return sketch_responses(data, slices)


def _count_events(data: Dataset) -> tuple[int, int]:
    """Return the number of events in `data`, and the number of observations."""
    return data.event_count, data.n


def _sketch_times(data: Dataset) -> tuple[QuantileSketch, ...]:
    """Return sketches of all times of `data`, and of its event times."""
    return tuple(QuantileSketch.from_dataset(part) for part in data.split_times())


class StreamSource(Source):
    """A source that reads its rows in batches. Subclasses implement `run_pass`."""

    # The end of the error message if two passes differ.
    changed_data_advice = (
        "source must yield the same batches on every call, so it must not modify its data in place or generate it"
        " randomly"
    )

    def __init__(self, threads: int | None, missing: MissingPolicy, splines: bool) -> None:
        check_boolean(splines, "splines")
        self.threads, self.missing, self.splines = threads, missing, splines
        self.pass_count, self.first_pass = 0, BatchResult()  # the pass that collects encoding statistics is not counted
        self.needs_duplicate_screen = self.is_last_if_sliced = self.has_events = False
        self.duplicate_screen: DuplicateScreen | None = None

    def fit(self, method_name: str, options: Options) -> Fit:
        """Fit the method `method_name` to the batches, with `options`."""
        method = get_method(method_name, options)
        self.has_events = self.detect_events()
        if self.has_events:
            get_method(method_name, options, events=True)
        self.needs_duplicate_screen = options.dimension is None
        self.is_last_if_sliced = isinstance(method, NamedMethod) and options.dimension is not None
        with enter_public_call(n=0, p=MAX_SMALL_MATRIX_ORDER + 1):  # the size of X is not known yet
            if self.has_events:
                self._check_events()
            return method.estimate(self, options).fit

    @abstractmethod
    def detect_events(self) -> bool:
        """Return whether the batches have events, without running a pass."""

    def _check_events(self) -> None:
        """Count the events in one pass. If no row is censored, later passes omit the events."""
        self.is_censored = True
        event_count, n = self.reduce(_count_events)
        check_has_events(event_count, n)
        self.is_censored = event_count < n
        self.metadata = self.metadata._replace(event_count=event_count if self.is_censored else None)

    @abstractmethod
    def run_pass(self, reader: BatchReader) -> BatchResult:
        """Call `reader` on each batch, and return the merged results."""

    def reduce[PartialResult](self, map_function: Callable[[Dataset], PartialResult]) -> PartialResult:
        """Apply `map_function` to each batch and merge the results; raise ValueError if the passes differ."""
        self.pass_count += 1
        screen_duplicates = partial(DuplicateScreen.from_dataset, needs_rows=self.pass_count > 1)
        reader = BatchReader(
            map_function,
            self.first_pass.weight_scale or None,
            self.threads,
            screen_duplicates if self.needs_duplicate_screen else None,
            self.missing,
            self.splines,
            self.has_events,
            self.is_censored,
            self.is_last_if_sliced and self.pass_count == 1,
        )
        with release_blas_limit():
            result = self.run_pass(reader)
            if isinstance(result.value, EncodingStatistics):
                self.first_pass = result._replace(schema=ColumnSchema.from_encoding(result.value.to_encoding()))
                result = self.run_pass(reader)
        if self.first_pass.schema and result.row_count != self.first_pass.row_count:
            raise ValueError(
                f"pass {max(self.pass_count, 2)} saw {result.row_count} rows, but pass 1 saw"
                f" {self.first_pass.row_count}; {self.changed_data_advice}"
            )
        if self.pass_count > 1 and not result.has_same_values(self.first_pass):
            raise ValueError(f"pass {self.pass_count} saw different values than pass 1; {self.changed_data_advice}")
        if result.value is None or result.schema is None:
            row_description = (
                f" complete rows of {result.row_count + result.dropped_count}" if result.dropped_count else " rows"
            )
            raise ValueError(f"the source has {result.row_count}{row_description}, and none with a positive weight")
        if result.duplicate_screen and result.duplicate_screen.is_conclusive(result.schema.p):
            self.duplicate_screen, self.needs_duplicate_screen = result.duplicate_screen, False
        if self.pass_count == 1:
            self.first_pass = result._replace(value=None)
            self.weight_scale = result.weight_scale
            self.has_frequencies = result.has_frequencies
            self.metadata = DataMetadata(
                result.schema, result.class_order, result.dropped_count, self.missing == "drop"
            )
        return result.value

    def compute_slice_statistics(
        self, slices: SliceSpec, get_requirements: Callable[[int], SliceRequirements]
    ) -> SlicingCandidates:
        """Return the slices and their moments, in one pass if the slices are known in advance and otherwise in two."""
        needs_covariances = get_requirements(1).needs_covariances
        summary = self.reduce(partial(_summarize_first_pass, slices, needs_covariances))
        if isinstance(summary, SliceStatistics):
            return SlicingCandidates(summary)
        assert self.first_pass.schema
        default_slicing, per_value_slicing = choose_slicing(
            summary.to_dataset(), slices, get_requirements(self.first_pass.schema.p)
        )
        return self.reduce(
            partial(SlicingCandidates.from_dataset, default_slicing, per_value_slicing, needs_covariances)
        )

    def summarize_times(self) -> tuple[Dataset, Dataset]:
        """Return summaries of all times and of the event times, in one pass."""
        times, event_times = self.reduce(_sketch_times)
        return times.to_dataset(), event_times.to_dataset()

    def deduplicate(self) -> Source | None:
        """Return an in-memory source of the distinct rows, subsampled if too many; None if there are no duplicates."""
        if self.has_frequencies:
            return None
        if self.needs_duplicate_screen:  # The only pass so far found ties in y, so the rows must be hashed.
            self.reduce(attrgetter("n"))
        assert self.duplicate_screen and self.first_pass.schema
        sketch = self.duplicate_screen.rows and self.duplicate_screen.rows.compact()
        if not (sketch and sketch.has_repeats(self.first_pass.schema.p)):
            return None
        sample_size, fraction = sketch.plan_sample(self.first_pass.schema.p)
        (distinct_rows,), (counts,), _ = self.reduce(
            partial(DistinctRowSample.from_dataset, fraction, sample_size)
        ).compact()
        distinct_rows = distinct_rows._replace(threads=self.threads)
        return (
            self.replace_dataset(distinct_rows)
            if has_duplicates(distinct_rows, np.arange(distinct_rows.X.n), counts - 1, fraction)
            else None
        )


class _CallableSource(StreamSource):
    """A stream whose batches come from calling `source` once per pass."""

    def __init__(
        self,
        source: Callable[[], Iterable[Batch]],
        threads: int | None,
        missing: MissingPolicy,
        splines: bool,
        progress: bool,
    ) -> None:
        super().__init__(threads, missing, splines)
        self.source = source
        self.progress_bar = import_optional("tqdm.auto", "progress").tqdm if progress else None
        self._started_batches: Iterator[Batch] | None = None  # those of the first pass, once `detect_events` has run

    def detect_events(self) -> bool:
        """Return whether the first batch has events. That batch is kept for the first pass."""
        batches = self.source()
        if isinstance(batches, Iterator) and batches is self.source():
            raise TypeError("source returns the same iterator on every call, but must return a new iterator")
        iterator = iter(batches)
        first_batches = list(islice(iterator, 1))
        self._started_batches = chain(iter(first_batches), iterator)  # An exhausted iterator releases its list.
        return any(map(is_censored_batch, first_batches))

    def run_pass(self, reader: BatchReader) -> BatchResult:
        """Call `reader` on each batch in order, and return the merged results."""
        accumulated, batches = BatchResult(), self._started_batches or self.source()
        self._started_batches = None
        if self.progress_bar:
            batches = self._track_progress(batches)
        first_index = 0
        for group in group_small_batches(batches):
            accumulated = self._read_group(reader, group, first_index, accumulated)
            first_index += len(group)
        return accumulated

    def _read_group(
        self, reader: BatchReader, group: list[Batch], first_index: int, accumulated: BatchResult
    ) -> BatchResult:
        """Call `reader` on the concatenated `group`, or on each batch if that fails, so that an error names one."""
        if len(group) > 1:
            with suppress(ValueError, TypeError):
                schema = self.first_pass.schema or accumulated.schema
                return reader(concatenate_batches(group), "", schema, accumulated)
        for index, batch in enumerate(group, first_index):
            accumulated = reader(batch, f"batch {index}", self.first_pass.schema or accumulated.schema, accumulated)
        return accumulated

    def _track_progress(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches`, and advance a progress bar by the row count of each."""
        assert self.progress_bar
        with self.progress_bar(
            desc=f"pass {self.pass_count}", total=self.first_pass.row_count or None, unit="rows", unit_scale=True
        ) as bar:
            for batch in batches:
                yield batch
                bar.update(len(batch[1]))


def fit_batches(
    source: Callable[[], Iterable[Batch]],
    method: str = "auto",
    *,
    dimension: int | None = None,
    slices: int | Literal["classes", "numbers"] | ArrayLike | None = None,
    shrinkage: float | Literal["auto"] | None = None,
    alpha: float = 0.01,
    select: bool | None = None,
    missing: MissingPolicy = "raise",
    splines: bool = False,
    threads: int | None = None,
    progress: bool = False,
) -> Fit:
    """Fit a dimension reduction to data that is read in batches, in a few passes.

    Use it in place of `fit` for data that does not fit in memory.

    Parameters
    ----------
    source : callable
        A function without arguments that returns an iterable of batches, each ``(X, y)``, ``(X, y, weights)``,
        ``(X, y, weights, frequency_weights)`` or ``(X, y, weights, frequency_weights, events)``, where the items after
        y may be None. For censored times, y can instead be an array of (event, time) records, as in `fit`.
        It is called for each pass, and must yield the same batches every time.
    method : str, default "auto"
        The method, as for `fit`.
    dimension : int, optional
        The number of directions. By default it is estimated, and can be 0.
    slices : int, array-like or {"classes", "numbers"}, optional
        The number of slices, the cut points, or the response type, as for `fit`.
    shrinkage : float or "auto", optional
        Shrinkage of the correlation matrix toward the identity, from 0 to 1, as for `fit`.
    alpha : float, default 0.01
        The significance level of the tests that choose the dimension.
    select : bool, optional
        Whether ``method="auto"`` selects a subset of the columns. By default, cross-validation decides.
    missing : {"raise", "drop", "impute"}, default "raise"
        Whether a missing value raises an error, removes its row, or is imputed, as for `fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as for `fit`. Choosing the knots takes one
        more pass, which factors and imputation share.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.
    progress : bool, default False
        Whether to show a progress bar for each pass, and for the cross-validation of ``method="auto"``.
        Requires the ``progress`` extra.

    Returns
    -------
    Fit
        The fitted reduction.

    Raises
    ------
    TypeError
        If `source` is not callable, or returns the same iterator on every call.
    ValueError
        If a batch is invalid, or if the data differs between passes.

    See Also
    --------
    fit : Fit data that is in memory.
    Moments : Accumulate data that can be read only once.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> def generate_batches():
    ...     rng = np.random.default_rng(0)  # the same batches on every call
    ...     for _ in range(4):
    ...         X = rng.normal(size=(500, 5))
    ...         yield X, X[:, 0] + 0.1 * rng.normal(size=500)
    >>> fit = fastsdr.fit_batches(generate_batches, "sir", dimension=1)
    >>> fit.n, fit.directions.shape
    (2000, (5, 1))
    """
    if not callable(source):
        raise TypeError(
            f"source must be a function that returns an iterable of batches, not a {type(source).__name__};"
            " for a list, pass `lambda: batches`, and for data that can be read only once, use Moments"
        )
    options = validate_options(
        dimension=dimension,
        slices=slices,
        shrinkage=shrinkage,
        alpha=alpha,
        threads=threads,
        select=select,
        progress=progress,
    )
    return _CallableSource(source, threads, missing, splines, progress).fit(method, options)
