"""Validate y, and represent each response as float64 values that preserve its order."""

import zlib
from collections.abc import Callable
from datetime import timedelta
from enum import Enum
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._kernels.rows import is_all_finite
from .._kernels.text import factorize_labels
from .._typing import FloatArray
from .arrays import (
    MAX_EXACT_INTEGER,
    find_missing,
    has_integer_dtype,
    is_dictionary,
    is_missing,
    is_number,
    make_missing_value_error,
    to_array,
    to_array_with_missing,
)
from .column_blocks import format_label
from .frames import get_named_columns
from .input_types import DenseInput, FrameColumn, IndexArray, RowIndexer
from .labels import compute_label_key
from .text_checks import check_class_labels, is_numeric_text
from .times import to_numpy_time

MAX_LABEL_LENGTH = 1000  # Maximum number of characters in a label, since arrays of labels have a fixed width.


class Response(NamedTuple):
    """Hold one response as float64 `values`.

    Values that float64 cannot represent (labels, dates, large integers) are stored as indices into sorted `levels`.
    """

    values: FloatArray
    levels: NDArray[Any] | None = None
    is_categorical: bool = False
    integer_dtype: np.dtype[Any] | None = None  # the input dtype, if `values` was converted from integers
    class_order: tuple[str, ...] | None = None  # the classes of an ordered categorical, as text
    is_missing: NDArray[np.bool_] | None = None  # for one of several responses: the rows whose `values` are imputed
    events: NDArray[np.bool_] | None = None  # for right-censored times: the rows whose time was observed

    @property
    def key_columns(self) -> tuple[FloatArray, ...]:
        """The columns that identify a row's response when rows are sorted or compared: `values`, and any `events`."""
        return (self.values,) if self.events is None else (self.values, self.events.astype(np.float64))

    def take(self, rows: RowIndexer) -> Response:
        """Return a copy of `rows`, with the same levels."""
        is_missing = None if self.is_missing is None else np.array(self.is_missing[rows])
        events = None if self.events is None else np.array(self.events[rows])
        return self._replace(values=np.array(self.values[rows]), is_missing=is_missing, events=events)

    def get_observed(self) -> Response:
        """Return the rows that are not missing."""
        if self.is_missing is None:
            return self
        return self._replace(values=self.values[~self.is_missing], is_missing=None)

    def insert_missing(self, is_missing: NDArray[np.bool_]) -> Response:
        """Return a response that has these values where `is_missing` is false, and an imputed value elsewhere.

        The imputed value is the most frequent class or the lower median, or 0 if there are no values.
        """
        if not is_missing.any():
            return self
        values = np.zeros(len(is_missing))
        if len(self.values) and self.is_categorical:
            classes, counts = np.unique(self.values, return_counts=True)
            values[:] = classes[counts.argmax()]
        elif len(self.values):
            values[:] = np.quantile(self.values, 0.5, method="lower")
        values[~is_missing] = self.values
        return self._replace(values=values, is_missing=is_missing)

    def to_original(self) -> NDArray[Any]:
        """Return the values as the labels, dates, integers or floats that they were read from."""
        if self.levels is not None:
            return self.levels[self.values.astype(np.intp)]
        return self.values if self.integer_dtype is None else self.values.astype(self.integer_dtype)

    def to_numeric(self, origin: NDArray[Any] | None = None) -> FloatArray:
        """Return the values as floats on their original scale, with times in seconds.

        `origin` holds one value, which is subtracted exactly before the conversion to float64.
        """
        if self.levels is None:
            return self.values if origin is None else self.values - float(origin[0])
        if self.levels.dtype.kind in "mM":
            elapsed = self.levels - (np.zeros(1, self.levels.dtype) if origin is None else origin)
            # NumPy casts years and months to seconds by their average length.
            has_calendar_unit = np.datetime_data(elapsed.dtype)[0] in "YM"
            levels = (elapsed.astype("m8[s]") if has_calendar_unit else elapsed) / np.timedelta64(1, "s")
        else:
            levels = self.levels if origin is None else self.levels.astype(object) - origin.item()
        return levels.astype(np.float64)[self.values.astype(np.intp)]

    def to_batch_invariant(self) -> FloatArray:
        """Return floats that identify the same original value in every batch, which level indices do not."""
        if self.is_missing is not None:  # The imputed value depends on the batch.
            values = np.zeros(len(self.values))
            values[~self.is_missing] = self.get_observed().to_batch_invariant()
            return values
        if self.levels is not None and self.levels.dtype == bool:
            return self.values
        if self.is_categorical and self.levels is not None:
            keys = self.levels.tolist()
            keys = map(compute_label_key, keys) if self.levels.dtype.kind in "US" else keys
            hashes = np.array([zlib.crc32(repr(key).encode()) for key in keys])
            return self._replace(levels=hashes).to_numeric()
        return self.to_numeric()

    def match_classes(self, classes: NDArray[Any] | None) -> Response:
        """Return this response with each text level spelled as in `classes`, which may come from other batches."""
        if classes is None or self.levels is None or not classes.dtype.kind == self.levels.dtype.kind in ("U", "S"):
            return self
        levels = self.levels.tolist()
        if set(classes.tolist()).issuperset(levels):
            return self
        class_by_key = {compute_label_key(label): label for label in classes.tolist()}
        return self._rename_levels([class_by_key.get(compute_label_key(level), level) for level in levels])

    def merge_spellings(self) -> Response:
        """Return this text response with the spellings of each label merged into the shortest one that occurs."""
        assert self.levels is not None
        levels = self.levels.tolist()
        keys = list(map(compute_label_key, levels))
        if len(set(keys)) == len(keys):
            return self
        level_by_key: dict[str | bytes, str | bytes] = {}
        for key, level in sorted(zip(keys, levels), key=lambda pair: len(pair[1])):
            level_by_key.setdefault(key, level)
        return self._rename_levels([level_by_key[key] for key in keys])

    def _rename_levels(self, names: list[Any]) -> Response:
        """Return a copy in which level i is `names[i]`, with the levels sorted and equal ones merged."""
        levels, codes = np.unique(names, return_inverse=True)
        return self._replace(values=codes.astype(np.float64)[self.values.astype(np.intp)], levels=levels)

    def convert_cut_points(self, cut_points: NDArray[Any]) -> FloatArray:
        """Convert `cut_points` from the original scale of y to the scale of `values`."""
        if self.levels is None and cut_points.dtype.kind in "fiub":
            return np.ascontiguousarray(cut_points, np.float64)
        dtype_kinds = {self.levels.dtype.kind if self.levels is not None else "f", cut_points.dtype.kind}
        is_comparable = len(dtype_kinds) == 1 or dtype_kinds <= set("fiub") or dtype_kinds <= set("UOT")
        if self.levels is None or not is_comparable:
            raise TypeError(
                f"y ({self.to_original().dtype}) cannot be compared with slices of dtype {cut_points.dtype}"
            )
        if len(dtype_kinds) > 1 and dtype_kinds <= set("fiu"):  # NumPy would compare these as floats.
            return np.searchsorted(self.levels.astype(object), cut_points.astype(object), "right") - 0.5
        return np.searchsorted(self.levels, cut_points, "right") - 0.5


