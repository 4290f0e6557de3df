"""Represent X as column blocks that reference the caller's memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from struct import Struct
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._kernels.rows import BLOCK_DESCRIPTOR, BlockDescriptors, RowRangeView
from .._parallel import raise_if_cancelled
from .._typing import FloatArray, IntArray
from .arrays import INFINITY_ADVICE, MISSING_VALUE_ADVICE, format_nonfinite_message
from .column_blocks import (
    CONVERSION_CHUNK_SIZE,
    DTYPE_CODES,
    CategoricalColumn,
    ColumnBlock,
    SparseBlock,
    ValueLocations,
    ValuePredicate,
    iterate_column_chunks,
    iterate_matches,
    select_rows,
    to_dense,
    to_indices,
)
from .column_types import ColumnTypes, are_compatible
from .encoding import Encoding
from .input_types import RowIndexer

MAX_CYCLES_PER_CALL = 5e8  # Maximum estimated CPU cycles per kernel call, since Python handles Ctrl-C only in between.
MAX_LISTED_COLUMNS = 10  # Maximum number of columns named in an error message.
_DESCRIPTOR_STRUCT = Struct(f"{BLOCK_DESCRIPTOR.itemsize // 8}q")  # NumPy takes three times as long to fill a record.


class ColumnSchema(NamedTuple):
    """Describe the `p` encoded columns that estimators see, and the `encoding` that produces them from input X."""

    p: int
    names: tuple[str, ...] | None
    encoding: Encoding | None = None
    column_types: ColumnTypes = None  # of the input columns

    @classmethod
    def from_encoding(cls, encoding: Encoding, column_types: ColumnTypes = None) -> Self:
        """Create the schema of the columns that `encoding` produces."""
        return cls(len(encoding.source_columns), encoding.encoded_names, encoding, column_types)

    @property
    def input_schema(self) -> ColumnSchema:
        """The schema of the input columns, before encoding."""
        return ColumnSchema(self.encoding.p, self.encoding.names, None, self.column_types) if self.encoding else self

    @property
    def source_columns(self) -> IntArray:
        """The index of the input column that each encoded column comes from."""
        return self.encoding.source_columns if self.encoding else np.arange(self.p)

    @property
    def basis_start(self) -> int:
        """The number of encoded columns before the basis columns of any splines."""
        return self.encoding.basis_start if self.encoding else self.p

    def get_variable_indices(self) -> list[IntArray]:
        """Return, for each input column, the indices of its encoded columns."""
        order = np.argsort(self.source_columns, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.source_columns[order])) + 1)

    def get_column_keys(self, indices: Iterable[int | np.integer[Any]]) -> tuple[str | int, ...]:
        """Return the names of the input columns at `indices`, or the indices themselves if X has no names."""
        names = self.input_schema.names
        return tuple(names[j] if names else int(j) for j in indices)

    def format_column(self, index: int) -> str:
        """Return the quoted name of the input column at `index`, or else the index, for a message."""
        return repr(self.get_column_keys([index])[0])

    def merge(self, other: ColumnSchema) -> ColumnSchema:
        """Return the schema of two batches of the same columns. Raise TypeError if the types of a column conflict."""
        if other.names and not self.names:
            return other
        if not (self.column_types and other.column_types):
            return self._replace(column_types=self.column_types or other.column_types)
        names, other_names = self.input_schema.names, other.input_schema.names
        other_types = other.column_types
        if names and other_names and names != other_names:
            other_types = tuple(map(dict(zip(other_names, other_types)).get, names))
        if self.column_types == other_types:
            return self
        type_pairs = list(zip(self.column_types, other_types))
        for column, (column_type, other_type) in enumerate(type_pairs):
            if not are_compatible(column_type, other_type):
                raise TypeError(
                    f"column {self.format_column(column)} of X holds {column_type}s in some batches, and {other_type}s"
                    " in others"
                )
        return self._replace(column_types=tuple(first or second for first, second in type_pairs))


class DataMetadata(NamedTuple):
    """Hold the description of the input data that a result stores."""

    schema: ColumnSchema
    class_order: tuple[str, ...] | None = None  # of an ordered categorical y
    dropped_count: int = 0  # rows removed by missing="drop"
    drops_incomplete_rows: bool = False  # whether `missing` is "drop"
    event_count: int | None = None  # the number of observed times, if y is censored


def _make_descriptors(blocks: Sequence[ColumnBlock]) -> BlockDescriptors | None:
    """Return the memory descriptors of `blocks`, or None if any block must be converted before kernels can read it."""
    records = []
    for block in blocks:
        if type(block) is np.ndarray and (dtype_code := DTYPE_CODES.get(block.dtype)) is not None:
            records.append(
                _DESCRIPTOR_STRUCT.pack(block.ctypes.data, *block.strides, block.shape[1], dtype_code, 0, 0, 0, 0, 0)
            )
        elif type(block) is SparseBlock:
            records.append(_DESCRIPTOR_STRUCT.pack(*block.get_descriptor()))
        else:
            return None
    return np.frombuffer(bytearray().join(records), BLOCK_DESCRIPTOR)


def _is_nonfinite(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the elements of `values` that are NaN or infinite."""
    return ~np.isfinite(values)


