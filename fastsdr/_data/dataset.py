"""Validate X, y, weights and row labels together, as a `Dataset`."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from .._kernels.weights import compute_effective_n
from .._typing import FloatArray, IntArray
from .arrays import (
    find_missing,
    format_nonfinite_message,
    make_missing_value_error,
    to_array,
    to_array_with_missing,
    to_numeric,
    validate_row_vector,
)
from .encoding_statistics import EncodingStatistics
from .events import attach_events, check_has_events
from .input_types import DenseInput, PredictorInput, RowIndexer
from .options import check_boolean, check_choice
from .predictors import encode_table, read_table
from .response import (
    Response,
    check_not_blank,
    find_missing_responses,
    get_response_name,
    impute_responses,
    read_response,
    validate_responses,
)
from .table import ColumnSchema, DataMetadata, Table

MissingPolicy = Literal["raise", "drop", "impute"]  # not a `type` statement, so that get_args returns the values
type RowArguments = Mapping[str, DenseInput]  # the arguments besides X and y that have one value per row

EMPTY: FloatArray = np.empty(0)  # what kernels take for "no weights" and "no cut points"
WEIGHT_NAMES = ("weights", "frequency_weights")
LABEL_NAMES = ("clusters", "given")
MAX_WEIGHT_SCALE = 1e280  # Upper bound on `Dataset.weight_scale`, so that no sum of weights overflows.
MAX_TOTAL_FREQUENCY = 2**53  # The largest sum of `frequency_weights` that float64 counts exactly.
EQUAL_WEIGHT_TOLERANCE = 1e-14  # The relative rounding error of dividing a row's weight by its frequency.


class Dataset(NamedTuple):
    """Hold validated rows of X with their responses, weights and labels.

    The caller's weights equal `weights * weight_scale`. `weights` is empty if all weights are equal.

    If `frequencies` is not empty, row i represents `frequencies[i]` independent observations, and its weight is their
    total weight. A sum that is linear in the weights then needs no change. Any other sum must use `row_counts`,
    `weight_norms` or `observation_weights`. Equal rows are not duplicates in such a dataset.
    """

    X: Table
    y: tuple[Response, ...]
    weights: FloatArray = EMPTY
    weight_scale: float = 1.0
    threads: int | None = None
    clusters: Response | None = None
    conditioning_factor: Response | None = None
    dropped_count: int = 0  # rows removed by missing="drop", or by missing="impute" for having no observed response
    kept_indices: IntArray | None = None  # if rows can be removed: the indices of these rows in the caller's X
    drops_incomplete_rows: bool = False  # whether `missing` is "drop"
    frequencies: FloatArray = EMPTY

    @property
    def has_frequencies(self) -> bool:
        """Whether the caller stated how many independent observations each row represents."""
        return len(self.frequencies) > 0

    @property
    def row_counts(self) -> FloatArray:
        """The number of observations with nonzero weight in each row; empty without `frequencies`."""
        return self.frequencies * (self.get_full_weights() > 0) if len(self.frequencies) else EMPTY

    @property
    def observation_weights(self) -> FloatArray:
        """The weight of one observation in each row; empty if `weights` and `frequencies` are."""
        return self.get_full_weights() / np.maximum(self.frequencies, 1) if len(self.frequencies) else self.weights

    @property
    def weight_norms(self) -> FloatArray:
        """The root of the sum of squared `observation_weights` in each row; empty if those are."""
        return self.observation_weights * np.sqrt(self.frequencies) if len(self.frequencies) else self.weights

    @property
    def n(self) -> int:
        """The number of observations with nonzero weight."""
        if len(self.frequencies):
            return int(self.row_counts.sum())
        return int(np.count_nonzero(self.weights)) if len(self.weights) else self.X.n

    @property
    def effective_n(self) -> float:
        """Kish's effective sample size, sum(w)**2 / sum(w**2)."""
        weight_norms = self.weight_norms
        return compute_effective_n(self.get_full_weights(), weight_norms) if len(weight_norms) else self.X.n

    @property
    def is_censored(self) -> bool:
        """Whether the response has `events`."""
        return self.y[0].events is not None

    @property
    def event_count(self) -> int:
        """The number of observations with nonzero weight whose response is not censored."""
        events = self.y[0].events
        if events is None:
            return self.n
        if len(self.frequencies):
            return int(self.row_counts @ events)
        return int(np.count_nonzero(events & (self.weights > 0) if len(self.weights) else events))

    @property
    def response_key_columns(self) -> list[FloatArray]:
        """The `Response.key_columns` of all responses."""
        return [column for response in self.y for column in response.key_columns]

    @property
    def metadata(self) -> DataMetadata:
        """The column schema, the class order of the first response, the handling of incomplete rows, and the events."""
        event_count = self.event_count if self.is_censored else None
        return DataMetadata(
            self.X.schema, self.y[0].class_order, self.dropped_count, self.drops_incomplete_rows, event_count
        )

    def compute_encoding_statistics(self, impute: bool, splines: bool = False) -> EncodingStatistics:
        """Compute the level counts of the unencoded X, and the statistics that `impute` and `splines` require."""
        return EncodingStatistics.from_table(
            self.X, self.y, self.weights, self.weight_scale, impute, splines, self.row_counts
        )

    def get_full_weights(self) -> FloatArray:
        """Return one weight per row, which is 1 if `weights` is empty."""
        return self.weights if len(self.weights) else np.ones(self.X.n)

    def rescale_weights(self, weight_scale: float) -> Dataset:
        """Return the same data with weights relative to `weight_scale`, so that they can be summed across batches."""
        if weight_scale == self.weight_scale:
            return self
        weights = self.get_full_weights() * (self.weight_scale / weight_scale)
        return self._replace(weights=weights, weight_scale=weight_scale)

    def take(self, rows: RowIndexer) -> Dataset:
        """Return a copy of `rows`, with X as one dense float64 block."""
        return self._replace(
            X=self.X.replace_blocks([self.X.take(rows)]),
            y=tuple(response.take(rows) for response in self.y),
            weights=np.array(self.weights[rows]) if len(self.weights) else EMPTY,
            clusters=self.clusters and self.clusters.take(rows),
            conditioning_factor=self.conditioning_factor and self.conditioning_factor.take(rows),
            kept_indices=None,
            frequencies=np.array(self.frequencies[rows]) if len(self.frequencies) else EMPTY,
        )

    def expand_rows(self, max_count: float = np.inf) -> Dataset:
        """Return a copy with one row for each observation of positive weight.

        If there are more than `max_count`, all frequencies are first reduced in proportion, and rounded up.
        """
        if not len(self.frequencies):
            return self.drop_zero_weight_rows()
        counts = np.ceil(self.row_counts * min(max_count / self.n, 1.0)).astype(np.int64)
        expanded = self._replace(weights=self.observation_weights).take(np.repeat(np.arange(self.X.n), counts))
        max_weight = float(expanded.weights.max())
        weights = expanded.weights / max_weight
        return expanded._replace(
            weights=EMPTY if weights.min() > 1 - EQUAL_WEIGHT_TOLERANCE else weights,
            weight_scale=self.weight_scale * max_weight,
            frequencies=np.ones(len(weights)),
        )

    def drop_events(self) -> Dataset:
        """Return the same data with an uncensored response."""
        return self._replace(y=tuple(response._replace(events=None) for response in self.y))

    def split_times(self) -> tuple[Dataset, Dataset]:
        """Return the times and weights of all rows, and of the events, as uncensored datasets without columns of X."""
        events = self.y[0].events
        assert events is not None
        y, rows = self.y[0]._replace(events=None), np.flatnonzero(events)
        event_y = y._replace(values=y.values.take(rows))
        event_weights = self.weights.take(rows) if len(self.weights) else EMPTY
        return (
            Dataset(Table([np.empty((self.X.n, 0))]), (y,), self.weights, self.weight_scale),
            Dataset(Table([np.empty((len(rows), 0))]), (event_y,), event_weights, self.weight_scale),
        )

    def drop_zero_weight_rows(self) -> Dataset:
        """Return a copy of the rows with positive weight."""
        return self.take(self.weights > 0 if len(self.weights) else slice(None))


