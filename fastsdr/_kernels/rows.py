"""Reading of the caller's X in place, into float64 tiles."""

from typing import Annotated, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from .._jit import empty, internal_kernel, jitable, kernel, zeros
from .._jit.simd import DTYPES, LANES, from_bits, load, load_address, load_address_lanes, prefetch, store, to_bits
from .._typing import FloatArray, MutableMatrix, StridedMatrix, UInt32Vector, Vector
from .gram import PrefetchRange, make_null_prefetch, pad_width

ITEM_SIZES = tuple(dtype.itemsize for dtype in DTYPES)
FLOAT64, FLOAT32, INT64, INT32 = range(4)  # Dtype codes, which are indices into DTYPES.
EXPONENT_MASK = 0x7FF << 52  # The exponent bits of a float64.
CACHE_LINE = 64  # Bytes.
MIN_LONG_ROW_WIDTH = 96  # Minimum column count for which reading each row separately is efficient.

# A block is a set of evenly spaced columns with dtype `DTYPES[dtype_code]`. Strides are in bytes.
_DENSE_FIELDS = ("address", "row_stride", "column_stride", "column_count", "dtype_code")
# If `indptr_address` is not 0, the block is a CSR matrix whose values are at `address`, `column_stride` apart. If
# `row_indices_address` is not 0, the block consists of the matrix rows listed there, `row_stride` apart.
_SPARSE_FIELDS = (
    "indptr_address",
    "indices_address",
    "index_dtype_code",
    "row_indices_address",
    "row_indices_dtype_code",
)
BLOCK_DESCRIPTOR = np.dtype([(name, np.int64) for name in _DENSE_FIELDS + _SPARSE_FIELDS])
type BlockDescriptors = Annotated[NDArray[np.void], numba.from_dtype(BLOCK_DESCRIPTOR)[::1]]


class RowRangeView(NamedTuple):
    """A view of `n` rows and `p` columns of X, from `first_row`.

    An array is one column block and a data frame is several, so one kernel signature reads both.
    """

    blocks: BlockDescriptors
    p: int
    first_row: int
    n: int

    @property
    def size(self) -> int:
        """The number of values in the view."""
        return self.n * self.p


class ColumnScaler(NamedTuple):
    """The map `(x - shift) * scale` that kernels apply to each row, so that squares neither cancel nor overflow."""

    shift: Vector
    scale: Vector

    def inverse_transform(self, scaled: FloatArray) -> FloatArray:
        """Return the `scaled` values in the units of X."""
        return self.shift + scaled / self.scale


@internal_kernel
def view_matrix(X: StridedMatrix) -> RowRangeView:
    """Return a view of all rows of `X`. The caller must keep `X` alive while the view is in use."""
    blocks = zeros(1, BLOCK_DESCRIPTOR)
    block = blocks[0]
    block["address"] = np.int64(X.ctypes.data)
    block["row_stride"] = X.strides[0]
    block["column_stride"] = X.strides[1]
    block["column_count"] = X.shape[1]
    block["dtype_code"] = FLOAT64
    return RowRangeView(blocks, X.shape[1], 0, X.shape[0])


@internal_kernel
def append_column(X: RowRangeView, column: Vector) -> RowRangeView:
    """Return a view of `X` with `column` appended. The caller must keep `column` alive while the view is in use."""
    blocks = empty(len(X.blocks) + 1, X.blocks.dtype)
    for block_index in range(len(X.blocks)):
        blocks[block_index] = X.blocks[block_index]
    new_block = blocks[-1]
    new_block["address"] = np.int64(column.ctypes.data) - 8 * X.first_row
    new_block["row_stride"] = new_block["column_stride"] = 8
    new_block["column_count"] = 1
    new_block["dtype_code"] = FLOAT64
    new_block["indptr_address"] = 0
    return RowRangeView(blocks, X.p + 1, X.first_row, X.n)


@jitable
def get_row_address(X: RowRangeView, block_index: int, row: int) -> int:
    """Return the address of `row` of the view `X` in the dense block `block_index`."""
    return X.blocks[block_index]["address"] + (X.first_row + row) * X.blocks[block_index]["row_stride"]


@jitable
def _load_index(address: int, index: int, dtype_code: int) -> int:
    """Return entry `index` of the int32 or int64 array at `address`."""
    return int(
        load_address(address + 4 * index, INT32) if dtype_code == INT32 else load_address(address + 8 * index, INT64)
    )


@jitable
def get_sparse_row_range(X: RowRangeView, block_index: int, row: int) -> tuple[int, int]:
    """Return the half-open range of the stored entries of `row` in the sparse block `block_index`."""
    block = X.blocks[block_index]
    row = X.first_row + row
    if block["row_indices_address"]:
        row = int(
            load_address(block["row_indices_address"] + row * block["row_stride"], block["row_indices_dtype_code"])
        )
    start = _load_index(block["indptr_address"], row, block["index_dtype_code"])
    stop = _load_index(block["indptr_address"], row + 1, block["index_dtype_code"])
    return start, stop


