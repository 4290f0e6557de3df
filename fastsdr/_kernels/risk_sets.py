"""The sums from which the moments of risk sets are computed, in one pass over X. Empty `weights` mean equal weights."""

from typing import NamedTuple

import numpy as np

from .._jit import empty, kernel, zeros
from .._jit.simd import LANES, add_to, load, splat, store
from .._typing import MutableMatrix, MutableMatrixStack, UInt32Vector, Vector
from .gram import BLOCK_DEPTH, add_gram, allocate_panels, compute_tile_stride, make_null_prefetch
from .moments import bucket_rows
from .rows import ColumnScaler, RowRangeView, get_prefetch_range, get_rows_per_read, read_rows


class RiskPassPlan(NamedTuple):
    """How one pass treats the rows of each group, and the scaler of X."""

    gram_indices: UInt32Vector  # The Gram matrices to which each group is added.
    exposure_roots: Vector  # The square root of each group's exposure.
    scaler: ColumnScaler


class RiskSums(NamedTuple):
    """Weighted, uncentered sums of the scaled rows x. Columns are padded to whole SIMD vectors."""

    sums: MutableMatrix  # Of x, for each group.
    grams: MutableMatrixStack  # Of x x'; only the upper triangles are valid.
    exposure_grams: MutableMatrixStack  # Of exposure * x x'.


@kernel
def accumulate_risk_sums(
    X: RowRangeView, groups: UInt32Vector, weights: Vector, plan: RiskPassPlan, risk_sums: RiskSums
) -> None:
    """Add the rows of `X`, whose group indices are `groups`, to `risk_sums`."""
    sums, grams, exposure_grams = risk_sums
    gram_count, width = len(grams), sums.shape[1]
    chunk_size = min(max(1024, gram_count * min(BLOCK_DEPTH, width + 24)), max(BLOCK_DEPTH, 2**22 // width), X.n)
    rows_per_read = get_rows_per_read(X)
    tile_stride = compute_tile_stride(width)
    tile = zeros((chunk_size, tile_stride))
    panels = allocate_panels(width)
    gram_indices, tile_indices = empty(chunk_size, np.uint32), empty(chunk_size, np.uint32)
    exposure_roots = empty(chunk_size)
    offsets = zeros(gram_count + 1, np.int64)
    for start in range(0, X.n, chunk_size):
        row_count = min(chunk_size, X.n - start)
        for i in range(row_count):
            gram_indices[i] = plan.gram_indices[groups[start + i]]
        bucket_rows(gram_indices[:row_count], (0, gram_count), 0, tile_indices, offsets)
        for read_start in range(0, row_count, rows_per_read):
            read_stop = min(read_start + rows_per_read, row_count)
            read_rows(X, start + read_start, tile_indices[read_start:read_stop], plan.scaler, tile)
            for i in range(read_start, read_stop):
                group, row_start = groups[start + i], tile_indices[i] * tile_stride
                exposure_roots[tile_indices[i]] = plan.exposure_roots[group]
                weight_root = splat(np.sqrt(weights[start + i]) if len(weights) else 1.0)
                for j in range(0, width, LANES):
                    x = load(tile, row_start + j) * weight_root
                    store(tile, row_start + j, x)
                    add_to(sums, group * width + j, x * weight_root)
        prefetch_range = get_prefetch_range(X, start + row_count, tile)
        for g in range(gram_count):
            add_gram(tile, offsets[g], offsets[g + 1], 1.0, panels, grams[g], prefetch_range)
            for i in range(offsets[g], offsets[g + 1]):
                exposure_root = splat(exposure_roots[i])
                for j in range(i * tile_stride, i * tile_stride + width, LANES):
                    store(tile, j, load(tile, j) * exposure_root)
            add_gram(tile, offsets[g], offsets[g + 1], 1.0, panels, exposure_grams[g], make_null_prefetch(tile))
