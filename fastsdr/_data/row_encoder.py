"""Encode a few rows into one dense array, by lookup tables that are derived from an `Encoding`.

Building the column blocks of a `Table` takes far longer than predicting one row. This shortcut raises no errors and
knows no spelling rules: it declines any input that it has no entry for, and the caller then reads that as a `Table`.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import nan
from typing import Any

import numpy as np

from .._typing import FloatArray, IntArray
from .column_blocks import DTYPE_CODES
from .column_types import ColumnType, are_compatible
from .encoding import Encoding
from .factors import Factor
from .records import RecordReader, convert_number
from .splines import compute_basis
from .table import ColumnSchema

MAX_ARRAY_SIZE = 2**9  # Values in an array. The vectorized kernels of a `Table` are faster for more.
MAX_RECORDS_SIZE = 2**15  # Encoded values in a list of records.


class RowEncoder:
    """Convert small arrays and records to the encoded columns of `schema`."""

    def __init__(self, schema: ColumnSchema) -> None:
        self._width = schema.p
        self._encoding = encoding = schema.encoding or Encoding(schema.p, schema.names)
        self._column_types = schema.column_types or (None,) * encoding.p
        self._is_identity = not schema.encoding
        self._array_width = None if encoding.factors else encoding.p

    @cached_property
    def record_reader(self) -> RecordReader:
        """The reader of records. Raises ValueError if the columns have no names."""
        return RecordReader(self._encoding, self._column_types)

    def _tabulate_indicators(self, factor: Factor) -> dict[Any, int]:
        """Return, for each level and level number that `factor` encodes as a single 1, the index of that 1."""
        labels = [None, *(level for group in factor.groups for level in group), *factor.get_levels_by_number()]
        column = factor.match_levels(self.record_reader.read_labels(labels, factor))
        matrix = factor.encode(column, self._encoding.imputed_values is not None, "").to_csr()
        starts = matrix.indptr[:-1]
        is_single = (np.diff(matrix.indptr) == 1) & (matrix.data[starts] == 1)
        indices = matrix.indices[starts] + self._encoding.start_indices[factor.column]
        return {labels[i]: int(indices[i]) for i in np.flatnonzero(is_single)}

    @cached_property
    def _factor_columns(self) -> list[tuple[int, dict[Any, int]]]:
        """For each factor: its input index, and the encoded index of each label."""
        return [(factor.column, self._tabulate_indicators(factor)) for factor in self._encoding.factors]

    @cached_property
    def _numeric_columns(self) -> list[tuple[int, int, float, int | None, ColumnType, bool]]:
        """The lookup table of the numeric columns.

        An entry holds the input index, encoded index, imputed value, missing indicator's index, column type, and
        whether a record may hold a float.
        """
        encoding = self._encoding
        first_indicator = encoding.basis_start - len(encoding.missing_indicator_columns)
        indicators = {column: index for index, column in enumerate(encoding.missing_indicator_columns, first_indicator)}
        imputed_values = np.array(encoding.imputed_values or [nan] * encoding.p, np.float64).tolist()
        return [
            (
                column,
                index,
                imputed_values[column],
                indicators.get(column),
                column_type,
                are_compatible("number", column_type),
            )
            for column, (index, column_type) in enumerate(zip(encoding.start_indices.tolist(), self._column_types))
            if column not in encoding.factors_by_column
        ]

    @cached_property
    def _basis_arguments(self) -> tuple[IntArray, FloatArray]:
        """The encoded index of each basis function's column, and the supports of the functions."""
        encoding = self._encoding
        supports = np.concatenate([spline.get_supports() for spline in encoding.splines])
        return encoding.start_indices[encoding.source_columns[encoding.basis_start :]], supports

    def _encode_rows(self, rows: Iterable[Sequence[Any]], row_count: int, is_array: bool = False) -> FloatArray:
        """Return the encoded `rows` of input values. Raises KeyError for a label that has no table entry.

        If `is_array` is true, the values are floats, which count as days in a column of dates or durations.
        """
        encoded = np.zeros((row_count, self._width))
        cells: Any = encoded.data.cast("B").cast("d")  # Assigning to a memoryview is faster than to an array.
        start = 0
        for values in rows:
            for column, index, imputed_value, indicator_index, column_type, accepts_floats in self._numeric_columns:
                value = values[column]
                if type(value) is not float or not (accepts_floats or is_array):
                    value = convert_number(value, column_type)
                if value != value:
                    value = imputed_value
                    if indicator_index is not None:
                        cells[start + indicator_index] = 1.0
                cells[start + index] = value
            for column, index_by_label in self._factor_columns:
                cells[start + index_by_label[values[column]]] = 1.0
            start += self._width
        if self._encoding.splines:
            encoded[:, self._encoding.basis_start :] = compute_basis(encoded, *self._basis_arguments)
        return encoded

    def try_encode(self, X: object) -> FloatArray | None:
        """Return the encoded rows of `X` as a C-contiguous array, which may hold NaN, or None to decline `X`."""
        if type(X) is np.ndarray:
            if X.shape[1:] != (self._array_width,) or not 0 < X.size <= MAX_ARRAY_SIZE or X.dtype not in DTYPE_CODES:
                return None
            array = np.ascontiguousarray(X, np.float64)
            return array if self._is_identity else self._encode_rows(array.tolist(), len(X), is_array=True)
        records = [X] if type(X) is dict else X
        if type(records) is not list or not 0 < len(records) * self._width <= MAX_RECORDS_SIZE:
            return None
        try:
            return self._encode_rows(map(self.record_reader.select_values, records, range(len(records))), len(records))
        except KeyError, TypeError, ValueError:
            return None