def normalize_weights(weights: DenseInput, n: int) -> tuple[FloatArray, float]:
    """Validate `n` weights, and return them divided by their maximum, and that maximum.

    The returned array is `EMPTY` if all weights are equal and positive.
    """
    values = validate_row_vector(to_array(weights, "weights"), n, "weights")
    values = np.asarray(to_numeric(values, "weights"), np.float64)
    min_weight = float(values.min()) if n else 1.0
    max_weight = float(values.max()) if n else 1.0
    if not (np.isfinite(min_weight) and np.isfinite(max_weight)):
        row = int(np.argmin(np.isfinite(values)))
        raise make_missing_value_error("weights", row, np.isinf(values[row]))
    if min_weight < 0:
        row = int(np.argmax(values < 0))
        raise ValueError(f"weights must not be negative, but row {row} has {values[row]}")
    if min_weight == max_weight > 0:
        return EMPTY, max_weight
    return values / (max_weight or 1.0), max_weight


def validate_frequencies(frequency_weights: DenseInput, n: int) -> FloatArray:
    """Validate `n` non-negative integer `frequency_weights`, and return them as float64."""
    name = "frequency_weights"
    values = np.array(to_numeric(validate_row_vector(to_array(frequency_weights, name), n, name), name), np.float64)
    if not (is_finite := np.isfinite(values)).all():
        row = int(is_finite.argmin())
        raise make_missing_value_error(name, row, np.isinf(values[row]))
    if (is_invalid := (values < 0) | (values != np.floor(values))).any():
        row = int(is_invalid.argmax())
        advice = "; for fractional values, use weights" if values[row] > 0 else ""
        raise ValueError(f"{name} must be non-negative integers, but row {row} has {values[row]}{advice}")
    if (values / MAX_TOTAL_FREQUENCY).sum() > 1:
        raise ValueError(f"{name} must sum to at most 2**53, but its largest value is {values.max():.3g}")
    return values