@jitable
def get_sparse_entry(X: RowRangeView, block_index: int, index: int) -> tuple[int, float]:
    """Return the column and the value of the stored entry `index` in the sparse block `block_index`."""
    block = X.blocks[block_index]
    value = load_address(block["address"] + index * block["column_stride"], block["dtype_code"])
    return _load_index(block["indices_address"], index, block["index_dtype_code"]), value


@jitable
def get_rows_per_read(X: RowRangeView) -> int:
    """Return the fastest row count for `read_rows`: small for row-major `X`, large for column-major or sparse `X`."""
    block = X.blocks[0]
    if abs(block["column_stride"]) >= abs(block["row_stride"]) or block["indptr_address"]:
        return 256
    return 8 + 1024 // block["column_count"] // 8 * 8


@jitable
def get_prefetch_range(X: RowRangeView, row: int, tile: FloatArray) -> PrefetchRange:
    """Return the address of `row` and the row stride, or a null range if rows of `X` are not worth prefetching."""
    block = X.blocks[0]
    if 0 < block["column_stride"] < block["row_stride"] <= 32 * block["column_count"]:
        return get_row_address(X, 0, row), block["row_stride"], 0
    return make_null_prefetch(tile)


@jitable
def has_adjacent_float64_rows(X: RowRangeView) -> bool:
    """Return whether `X` is one float64 block of contiguous rows that fill a vector and have small gaps at most."""
    block = X.blocks[0]
    if len(X.blocks) > 1 or block["indptr_address"] or block["dtype_code"] != FLOAT64 or block["column_stride"] != 8:
        return False
    return X.p >= LANES and 0 < block["row_stride"] <= 8 * X.p + CACHE_LINE


def has_long_rows(X: RowRangeView) -> bool:
    """Return whether each row of `X` is contiguous and has at least MIN_LONG_ROW_WIDTH columns."""
    block = X.blocks[0]
    is_contiguous = block["indptr_address"] == 0 and block["column_stride"] == ITEM_SIZES[block["dtype_code"]]
    return bool(is_contiguous) and len(X.blocks) == 1 and X.p >= MIN_LONG_ROW_WIDTH


@internal_kernel
def make_index_range(count: int) -> UInt32Vector:
    """Return `arange(count)` as uint32."""
    indices = empty(count, np.uint32)
    for i in range(count):
        indices[i] = i
    return indices


@internal_kernel
def _read_sparse(
    X: RowRangeView,
    block_index: int,
    start: int,
    tile_indices: UInt32Vector,
    first_column: int,
    scaler: ColumnScaler,
    tile: MutableMatrix,
) -> None:
    """Write the scaled rows of the sparse block `block_index` to `tile` from `first_column`, as in `read_rows`."""
    for i in range(len(tile_indices)):
        for j in range(np.uint64(first_column), np.uint64(first_column + X.blocks[block_index]["column_count"])):
            tile[tile_indices[i], j] = (0.0 - scaler.shift[j]) * scaler.scale[j]
        begin, end = get_sparse_row_range(X, block_index, start + i)
        for index in range(begin, end):
            column, value = get_sparse_entry(X, block_index, index)
            tile_column = first_column + column
            tile[tile_indices[i], tile_column] = (value - scaler.shift[tile_column]) * scaler.scale[tile_column]