def _read_object_response(y: NDArray[Any], name: str, categorical: bool, rows: IndexArray | None = None) -> Response:
    """Convert `y`, an object or string array of numbers, enum members, durations, dates or text, to a `Response`."""
    items = y.tolist()
    try:
        distinct = set(items)
    except TypeError as error:
        raise TypeError(f"{name} must hold numbers, dates or class labels ({error})") from None
    if any(map(is_missing, distinct)):
        raise make_missing_value_error(name, next(row for row, value in enumerate(items) if is_missing(value)))
    if any(isinstance(value, Enum) for value in distinct):
        enum_values = (value.value if isinstance(value, Enum) else value for value in items)
        return _read_object_response(np.fromiter(enum_values, object, len(items)), name, categorical=True)
    if all(map(is_number, distinct)):
        numbers = np.array(items)
        numbers = numbers.astype(np.float64) if numbers.dtype == object else numbers
        may_be_rounded = numbers.dtype.kind == "f" and all(isinstance(value, Integral) for value in distinct)
        if not may_be_rounded or len(np.unique(numbers)) == len(distinct):
            return read_response(numbers, name, categorical)
        if not categorical:
            raise ValueError(f"{name} holds integers that 64 bits cannot distinguish; subtract an offset, or pass text")
    if all(isinstance(value, timedelta) for value in distinct):
        return read_response(np.array(list(map(to_numpy_time, items)), "m8"), name, categorical)
    if categorical and not all(isinstance(value, str | bytes) for value in distinct):  # such as intervals
        text_by_value = {value: format_label(value) for value in distinct}
        return _read_text_items([text_by_value[value] for value in items], set(text_by_value.values()), name)
    if all(hasattr(value, "toordinal") for value in distinct):
        return read_response(np.array(list(map(to_numpy_time, items)), "M8"), name, categorical)
    if all(isinstance(value, str) for value in distinct) or all(isinstance(value, bytes) for value in distinct):
        return _read_text_items(items, distinct, name)
    if all(is_number(value) or (isinstance(value, str) and is_numeric_text(value.strip())) for value in distinct):
        labels = list(map(format_label, items))  # such as 1 beside "1.0"
        return _read_text_items(labels, set(labels), name)
    type_names = sorted({type(value).__name__ for value in distinct})
    message = f"{name} must hold only numbers, only dates or only text, but holds {type_names}"
    if any(map(is_number, distinct)):
        index = next(index for index, value in enumerate(items) if not is_number(value))
        row = index if rows is None else rows[index]
        message += f"; the first value that is not a number is {items[index]!r:.60} at row {row}"
    raise TypeError(message)


