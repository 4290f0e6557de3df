"""Validate one batch of a stream, apply a map function to it, and merge the results of several batches."""

from collections.abc import Callable, Sequence
from math import isclose
from typing import Any, NamedTuple

from .._data import (
    ColumnSchema,
    Dataset,
    MissingPolicy,
    Response,
    encode_table,
    read_batch,
    split_survival_records,
)
from .._data.encoding_statistics import EncodingStatistics
from .._data.events import has_records
from .._data.frames import get_named_columns
from .._moments.map_reduce import merge_results
from .._moments.slice_statistics import SliceStatistics
from .._parallel import enter_public_call
from .checksum import Checksum
from .duplicate_sketch import DuplicateScreen

type Batch = Sequence[Any]  # X and y, then optionally weights, frequency_weights and events


def is_censored_batch(batch: object) -> bool:
    """Return whether `batch` has events, as its fifth item or in the records of y."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return False
    return has_records(batch[1]) or (len(batch) == 5 and batch[4] is not None)


class BatchResult(NamedTuple):
    """The result of one pass over some batches, and metadata about those batches.

    `value` is the merged result of the map function, or None if no row has a positive weight. It is an
    `EncodingStatistics` instead if X cannot be encoded until the levels, medians or knots of all batches are known.
    """

    row_count: int = 0
    value: Any = None
    weight_scale: float = 0.0
    schema: ColumnSchema | None = None
    is_categorical: tuple[bool, ...] = ()  # one flag per response
    response_names: tuple[str, ...] = ()  # the column names of y, if it is a DataFrame
    class_order: tuple[str, ...] | None = None
    checksum: Checksum | None = None
    total_weight: float = 0.0
    duplicate_screen: DuplicateScreen | None = None
    dropped_count: int = 0
    has_frequencies: bool = False

    def _get_encoding_statistics(self) -> EncodingStatistics:
        """Return `value` if it is an `EncodingStatistics`; otherwise statistics with only the schema and row count."""
        assert self.schema
        return (
            self.value
            if isinstance(self.value, EncodingStatistics)
            else EncodingStatistics(self.schema, self.row_count, {})
        )

    def has_same_values(self, other: BatchResult) -> bool:
        """Return whether `self` and `other` were computed from the same rows, up to their order and rounding."""
        if self.checksum is None or other.checksum is None:
            return False
        return self.checksum.is_close(other.checksum) and isclose(self.total_weight, other.total_weight)

    def merge(self, other: BatchResult) -> BatchResult:
        """Return the combined result of `self` and `other`; raise ValueError if their columns or responses differ."""
        row_count = self.row_count + other.row_count
        dropped_count = self.dropped_count + other.dropped_count
        if self.value is None or other.value is None:
            return (other if self.value is None else self)._replace(row_count=row_count, dropped_count=dropped_count)
        if self.is_categorical and other.is_categorical and self.is_categorical != other.is_categorical:
            raise ValueError("the batches disagree on the number of responses in y, or on which are categorical")
        names, other_names = self.response_names, other.response_names
        if len(names) > 1 and other_names and names != other_names:
            raise ValueError(f"the columns of y must have the same names and order, but are {names} and {other_names}")
        schema, other_schema = self.schema, other.schema
        assert schema and other_schema
        if schema.p != other_schema.p or (schema.names and other_schema.names and schema.names != other_schema.names):
            raise ValueError(
                f"the batches' columns differ: {schema.names or schema.p} and {other_schema.names or other_schema.p}"
            )
        if isinstance(self.value, EncodingStatistics) or isinstance(other.value, EncodingStatistics):
            value = self._get_encoding_statistics().merge(other._get_encoding_statistics())
        else:
            value = merge_results(self.value, other.value)
        return BatchResult(
            row_count=row_count,
            value=value,
            weight_scale=max(self.weight_scale, other.weight_scale),
            schema=schema.merge(other_schema),
            is_categorical=self.is_categorical,
            response_names=names or other_names,
            class_order=self.class_order or other.class_order,
            checksum=self.checksum and other.checksum and self.checksum.merge(other.checksum),
            total_weight=self.total_weight + other.total_weight,
            duplicate_screen=self.duplicate_screen
            and other.duplicate_screen
            and self.duplicate_screen.merge(other.duplicate_screen),
            dropped_count=dropped_count,
            has_frequencies=self.has_frequencies or other.has_frequencies,
        )


class BatchReader(NamedTuple):
    """Validates one batch and applies `map_function` to it. `weight_scale` is None in the first pass."""

    map_function: Callable[[Dataset], object]
    weight_scale: float | None
    threads: int | None
    screen_duplicates: Callable[[Dataset], DuplicateScreen] | None
    missing: MissingPolicy
    splines: bool
    has_events: bool  # whether each batch must have events
    keeps_events: bool  # whether `map_function` receives them
    is_last_if_sliced: bool  # whether no pass follows, to compare a checksum with, if this one gives slice statistics

    def _process_batch(self, data: Dataset, expected_schema: ColumnSchema | None) -> BatchResult:
        """Encode `data` and apply `map_function`; or return its encoding statistics if the encoding is unknown."""
        if data.n == 0:
            if self.missing == "raise":
                data.X.check_finite()
            return BatchResult(data.X.n, dropped_count=data.dropped_count)
        encoding = expected_schema.encoding if expected_schema else None
        impute = self.missing == "impute"
        if self.weight_scale is None and encoding is None and (impute or self.splines or data.X.has_categorical):
            return BatchResult(data.X.n, data.compute_encoding_statistics(impute, self.splines), schema=data.X.schema)
        data = data._replace(X=encode_table(data.X, encoding))
        checked_responses = (*data.y, *map(Response, data.y[0].key_columns[1:]))
        data = data if self.keeps_events or not self.has_events else data.drop_events()
        value = self.map_function(data.rescale_weights(self.weight_scale or data.weight_scale))
        is_only_pass = self.is_last_if_sliced and isinstance(value, SliceStatistics)
        return BatchResult(
            row_count=data.X.n,
            value=value,
            weight_scale=data.weight_scale,
            schema=data.X.schema,
            is_categorical=tuple(y.is_categorical for y in data.y),
            class_order=data.y[0].class_order,
            checksum=None if is_only_pass else Checksum.from_dataset(data._replace(y=checked_responses)),
            total_weight=data.weight_scale * (float(data.weights.sum()) if len(data.weights) else data.X.n),
            duplicate_screen=self.screen_duplicates(data) if self.screen_duplicates else None,
            dropped_count=data.dropped_count,
            has_frequencies=data.has_frequencies,
        )

    def __call__(
        self,
        batch: object,
        batch_label: str,
        expected_schema: ColumnSchema | None,
        accumulated: BatchResult | None = None,
    ) -> BatchResult:
        """Validate and process `batch`, and merge it into `accumulated`. Errors are prefixed with `batch_label`."""
        try:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3, 4, 5):
                raise TypeError(
                    "a batch must be (X, y) or (X, y, weights) or (X, y, weights, frequency_weights),"
                    f" or (X, y, weights, frequency_weights, events), not {type(batch).__name__}"
                )
            if is_censored_batch(batch) != self.has_events:
                raise ValueError("either every batch or none must have events, but this batch differs from the first")
            X, y, weights, frequency_weights, events = (*batch, None, None, None)[:5]
            y, events = split_survival_records(y, events)
            data = read_batch(
                X,
                y,
                weights,
                frequency_weights,
                events,
                missing=self.missing,
                schema=expected_schema,
                threads=self.threads,
            )
            with enter_public_call(data.X.n, data.X.p):
                result = self._process_batch(data, expected_schema)
            result = result._replace(response_names=tuple(str(name) for name, _ in get_named_columns(batch[1])))
            return accumulated.merge(result) if accumulated else result
        except (ValueError, TypeError) as error:
            raise (ValueError if isinstance(error, ValueError) else TypeError)(f"{batch_label}: {error}") from error
