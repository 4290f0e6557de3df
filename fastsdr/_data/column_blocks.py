"""Define the column blocks that a `Table` consists of. Each has a `shape`, and `block[rows]` selects rows."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from .._jit.simd import DTYPES
from .._typing import FloatArray
from .input_types import ColumnIndexer, IndexArray, RowIndexer, SparseMatrix
from .labels import normalize_text

type ColumnBlock = NDArray[Any] | LazyBlock | SparseBlock | CategoricalColumn
type ValuePredicate = Callable[[NDArray[Any]], NDArray[np.bool_]]  # must be false for every finite value

DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}  # the dtypes that kernels read in place
CONVERSION_CHUNK_SIZE = 2**21  # Maximum number of values to convert at once.
ALL = slice(None)
MISSING_LEVEL = ""  # the level that represents a missing label


def to_indices(rows: RowIndexer, n: int) -> NDArray[Any]:
    """Convert `rows`, a slice, boolean mask or index array over `n` rows, to an index array."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(n))
    return np.flatnonzero(rows) if rows.dtype == bool else rows


class LazyBlock:
    """Represent numeric columns that kernels cannot read in place. `read(rows, columns)` converts them on demand."""

    def __init__(self, shape: tuple[int, int], read: Callable[[RowIndexer, ColumnIndexer], NDArray[Any]]) -> None:
        self.shape = shape
        self.read = read

    def __getitem__(self, rows: RowIndexer) -> NDArray[Any]:
        """Convert all columns of `rows` to an array."""
        return self.read(rows, ALL)


class SparseBlock:
    """Represent the rows of a CSR `matrix`: those at `row_indices` if given, and otherwise all.

    For an encoded factor, `matrix` has one row per level and `row_indices` holds the level codes.
    """

    def __init__(self, matrix: csr_array, row_indices: IndexArray | None = None) -> None:
        self.matrix = matrix
        self.row_indices = row_indices
        self.shape: tuple[int, int] = (matrix.shape[0] if row_indices is None else len(row_indices), matrix.shape[1])

    @classmethod
    def from_scipy(cls, X: SparseMatrix) -> Self:
        """Validate `X`, in any SciPy sparse format, and convert it to canonical CSR. Kernels check nothing further."""
        if X.ndim != 2 or X.shape[1] == 0:
            raise ValueError(f"X must be 2-D (rows, predictors) with at least one column, but has shape {X.shape}")
        if X.dtype.kind not in "fiub":
            raise TypeError(f"X must hold real numbers, but its dtype is {X.dtype}")
        matrix = csr_array(X, dtype=X.dtype if X.dtype in DTYPE_CODES else np.float64)
        matrix.check_format()  # This also gives `indptr` and `indices` the same dtype.
        matrix.indptr = np.ascontiguousarray(matrix.indptr)
        matrix.indices = np.ascontiguousarray(matrix.indices)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return cls(matrix)

    def __getitem__(self, rows: RowIndexer) -> SparseBlock:
        """Return a block of `rows` that shares `matrix`."""
        if self.row_indices is not None:
            return SparseBlock(self.matrix, self.row_indices[rows])
        return SparseBlock(self.matrix, to_indices(rows, self.shape[0]))

    def get_descriptor(self) -> tuple[int, ...]:
        """Return the addresses, strides and dtype codes of this block, in the field order of `BLOCK_DESCRIPTOR`."""
        matrix = self.matrix
        row_indices = self.row_indices
        return (
            matrix.data.ctypes.data,
            0 if row_indices is None else row_indices.strides[0],
            matrix.data.strides[0],
            matrix.shape[1],
            DTYPE_CODES[matrix.dtype],
            matrix.indptr.ctypes.data,
            matrix.indices.ctypes.data,
            DTYPE_CODES[matrix.indices.dtype],
            0 if row_indices is None else row_indices.ctypes.data,
            0 if row_indices is None else DTYPE_CODES[row_indices.dtype],
        )

    @property
    def mean_entry_count(self) -> float:
        """The mean number of stored entries per row of `matrix`."""
        return self.matrix.nnz / max(self.matrix.shape[0], 1)

    def count_nonzero(self) -> int:
        """Return the number of nonzero entries."""
        if self.row_indices is None:
            return int(np.count_nonzero(self.matrix.data))
        cumulative_counts = np.concatenate([[0], np.cumsum(self.matrix.data != 0)])
        return int(np.diff(cumulative_counts[self.matrix.indptr]).take(self.row_indices).sum())

    def write_entries(self, out: FloatArray) -> None:
        """Write the stored entries to `out`, which has the shape of this block and holds zeros."""
        matrix, rows = self.matrix, np.arange(self.shape[0])
        row_indices = rows if self.row_indices is None else self.row_indices
        entries, counts = matrix.indptr.take(row_indices), np.diff(matrix.indptr).take(row_indices)
        if not (counts == 1).all():  # Most factors have exactly one entry in each row.
            rows = np.repeat(rows, counts)
            entries = np.arange(len(rows)) + np.repeat(entries - (counts.cumsum() - counts), counts)
        out[rows, matrix.indices.take(entries)] = matrix.data.take(entries)

    def to_csr(self) -> csr_array:
        """Return this block as a CSR matrix, with `row_indices` applied."""
        return self.matrix if self.row_indices is None else self.matrix[self.row_indices]