def _combine_weights(row_arguments: RowArguments, n: int) -> tuple[FloatArray, float, FloatArray]:
    """Validate the weights among `row_arguments`, and return the `weights`, `weight_scale` and `frequencies`."""
    weights, weight_scale = normalize_weights(row_arguments["weights"], n) if "weights" in row_arguments else (EMPTY, 1)
    if "frequency_weights" not in row_arguments:
        return weights, float(weight_scale), EMPTY
    frequencies = validate_frequencies(row_arguments["frequency_weights"], n)
    weights, frequency_scale = normalize_weights(weights * frequencies if len(weights) else frequencies, n)
    return weights, weight_scale * frequency_scale, frequencies


def validate_labels(labels: DenseInput, n: int, name: str) -> Response:
    """Validate one label for each of `n` rows, and return them as a categorical `Response`."""
    response = read_response(validate_row_vector(to_array(labels, name), n, name), name, categorical=True)
    check_not_blank(response, name)
    return response


def check_indexes(**arguments: object) -> None:
    """Raise ValueError if the pandas objects among `arguments` have different indexes.

    Rows are paired by position, which would silently ignore a different order of index labels.
    """
    indexes = [
        (name, index)
        for name, argument in arguments.items()
        if (index := getattr(argument, "index", None)) is not None and hasattr(index, "get_loc")
    ]
    for name, index in indexes[1:]:
        reference_name, reference = indexes[0]
        if not index.equals(reference):
            row = next((row for row, (expected, actual) in enumerate(zip(reference, index)) if expected != actual), 0)
            expected_label, label = (labels[row : row + 1].tolist()[0] for labels in (reference, index))
            raise ValueError(
                f"the indexes of {reference_name} and {name} differ: row {row} is labeled {expected_label!r} and"
                f" {label!r}; align them, or pass arrays to pair rows by position"
            )


def _check_row_count(X: Table, y_row_count: int) -> None:
    """Raise ValueError unless `X` has `y_row_count` rows."""
    if y_row_count != X.n:
        raise ValueError(f"X has shape {(X.n, X.p)}, but y has {y_row_count} rows")


def _find_complete_rows(X: Table, y: DenseInput, row_arguments: RowArguments) -> tuple[IntArray, RowArguments]:
    """Return the indices of the rows with no missing value, and `row_arguments` restricted to those rows."""
    X.check_not_infinite()
    is_incomplete = find_missing_responses(y)
    _check_row_count(X, len(is_incomplete))
    is_incomplete |= X.nonfinite.rows
    columns = {
        name: validate_row_vector(to_array_with_missing(values, name), X.n, name)
        for name, values in row_arguments.items()
    }
    for name, column in columns.items():
        is_incomplete |= find_missing(column, name)
    # Validate before dropping rows, so that an error names the caller's row index.
    _combine_weights({name: np.where(is_incomplete, 0, columns[name]) for name in WEIGHT_NAMES if name in columns}, X.n)
    return np.flatnonzero(~is_incomplete), {name: column[~is_incomplete] for name, column in columns.items()}


