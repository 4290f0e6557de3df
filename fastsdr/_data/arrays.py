"""Convert user containers to NumPy arrays, and detect missing values in them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from .input_types import ArrowColumn, DenseInput, FrameColumn

MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude.
_POLARS_TEXT_DTYPE_NAMES = ("String", "Categorical", "Enum")

MISSING_VALUE_ADVICE = (
    "a fit with missing='drop' excludes such rows and transforms them to NaN, and a fit with missing='impute' imputes"
    " X, also in transform"
)
INFINITY_ADVICE = "it is infinite, so the option `missing` does not apply: replace it, by NaN if it is a missing value"


def format_nonfinite_message(name: str, row: int, column: str | None = None) -> str:
    """Return the message that argument `name` has a non-finite value at `row` and, if given, `column`."""
    return f"{name} has a missing or infinite value at row {row}" + (f", column {column}" if column else "")


def make_missing_value_error(name: str, row: int, is_infinite: bool = False) -> ValueError:
    """Return the error for a missing or infinite value at `row` of `name`, an argument other than X."""
    advice = INFINITY_ADVICE if is_infinite else "missing='drop' excludes such rows, while 'impute' imputes X only"
    return ValueError(f"{format_nonfinite_message(name, row)}; {advice}")


def make_non_numeric_error(name: str, dtype: object, examples: Sequence[object]) -> TypeError:
    """Return the error that `name` has the non-numeric `dtype`, quoting the first of `examples` if there is one."""
    example_text = f", such as {str(examples[0])[:60]}" if examples else ""
    return TypeError(
        f"{name} must hold real numbers, but holds {dtype}{example_text}; convert it to numbers, or drop it."
        " Text and categorical columns of a frame are read as factors"
    )


def check_not_lazy(values: object) -> None:
    """Raise TypeError if `values` is a Dask collection or a lazy frame, which conversion would fully materialize."""
    # Every xarray.DataArray has the Dask interface, but its `chunks` is None unless it wraps a Dask array.
    if hasattr(type(values), "__dask_graph__") and not (
        hasattr(type(values), "dims") and not getattr(values, "chunks", None)
    ):
        raise TypeError("X is a Dask collection: use fastsdr.dask.fit and fastsdr.dask.transform, or compute it first")
    if hasattr(type(values), "collect"):
        raise TypeError(f"a {type(values).__name__} is lazy: collect it first, or use fit_batches")


def is_wide_integer(dtype: object) -> bool:
    """Return whether `dtype` is a Polars 128-bit integer type, which cannot be exported to NumPy."""
    return type(dtype).__name__ in ("Int128", "UInt128")


def is_dictionary(values: object) -> bool:
    """Return whether `values` is an Arrow dictionary (categorical) array."""
    return hasattr(getattr(values, "type", None), "index_type")


def has_integer_dtype(values: object) -> bool:
    """Return whether the column `values` has an integer dtype or integer categories.

    NumPy receives such a column as floats if it has a missing value.
    """
    dtype = getattr(values, "dtype", getattr(values, "type", None))
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    dtype = getattr(getattr(dtype, "categories", None), "dtype", getattr(dtype, "value_type", dtype))
    return re.match(r"u?int\d", str(dtype).lower()) is not None


def decode_dictionary(dictionary: ArrowColumn) -> ArrowColumn:
    """Cast the Arrow `dictionary` array to its value type. A direct NumPy conversion turns each null into a level."""
    value_type = dictionary.type.value_type
    if value_type == pa.string_view():  # Arrow cannot take from an array of this type.
        value_type = pa.large_string()
        dictionary = dictionary.cast(pa.dictionary(dictionary.type.index_type, value_type))
    return dictionary.cast(value_type)


def get_storage(column: ArrowColumn) -> ArrowColumn:
    """Return the fixed-size lists that store `column` if it is an Arrow tensor column, and otherwise `column`."""
    is_tensor = getattr(column.type, "extension_name", None) == "arrow.fixed_shape_tensor"
    return column.cast(column.type.storage_type) if is_tensor else column


def convert_arrow_lists(width: int, name: str, column: ArrowColumn) -> NDArray[Any]:
    """Convert an Arrow `column` of numeric lists to an array of shape (n, `width`), with NaN for nulls."""
    if pc.any(pc.not_equal(pc.list_value_length(column), width)).as_py():
        raise ValueError(f"the lists in {name} must all have {width} numbers")
    values = pc.list_flatten(column).to_numpy(zero_copy_only=False).reshape(-1, width)
    if values.dtype.kind not in "fiub" or column.null_count:
        result = np.full((len(column), width), np.nan)
        result[column.is_valid().to_numpy(zero_copy_only=False)] = values
        return result
    return values


def _is_arrow_matrix(values: object) -> bool:
    """Return whether `values` is an Arrow column of fixed-size lists or tensors of integers or floats."""
    dtype: Any = getattr(values, "type", None)
    if not hasattr(getattr(dtype, "storage_type", dtype), "list_size"):
        return False
    return bool(pa.types.is_integer(dtype.value_type) or pa.types.is_floating(dtype.value_type))


def _contains_text(values: DenseInput) -> bool:
    """Return whether `values` is a list or tuple that holds text, directly or in rows that are lists or tuples."""
    if not isinstance(values, list | tuple):
        return False
    classes = set(map(type, values))
    if all(issubclass(cls, list | tuple) for cls in classes):
        classes = set(map(type, chain.from_iterable(values)))
    return any(issubclass(cls, str | bytes) for cls in classes)


def _to_object_array(column: FrameColumn) -> NDArray[np.object_]:
    """Convert `column` to an array of Python objects, which keeps large integers exact."""
    return np.array(column.to_pylist() if hasattr(column, "to_pylist") else list(column), object)


def stack_masked_rows(values: DenseInput) -> DenseInput:
    """Stack a list or tuple of masked rows, whose masks `np.asarray` would drop. Return other `values` unchanged."""
    if isinstance(values, list | tuple) and any(issubclass(cls, np.ma.MaskedArray) for cls in set(map(type, values))):
        with suppress(ValueError):  # `to_array` reports rows of different lengths.
            return np.ma.stack(values)
    return values


def to_array(values: DenseInput, name: str) -> NDArray[Any]:
    """Convert `values` to an array, raising an error for the sparse and masked input that `np.asarray` misreads."""
    if type(values) is np.ndarray:
        return values
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} is sparse, which only X may be; convert it with {name}.toarray()")
    if is_dictionary(values):
        values = decode_dictionary(values)
    elif is_wide_integer(getattr(values, "dtype", None)):
        return _to_object_array(values)
    elif _is_arrow_matrix(values):
        lists = get_storage(values)
        return convert_arrow_lists(lists.type.list_size, name, lists)
    elif type(getattr(values, "dtype", None)).__name__ in _POLARS_TEXT_DTYPE_NAMES:
        return np.asarray(values, object)  # By default, Polars pads all text to the longest value.
    values = stack_masked_rows(values)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        row, *column = np.argwhere(np.ma.getmaskarray(values))[0]
        message = format_nonfinite_message(name, row, str(column[0]) if column else None)
        raise ValueError(f"{message} (it is masked); {MISSING_VALUE_ADVICE}")
    try:
        # NumPy would pad all text to the longest value, and convert numbers and NaN beside it to text.
        array = np.asarray(values, object if _contains_text(values) else None)
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length") from error
    if array.dtype.kind == "f" and has_integer_dtype(values) and (abs(array) >= MAX_EXACT_INTEGER).any():
        return _to_object_array(values)
    # Rows that are arrays of text escape `_contains_text`.
    return np.asarray(values, object) if array.dtype.kind in "US" and isinstance(values, list | tuple) else array


def validate_row_vector(values: NDArray[Any], n: int, name: str) -> NDArray[Any]:
    """Return `values` as a 1-D array, or raise ValueError unless its shape is (`n`,) or (`n`, 1)."""
    if values.shape not in ((n,), (n, 1)):
        raise ValueError(f"{name} must have one value for each of the {n} rows, but has shape {values.shape}")
    return values.reshape(-1)


def is_missing(value: object) -> bool:
    """Return whether the scalar `value` is None, NaN, NaT or `pandas.NA`."""
    is_equal: object = value == value  # False for NaN and NaT; pandas.NA returns itself.
    return value is None or is_equal is np.False_ or is_equal is False or (is_equal is value and not is_number(value))


def is_blank(value: object) -> bool:
    """Return whether `value` is text that is empty or only whitespace."""
    return isinstance(value, str | bytes) and not value.strip()


def is_number(value: object) -> bool:
    """Return whether `value` is a real number, a decimal or a boolean."""
    return isinstance(value, Real | Decimal | np.bool_)


def to_numeric(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Convert the 1-D array `values` to a real dtype, with NaN for missing values, or raise TypeError."""
    if values.dtype.kind in "fiub":
        return values
    if values.dtype != object:
        raise make_non_numeric_error(name, values.dtype, list(values[:1]))
    if all(issubclass(cls, Real | Decimal | np.bool_) for cls in set(map(type, values))):
        return values.astype(np.float64)
    for row, value in enumerate(values):
        if not (is_number(value) or is_missing(value)):
            raise make_non_numeric_error(name, f"{type(value).__name__} at row {row}", [repr(value)])
    return np.array([value if is_number(value) else np.nan for value in values], np.float64)


