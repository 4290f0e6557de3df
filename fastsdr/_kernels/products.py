"""Fourth moments as the Gram matrix of product features, built tile by tile so that no n x q array is allocated."""

import numpy as np

from .._jit import empty, internal_kernel, kernel, zeros
from .._jit.simd import LANES, load, splat, store
from .._typing import FloatArray, Matrix, MutableMatrix, UInt32Vector, Vector
from .gram import BLOCK_DEPTH, add_gram, allocate_panels, compute_tile_stride, make_null_prefetch, pad_width
from .linear_algebra import copy_submatrix, mirror_upper_triangle
from .projection import pack_matrix, project_rows
from .rows import ColumnScaler, RowRangeView

CHUNK_ROW_COUNT = 1024  # Maximum rows that are projected at a time.
# Rows whose features are computed together, because loops over columns are too short to be innermost. The last group
# is padded with stale rows, which are not passed to `add_gram`.
GROUP_ROW_COUNT = BLOCK_DEPTH // 8


@kernel
def add_products(t: Matrix, factors: Vector, include_linear: bool, gram: MutableMatrix) -> None:
    """Add to `gram` the Gram matrix of the features of the rows `t` = (v, e), each multiplied by its `factors` entry.

    The features are 1, then v if `include_linear`, then v_i v_j for i <= j, then e. `gram` may cover only the leading
    features. Empty `factors` mean 1.
    """
    r = t.shape[1] - 1
    width = gram.shape[1]
    # Both tiles are padded by one SIMD vector, because features are copied in whole vectors.
    tile_stride = compute_tile_stride(width + LANES)
    features = zeros((BLOCK_DEPTH, tile_stride))
    panels = allocate_panels(width)
    v_stride = r + LANES
    v = zeros((GROUP_ROW_COUNT, v_stride))
    group_factors = zeros(GROUP_ROW_COUNT)
    for start in range(0, len(t), BLOCK_DEPTH):
        row_count = min(BLOCK_DEPTH, len(t) - start)
        for group_start in range(0, row_count, GROUP_ROW_COUNT):
            group_size = min(GROUP_ROW_COUNT, row_count - group_start)
            group_offset = group_start * tile_stride
            for k in range(np.uint64(group_size)):
                row = np.uint64(start + group_start) + k
                group_factors[k] = factors[row] if len(factors) else 1.0
                for j in range(np.uint64(r)):
                    v[k, j] = t[row, j]
            for k in range(GROUP_ROW_COUNT):
                features[group_start + k, 0] = group_factors[k]
            destination = group_offset + 1
            if include_linear:
                for j in range(0, r, LANES):
                    for k in range(GROUP_ROW_COUNT):
                        store(
                            features,
                            destination + k * tile_stride + j,
                            splat(group_factors[k]) * load(v, k * v_stride + j),
                        )
                destination += r
            for i in range(r):
                for j in range(0, r - i, LANES):
                    for k in range(GROUP_ROW_COUNT):
                        scaled_component = splat(group_factors[k] * v[k, np.uint64(i)])
                        store(
                            features,
                            destination + k * tile_stride + j,
                            scaled_component * load(v, k * v_stride + i + j),
                        )
                destination += r - i
            for k in range(group_size):
                features[group_start + k, destination - group_offset] = group_factors[k] * t[start + group_start + k, r]
        add_gram(features, 0, row_count, 1.0, panels, gram, make_null_prefetch(features))