def _read_text_items(items: list[Any], distinct: set[Any], name: str) -> Response:
    """Convert the strings or bytes `items`, whose `distinct` values are given, to a categorical `Response`."""
    if len(longest := max(distinct, key=len)) > MAX_LABEL_LENGTH:
        raise ValueError(
            f"{name} has a value of {len(longest):,} characters, {longest[:60]!r}..., so it looks like free text; a"
            f" label can have at most {MAX_LABEL_LENGTH:,} characters"
        )
    code_by_level = {level: float(index) for index, level in enumerate(sorted(distinct))}
    codes = np.fromiter(map(code_by_level.__getitem__, items), np.float64, len(items))
    return Response(codes, np.array(list(code_by_level)), is_categorical=True).merge_spellings()


def _read_text_response(y: NDArray[Any]) -> Response:
    """Convert `y`, an array of fixed-width strings or bytes, to a categorical `Response` with sorted levels."""
    codes, first_indices = factorize_labels(np.ascontiguousarray(y).view(np.uint8).reshape(len(y), -1))
    levels, ranks = np.unique(y[first_indices], return_inverse=True)
    return Response(ranks.astype(np.float64)[codes], levels, is_categorical=True).merge_spellings()


def read_response(
    y: NDArray[Any], name: str = "y", categorical: bool = False, rows: IndexArray | None = None
) -> Response:
    """Convert the 1-D array `y` to a `Response`, raising ValueError if a value is missing or infinite.

    Booleans and text are always categorical; numbers and dates are if `categorical` is true. If `y` is a selection of
    the caller's rows, `rows` holds their indices, for error messages.
    """
    dtype_kind = y.dtype.kind
    if dtype_kind == "b":
        return Response(y.astype(np.float64), np.array([False, True]), is_categorical=True)
    if (
        dtype_kind == "f"
        or len(y) == 0
        or (dtype_kind in "iu" and (y.itemsize < 8 or -MAX_EXACT_INTEGER <= y.min() <= y.max() <= MAX_EXACT_INTEGER))
    ):
        values = np.ascontiguousarray(y if len(y) else (), np.float64)
        values = values if values.flags.aligned else values.copy()
        if not is_all_finite(values):
            row = int(np.argmin(np.isfinite(values)))
            raise make_missing_value_error(name, row, np.isinf(values[row]))
        return Response(values, None, categorical, y.dtype.newbyteorder("=") if dtype_kind in "iu" else None)
    if dtype_kind in "iumM":
        if dtype_kind in "mM" and np.isnat(y).any():
            raise make_missing_value_error(name, int(np.argmax(np.isnat(y))))
        levels, codes = np.unique(y, return_inverse=True)
        return Response(codes.astype(np.float64), levels, categorical)
    if dtype_kind in "US":
        return _read_text_response(y)
    if dtype_kind in "OT":
        return _read_object_response(y, name, categorical, rows)
    raise TypeError(f"{name} must hold real numbers, dates or class labels, but its dtype is {y.dtype}")