def _select_row_arguments(row_arguments: RowArguments, is_kept: NDArray[np.bool_]) -> RowArguments:
    """Return `row_arguments` restricted to the rows of `is_kept`, in which a missing value is an error."""
    selected = {}
    for name, values in row_arguments.items():
        column = validate_row_vector(to_array_with_missing(values, name), len(is_kept), name)
        if (is_missing := find_missing(column, name) & is_kept).any():
            raise make_missing_value_error(name, int(is_missing.argmax()))
        if name in WEIGHT_NAMES:  # Validate before dropping rows, so that an error names the caller's row index.
            _combine_weights({name: np.where(is_kept, column, 0)}, len(is_kept))
        selected[name] = column[is_kept]
    return selected


def check_complete_responses(data: Dataset | tuple[Response, ...]) -> None:
    """Raise ValueError if a response has an imputed value. `data` is a dataset or its responses."""
    responses, kept_indices = (data.y, data.kept_indices) if isinstance(data, Dataset) else (data, None)
    for index, response in enumerate(responses):
        if response.is_missing is not None and response.is_missing.any():
            row = int(response.is_missing.argmax())
            row = row if kept_indices is None else int(kept_indices[row])
            raise ValueError(
                f"{format_nonfinite_message(f'column {index} of y', row)}; use method='auto', which accepts partly"
                " missing responses, or missing='drop', which excludes such rows"
            )


def _describe_most_incomplete_column(X: Table) -> str:
    """Return a message fragment that names the column of `X` with the most missing values, or "" if it has none."""
    missing_counts = np.concatenate([np.isnan(chunk).sum(axis=0) for chunk in X.iterate_column_chunks()])
    column = X.schema.format_column(X.schema.source_columns[missing_counts.argmax()])
    return f" ({missing_counts.max()} of them in column {column})" if missing_counts.any() else ""


def read_dataset(
    X: PredictorInput | Table,
    y: DenseInput,
    row_arguments: RowArguments,
    *,
    missing: str,
    schema: ColumnSchema | None,
    threads: int | None,
    categorical: bool = False,
) -> Dataset:
    """Validate `X`, `y` and `row_arguments` under the `missing` policy, and return them with X not yet encoded.

    If `schema` is given, X must have the input columns of that schema. If `categorical` is true, y is read as if it had
    a categorical dtype.
    """
    if missing != "raise":
        check_choice(missing, "missing", get_args(MissingPolicy))
    table = read_table(X, schema, allow_masked=missing != "raise")
    input_row_count = table.n
    kept_indices = None
    kept_arguments = row_arguments
    if missing == "drop":
        kept_indices, kept_arguments = _find_complete_rows(table, y, row_arguments)
        if len(kept_indices) != input_row_count:
            table = table.select_rows(kept_indices)
    if missing == "impute":
        table.check_not_infinite()
        responses, is_kept = impute_responses(y)
        if is_kept is not None:
            _check_row_count(table, len(is_kept))
            kept_indices, kept_arguments = np.flatnonzero(is_kept), _select_row_arguments(row_arguments, is_kept)
            table = table.select_rows(kept_indices)
    else:
        responses = validate_responses(y, kept_indices, categorical)
    _check_row_count(table, len(responses[0].values))
    if "events" in kept_arguments:
        responses = attach_events(responses, kept_arguments["events"])
    weights, weight_scale, frequencies = _combine_weights(kept_arguments, table.n)
    if type(X) is not np.ndarray or row_arguments:
        check_indexes(X=X, y=y, **row_arguments)
    labels = {
        name: validate_labels(values, table.n, name) for name, values in kept_arguments.items() if name in LABEL_NAMES
    }
    return Dataset(
        table,
        responses,
        weights,
        weight_scale,
        threads,
        labels.get("clusters"),
        labels.get("given"),
        dropped_count=input_row_count - table.n,
        kept_indices=kept_indices,
        drops_incomplete_rows=missing == "drop",
        frequencies=frequencies,
    )


def read_batch(
    X: PredictorInput | Table,
    y: DenseInput,
    weights: DenseInput | None = None,
    frequency_weights: DenseInput | None = None,
    events: DenseInput | None = None,
    *,
    missing: str,
    schema: ColumnSchema | None,
    threads: int | None,
) -> Dataset:
    """Validate one batch of a stream without encoding X. The batch may have no rows, no events or only zero weights."""
    optional_arguments = {"weights": weights, "frequency_weights": frequency_weights, "events": events}
    row_arguments = {name: values for name, values in optional_arguments.items() if values is not None}
    data = read_dataset(X, y, row_arguments, missing=missing, schema=schema, threads=threads)
    if data.weight_scale > MAX_WEIGHT_SCALE:
        raise ValueError(f"weights as large as {data.weight_scale:.3g} cannot be summed across batches; rescale them")
    return data