@internal_kernel
def compute_weighted_products(
    X: RowRangeView, weights: Vector, scaler: ColumnScaler, matrix: Matrix, offsets: Vector
) -> FloatArray:
    """Return the weighted Gram matrix of all features of `add_products`, for `t = scaled X @ matrix - offsets`."""
    r = len(offsets) - 1
    packed = pack_matrix(matrix)
    width = pad_width(2 + r + r * (r + 1) // 2)
    gram = zeros((width, width))
    t = empty((CHUNK_ROW_COUNT, r + 1))
    sqrt_weights = empty(len(weights))
    for i in range(len(weights)):
        sqrt_weights[i] = np.sqrt(weights[i])
    for start in range(0, X.n, CHUNK_ROW_COUNT):
        row_count = min(CHUNK_ROW_COUNT, X.n - start)
        project_rows(
            RowRangeView(X.blocks, X.p, X.first_row + start, row_count), scaler, packed, offsets, t[:row_count]
        )
        add_products(t[:row_count], sqrt_weights[start : start + row_count], True, gram)
    mirror_upper_triangle(gram)
    return gram


@kernel
def compute_kronecker_grams(
    t: Matrix, slice_indices: UInt32Vector, offsets: Matrix, factors: Vector, weights: Vector, r: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the Gram matrix of `weight * kron(v, u)` and two sums of norms, for each group v of `r` columns of `t`.

    A row of `t` in slice s holds `u - offsets[s]`, followed by the groups. The sums over rows are those of
    `weight**2 * |v|**2 * factors[s]` and of `weight**2 * |v|**4`.
    """
    h = offsets.shape[1]
    group_count = (t.shape[1] - h) // r
    width = pad_width(h * r)
    tile_stride = compute_tile_stride(width + LANES)
    u = zeros((BLOCK_DEPTH, pad_width(h)))
    features = zeros((BLOCK_DEPTH, tile_stride))
    panels = allocate_panels(width)
    grams = zeros((group_count, width, width))
    norm_sums = zeros(group_count)
    squared_norm_sums = zeros(group_count)
    squared_weights = empty(BLOCK_DEPTH)
    balanced_weights = empty(BLOCK_DEPTH)
    v = zeros(GROUP_ROW_COUNT)
    squared_norms = empty(GROUP_ROW_COUNT)
    for start in range(0, len(t), BLOCK_DEPTH):
        row_count = min(BLOCK_DEPTH, len(t) - start)
        for row in range(row_count):
            weight = weights[start + row] if len(weights) else 1.0
            for s in range(h):
                u[row, s] = weight * (t[start + row, s] + offsets[slice_indices[start + row], s])
            squared_weights[row] = weight * weight
            balanced_weights[row] = weight * weight * factors[slice_indices[start + row]]
        for group in range(group_count):
            norm_sum = squared_norm_sum = 0.0
            for group_start in range(0, row_count, GROUP_ROW_COUNT):
                group_size = min(GROUP_ROW_COUNT, row_count - group_start)
                for k in range(GROUP_ROW_COUNT):
                    squared_norms[k] = 0.0
                for j in range(r):
                    for k in range(np.uint64(group_size)):
                        v[k] = t[np.uint64(start + group_start) + k, np.uint64(h + group * r + j)]
                        squared_norms[k] += v[k] ** 2
                    for s in range(0, h, LANES):
                        destination = group_start * tile_stride + j * h + s
                        source = group_start * u.shape[1] + s
                        for k in range(GROUP_ROW_COUNT):
                            store(
                                features, destination + k * tile_stride, splat(v[k]) * load(u, source + k * u.shape[1])
                            )
                for k in range(np.uint64(group_size)):
                    norm_sum += balanced_weights[np.uint64(group_start) + k] * squared_norms[k]
                    squared_norm_sum += squared_weights[np.uint64(group_start) + k] * squared_norms[k] ** 2
            norm_sums[group] += norm_sum
            squared_norm_sums[group] += squared_norm_sum
            add_gram(features, 0, row_count, 1.0, panels, grams[group], make_null_prefetch(features))
    return grams, norm_sums, squared_norm_sums


@internal_kernel
def compute_scaled_gram(t: Matrix, column_count: int, factors: Vector) -> FloatArray:
    """Return the Gram matrix of `t[:, :column_count] * factors[:, None]`."""
    width = pad_width(column_count)
    tile = zeros((BLOCK_DEPTH, compute_tile_stride(width)))
    panels = allocate_panels(width)
    gram = zeros((width, width))
    for start in range(0, len(t), BLOCK_DEPTH):
        row_count = min(BLOCK_DEPTH, len(t) - start)
        for i in range(np.uint64(row_count)):
            row = np.uint64(start) + i
            for j in range(np.uint64(column_count)):
                tile[i, j] = t[row, j] * factors[row]
        add_gram(tile, 0, row_count, 1.0, panels, gram, make_null_prefetch(tile))
    mirror_upper_triangle(gram)
    return copy_submatrix(gram, (0, column_count), (0, column_count))