def check_not_blank(labels: Response, name: str) -> None:
    """Raise ValueError if the categorical `labels` has a blank level, which counts as a missing value."""
    if labels.is_categorical and labels.levels is not None and (is_blank := find_missing(labels.levels, name)).any():
        row = int(is_blank[labels.values.astype(np.intp)].argmax())
        raise make_missing_value_error(f"{name}, in which blank text counts as missing,", row)


def _get_first_column(y: DenseInput) -> FrameColumn:
    """Return the first column of `y` if it is a frame, and otherwise `y` itself."""
    return columns[0][1] if (columns := get_named_columns(y)) else y


def is_categorical(y: DenseInput) -> bool:
    """Return whether `y`, or the first column of a frame `y`, has a categorical dtype of pandas, Polars or Arrow."""
    column = _get_first_column(y)
    dtype = getattr(column, "dtype", getattr(column, "type", ""))
    return str(dtype).lower().startswith(("categor", "enum", "dictionary"))


def _format_classes(category_arrays: list[DenseInput]) -> tuple[str, ...]:
    """Return the distinct labels in `category_arrays` as text, after the same conversion as the values of y."""
    labels = (label for categories in category_arrays for label in to_array(categories, "the categories of y"))
    return tuple(dict.fromkeys(format_label(label.value if isinstance(label, Enum) else label) for label in labels))


def get_class_order(y: DenseInput) -> tuple[str, ...] | None:
    """Return the classes of `y`, or of the first column of a frame `y`, if it is an ordered categorical, or None."""
    column = _get_first_column(y)
    dtype = getattr(column, "dtype", None)
    if getattr(dtype, "ordered", False) or type(dtype).__name__ == "Enum":
        return _format_classes([column.dtype.categories])
    if hasattr(dtype, "pyarrow_dtype"):
        column = getattr(column, "array", column).__arrow_array__()
    if is_dictionary(column) and column.type.ordered:
        return _format_classes([chunk.dictionary for chunk in getattr(column, "chunks", [column])])
    return None


class _ResponseColumn(NamedTuple):
    """Hold one column of y: the caller's object (None for a column of a 2-D array), its values, and its name."""

    original: DenseInput | None
    values: NDArray[Any]
    name: str


def _check_not_records(y: DenseInput) -> None:
    """Raise TypeError if `y` has a structured dtype, as survival (event, time) records do."""
    dtype = getattr(y, "dtype", getattr(y, "type", None))
    if getattr(dtype, "names", None) or type(dtype).__name__.startswith("Struct"):
        raise TypeError(
            "y holds records. For censored times, pass a NumPy array of survival (event, time) records, or the times"
            " as y with events=; both are accepted by 'auto' and 'sir', but not by fit_many, Moments or partial_fit."
            " For several responses, pass the columns of a frame"
        )


def _split_columns(y: DenseInput, convert: Callable[[DenseInput, str], NDArray[Any]]) -> list[_ResponseColumn]:
    """Split `y` into one 1-D array per response, using `convert(values, name)` for the conversion."""
    if named_columns := [(f"column {name!r} of y", column) for name, column in get_named_columns(y)]:
        return [part for name, column in named_columns for part in _split_array(column, name, convert)]
    return _split_array(y, "y", convert)


