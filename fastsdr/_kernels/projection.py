"""Products of the scaled rows of X with a matrix."""

from typing import NamedTuple

import numpy as np

from .._jit import internal_kernel, kernel, view_flat, zeros
from .._jit.simd import (
    LANES,
    PANEL_WIDTH,
    add_block_product,
    add_to,
    load,
    load_address,
    load_address_lanes,
    splat,
    store,
)
from .._typing import IndexVector, Matrix, MatrixStack, MutableMatrix, Vector
from .gram import PrefetchRange, compute_tile_stride, pad_width
from .rows import FLOAT64, ColumnScaler, RowRangeView, copy_rows, get_prefetch_range, get_row_address, is_all_finite

CHUNK_ROW_COUNT = 128  # Maximum rows per tile in `project_rows`.
COLUMN_CHUNK_ROW_COUNT = 512  # Maximum rows of one column that `project_columns` reads at a time.
MAX_COLUMNWISE_OUTPUTS = 4  # Maximum output count for which summing columns is faster than transposing them to rows.


class PackedMatrix(NamedTuple):
    """A matrix as panels of PANEL_WIDTH columns. Panel b is zero from row `depths[b]` on."""

    panels: MatrixStack
    depths: IndexVector
    column_count: int


@kernel
def pack_matrix(matrix: Matrix) -> PackedMatrix:
    """Return `matrix` packed into panels.

    The last panel keeps its full depth, so that a NaN anywhere in a row of X propagates to the product.
    """
    p, k = matrix.shape
    panel_count = (k + PANEL_WIDTH - 1) // PANEL_WIDTH
    panels = zeros((panel_count, p, PANEL_WIDTH))
    depths = zeros(panel_count, np.int64)
    for i in range(p):
        for j in range(k):
            panels[j // PANEL_WIDTH, i, j % PANEL_WIDTH] = matrix[i, j]
            if matrix[i, j] != 0 or j == k - 1:
                depths[j // PANEL_WIDTH] = i + 1
    return PackedMatrix(panels, depths, k)


@internal_kernel
def multiply_tile(
    tile: Matrix, row_count: int, matrix: PackedMatrix, out: MutableMatrix, prefetch_range: PrefetchRange
) -> None:
    """Set `out[:row_count] = tile[:row_count] @ matrix`, also writing to the padding of `out`.

    `prefetch_range` is a result of `get_prefetch_range`.
    """
    p = matrix.panels.shape[1]
    tile_stride = tile.shape[1]
    out_stride = out.shape[1]
    prefetch_stride = prefetch_range[1] * LANES // p
    for index in range(0, pad_width(row_count) * out_stride, LANES):
        store(out, index, splat(0.0))
    for b in range(len(matrix.panels)):
        vector_count = min((pad_width(matrix.column_count) - b * PANEL_WIDTH) // LANES, 3)
        panel = (matrix.panels, b * p * PANEL_WIDTH, PANEL_WIDTH)
        for i in range(0, row_count, LANES):
            rows = (tile, i * tile_stride, tile_stride, 1)
            target = (out, i * out_stride + b * PANEL_WIDTH, out_stride)
            add_block_product(
                vector_count,
                matrix.depths[b],
                1.0,
                rows,
                panel,
                target,
                (prefetch_range[0] + i * prefetch_range[1], prefetch_stride),
            )


@kernel
def project_rows(
    X: RowRangeView, scaler: ColumnScaler, matrix: PackedMatrix, offset: Vector, out: MutableMatrix
) -> bool:
    """Set `out = scaled X @ matrix - offset` by register blocks, and return whether the product is finite."""
    k = len(offset)
    chunk_size = pad_width(min(CHUNK_ROW_COUNT, X.n))
    is_finite = True
    tile = zeros((chunk_size, compute_tile_stride(pad_width(X.p))))
    projected = zeros((chunk_size, compute_tile_stride(pad_width(k))))
    flat_projected = view_flat(projected)
    for start in range(0, X.n, chunk_size):
        row_count = min(chunk_size, X.n - start)
        copy_rows(X, start, scaler, tile[:row_count])
        multiply_tile(tile, row_count, matrix, projected, get_prefetch_range(X, start + row_count, tile))
        is_finite &= is_all_finite(flat_projected)
        out_chunk = out[start : start + row_count]
        if k <= 8:  # Make the longer loop the inner one.
            for j in range(k):
                for i in range(row_count):
                    out_chunk[i, j] = projected[i, j] - offset[j]
        else:
            for i in range(row_count):
                for j in range(k):
                    out_chunk[i, j] = projected[i, j] - offset[j]
    return is_finite


@kernel
def project_bounded_rows(X: Matrix, limits: Matrix, matrix: Matrix, out: MutableMatrix) -> bool:
    """Add `(X - center) @ matrix` to the leading columns of `out`, where `limits` has the rows low, center and high.

    Return False, leaving `out` incomplete, if a value of X is outside [low, high] or the product is not finite.
    """
    for i in range(len(X)):
        for j in range(len(matrix)):
            if not limits[0, j] <= X[i, j] <= limits[2, j]:
                return False
            centered = X[i, j] - limits[1, j]
            for c in range(matrix.shape[1]):
                out[i, c] += centered * matrix[j, c]
        for c in range(matrix.shape[1]):
            if not np.isfinite(out[i, c]):
                return False
    return True


@kernel
def project_columns(
    X: RowRangeView, scaler: ColumnScaler, matrix: PackedMatrix, offset: Vector, out: MutableMatrix
) -> bool:
    """Set `out = scaled X @ matrix - offset` column by column, and return whether the product is finite.

    `out` has at most MAX_COLUMNWISE_OUTPUTS columns, and each column of `X` must be contiguous.
    """
    k = len(offset)
    is_finite = True
    column = zeros(COLUMN_CHUNK_ROW_COUNT)
    sums = zeros((k, COLUMN_CHUNK_ROW_COUNT))
    for start in range(0, X.n, COLUMN_CHUNK_ROW_COUNT):
        row_count = min(COLUMN_CHUNK_ROW_COUNT, X.n - start)
        j = 0
        vectorized_stop = row_count // LANES * LANES
        for index in range(0, k * COLUMN_CHUNK_ROW_COUNT, LANES):
            store(sums, index, splat(0.0))
        for g in range(len(X.blocks)):
            row_stride = X.blocks[g]["row_stride"]
            dtype_code = X.blocks[g]["dtype_code"]
            for block_column in range(X.blocks[g]["column_count"]):
                address = get_row_address(X, g, start) + block_column * X.blocks[g]["column_stride"]
                shift = scaler.shift[j]
                scale = scaler.scale[j]
                for i in range(0, vectorized_stop, LANES):
                    values = (
                        load_address_lanes(address + 8 * i, FLOAT64)
                        if dtype_code == FLOAT64
                        else load_address_lanes(address + i * row_stride, dtype_code)
                    )
                    store(column, i, (values - splat(shift)) * splat(scale))
                for i in range(vectorized_stop, row_count):
                    column[i] = (load_address(address + i * row_stride, dtype_code) - shift) * scale
                for c in range(k):
                    coefficient = splat(matrix.panels[0, j, c])
                    for i in range(0, row_count, LANES):
                        add_to(sums, c * COLUMN_CHUNK_ROW_COUNT + i, coefficient * load(column, i))
                j += 1
        for c in range(k):
            is_finite &= is_all_finite(sums[c, :row_count])
            for i in range(np.uint64(row_count)):
                out[np.uint64(start) + i, c] = sums[c, i] - offset[c]
    return is_finite
