"""Read Polars data frames."""

from collections.abc import Hashable
from functools import partial
from typing import Any, override

from numpy.typing import NDArray
lazy import polars as pl

from ..._typing import FloatArray
from ..arrays import is_wide_integer, make_non_numeric_error
from ..column_blocks import CONVERSION_CHUNK_SIZE, CategoricalColumn, ColumnBlock
from ..input_types import IndexArray
from ..times import TimeBlock, to_predictor_block
from .adapter import FrameAdapter, make_unknown_list_length_error

MAX_COPIED_ROW_COUNT = 2**14  # Below this row count, Polars copies a column faster than it exports a view.
_SINGLE_BLOCK_DTYPE_NAMES = {"Float64", "Float32", "Int64", "Int32"}


def _convert_numbers(column: pl.Series) -> FloatArray:
    """Convert a numeric `column` to a float64 array of shape (n, 1), with NaN for nulls."""
    return column.cast(float).to_numpy()[:, None]


def _convert_times(column: pl.Series) -> NDArray[Any]:
    """Convert a `column` of dates or durations to a datetime64 or timedelta64 array of shape (n, 1)."""
    return column.to_numpy()[:, None]


def _convert_lists(width: int, name: str, column: pl.Series) -> FloatArray:
    """Convert a `column` of numeric lists to a float64 array of shape (n, `width`)."""
    try:
        return column.cast(pl.Array(pl.Float64, width)).to_numpy().reshape(-1, width)
    except pl.exceptions.PolarsError:
        raise ValueError(f"the lists in {name} must all have {width} numbers") from None


class PolarsAdapter(FrameAdapter):
    """Implement `FrameAdapter` for Polars data frames."""

    @override
    def get_names(self, frame: pl.DataFrame) -> list[Hashable]:
        """Return the column names of `frame`."""
        return frame.columns

    @override
    def get_columns(self, frame: pl.DataFrame) -> list[pl.Series]:
        """Return the columns of `frame`."""
        return frame.get_columns()

    @override
    def select_columns(self, frame: pl.DataFrame, indices: list[int]) -> pl.DataFrame:
        """Return the columns of `frame` at `indices`, as a frame."""
        return frame[:, indices]

    @override
    def to_single_block(self, frame: pl.DataFrame) -> NDArray[Any] | None:
        """Return `frame` as one array if it is small and numeric, and otherwise None."""
        row_count, column_count = frame.shape
        if row_count >= MAX_COPIED_ROW_COUNT or row_count * column_count > CONVERSION_CHUNK_SIZE:
            return None
        is_numeric = all(type(dtype).__name__ in _SINGLE_BLOCK_DTYPE_NAMES for dtype in frame.dtypes)
        return frame.to_numpy() if is_numeric else None

    @override
    def drop_missing(self, column: pl.Series) -> pl.Series:
        """Return `column` without its nulls."""
        return column.drop_nulls()

    @override
    def take(self, column: pl.Series, rows: slice | IndexArray) -> pl.Series:
        """Return `rows` of `column`."""
        return column[rows]

    @override
    def read_column(self, column: pl.Series, name: str) -> ColumnBlock:
        """Convert a numeric, temporal, string, categorical, list or object `column` to a column block."""
        dtype = column.dtype
        if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
            has_numpy_dtype = (dtype.is_float() or dtype.is_integer()) and not is_wide_integer(dtype)
            if has_numpy_dtype and column.n_chunks() == 1 and not column.has_nulls():
                return column.to_numpy()[:, None]
            return self.make_lazy_block(column, _convert_numbers)
        if isinstance(dtype, pl.Date | pl.Datetime | pl.Duration):
            return TimeBlock(self.make_lazy_block(column, _convert_times))
        if isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
            is_declared = dtype != pl.String
            if dtype != pl.Enum:
                column = column.cast(pl.Enum(column.unique().drop_nulls().cast(pl.String)))
            codes = column.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
            return CategoricalColumn.from_codes(codes, column.dtype.categories.to_list(), is_declared)
        examples = self.drop_missing(column)[:1].to_list()
        if dtype in (pl.Array, pl.List) and (dtype.inner.is_numeric() or dtype.inner == pl.Boolean):
            if dtype == pl.Array and dtype.inner in (pl.Float32, pl.Float64) and column.n_chunks() == 1:
                return column.to_numpy()
            width = dtype.size if dtype == pl.Array else len(examples and examples[0])
            if not width:
                raise make_unknown_list_length_error(name)
            return self.make_lazy_block(column, partial(_convert_lists, width, name), width)
        if dtype == pl.Object:
            return to_predictor_block(column.to_numpy(), name)
        raise make_non_numeric_error(name, dtype, examples)