@internal_kernel
def read_rows(
    X: RowRangeView, start: int, tile_indices: UInt32Vector, scaler: ColumnScaler, tile: MutableMatrix
) -> None:
    """Set `tile[tile_indices[i]]` to the scaled row `start + i` of `X`.

    This is fastest for `get_rows_per_read(X)` rows.
    """
    tile_stride = tile.shape[1]
    first_column = 0
    for block_index in range(len(X.blocks)):
        block = X.blocks[block_index]
        base_address = get_row_address(X, block_index, start)
        row_stride = block["row_stride"]
        column_stride = block["column_stride"]
        column_count = block["column_count"]
        dtype_code = block["dtype_code"]
        if block["indptr_address"]:
            _read_sparse(X, block_index, start, tile_indices, first_column, scaler, tile)
        elif column_count >= MIN_LONG_ROW_WIDTH and column_stride == ITEM_SIZES[dtype_code]:
            block_shift, block_scale = scaler.shift[first_column:], scaler.scale[first_column:]
            for i in range(len(tile_indices)):
                address = base_address + i * row_stride
                destination = tile_indices[i] * tile_stride + first_column
                j = 0
                if dtype_code == FLOAT64:  # A separate loop avoids testing `dtype_code` for every vector.
                    while j + LANES <= column_count:
                        values = load_address_lanes(address + 8 * j, FLOAT64)
                        store(tile, destination + j, (values - load(block_shift, j)) * load(block_scale, j))
                        j += LANES
                for vector_start in range(j, column_count, LANES):
                    j = min(vector_start, column_count - LANES)
                    values = load_address_lanes(address + j * column_stride, dtype_code)
                    store(tile, destination + j, (values - load(block_shift, j)) * load(block_scale, j))
        elif column_count >= LANES and column_stride == ITEM_SIZES[dtype_code]:
            for vector_start in range(0, column_count, LANES):
                # The last vector overlaps the previous one, so that it does not read past the row.
                j = vector_start if vector_start + LANES < column_count else column_count - LANES
                address = base_address + j * column_stride
                column = first_column + j
                shifts = load(scaler.shift, column)
                scales = load(scaler.scale, column)
                if dtype_code == FLOAT64:  # A separate loop avoids testing `dtype_code` for every row.
                    for i in range(len(tile_indices)):
                        values = load_address_lanes(address + i * row_stride, FLOAT64)
                        store(tile, tile_indices[i] * tile_stride + column, (values - shifts) * scales)
                else:
                    for i in range(len(tile_indices)):
                        values = load_address_lanes(address + i * row_stride, dtype_code)
                        store(tile, tile_indices[i] * tile_stride + column, (values - shifts) * scales)
        else:
            for j in range(column_count):
                address = base_address + j * column_stride
                destination = np.uint64(first_column + j)
                shift = scaler.shift[destination]
                scale = scaler.scale[destination]
                if row_stride == ITEM_SIZES[dtype_code]:
                    next_column_address = (
                        address + column_stride
                        if j + 1 < column_count
                        else get_row_address(X, (block_index + 1) % len(X.blocks), start)
                    )
                    for offset in range(0, len(tile_indices) * row_stride, CACHE_LINE):
                        prefetch(next_column_address + offset)
                if dtype_code == FLOAT64:
                    for i in range(len(tile_indices)):
                        tile[tile_indices[i], destination] = (
                            load_address(address + i * row_stride, FLOAT64) - shift
                        ) * scale
                else:
                    for i in range(len(tile_indices)):
                        tile[tile_indices[i], destination] = (
                            load_address(address + i * row_stride, dtype_code) - shift
                        ) * scale
        first_column += column_count


@kernel
def copy_rows(X: RowRangeView, start: int, scaler: ColumnScaler, out: MutableMatrix) -> None:
    """Set `out[i]` to the scaled row `start + i` of `X`."""
    tile_indices = make_index_range(min(get_rows_per_read(X), len(out)))
    for chunk_start in range(0, len(out), len(tile_indices)):
        out_chunk = out[chunk_start : chunk_start + len(tile_indices)]
        read_rows(X, start + chunk_start, tile_indices[: len(out_chunk)], scaler, out_chunk)


@internal_kernel
def make_identity_scaler(p: int) -> ColumnScaler:
    """Return the scaler that leaves `p` columns unchanged."""
    scale = empty(p)
    for j in range(p):
        scale[j] = 1.0
    return ColumnScaler(zeros(p), scale)


@internal_kernel
def _compute_median_of_three(a: float, b: float, c: float) -> float:
    """Return the median of `a`, `b` and `c`."""
    return max(min(a, b), min(max(a, b), c))


@kernel
def compute_binary_scale(spread: float) -> float:
    """Return the power of two that scales `spread` into [1, 2). Multiplying by it causes no rounding error."""
    return 1 / from_bits(to_bits(min(max(spread, 1e-300), 1e300)) & EXPONENT_MASK)


@kernel
def estimate_scaler(X: RowRangeView, weights: Vector) -> ColumnScaler:
    """Return a scaler from nine rows of `X` with positive `weights`.

    The shift is a median of medians, and the scale is a power of two.
    """
    tile = zeros((9, pad_width(X.p)))
    tile_indices = make_index_range(9)
    identity_scaler = make_identity_scaler(X.p)
    for i in range(9):
        row = (2 * i + 1) * X.n // 18
        for _ in range(len(weights)):
            if weights[row] > 0:
                break
            row = row + 1 if row + 1 < X.n else 0
        read_rows(X, row, tile_indices[i : i + 1], identity_scaler, tile)
    shift = empty(X.p)
    scale = empty(X.p)
    for j in range(X.p):
        shift[j] = _compute_median_of_three(
            _compute_median_of_three(tile[0, j], tile[3, j], tile[6, j]),
            _compute_median_of_three(tile[1, j], tile[4, j], tile[7, j]),
            _compute_median_of_three(tile[2, j], tile[5, j], tile[8, j]),
        )
        spread = 0.0
        for i in range(9):
            spread = max(spread, abs(tile[i, j] - shift[j]))
        scale[j] = compute_binary_scale(spread or abs(shift[j]) or 1.0)
    return ColumnScaler(shift, scale)


@kernel
def is_all_finite(values: Vector) -> bool:
    """Return whether `values` contains no NaN and no infinity."""
    has_nonfinite = 0
    for i in range(len(values)):
        has_nonfinite |= (to_bits(values[i]) & EXPONENT_MASK) == EXPONENT_MASK
    return has_nonfinite == 0
