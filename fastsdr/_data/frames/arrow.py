"""Read Arrow tables and record batches."""

from collections.abc import Hashable
from functools import partial
from typing import Any, override

from numpy.typing import NDArray
lazy import pyarrow as pa

from ..._typing import FloatArray
from ..arrays import convert_arrow_lists, decode_dictionary, get_storage, make_non_numeric_error
from ..column_blocks import MISSING_LEVEL, CategoricalColumn, ColumnBlock
from ..input_types import ArrowColumn, ArrowFrame, IndexArray
from ..times import TimeBlock
from .adapter import FrameAdapter, make_unknown_list_length_error


def _is_float_or_integer(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a floating-point or integer type."""
    return pa.types.is_floating(dtype) or pa.types.is_integer(dtype)


def _convert_numbers(column: ArrowColumn) -> FloatArray:
    """Convert a numeric `column` to a float64 array of shape (n, 1), with NaN for nulls."""
    return column.cast("float64", safe=False).to_numpy(zero_copy_only=False)[:, None]


def _convert_times(column: ArrowColumn) -> NDArray[Any]:
    """Convert a `column` of dates or durations to a datetime64 or timedelta64 array of shape (n, 1)."""
    return column.to_numpy(zero_copy_only=False)[:, None]


def _to_categorical(column: ArrowColumn, is_declared: bool) -> CategoricalColumn:
    """Convert `column`, a dictionary array if `is_declared` and otherwise a string array, to a categorical block."""
    encoded = column if is_declared else column.dictionary_encode()
    if isinstance(encoded, pa.ChunkedArray):
        if any(chunk.dictionary.null_count for chunk in encoded.chunks):  # Arrow cannot combine such chunks.
            encoded = decode_dictionary(encoded).dictionary_encode()
        # The union of the chunks' dictionaries may overflow a narrower index type.
        encoded = encoded.cast(pa.dictionary(pa.int32(), encoded.type.value_type)).combine_chunks()
    codes = encoded.indices.cast(pa.int32()).fill_null(-1).to_numpy()
    dictionary = encoded.dictionary
    is_pandas_extension = getattr(dictionary.type, "extension_name", "").startswith("pandas.")  # intervals, periods
    labels = dictionary.to_pandas().tolist() if is_pandas_extension else dictionary.to_pylist()
    labels = [MISSING_LEVEL if label is None else label for label in labels]
    return CategoricalColumn.from_codes(codes, labels, is_declared)


class ArrowAdapter(FrameAdapter):
    """Implement `FrameAdapter` for Arrow tables and record batches."""

    @override
    def get_names(self, frame: ArrowFrame) -> list[Hashable]:
        """Return the column names of `frame`."""
        return frame.column_names

    @override
    def get_columns(self, frame: ArrowFrame) -> list[ArrowColumn]:
        """Return the columns of `frame`."""
        return frame.columns

    @override
    def select_columns(self, frame: ArrowFrame, indices: list[int]) -> ArrowFrame:
        """Return the columns of `frame` at `indices`, as a frame."""
        return frame.select(indices)

    @override
    def to_single_block(self, frame: ArrowFrame) -> None:
        """Return None, since Arrow exports the columns of `frame` individually at little cost."""

    @override
    def drop_missing(self, column: ArrowColumn) -> ArrowColumn:
        """Return `column` without its nulls."""
        return column.drop_null()

    @override
    def take(self, column: ArrowColumn, rows: slice | IndexArray) -> ArrowColumn:
        """Return `rows` of `column`."""
        return column[rows] if isinstance(rows, slice) else column.take(rows)

    @override
    def read_column(self, column: ArrowColumn, name: str) -> ColumnBlock:
        """Convert a numeric, temporal, string, dictionary, list or tensor `column` to a column block."""
        types = pa.types
        column = get_storage(column)
        dtype = column.type
        is_zero_copy = getattr(column, "num_chunks", 1) == 1 and not column.null_count
        if _is_float_or_integer(dtype) and is_zero_copy:
            return column.to_numpy()[:, None]
        if _is_float_or_integer(dtype) or types.is_decimal(dtype) or types.is_boolean(dtype) or types.is_null(dtype):
            return self.make_lazy_block(column, _convert_numbers)
        if types.is_timestamp(dtype) or types.is_date(dtype) or types.is_duration(dtype):
            return TimeBlock(self.make_lazy_block(column, _convert_times))
        if types.is_dictionary(dtype) or dtype in (pa.string(), pa.large_string(), pa.string_view()):
            return _to_categorical(column, is_declared=types.is_dictionary(dtype))
        examples = self.drop_missing(column)[:1].to_pylist()
        is_list = types.is_fixed_size_list(dtype) or types.is_list(dtype) or types.is_large_list(dtype)
        if is_list and (_is_float_or_integer(dtype.value_type) or types.is_boolean(dtype.value_type)):
            width = getattr(dtype, "list_size", 0) or len(examples and examples[0])
            if not width:
                raise make_unknown_list_length_error(name)
            convert = partial(convert_arrow_lists, width, name)
            return convert(column) if is_zero_copy else self.make_lazy_block(column, convert, width)
        raise make_non_numeric_error(name, dtype, examples)
