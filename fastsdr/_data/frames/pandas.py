"""Read pandas data frames."""

from collections.abc import Hashable
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, override

import numpy as np
from numpy.typing import NDArray

from ..._typing import FloatArray
from ..arrays import is_missing, make_non_numeric_error, to_numeric
from ..column_blocks import CONVERSION_CHUNK_SIZE, DTYPE_CODES, CategoricalColumn, ColumnBlock
from ..input_types import IndexArray
from ..times import TimeBlock, to_predictor_block
from .adapter import FrameAdapter
from .arrow import ArrowAdapter

if TYPE_CHECKING:
    import pandas as pd

MIN_IDENTITY_ROW_COUNT = 4096  # With fewer rows, it is faster to hash every label than to group objects by identity.
PROBE_SIZE = 512  # Number of leading rows that show whether the objects of a column repeat.


def _stack_lists(width: int, name: str, column: pd.Series) -> FloatArray:
    """Convert an object `column` of numeric lists to shape (n, `width`), with a row of NaN for a missing list."""
    result = np.full((len(column), width), np.nan)
    for row, values in enumerate(column):
        if isinstance(values, list | tuple | np.ndarray) or not is_missing(values):
            if np.shape(values) != (width,):
                raise ValueError(f"the lists in {name} must all have {width} numbers, but one has {np.size(values)}")
            result[row] = to_numeric(np.asarray(values), name)
    return result


def _convert_numbers(column: pd.Series) -> FloatArray:
    """Convert a numeric `column` to a float64 array of shape (n, 1), with NaN for missing values."""
    return column.to_numpy(np.float64, na_value=np.nan)[:, None]


def _convert_times(column: pd.Series) -> NDArray[Any]:
    """Convert a `column` of dates or durations to a datetime64 or timedelta64 array of shape (n, 1)."""
    if getattr(column.dtype, "tz", None):
        column = column.dt.tz_convert(None)
    return column.to_numpy()[:, None]


def _factorize_objects(values: NDArray[np.object_]) -> tuple[IndexArray, NDArray[np.object_]]:
    """Return `pandas.factorize(values)`. If objects repeat, as a parser makes them, hash each object only once."""
    import pandas as pd

    if len(values) < MIN_IDENTITY_ROW_COUNT or 2 * len(set(map(id, values[:PROBE_SIZE]))) > PROBE_SIZE:
        return pd.factorize(values)
    object_codes, addresses = pd.factorize(np.frombuffer(values.tobytes(), np.intp))
    row_indices = np.empty(len(addresses), np.intp)
    row_indices[object_codes] = np.arange(len(values))
    codes, labels = pd.factorize(values[row_indices])
    return object_codes if len(labels) == len(addresses) else codes.take(object_codes), labels


def _factorize_column(column: pd.Series | NDArray[np.object_], name: str) -> CategoricalColumn:
    """Convert a `column` of text or enum members to a categorical block. Enum members count as declared levels."""
    try:
        codes, uniques = _factorize_objects(column) if isinstance(column, np.ndarray) else column.array.factorize()
    except TypeError as error:
        raise TypeError(f"{name} must hold numbers or labels ({error})") from None
    labels = uniques.tolist()
    return CategoricalColumn.from_codes(codes, labels, any(isinstance(label, Enum) for label in labels[:1]))


def _get_distinct_dtypes(frame: pd.DataFrame) -> set[Any]:
    """Return the set of the dtypes of the columns of `frame`."""
    try:  # The public `dtypes` builds a Series, which takes as long as a small fit.
        return {block.dtype for block in frame._mgr.blocks}
    except AttributeError:
        return set(frame.dtypes.values)


class PandasAdapter(FrameAdapter):
    """Implement `FrameAdapter` for pandas data frames."""

    @override
    def get_names(self, frame: pd.DataFrame) -> list[Hashable]:
        """Return the column names of `frame`."""
        return frame.columns.tolist()

    @override
    def get_columns(self, frame: pd.DataFrame) -> list[pd.Series]:
        """Return the columns of `frame`."""
        return [column for _, column in frame.items()]

    @override
    def select_columns(self, frame: pd.DataFrame, indices: list[int]) -> pd.DataFrame:
        """Return the columns of `frame` at `indices`, as a frame."""
        return frame.iloc[:, indices]

    @override
    def to_single_block(self, frame: pd.DataFrame) -> NDArray[Any] | None:
        """Return a numeric `frame` as one array if it is small or converts with no copy, and otherwise None."""
        row_count, column_count = frame.shape
        dtypes = _get_distinct_dtypes(frame)
        if not dtypes <= DTYPE_CODES.keys():
            return None
        if row_count * column_count <= CONVERSION_CHUNK_SIZE:
            return frame.to_numpy() if len(dtypes) == 1 else frame.to_numpy(np.float64)
        first_row = frame.iloc[:1]  # Two conversions share memory only if neither is a copy.
        return frame.to_numpy() if np.may_share_memory(first_row.to_numpy(), first_row.to_numpy()) else None

    @override
    def drop_missing(self, column: pd.Series) -> pd.Series:
        """Return `column` without its missing values."""
        return column.dropna()

    @override
    def take(self, column: pd.Series, rows: slice | IndexArray) -> pd.Series:
        """Return `rows` of `column`, by position."""
        return column.iloc[rows]

    def _read_object_column(self, column: pd.Series, name: str) -> ColumnBlock:
        """Convert an object `column` of lists, labels, numbers, dates or durations to a column block."""
        values = column.to_numpy()
        if len(values) and type(values[0]) is str:
            return _factorize_column(values, name)
        first_value: Any = next((value for value in values if np.ndim(value) or not is_missing(value)), None)
        if np.ndim(first_value) == 1 and (width := len(first_value)):
            return self.make_lazy_block(column, partial(_stack_lists, width, name), width)
        if isinstance(first_value, str) or any(issubclass(cls, str | Enum) for cls in set(map(type, values))):
            return _factorize_column(values, name)
        return to_predictor_block(values, name)

    @override
    def read_column(self, column: pd.Series, name: str) -> ColumnBlock:
        """Convert a `column` with a NumPy, Arrow, categorical, string or nullable dtype to a column block."""
        dtype = column.dtype
        if hasattr(dtype, "pyarrow_dtype"):
            return ArrowAdapter().read_column(column.array.__arrow_array__(), name)
        if dtype.kind in "mM":
            return TimeBlock(self.make_lazy_block(column, _convert_times))
        if isinstance(dtype, np.dtype):
            if dtype.kind == "O":
                return self._read_object_column(column, name)
            return to_numeric(column.to_numpy(), name)[:, None]
        if dtype.name == "category":
            return CategoricalColumn.from_codes(column.array.codes, dtype.categories.tolist(), is_declared=True)
        if dtype.type is str:
            return _factorize_column(column, name)
        if dtype.kind in "fiub":
            return self.make_lazy_block(column, _convert_numbers)
        raise make_non_numeric_error(name, dtype, column.dropna().iloc[:1].tolist())