def _are_plain_float_arrays(X: object, y: object) -> bool:
    """Return whether `X` and `y` are non-empty float ndarrays of shapes (n, p) and (n,)."""
    if type(X) is not np.ndarray or type(y) is not np.ndarray:
        return False
    return X.ndim == 2 and X.size > 0 and y.shape == X.shape[:1] and X.dtype.kind == y.dtype.kind == "f"


def validate_dataset(
    X: PredictorInput | Table,
    y: DenseInput,
    weights: DenseInput | None = None,
    *,
    events: DenseInput | None = None,
    frequency_weights: DenseInput | None = None,
    threads: int | None = None,
    schema: ColumnSchema | None = None,
    missing: str = "raise",
    clusters: DenseInput | None = None,
    given: DenseInput | None = None,
    categorical: bool = False,
    splines: bool = False,
) -> Dataset:
    """Validate a complete data set, and return it with X encoded.

    X is encoded by `schema` if one is given, and otherwise by its own levels and medians. Its values are
    checked for finiteness later, by the pass that reads them. `categorical` is as in `read_dataset`. If `splines` is
    true, the encoding gives each dense numeric column a spline basis. The response has `events` only if a row of
    positive weight is censored.
    """
    check_boolean(splines, "splines")
    if given is not None and events is not None:
        raise ValueError("given cannot be combined with events; pass the factor as a column of X")
    optional_arguments = {
        "weights": weights,
        "frequency_weights": frequency_weights,
        "events": events,
        "clusters": clusters,
        "given": given,
    }
    row_arguments = {name: values for name, values in optional_arguments.items() if values is not None}
    if _are_plain_float_arrays(X, y) and not (row_arguments or schema or categorical or splines) and missing == "raise":
        # Fast path: the general checks would be a measurable part of a small fit.
        return Dataset(Table([np.asarray(X)]), (read_response(np.asarray(y)),), EMPTY, 1.0, threads)
    data = read_dataset(X, y, row_arguments, missing=missing, schema=schema, threads=threads, categorical=categorical)
    table = data.X
    if missing == "impute" and (table.n or data.dropped_count):
        for index, response in enumerate(data.y):
            if len(response.get_observed().values) == 0:
                raise ValueError(f"{get_response_name(y, index)} has no observed value; remove that column")
    if table.n == 0 and data.dropped_count:
        detail = _describe_most_incomplete_column(read_table(X, schema, allow_masked=True))
        raise ValueError(
            f"missing='drop' removed all {data.dropped_count} rows because each has a missing value{detail};"
            " remove the incomplete columns or pass missing='impute'"
        )
    if table.n == 0:
        raise ValueError(f"X has no rows: its shape is {(0, table.p)}")
    if data.weight_scale == 0 and data.has_frequencies:
        rows = " in the rows with positive weights" if data.frequencies.any() else ""
        raise ValueError(
            f"frequency_weights are all zero{rows}; they must be non-negative integers with at least one positive"
        )
    if data.weight_scale == 0:
        raise ValueError("weights are all zero; they must be non-negative with at least one positive")
    if len(data.weights) and data.weights.sum() < 1 + 1e-9 and data.n > 1 and data.effective_n < 1.5:
        row = data.weights.argmax()
        raise ValueError(f"weights is degenerate: all rows except row {row} sum to less than 1e-9 * weights[{row}]")
    if events is not None:
        check_has_events(data.event_count, data.n)
        data = data.drop_events() if data.event_count == data.n else data
    if data.weight_scale != 1:
        data = data._replace(weight_scale=min(max(data.weight_scale, 1 / MAX_WEIGHT_SCALE), MAX_WEIGHT_SCALE))
    if schema:
        return data._replace(X=encode_table(table, schema.encoding))
    if table.encoding is None and (missing == "impute" or splines or table.has_categorical):
        statistics = data._replace(weight_scale=1.0).compute_encoding_statistics(missing == "impute", splines)
        return data._replace(X=encode_table(table, statistics.to_encoding()))
    return data