class CategoricalColumn:
    """Represent an unencoded text or categorical column as `codes` into `levels`, where code 0 is `MISSING_LEVEL`.

    `is_declared` is true if the column's type is categorical, and false if the levels were inferred from text.
    `source_codes` holds the codes before any row selection, so that an error can name the caller's row index.
    """

    def __init__(
        self, codes: IndexArray, levels: list[str], is_declared: bool, source_codes: IndexArray | None = None
    ) -> None:
        self.codes = codes
        self.source_codes = codes if source_codes is None else source_codes
        self.levels = levels
        self.is_declared = is_declared
        self.shape = (len(codes), 1)

    @classmethod
    def from_codes(cls, codes: IndexArray, labels: Sequence[object], is_declared: bool = False) -> Self:
        """Create a column from `codes`, which index `labels` and are -1 for a missing value."""
        shifted_codes = np.add(codes, 1, dtype=np.min_scalar_type(len(labels)), casting="unsafe")
        return cls(shifted_codes, [MISSING_LEVEL, *map(_normalize_label, labels)], is_declared)

    def __getitem__(self, rows: RowIndexer) -> CategoricalColumn:
        """Return a column of `rows` with the same levels."""
        return CategoricalColumn(self.codes[rows], self.levels, self.is_declared, self.source_codes)


def format_label(label: object) -> str:
    """Return `label` as text, with no decimal point if it is an integer stored as a float."""
    return str(int(label)) if isinstance(label, float) and label.is_integer() and abs(label) < 1e16 else str(label)


def _normalize_label(label: object) -> str:
    """Return the level name for `label`, which is the same for all of its spellings."""
    text = format_label(label.value if isinstance(label, Enum) else label)
    if isinstance(label, datetime):  # Text files store a date without its midnight time.
        text = text.removesuffix(" 00:00:00")
    return normalize_text(text)


def to_dense(block: ColumnBlock, rows: RowIndexer = ALL, columns: ColumnIndexer = ALL) -> NDArray[Any]:
    """Return `rows` and `columns` of `block` as an array. A categorical column gives NaN if missing, and else 0."""
    if isinstance(block, np.ndarray):
        return block[:, columns][rows] if isinstance(columns, slice) else block[rows][:, columns]
    if isinstance(block, LazyBlock):
        return block.read(rows, columns)
    if isinstance(block, CategoricalColumn):
        return np.where([level == MISSING_LEVEL for level in block.levels], np.nan, 0.0)[block.codes[rows], None]
    subset = block if rows is ALL else block[rows]
    if subset.row_indices is not None and subset.matrix.shape[0] <= len(subset.row_indices):
        return subset.matrix.toarray()[:, columns][subset.row_indices]
    return (subset.to_csr() if columns is ALL else subset.to_csr()[:, columns]).toarray()


def iterate_column_chunks(block: ColumnBlock) -> Iterator[FloatArray]:
    """Yield float64 copies of consecutive column ranges of `block`, each of bounded size or one column wide."""
    n, p = block.shape
    chunk_size = max(CONVERSION_CHUNK_SIZE // 8 // max(n, 1), 1)
    csc_matrix = block.to_csr().tocsc() if isinstance(block, SparseBlock) else None
    for start in range(0, p, chunk_size):
        columns = slice(start, start + chunk_size)
        chunk = to_dense(block, ALL, columns) if csc_matrix is None else csc_matrix[:, columns].toarray()
        yield chunk.astype(np.float64)


def _read_selected_rows(
    block: ColumnBlock, row_indices: IndexArray, rows: RowIndexer, columns: ColumnIndexer
) -> NDArray[Any]:
    """Return the rows `row_indices[rows]` and the `columns` of `block` as an array."""
    return to_dense(block, row_indices[rows], columns)


def select_rows(block: ColumnBlock, row_indices: IndexArray) -> ColumnBlock:
    """Return the rows of `block` at `row_indices`, without copying numeric values."""
    if isinstance(block, SparseBlock | CategoricalColumn):
        return block[row_indices]
    return LazyBlock((len(row_indices), block.shape[1]), partial(_read_selected_rows, block, row_indices))


class ValueLocations(NamedTuple):
    """Hold masks of the rows and of the columns that contain a value matching a predicate."""

    rows: NDArray[np.bool_]
    columns: NDArray[np.bool_]
    has_infinity: bool  # whether any matching value is infinite


def iterate_matches(
    block: ColumnBlock, predicate: ValuePredicate
) -> Iterator[tuple[IndexArray, IndexArray, NDArray[Any]]]:
    """Yield the row indices, column indices and values of the entries of `block` that match `predicate`, by chunk."""
    if isinstance(block, SparseBlock):
        if predicate(block.matrix.data).any():
            entries = block.to_csr().tocoo()
            is_match = predicate(entries.data)
            yield entries.row[is_match], entries.col[is_match], entries.data[is_match]
        return
    if isinstance(block, np.ndarray) and block.dtype.kind in "iub":
        return
    if isinstance(block, CategoricalColumn) and block.levels.count(MISSING_LEVEL) == 1 and block.codes.all():
        return
    n, p = block.shape
    chunk_size = max(CONVERSION_CHUNK_SIZE // 8 // p, 1)
    for start in range(0, n, chunk_size):
        values = to_dense(block, slice(start, start + chunk_size))
        with np.errstate(over="ignore"):  # A long double may overflow float64.
            values = values.astype(np.float64) if values.itemsize > 8 else values
        if (is_match := predicate(values)).any():
            rows, columns = np.divmod(np.flatnonzero(is_match), p)
            yield start + rows, columns, values[rows, columns]
