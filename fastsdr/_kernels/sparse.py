"""Moments and projections of sparse rows, at a cost that depends on the number of nonzero entries."""

from typing import NamedTuple

import numpy as np

from .._jit import empty, internal_kernel, jitable, kernel, view_flat, zeros
from .._jit.simd import LANES, PANEL_WIDTH, load, load_address, splat, store
from .._typing import MutableIndexVector, MutableMatrix, UInt32Vector, Vector
from .moments import RawSums
from .projection import PackedMatrix
from .rows import (
    FLOAT64,
    ColumnScaler,
    RowRangeView,
    get_row_address,
    get_sparse_entry,
    get_sparse_row_range,
    is_all_finite,
)
from .slicing import write_slice_indices

CHUNK_SIZE = 2**15  # Maximum number of values in a chunk of rows, unless one row is longer.


class SparseRows(NamedTuple):
    """A chunk of scaled rows without their zeros. Row i has `counts[i]` entries, from flat index `i * p`.

    Scaling makes zeros nonzero in a column whose shift is not 0, so those columns are always stored, as the first
    `shifted_count` entries of each row.
    """

    columns: UInt32Vector
    values: MutableMatrix
    counts: MutableIndexVector
    shifted_indices: MutableIndexVector  # Entry index of each shifted column; -1 for the other columns.
    shifted_count: int


@internal_kernel
def _allocate_sparse_rows(X: RowRangeView, scaler: ColumnScaler) -> SparseRows:
    """Return a buffer for a chunk of rows of `X`, with entries reserved for the columns that `scaler` shifts."""
    row_count = max(min(CHUNK_SIZE // X.p, X.n), 1)
    columns = empty(row_count * X.p, np.uint32)
    shifted_indices = empty(X.p, np.int64)
    shifted_count = 0
    for j in range(X.p):
        shifted_indices[j] = -1
        if scaler.shift[j] != 0:
            shifted_indices[j] = shifted_count
            for i in range(row_count):
                columns[i * X.p + shifted_count] = j
            shifted_count += 1
    return SparseRows(columns, empty((row_count, X.p)), empty(row_count, np.int64), shifted_indices, shifted_count)


@jitable
def _add_entry(entries: SparseRows, scaler: ColumnScaler, i: int, j: int, value: float) -> None:
    """Store the scaled `value` at row `i` and column `j` of `entries`, unless it is a zero in an unshifted column."""
    row = np.uint64(i)
    column = np.uint64(j)
    entry_index = entries.shifted_indices[column]
    if entry_index < 0:
        entry_index = entries.counts[row]
        entries.columns[np.uint64(i * len(entries.shifted_indices) + entry_index)] = j
        entries.counts[row] += value != 0
    entries.values[row, np.uint64(entry_index)] = (value - scaler.shift[column]) * scaler.scale[column]


@internal_kernel
def _read_entries(X: RowRangeView, start: int, row_count: int, scaler: ColumnScaler, entries: SparseRows) -> None:
    """Fill `entries` with `row_count` scaled rows of `X`, from row `start`."""
    for entry_index in range(entries.shifted_count):
        j = entries.columns[entry_index]
        for i in range(row_count):
            entries.values[i, entry_index] = -scaler.shift[j] * scaler.scale[j]
    for i in range(row_count):
        entries.counts[i] = entries.shifted_count
    first_column = 0
    for block_index in range(len(X.blocks)):
        block = X.blocks[block_index]
        if block["indptr_address"]:
            for i in range(row_count):
                begin, end = get_sparse_row_range(X, block_index, start + i)
                for index in range(begin, end):
                    j, value = get_sparse_entry(X, block_index, index)
                    _add_entry(entries, scaler, i, first_column + j, value)
        else:
            base_address = get_row_address(X, block_index, start)
            row_stride = block["row_stride"]
            dtype_code = block["dtype_code"]
            for j in range(block["column_count"]):
                address = base_address + j * block["column_stride"]
                for i in range(row_count):
                    value = (
                        load_address(address + i * row_stride, FLOAT64)
                        if dtype_code == FLOAT64
                        else load_address(address + i * row_stride, dtype_code)
                    )
                    _add_entry(entries, scaler, i, first_column + j, value)
        first_column += block["column_count"]


@kernel
def accumulate_sparse_slices(
    X: RowRangeView, y: Vector, weights: Vector, cuts: Vector, scaler: ColumnScaler, raw_sums: RawSums
) -> None:
    """Add the rows of `X` to `raw_sums` for all slices; the sparse counterpart of `accumulate_slices`.

    Each product is added to either triangle of a Gram matrix, so call `add_lower_to_upper` afterward.
    """
    entries = _allocate_sparse_rows(X, scaler)
    width = raw_sums.sums.shape[1]
    columns = entries.columns
    values = view_flat(entries.values)
    grams = view_flat(raw_sums.grams)
    chunk_size = len(entries.counts)
    slice_indices = zeros(chunk_size, np.uint32)
    for start in range(0, X.n, chunk_size):
        row_count = min(chunk_size, X.n - start)
        if len(cuts):
            write_slice_indices(y[start : start + row_count], cuts, slice_indices)
        _read_entries(X, start, row_count, scaler, entries)
        for i in range(row_count):
            s = slice_indices[i]
            weight = weights[start + i] if len(weights) else 1.0
            raw_sums.row_counts[s] += weight > 0
            raw_sums.weights[s] += weight
            raw_sums.squared_weights[s] += weight * weight
            gram_offset = s * width * width if len(raw_sums.grams) > 1 else 0
            end = np.uint64(i * X.p + entries.counts[i])
            for a in range(np.uint64(i * X.p), end):
                weighted_value = weight * values[a]
                row_offset = np.uint64(gram_offset + columns[a] * width)
                raw_sums.sums[s, columns[a]] += weighted_value
                for b in range(a, end):
                    grams[row_offset + columns[b]] += weighted_value * values[b]


@kernel
def add_lower_to_upper(gram: MutableMatrix) -> None:
    """Add the strict lower triangle of `gram` to its upper triangle, in place."""
    for block_start in range(0, len(gram), 16):
        for j in range(block_start, len(gram)):
            for i in range(block_start, min(block_start + 16, j)):
                gram[i, j] += gram[j, i]


@kernel
def project_sparse(
    X: RowRangeView, scaler: ColumnScaler, matrix: PackedMatrix, offset: Vector, out: MutableMatrix
) -> bool:
    """Set `out = scaled X @ matrix - offset` for sparse `X`, and return whether `out` is finite."""
    entries = _allocate_sparse_rows(X, scaler)
    k = len(offset)
    chunk_size = len(entries.counts)
    sums = empty((len(matrix.panels), PANEL_WIDTH))
    is_finite = True
    for start in range(0, X.n, chunk_size):
        row_count = min(chunk_size, X.n - start)
        _read_entries(X, start, row_count, scaler, entries)
        for i in range(row_count):
            for first_output in range(0, k, LANES):
                panel_offset = first_output // PANEL_WIDTH * X.p * PANEL_WIDTH + first_output % PANEL_WIDTH
                total = splat(0.0)
                for a in range(np.uint64(entries.counts[i])):
                    column = entries.columns[np.uint64(i * X.p) + a]
                    total = total + splat(entries.values[i, a]) * load(
                        matrix.panels, panel_offset + column * PANEL_WIDTH
                    )
                store(sums, first_output, total)
            for j in range(k):
                out[start + i, j] = view_flat(sums)[j] - offset[j]
        is_finite &= is_all_finite(view_flat(out[start : start + row_count]))
    return is_finite