def to_array_with_missing(values: DenseInput, name: str) -> NDArray[Any]:
    """Convert `values` as `to_array` does, but replace masked values by NaN or None."""
    values = stack_masked_rows(values)
    # `is_masked` alone is also true for a nullable pandas array, which has a `_mask` attribute.
    if not (isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)):
        return to_array(values, name)
    masked = np.ma.asanyarray(values)
    if masked.dtype.kind == "f":
        return np.ma.filled(masked, np.nan)
    if masked.dtype.kind in "mM":
        return np.where(masked.mask, np.array("NaT", masked.dtype), masked.data)
    return np.where(masked.mask, np.array(None), masked.data.astype(object))


def find_missing(values: NDArray[Any], name: str) -> NDArray[np.bool_]:
    """Return a mask of the missing or blank elements of the 1-D array `values`. An infinite float is an error."""
    if values.dtype.kind == "f" and np.isinf(values).any():
        raise make_missing_value_error(name, int(np.isinf(values).argmax()), is_infinite=True)
    if values.dtype.kind in "fmM":
        return np.isnan(values)
    if values.dtype.kind in "OT":
        return np.fromiter((is_blank(value) or is_missing(value) for value in values.tolist()), bool, len(values))
    if values.dtype.kind in "US":
        return np.strings.str_len(np.strings.strip(values)) == 0
    return np.zeros(len(values), bool)