def _split_array(y: DenseInput, name: str, convert: Callable[[DenseInput, str], NDArray[Any]]) -> list[_ResponseColumn]:
    """Split `y`, an array or one column of a frame, into one 1-D array per response."""
    _check_not_records(y)
    array = convert(y, name)
    if array.ndim == 1 or (array.ndim == 2 and array.shape[1] == 1):
        return [_ResponseColumn(y, array.reshape(-1), name)]
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(f"{name} must have shape (n,) or (n, responses), but has shape {array.shape}")
    return [_ResponseColumn(None, column, f"column {j} of {name}") for j, column in enumerate(array.T)]


def find_missing_responses(y: DenseInput) -> NDArray[np.bool_]:
    """Return a mask of the rows in which any column of `y` is missing."""
    columns = _split_columns(y, to_array_with_missing)
    return np.logical_or.reduce([find_missing(column.values, column.name) for column in columns])


def _validate_column(column: _ResponseColumn, rows: IndexArray | None, categorical: bool = False) -> Response:
    """Validate one `column` of y, restricted to `rows` if that is given."""
    original, values, name = column
    values = values if rows is None else values[rows]
    if values.dtype.kind == "f" and has_integer_dtype(original) and not np.isnan(values).any():
        values = values.astype(np.int64)
    categorical = categorical or is_categorical(original)
    response = read_response(values, name, categorical, rows)
    check_not_blank(response, name)
    if response.levels is not None and response.levels.dtype.kind == "U" and not categorical:
        check_class_labels(response.levels.tolist(), response.values.astype(np.intp), rows, name)
    return response._replace(class_order=get_class_order(original))


def check_not_numeric_text(y: NDArray[Any]) -> None:
    """Raise an error if the observed values of the 1-D array `y` are numbers stored as text."""
    if y.dtype.kind in "OUT" and any(isinstance(value, str) for value in y.tolist()):
        _validate_column(_ResponseColumn(None, y, "y"), np.flatnonzero(~find_missing(y, "y")))


def unwrap_numeric_series(y: DenseInput) -> DenseInput:
    """Return the array of `y` if it is a pandas Series of a numeric NumPy dtype, and otherwise `y`."""
    values: Any = y
    is_series = type(y).__name__ == "Series" and type(y).__module__.partition(".")[0] == "pandas"
    if is_series and isinstance(dtype := values.dtype, np.dtype) and dtype.kind in "fiub":
        values = values.to_numpy()
    return values


def validate_responses(
    y: DenseInput, rows: IndexArray | None = None, categorical: bool = False
) -> tuple[Response, ...]:
    """Validate `y`, and return one `Response` per column, restricted to `rows` if that is given.

    If `categorical` is true, `y` is read as if it had a categorical dtype.
    """
    y = unwrap_numeric_series(y)
    if type(y) is np.ndarray and y.ndim == 1 and rows is None and y.dtype.kind in "fiub":
        return (read_response(y, "y", categorical),)
    columns = _split_columns(y, to_array if rows is None else to_array_with_missing)
    return tuple(_validate_column(column, rows, categorical) for column in columns)


def impute_responses(y: DenseInput) -> tuple[tuple[Response, ...], NDArray[np.bool_] | None]:
    """Validate `y` under missing="impute", which allows missing values if `y` has several columns.

    Return the responses, and a mask of the rows that they hold, which are those with an observed value. The mask is
    None if they hold all rows.
    """
    columns = _split_columns(y, to_array_with_missing)
    if len(columns) == 1:
        return validate_responses(y), None
    missing_masks = [find_missing(column.values, column.name) for column in columns]
    is_kept = ~np.logical_and.reduce(missing_masks)
    responses = tuple(
        _validate_column(column, np.flatnonzero(~mask)).insert_missing(mask[is_kept])
        for column, mask in zip(columns, missing_masks)
    )
    return responses, None if is_kept.all() else is_kept


def get_response_name(y: DenseInput, index: int) -> str:
    """Return the name of column `index` of `y`, for an error message."""
    return _split_columns(y, to_array_with_missing)[index].name
