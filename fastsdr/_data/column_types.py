"""Record whether each column of a frame holds numbers, dates or durations, and check later input against that.

All three become floats, so a value of another type would otherwise be read in the wrong unit with no error.
"""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from math import isnan
from typing import Any, Literal

import numpy as np

from .column_blocks import CONVERSION_CHUNK_SIZE, CategoricalColumn, ColumnBlock, to_dense
from .times import TimeBlock

type ColumnType = Literal["number", "date", "duration"] | None  # None for labels, or if every value is missing
type ColumnTypes = tuple[ColumnType, ...] | None  # one for each input column, or None if X is not a frame


def get_value_type(value: object) -> ColumnType:
    """Return the type of the non-missing `value`, which is a number, a date, a duration or valid ISO 8601 text."""
    if isinstance(value, str):
        return "duration" if "P" in value else "date"
    if isinstance(value, date | np.datetime64):
        return "date"
    return "duration" if isinstance(value, timedelta | np.timedelta64) else "number"


def are_compatible(column_type: ColumnType, other_type: ColumnType) -> bool:
    """Return whether one column may hold both types."""
    return column_type == other_type or column_type is None or other_type is None


def _find_first_values(block: ColumnBlock) -> list[Any]:
    """Return the first non-missing value of each column of `block`, or None if it has none or is categorical."""
    if isinstance(block, CategoricalColumn):
        return [None]
    row_count, width = block.shape
    values = np.full(width, None)
    source = block.times if isinstance(block, TimeBlock) else block
    is_pending = np.ones(width, bool)
    start, chunk_size = 0, 1
    while start < row_count and is_pending.any():
        chunk = to_dense(source, slice(start, start + chunk_size))
        is_observed = chunk == chunk  # False for NaN and NaT.
        if start == 0 and is_observed.all():
            return list(chunk[0])
        columns = np.flatnonzero(is_pending & is_observed.any(axis=0))
        for column, row in zip(columns, is_observed.argmax(axis=0)[columns]):
            values[column] = chunk[row, column]
        is_pending[columns] = False
        start, chunk_size = start + chunk_size, min(64 * chunk_size, CONVERSION_CHUNK_SIZE // width + 1)
    return list(values)


def _iterate_types(blocks: Sequence[ColumnBlock]) -> Iterator[tuple[ColumnType, Any]]:
    """Yield the type and the first non-missing value of each column of `blocks`."""
    for block in blocks:
        block_type = None
        for value in _find_first_values(block):
            if value is not None:
                block_type = block_type or get_value_type(value)
            yield None if value is None else block_type, value


def make_number_types(column_count: int) -> ColumnTypes:
    """Return the types of `column_count` numeric columns."""
    number: ColumnType = "number"
    return (number,) * column_count


def _starts_with_numbers(block: ColumnBlock) -> bool:
    """Return whether `block` is a numeric array whose first row has no missing value."""
    if type(block) is not np.ndarray or block.dtype.kind not in "fiub" or len(block) == 0:
        return False
    return not any(map(isnan, block[0].tolist()))


def read_column_types(blocks: Sequence[ColumnBlock], names: Sequence[str], expected_types: ColumnTypes) -> ColumnTypes:
    """Return the types of the columns `names` in `blocks`. Raise TypeError if one conflicts with `expected_types`."""
    if len(blocks) == 1 and _starts_with_numbers(blocks[0]):
        number_types = make_number_types(len(names))
        if not expected_types or expected_types == number_types:
            return number_types
    column_types, values = zip(*_iterate_types(blocks))
    if expected_types and column_types != expected_types:
        for name, value, column_type, expected_type in zip(names, values, column_types, expected_types):
            if not are_compatible(column_type, expected_type):
                raise TypeError(
                    f"column {name!r} of X held {expected_type}s before, but now holds the {column_type} {value};"
                    f" convert the column to {expected_type}s"
                )
    return column_types
