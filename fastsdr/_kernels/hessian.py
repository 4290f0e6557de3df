"""The moment matrix of pHd: the sum of e x x', for a residual e that is linear in the row."""

import numpy as np

from .._jit import empty, internal_kernel, zeros
from .._jit.simd import LANES, load, select, splat, store, sum_lanes
from .._typing import FloatArray, Vector
from .gram import (
    BLOCK_DEPTH,
    MAX_UNPACKED_WIDTH,
    add_gram,
    add_gram_float32,
    allocate_panels,
    compute_tile_stride,
    pad_width,
    pad_width_for_precision,
)
from .linear_algebra import mirror_upper_triangle
from .rows import ColumnScaler, RowRangeView, copy_rows, get_prefetch_range, make_index_range


@internal_kernel
def compute_residual_products(
    XY: RowRangeView,
    weights: Vector,
    scaler: ColumnScaler,
    mean: Vector,
    residual_coefficients: Vector,
    use_float32: bool,
) -> tuple[FloatArray, float]:
    """Return the sums of `weight * e * x x'` (padded) and of `weight * e**2` over the rows (x, y) of `XY`.

    Each row is scaled by `scaler` and centered at `mean`, and `e = row @ residual_coefficients`. Empty `weights` mean
    equal weights. `use_float32` selects the precision of the Gram kernel.
    """
    width = pad_width(XY.p)
    gram_order = pad_width_for_precision(XY.p - 1, use_float32)
    chunk_size = 2 * BLOCK_DEPTH if width > MAX_UNPACKED_WIDTH else BLOCK_DEPTH
    tile_stride = compute_tile_stride(max(width, gram_order))
    gram = zeros((gram_order, gram_order))
    tile = zeros((chunk_size, tile_stride))
    partitioned_tile = zeros((chunk_size, tile_stride))
    panels = allocate_panels(gram_order)
    tile_indices = make_index_range(chunk_size)
    e = empty(chunk_size)
    row_factors = empty(chunk_size)
    padded_mean = zeros((1, tile_stride))
    coefficients = zeros((1, width))
    gram_kernel = add_gram_float32 if use_float32 else add_gram
    offset = residual_square_sum = 0.0
    for j in range(XY.p):
        padded_mean[0, j] = mean[j]
        coefficients[0, j] = residual_coefficients[j]
        offset += mean[j] * residual_coefficients[j]
    for start in range(0, XY.n, chunk_size):
        row_count = min(chunk_size, XY.n - start)
        copy_rows(XY, start, scaler, tile[:row_count])
        for i in range(0, row_count, 2):  # Two rows per iteration hide the latency of the sums.
            even_row_sum = odd_row_sum = splat(0.0)
            for j in range(0, width, LANES):
                even_row_sum = even_row_sum + load(tile, i * tile_stride + j) * load(coefficients, j)
                odd_row_sum = odd_row_sum + load(tile, (i + 1) * tile_stride + j) * load(coefficients, j)
            e[i] = sum_lanes(even_row_sum) - offset
            e[i + 1] = sum_lanes(odd_row_sum) - offset
        # A Gram matrix has no negative terms, so rows with e < 0 go to the end of the tile and are subtracted.
        nonnegative_count = 0
        chunk_square_sum = 0.0
        for i in range(row_count):
            row_factors[i] = abs(e[i]) * (weights[start + i] if len(weights) else 1.0)
            chunk_square_sum += row_factors[i] * abs(e[i])
            tile_indices[i] = select(e[i] >= 0, nonnegative_count, row_count - 1 - i + nonnegative_count)
            nonnegative_count += e[i] >= 0
        residual_square_sum += chunk_square_sum
        for i in range(row_count):
            row_factors[i] = np.sqrt(row_factors[i])
        for group_start in range(0, row_count, 16):
            for j in range(0, len(gram), LANES):
                column_means = load(padded_mean, j)
                for i in range(np.uint64(group_start), np.uint64(min(group_start + 16, row_count))):
                    store(
                        partitioned_tile,
                        tile_indices[i] * tile_stride + j,
                        (load(tile, np.int64(i) * tile_stride + j) - column_means) * splat(row_factors[i]),
                    )
        prefetch_range = get_prefetch_range(XY, start + row_count, tile)
        gram_kernel(partitioned_tile, 0, nonnegative_count, 1.0, panels, gram, prefetch_range)
        gram_kernel(partitioned_tile, nonnegative_count, row_count, -1.0, panels, gram, prefetch_range)
    mirror_upper_triangle(gram)
    return gram, residual_square_sum