class Table:
    """Represent an `n` by `p` matrix as horizontally stacked column `blocks` of any dtype and memory layout.

    If `encoding` is set, the blocks are its output. `is_kernel_readable` is true if kernels can read them in place.
    """

    def __init__(
        self,
        blocks: Sequence[ColumnBlock],
        names: tuple[str, ...] | None = None,
        encoding: Encoding | None = None,
        column_types: ColumnTypes = None,
    ) -> None:
        self.n: int = blocks[0].shape[0]
        self.p = 0
        # Kernels read raw addresses, so this is their only bounds check.
        for block in blocks:
            if len(block.shape) != 2 or block.shape[0] != self.n:
                raise ValueError(
                    f"each column block of X must be 2-D with {self.n} rows, but one has shape {block.shape}"
                )
            self.p += block.shape[1]
        if names and len(names) != self.p:
            raise ValueError(f"X has {len(names)} names for {self.p} columns")
        self.blocks: Sequence[Any] = blocks
        self.names = names
        self.encoding = encoding
        self.column_types = column_types  # of the input columns
        self._descriptors = _make_descriptors(blocks)
        self.is_kernel_readable = self._descriptors is not None

    def __reduce__(self) -> tuple[type[Table], tuple[object, ...]]:
        """Pickle the constructor arguments only, since the descriptors hold addresses in this process."""
        return Table, (self.blocks, self.names, self.encoding, self.column_types)

    @property
    def schema(self) -> ColumnSchema:
        """The column count, names, encoding and input types."""
        return ColumnSchema(self.p, self.names, self.encoding, self.column_types)

    def replace_blocks(self, blocks: Sequence[ColumnBlock]) -> Table:
        """Return a table of `blocks` with the same names, encoding and input types."""
        return Table(blocks, self.names, self.encoding, self.column_types)

    def iterate_blocks(self) -> Iterator[tuple[ColumnBlock, slice]]:
        """Yield each block with the slice of the table's columns that it holds."""
        start = 0
        for block in self.blocks:
            yield block, slice(start, start + block.shape[1])
            start += block.shape[1]

    @property
    def has_categorical(self) -> bool:
        """Whether any block is an unencoded categorical column."""
        return not self.is_kernel_readable and any(type(block) is CategoricalColumn for block in self.blocks)

    @property
    def has_sparse(self) -> bool:
        """Whether any block is sparse."""
        return SparseBlock in map(type, self.blocks)

    @property
    def is_column_major(self) -> bool:
        """Whether kernels read the table in place and each column is contiguous in memory, as in a frame."""
        return self.is_kernel_readable and all(
            type(block) is np.ndarray and block.strides[0] == block.itemsize for block in self.blocks
        )

    @cached_property
    def mean_entry_count(self) -> float:
        """The approximate number of stored entries per row."""
        return sum(block.mean_entry_count if type(block) is SparseBlock else block.shape[1] for block in self.blocks)

    @cached_property
    def is_sparse_column(self) -> NDArray[np.bool_]:
        """A mask of the columns that belong to sparse blocks."""
        widths = [block.shape[1] for block in self.blocks]
        return np.repeat([type(block) is SparseBlock for block in self.blocks], widths)

    def view_all_rows(self) -> RowRangeView:
        """Return a view of all rows of this kernel-readable table. It is valid only while the table is alive."""
        assert self._descriptors is not None
        return RowRangeView(self._descriptors, self.p, 0, self.n)

    def iterate_views(self, start: int, stop: int, cycles_per_row: float) -> Iterator[tuple[RowRangeView, slice]]:
        """Yield a view and the row slice of each chunk of the rows from `start` to `stop`.

        The chunk size bounds the time of a kernel call, estimated from `cycles_per_row`, or the memory of a converted
        chunk. Each view is valid only until the next is yielded.
        """
        if self.is_kernel_readable:
            chunk_size = int(MAX_CYCLES_PER_CALL / cycles_per_row)
        else:
            chunk_size = CONVERSION_CHUNK_SIZE // self.p
        chunk_size = max(chunk_size // 256, 1) * 256
        for chunk_start in range(start, stop, chunk_size):
            raise_if_cancelled()
            rows = slice(chunk_start, min(chunk_start + chunk_size, stop))
            if self._descriptors is not None:
                yield RowRangeView(self._descriptors, self.p, chunk_start, rows.stop - chunk_start), rows
            else:
                converted = self.to_kernel_readable(rows)  # The variable keeps the view's memory alive.
                yield converted.view_all_rows(), rows

    def to_kernel_readable(self, rows: RowIndexer) -> Table:
        """Return `rows` of this numeric table as a table that kernels can read in place."""
        blocks = [block[rows] for block in self.blocks]
        return self.replace_blocks(
            [
                block.astype(float) if isinstance(block, np.ndarray) and block.dtype not in DTYPE_CODES else block
                for block in blocks
            ]
        )

    def select_rows(self, rows: IntArray) -> Table:
        """Return the rows at the indices `rows`, without copying numeric values."""
        return self.replace_blocks([select_rows(block, rows) for block in self.blocks])

    def take(self, rows: RowIndexer) -> FloatArray:
        """Return a dense float64 copy of `rows`."""
        if not self.has_sparse:
            arrays = [to_dense(block, rows) for block in self.blocks]
            return np.concatenate(arrays, axis=1, dtype=np.float64, casting="unsafe")
        values = np.zeros((len(to_indices(rows, self.n)), self.p))
        for block, columns in self.iterate_blocks():
            if type(block) is SparseBlock:
                block[rows].write_entries(values[:, columns])
            else:
                values[:, columns] = to_dense(block, rows)
        return values

    def iterate_column_chunks(self) -> Iterator[FloatArray]:
        """Yield float64 copies of consecutive column ranges, each of bounded size or one column wide."""
        for block in self.blocks:
            yield from iterate_column_chunks(block)

    def append_response(self, column: FloatArray) -> Table:
        """Return a table of the same blocks followed by `column`, named "y"."""
        return Table([*self.blocks, column[:, None]], self.names and (*self.names, "y"), self.encoding)

    def _locate_values(self, predicate: ValuePredicate) -> ValueLocations:
        """Return which rows and columns contain a value that matches `predicate`."""
        row_mask, column_mask = np.zeros(self.n, bool), np.zeros(self.p, bool)
        has_infinity = False
        for block, block_columns in self.iterate_blocks():
            for rows, columns, values in iterate_matches(block, predicate):
                row_mask[rows] = column_mask[block_columns.start + columns] = True
                has_infinity |= bool(np.isinf(values).any())
        return ValueLocations(row_mask, column_mask, has_infinity)

    @cached_property
    def nonfinite(self) -> ValueLocations:
        """The rows and columns that contain a missing or infinite value."""
        return self._locate_values(_is_nonfinite)

    def check_not_infinite(self) -> None:
        """Raise ValueError if any value is infinite. Missing values are allowed."""
        if self.nonfinite.has_infinity:
            self.check_finite(np.isinf)

    def check_finite(self, is_invalid: ValuePredicate = _is_nonfinite) -> None:
        """Raise ValueError, naming the row and column, at the first value for which `is_invalid` is true.

        This scans the table. Kernels detect that a non-finite value exists at no extra cost, but not where it is.
        """
        locations = self._locate_values(is_invalid)
        if not locations.columns.any():
            return
        schema = self.schema
        row = int(locations.rows.argmax())
        with np.errstate(over="ignore"):
            values = self.take(slice(row, row + 1))[0]
        column = int(is_invalid(values).argmax())
        message = format_nonfinite_message("X", row, schema.format_column(schema.source_columns[column]))
        input_columns = np.unique(schema.source_columns[np.flatnonzero(locations.columns)]).tolist()
        if len(input_columns) > 1:
            listed_names = ", ".join(map(schema.format_column, input_columns[:MAX_LISTED_COLUMNS]))
            message += f". The columns with such values are {listed_names}"
            if len(input_columns) > MAX_LISTED_COLUMNS:
                message += f" and {len(input_columns) - MAX_LISTED_COLUMNS} more"
        raise ValueError(f"{message}; {MISSING_VALUE_ADVICE if np.isnan(values[column]) else INFINITY_ADVICE}")
