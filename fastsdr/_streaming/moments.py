"""`Moments`: slice moments that are updated one batch at a time and merged across workers."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from .._data import (
    CLASS_SLICES,
    EMPTY,
    ColumnSchema,
    DataMetadata,
    Dataset,
    Encoding,
    MissingPolicy,
    Options,
    TooFewRowsError,
    check_count,
    encode_table,
    read_batch,
    validate_options,
    validate_slices,
)
from .._data.encoding_statistics import EncodingStatistics, make_declared_encoding
from .._data.input_types import DenseInput, PredictorInput
from .._data.options import check_choice
from .._decomposition.sliced import needs_slice_per_value
from .._decomposition.whitening import compute_whitening
from .._estimators import METHODS, NAMED_METHODS, NamedMethod
from .._estimators.sir import ESTIMATOR as SIR_ESTIMATOR
from .._inference.dimension_tests import collect_tests, count_tests
from .._jit import record_public_call
from .._kernels.moments import SliceMoments
from .._kernels.slicing import compute_cut_points
from .._moments.slice_moments import change_scaler, check_covariance_memory, fits_in_memory
from .._moments.slice_statistics import SliceStatistics
from .._moments.slicing import Slicing, slice_response
from .._parallel import create_fork_safe_lock, enter_public_call
from .._results import DimensionTest, Fit
from .._results.serialization import PathOrFile, Serializable, write_checkpoint
from .._typing import FloatArray
from .buffer import MIN_BATCHES_PER_BUFFER, RowBuffer, get_buffer_capacity
from .duplicate_counter import DuplicateCounter, DuplicateCounts
from .forgetting import (
    Statistics,
    convert_to_effective_counts,
    decay_statistics,
    iterate_decayed_chunks,
    recenter_statistics,
    validate_halflife,
)
from .moments_source import MomentsSource
from .rare_levels import pool_rare_levels
from .response_histogram import ResponseHistogram

DEFAULT_BIN_COUNT = 64  # The maximum number of histogram bins of y, unless `slices` requires more.
BINS_PER_SLICE = 4  # The maximum number of histogram bins per requested slice, if that exceeds the default.
# The value type of y for each `dtype.kind`; any other kind is "numbers". Checkpoints store these strings.
_VALUE_TYPES = {"U": "text", "S": "bytes", "M": "dates", "m": "durations"}


class ResponseType(NamedTuple):
    """The type of the values of y, and whether they are class labels. All batches must have the same."""

    value_type: str
    is_categorical: bool

    def __str__(self) -> str:
        return f"classes ({self.value_type})" if self.is_categorical else self.value_type


_NUMERIC_RESPONSE = ResponseType("numbers", is_categorical=False)


class _Snapshot(NamedTuple):
    """The statistics and the duplicate counts of the same rows."""

    state: Statistics | None
    duplicate_counts: DuplicateCounts | None


def _get_sliced_method(name: str) -> NamedMethod:
    """Return the method `name`, or raise ValueError unless it slices y."""
    check_choice(name, "method", tuple(METHODS))
    sliced_names = [method.name for method in NAMED_METHODS.values() if method.accepts_argument("slices")]
    if name not in sliced_names:
        raise ValueError(f"Moments supports the methods {sliced_names}; for {name!r}, use fit_batches")
    return NAMED_METHODS[name]


class Moments(Serializable):
    """The slice moments of a data stream, in memory that does not grow with the number of rows.

    Parameters
    ----------
    slices : int, array-like, "classes" or None, default None
        With cut points or "classes", every batch split and merge order gives the result of `fastsdr.fit`. None or a
        number of slices needs no prior knowledge of y: `fit` then groups the bins of an adaptive histogram of y into
        slices. That is approximate, unless y is categorical or has at most 64 distinct values.
    halflife : float, optional
        If set, a row's weight halves with every `halflife` later rows, however the rows are batched. Rows that are
        dropped or have weight 0 are not counted. Tests and `Fit.n` then use the effective sample size, which approaches
        2.89 * `halflife`, and `merge` is not available. It must be at least 1. By default no row is forgotten.
    missing : {"raise", "drop"}, default "raise"
        Whether a row with a missing value raises an error or is dropped. Imputation needs an additional pass, so use
        `fit_batches` for it.
    threads : int, optional
        Maximum number of threads for a large batch. The default is the number of available CPUs.

    Notes
    -----
    SIR's general test counts duplicate rows once. It estimates their number from about 5000 sampled rows, of which a
    checkpoint stores the slice and a 40-bit fingerprint.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> X = np.random.default_rng(0).normal(size=(600, 4))
    >>> y = X[:, 0] ** 3
    >>> first = fastsdr.Moments(slices=[-1, 0, 1]).update(X[:300], y[:300])
    >>> second = fastsdr.Moments(slices=[-1, 0, 1]).update(X[300:], y[300:])
    >>> fit = first.merge(second).fit("sir", dimension=1)
    >>> fit.n, fit.directions.shape
    (600, (4, 1))
    """

    def __init__(
        self,
        slices: ArrayLike | None = None,
        *,
        halflife: float | None = None,
        missing: Literal["raise", "drop"] = "raise",
        threads: int | None = None,
    ) -> None:
        check_count(threads, "threads", 1)
        if missing == "impute":
            raise ValueError("missing='impute' needs two passes, but Moments reads each row once; use fit_batches")
        check_choice(missing, "missing", ("raise", "drop"))
        self._missing: MissingPolicy = missing
        self._dropped_count = 0
        self._encoding_statistics: EncodingStatistics | None = None  # The row count of each factor level.
        self._slices = validate_slices(slices)
        self._threads = threads and int(threads)
        self._max_bin_count = max(DEFAULT_BIN_COUNT, BINS_PER_SLICE * (self._slices.slice_count or 0))
        self._schema: ColumnSchema | None = None
        self._response_type: ResponseType | None = None
        self._class_order: tuple[str, ...] | None = None  # Set if y is an ordered categorical.
        self._state: Statistics | None = None
        self._halflife = validate_halflife(halflife)
        self._row_weight: float | None = None  # With `halflife`: the weight of every row, or NaN if they differ.
        self._duplicate_counter: DuplicateCounter | None = None
        self._buffer: RowBuffer | None = None
        self._lock = create_fork_safe_lock()

    @classmethod
    def _from_slice_statistics(
        cls, statistics: SliceStatistics | None, data: Dataset, missing: MissingPolicy
    ) -> Self | None:
        """Return moments that continue from the `statistics` of `data`, or None unless they slice one response."""
        if not statistics or not isinstance(statistics.slicing, Slicing):
            return None
        slicing = statistics.slicing
        moments = cls(slicing.edges if slicing.classes is None else "classes", threads=data.threads)
        moments._missing = missing
        moments._dropped_count = data.dropped_count
        moments._schema = data.X.schema
        moments._response_type = moments._check_response_type(data)
        moments._state = statistics
        moments._class_order = data.y[0].class_order
        return moments

    @property
    def n(self) -> int:
        """The number of rows added so far.

        Returns
        -------
        int
            The count excludes dropped rows and rows with zero weight. It includes forgotten rows.
        """
        with self._lock:
            buffered_count = self._buffer.weighted_row_count if self._buffer else 0
            if self._halflife and self._duplicate_counter:
                return buffered_count + self._duplicate_counter.row_count
            return buffered_count + (round(self._state.moments.row_counts.sum()) if self._state else 0)

    @property
    def slice_weights(self) -> FloatArray:
        """The total weight of the rows in each slice, after any forgetting.

        Returns
        -------
        ndarray of shape (n_slices,)
            A copy. The slices are the intervals between the cut points or the sorted classes. If `slices` is None or a
            number, they are those of ``fit("sir", dimension=1)``, in ascending order of y.
        """
        return self._compute_slice_moments().weights.copy()

    @property
    def slice_means(self) -> FloatArray:
        """The weighted mean of X in each slice, in the units of X.

        Returns
        -------
        ndarray of shape (n_slices, p)
            A copy, with NaN for an empty slice. The columns are those of `Fit.feature_names`.
        """
        moments = self._compute_slice_moments()
        return np.where(moments.weights[:, None] > 0, moments.scaler.inverse_transform(moments.means), np.nan)

    @property
    def slice_covariances(self) -> FloatArray:
        """The weighted covariance matrix of X in each slice, in the units of X.

        Returns
        -------
        ndarray of shape (n_slices, p, p)
            A copy, with NaN for an empty slice. The divisor is the slice's weight, without Bessel's correction.
        """
        moments = self._compute_slice_moments()
        covariances = moments.covariances / moments.scaler.scale / moments.scaler.scale[:, None]
        return np.where(moments.weights[:, None, None] > 0, covariances, np.nan)

    def _compute_slice_moments(self) -> SliceMoments:
        """Return the moments of the current slices. Histogram bins are grouped as for SIR."""
        state = self._compute_current_state()
        if not isinstance(state, ResponseHistogram):
            return self._pool_rare_levels(state)[0].moments
        source = self._make_source(_Snapshot(state, None))
        get_requirements = partial(SIR_ESTIMATOR.get_requirements, 1, True)
        default, per_value = source.compute_slice_statistics(self._slices, get_requirements)
        whitening = compute_whitening(default.moments, 0.0, False)
        if per_value and needs_slice_per_value(
            default.moments, change_scaler(per_value.moments, whitening.scaler), whitening
        ):
            return per_value.moments
        return default.moments

    def update(
        self,
        X: PredictorInput,
        y: DenseInput,
        weights: DenseInput | None = None,
        *,
        frequency_weights: DenseInput | None = None,
    ) -> Self:
        """Add a batch of rows in place. If the batch is invalid, the moments do not change.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The predictors. DataFrame columns are matched by name with those of earlier batches.
        y : array-like of shape (n_samples,)
            The response.
        weights : array-like of shape (n_samples,), optional
            Nonnegative row weights. The default is 1 for each row.
        frequency_weights : array-like of shape (n_samples,), optional
            The number of independent observations that each row represents, as in `fastsdr.fit`. Such rows are never
            duplicates. Not available with `halflife`.

        Returns
        -------
        Moments
            This object.
        """
        if self._halflife and frequency_weights is not None:
            raise ValueError(
                "frequency_weights cannot be combined with halflife, because a table of counts does not give the order"
                " of its observations; pass one row per observation"
            )
        with self._lock:
            encoding = self._schema.encoding if self._schema else None
            is_plain_numeric = weights is None and encoding is None and self._response_type == _NUMERIC_RESPONSE
            if is_plain_numeric and frequency_weights is None and self._buffer and self._buffer.try_append_floats(X, y):
                if self._row_weight not in (None, 1.0):
                    self._row_weight = np.nan
                return self
            data = read_batch(
                X, y, weights, frequency_weights, missing=self._missing, schema=self._schema, threads=self._threads
            )
            if data.n == 0:
                data.X.check_finite()
                self._dropped_count += data.dropped_count
                return self
            data, encoding_statistics = self._encode_batch(data, encoding)
            schema = self._schema.merge(data.X.schema) if self._schema else data.X.schema
            response_type = self._check_response_type(data)
            capacity = get_buffer_capacity(data.X.p, response_type.is_categorical or self._slices.cuts is not None)
            # Buffer the rows only if flushing them later cannot exceed the memory limit.
            is_small = MIN_BATCHES_PER_BUFFER * data.X.n <= capacity and not data.has_frequencies
            if self._buffer and not self._buffer.has_room(data.X.n):
                self._flush_buffer()
            if is_small and fits_in_memory(self._get_max_slice_count(response_type, capacity), data.X.p):
                buffer = self._buffer or RowBuffer(data.X.p, capacity)
                buffer.append(data)
                self._buffer = buffer
            else:
                self._flush_buffer()
                self._add_rows(data)
            self._schema = schema
            self._response_type = response_type
            self._record_weights(data)
            self._encoding_statistics = encoding_statistics
            self._dropped_count += data.dropped_count
            self._class_order = self._class_order or data.y[0].class_order
        return self

    def _record_weights(self, data: Dataset) -> None:
        """Update `_row_weight` for `data`. Decayed moments do not show whether the caller's weights were equal."""
        if self._halflife:
            is_uniform = np.isin(data.weights, (0, 1)).all() if len(data.weights) else True
            is_unchanged = self._row_weight in (None, data.weight_scale)
            self._row_weight = data.weight_scale if is_uniform and is_unchanged else np.nan

    def _encode_batch(self, data: Dataset, encoding: Encoding | None) -> tuple[Dataset, EncodingStatistics | None]:
        """Return `data` with one column per level that the first batch declared, and the updated level counts."""
        statistics = self._encoding_statistics
        if not self._schema and data.X.has_categorical:
            encoding = make_declared_encoding(data.X)
            statistics = data.compute_encoding_statistics(impute=False)
        elif statistics:
            statistics = statistics.merge(data.compute_encoding_statistics(impute=False))
        return data._replace(X=encode_table(data.X, encoding)), statistics

    def _get_max_slice_count(self, response_type: ResponseType, new_row_count: int) -> int:
        """Return an upper bound on the number of slices or bins after `new_row_count` more rows."""
        if response_type.is_categorical:
            return new_row_count + (len(self._state.moments.row_counts) if self._state else 0)
        return self._max_bin_count if self._slices.cuts is None else len(self._slices.cuts) + 1

    def _check_response_type(self, data: Dataset) -> ResponseType:
        """Return the response type of `data`, after checking it against the slices and the earlier batches."""
        if len(data.y) > 1:
            raise ValueError(f"Moments takes one response, but y has {len(data.y)}; use fit_batches")
        y = data.y[0]
        if self._slices.cuts is not None:
            slice_response(y, EMPTY, self._slices)  # Raises if the cut points do not apply to y.
        value_type = "numbers" if y.levels is None else _VALUE_TYPES.get(y.levels.dtype.kind, "numbers")
        response_type = ResponseType(value_type, y.is_categorical or self._slices.response_type == "classes")
        if self._response_type not in (None, response_type):
            raise TypeError(f"y contains {response_type}, but earlier batches contained {self._response_type}")
        return response_type

    def _compute_current_state(self) -> Statistics | None:
        """Return the statistics including the buffered rows.

        The buffer is not flushed, so that reading the statistics does not change the rounding of later results.
        """
        with self._lock:
            if self._response_type and self._buffer and self._buffer.row_count:
                return self._compute_updated_state(self._buffer.to_dataset(self._response_type.is_categorical))
            return self._state

    def _take_snapshot(self) -> _Snapshot:
        """Return the statistics and the duplicate counts including the buffered rows, without flushing the buffer."""
        with self._lock:
            counter = self._duplicate_counter
            if self._response_type and self._buffer and self._buffer.row_count:
                data = self._buffer.to_dataset(self._response_type.is_categorical)
                counter = counter.copy() if counter else DuplicateCounter(DuplicateCounts.make_empty(data.X.p))
                counter.add_rows(data, self._halflife)
            return _Snapshot(self._compute_current_state(), counter.get_counts() if counter else None)

    def _flush_buffer(self) -> None:
        """Add the buffered rows to the statistics, and clear the buffer."""
        if self._response_type and self._buffer and self._buffer.row_count:
            self._add_rows(self._buffer.to_dataset(self._response_type.is_categorical))
            self._buffer.clear()

    def _add_rows(self, data: Dataset) -> None:
        """Add `data` to the statistics and to the duplicate counter. If it is invalid, neither changes."""
        state = self._compute_updated_state(data)
        counter = self._duplicate_counter or DuplicateCounter(DuplicateCounts.make_empty(data.X.p))
        if not data.has_frequencies:
            counter.add_rows(data, self._halflife)
        self._state, self._duplicate_counter = state, counter

    def _compute_updated_state(self, data: Dataset) -> Statistics:
        """Return the stored statistics combined with those of `data`, without changing this object."""
        record_public_call(data.X.n * data.X.p)
        if not self._halflife:
            return self._combine_statistics(self._state, data)
        state = self._state
        for chunk, factor in iterate_decayed_chunks(data, self._halflife):
            state = recenter_statistics(self._combine_statistics(state and decay_statistics(state, factor), chunk))
        assert state
        return state

    def _combine_statistics(self, state: Statistics | None, data: Dataset) -> Statistics:
        """Return `state` combined with the statistics of `data`."""
        y, cuts = data.y[0], self._slices.cuts
        if cuts is None and self._slices.response_type != "classes" and not y.is_categorical:
            assert not isinstance(state, SliceStatistics)
            advice = "use fewer predictors, or pass cut points as slices, which need one matrix per slice"
            check_covariance_memory(self._max_bin_count, data.X.p, advice)
            return ResponseHistogram.add_batch(state, data, self._max_bin_count)
        assert not isinstance(state, ResponseHistogram)
        slicing = slice_response(y, data.weights, CLASS_SLICES if cuts is None else self._slices)
        statistics = SliceStatistics.from_dataset(slicing, True, data)
        return state.merge(statistics) if state else statistics

    def _copy_with_state(
        self, state: Statistics | None, duplicate_counts: DuplicateCounts | None, slices: ArrayLike | None
    ) -> Moments:
        """Return new moments with the settings and schema of these, and with the given contents and `slices`."""
        moments = Moments(slices, halflife=self._halflife, threads=self._threads)
        moments._row_weight = self._row_weight
        moments._duplicate_counter = DuplicateCounter(duplicate_counts) if duplicate_counts else None
        moments._missing = self._missing
        moments._dropped_count = self._dropped_count
        moments._encoding_statistics = self._encoding_statistics
        moments._schema = self._schema
        moments._response_type = self._response_type
        moments._state = state
        moments._class_order = self._class_order
        return moments

    def merge(self, other: Moments) -> Moments:
        """Combine these moments with those of other rows. Neither operand changes.

        Parameters
        ----------
        other : Moments
            Moments with the same `slices`, columns and response type. DataFrame columns are matched by name.

        Returns
        -------
        Moments
            The moments of the rows of both.

        Raises
        ------
        ValueError
            If either operand has a `halflife`, because the order of the rows of both is unknown.
        """
        if not isinstance(other, Moments):
            raise TypeError(f"merge takes Moments, not {type(other).__name__}")
        if self._halflife or other._halflife:
            raise ValueError(
                "cannot merge moments that have a halflife: a row's weight depends on the number of later rows, which"
                " is undefined across two streams; pass all batches to the update method of one Moments"
            )
        slices, other_slices = self._slices.argument, other._slices.argument
        if not (type(slices) is type(other_slices) and np.array_equal(slices, other_slices)):
            raise ValueError(f"cannot merge moments with different slices: {slices} and {other_slices}")
        (state, counts), (other_state, other_counts) = self._take_snapshot(), other._take_snapshot()
        if not (state and other_state and self._schema and other._schema):
            merged = (self if state else other)._copy_with_state(state or other_state, counts or other_counts, slices)
            merged._dropped_count = self._dropped_count + other._dropped_count
            return merged
        p, names, *_ = self._schema
        other_p, other_names, *_ = other._schema
        if p != other_p or (names and other_names and set(names) != set(other_names)):
            raise ValueError(f"cannot merge moments of different columns: {names or p} and {other_names or other_p}")
        if self._response_type != other._response_type:
            raise ValueError(
                f"cannot merge moments of different response types: {self._response_type} and {other._response_type}"
            )
        if names and other_names and names != other_names:
            column_order = [other_names.index(name) for name in names]
            other_state = other_state._replace(moments=other_state.moments.select_columns(column_order))
            other_counts = other_counts.select_columns(column_order) if other_counts else None
        merged_state: Statistics
        if isinstance(state, ResponseHistogram):
            assert isinstance(other_state, ResponseHistogram)
            merged_state = state.merge(other_state, self._max_bin_count)
        else:
            assert isinstance(other_state, SliceStatistics)
            merged_state = state.merge(other_state)
        merged_counts = counts.merge(other_counts) if counts and other_counts else counts or other_counts
        merged = (self if names else other)._copy_with_state(merged_state, merged_counts, slices)
        merged._schema = self._schema.merge(other._schema)
        merged._dropped_count = self._dropped_count + other._dropped_count
        if self._encoding_statistics or other._encoding_statistics:
            if not (self._encoding_statistics and other._encoding_statistics):
                raise ValueError("cannot merge moments of factors with moments of numeric columns")
            reordered = other._encoding_statistics.reorder_columns(self._encoding_statistics.schema)
            merged._encoding_statistics = self._encoding_statistics.merge(reordered)
        return merged

    def coarsen(self, slices: ArrayLike) -> Moments:
        """Merge adjacent slices, so that one pass over the data serves several numbers of slices.

        Parameters
        ----------
        slices : int or array-like
            The new number of slices, or a subset of the current cut points.

        Returns
        -------
        Moments
            New moments of the same rows, with fewer slices.
        """
        slice_count, cuts, _ = validate_slices(slices)
        state, duplicate_counts = self._take_snapshot()
        if isinstance(state, ResponseHistogram) and slice_count:
            if slice_count > len(state.bins) and not state.is_exact:
                raise ValueError(f"these moments have {len(state.bins)} bins, too few for {slice_count} slices")
            return self._copy_with_state(state, duplicate_counts, slice_count)
        edges = state.slicing.cut_points if isinstance(state, SliceStatistics) else None
        if not isinstance(state, SliceStatistics) or edges is None or (slice_count is None and cuts is None):
            raise ValueError(
                "coarsen needs rows with a numeric y, and slices must be a count or a subset of the current cut points"
            )
        weights = state.moments.weights
        if slice_count and slice_count <= len(weights):
            slice_indices = np.arange(len(weights), dtype=float)
            edge_indices = compute_cut_points(slice_indices, weights / weights.max(), EMPTY, slice_count, 0)
            cuts = edges[edge_indices.astype(int)]
        if cuts is None or not np.isin(cuts, edges).all():
            raise ValueError(f"slices must be at most {len(weights)}, or cut points from {edges}; not {slices!s}")
        if len(cuts) == 0:
            raise ValueError("cannot coarsen the moments, because all rows lie in one slice")
        return self._copy_with_state(state.coarsen(cuts), duplicate_counts, cuts)

    def _pool_rare_levels(self, state: Statistics | None) -> tuple[Statistics, ColumnSchema]:
        """Return `state` with rare factor levels pooled, and its schema. Raise TooFewRowsError if it is None."""
        if not state or not self._schema:
            raise TooFewRowsError("these moments contain no rows yet")
        if not (self._encoding_statistics and self._schema.encoding):
            return state, self._schema
        moments, schema = pool_rare_levels(state.moments, self._schema.encoding, self._encoding_statistics)
        return state._replace(moments=moments), schema._replace(column_types=self._schema.column_types)

    def _make_source(self, snapshot: _Snapshot) -> MomentsSource:
        """Return a source of `snapshot`, with rare levels pooled, and effective row counts under forgetting."""
        state, schema = self._pool_rare_levels(snapshot.state)
        if self._halflife:
            state, row_weight = convert_to_effective_counts(state), self._row_weight or 1.0
        else:
            n, total_weight = float(state.moments.row_counts.sum()), float(state.moments.weights.sum())
            row_weight = total_weight / n if state.moments.effective_n > n * (1 - 1e-9) else np.nan
        metadata = DataMetadata(schema, self._class_order, self._dropped_count, self._missing == "drop")
        is_categorical = self._response_type is not None and self._response_type.is_categorical
        source = MomentsSource(
            state, self._slices, metadata, self._threads, snapshot.duplicate_counts, row_weight, is_categorical
        )
        source.has_ignorable_weights = self._halflife is not None and not source.has_unequal_weights
        return source

    def fit(
        self,
        method: str,
        *,
        dimension: int | None = None,
        shrinkage: float | Literal["auto"] | None = None,
        alpha: float = 0.01,
    ) -> Fit:
        """Fit a sliced method to the rows added so far.

        Parameters
        ----------
        method : str
            The name of a method that slices y, such as "sir" or "save".
        dimension : int, optional
            The number of directions. By default sequential tests select it, which only "sir" without weights
            supports.
        shrinkage : float or "auto", optional
            The shrinkage of the covariance of X, as in `fastsdr.fit`.
        alpha : float, default 0.01
            The significance level of the tests that select the dimension.

        Returns
        -------
        Fit
            The fit. Its `cut_points` is None if the slices were approximated from histogram bins.
        """
        named_method = _get_sliced_method(method)
        snapshot = self._take_snapshot() if dimension is None else _Snapshot(self._compute_current_state(), None)
        source = self._make_source(snapshot)
        options = validate_options(dimension=dimension, shrinkage=shrinkage, alpha=alpha)
        state = source.state
        with enter_public_call(len(state.moments.row_counts), source.p, runs_tests=dimension is None):
            fit = named_method.estimate(source, options).fit
        is_approximate = isinstance(state, ResponseHistogram) and not (state.is_exact and state.origin is None)
        return replace(fit, cut_points=None) if is_approximate else fit

    def dimension_test(
        self, method: str, *, null: Literal["general", "normal"] = "general", max_dimension: int | None = None
    ) -> DimensionTest:
        """Test the dimension from the slice moments of the rows added so far.

        Parameters
        ----------
        method : str
            The name of a sliced method that has a test of dimension.
        null : {"general", "normal"}, default "general"
            The null distribution. "general" is available only for "sir" without weights.
        max_dimension : int, optional
            The largest dimension to test, as in `fastsdr.dimension_test`.

        Returns
        -------
        DimensionTest
            One test for each dimension from 0 upward.
        """
        check_choice(null, "null", ("general", "normal"))
        check_count(max_dimension, "max_dimension", 0)
        named_method, source = _get_sliced_method(method), self._make_source(self._take_snapshot())
        with enter_public_call(len(source.state.moments.row_counts), source.p, runs_tests=True):
            analysis = named_method.estimator.analyze(source, Options(), needs_test=True)
            tests = named_method.iterate_dimension_tests(analysis, null)
            return collect_tests(method, null, islice(tests, count_tests(analysis, max_dimension)))

    def save(self, path: PathOrFile) -> None:
        """Write a checkpoint that `fastsdr.load` reads.

        Parameters
        ----------
        path : str, path-like or binary file object
            The destination. An existing file is replaced atomically and keeps its permissions. A file object is
            left open.
        """
        write_checkpoint(path, self)

    def __repr__(self) -> str:
        halflife = f", halflife={self._halflife:g}" if self._halflife else ""
        return f"Moments(slices={self._slices.argument!r}{halflife}) of {self.n} rows"
