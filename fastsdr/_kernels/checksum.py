"""Floating-point sums over all cells of a table, for detecting data that changes between passes.

A checksum is a matrix with one column per column of z = [x, weight, y] - shift. Its rows are the shift, the sums of z
times each score of a row, and upper bounds on the sums of the absolute terms.
"""

import numpy as np

from .._jit import empty, internal_kernel, kernel, zeros
from .._jit.simd import LANES, add_to, load, load_address_lanes, prefetch, splat, sqrt, store, sum_lanes
from .._typing import FloatArray, Matrix, MutableMatrix, MutableVector, Vector
from .gram import PrefetchRange, pad_width
from .rows import (
    FLOAT64,
    ColumnScaler,
    RowRangeView,
    append_column,
    copy_rows,
    estimate_scaler,
    get_prefetch_range,
    get_row_address,
    get_sparse_entry,
    get_sparse_row_range,
    make_identity_scaler,
)

SCORE_COUNT = 3  # The scores of a row are 1, a combination of its responses, and a combination of its predictors.
SHIFT, SUMS, BOUNDS = 0, 1, 1 + SCORE_COUNT  # The first row of each part of a checksum.
CHECKSUM_ROW_COUNT = 1 + 2 * SCORE_COUNT
RESPONSE_SCORE, PREDICTOR_SCORE = range(2)  # The rows of a matrix of scores, or of their coefficients.
TILE_SIZE = 2048  # Values per tile, so that it stays in the L1 cache.
MIN_SQUARED_NORM = 1e-300  # Keeps a norm an upper bound if the squares underflow.


@internal_kernel
def _score_rows(
    rows: tuple[int, int], shift: Vector, coefficients: Vector, tile: MutableMatrix, out: MutableVector
) -> None:
    """Copy the float64 `rows` (address, stride) minus `shift` to `tile`, and write their predictor scores to `out`.

    `tile` has a multiple of 4 rows. The last vector of a row overlaps the one before it if `shift` does not fill whole
    vectors, and `coefficients` has one vector for each.
    """
    row_count, width = tile.shape
    stride = rows[1]
    for i in range(0, row_count, 4):
        a = b = c = d = splat(0.0)
        for vector_start in range(0, width, LANES):
            j = min(vector_start, len(shift) - LANES)
            address, destination = rows[0] + i * stride + 8 * j, i * width + j
            shifts, factors = load(shift, j), load(coefficients, vector_start)
            first = load_address_lanes(address, FLOAT64) - shifts
            second = load_address_lanes(address + stride, FLOAT64) - shifts
            third = load_address_lanes(address + 2 * stride, FLOAT64) - shifts
            fourth = load_address_lanes(address + 3 * stride, FLOAT64) - shifts
            store(tile, destination, first)
            store(tile, destination + width, second)
            store(tile, destination + 2 * width, third)
            store(tile, destination + 3 * width, fourth)
            a, b, c, d = a + factors * first, b + factors * second, c + factors * third, d + factors * fourth
        scores = out[i:]
        scores[0], scores[1], scores[2], scores[3] = sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)


@internal_kernel
def _add_sparse_row(
    X: RowRangeView, dense: RowRangeView, row: int, coefficients: Matrix, u: float, v: float, checksum: MutableMatrix
) -> float:
    """Add the sparse blocks of `row` to `checksum`, and return its predictor score, whose dense part is `v`."""
    for is_score_known in range(2):
        first_column = dense.p
        for block_index in range(len(dense.blocks), len(X.blocks)):
            begin, end = get_sparse_row_range(X, block_index, row)
            for index in range(begin, end):
                column, value = get_sparse_entry(X, block_index, index)
                j = first_column + column
                if is_score_known:
                    for k, term in enumerate((value, value * u, value * v)):
                        checksum[SUMS + k, j] += term
                        checksum[BOUNDS + k, j] += abs(term)
                else:
                    v += coefficients[PREDICTOR_SCORE, j] * value
            first_column += X.blocks[block_index]["column_count"]
    return v


@internal_kernel
def _add_tile(
    tile: Matrix, scores: Matrix, score_norms: Vector, next_rows: PrefetchRange, totals: MutableMatrix
) -> None:
    """Add the products of the columns of `tile`, which has an even row count, with the `scores` to `totals`.

    As many of `next_rows` (address, stride) are prefetched.
    """
    row_count, width = tile.shape
    prefetch_address, prefetch_step = next_rows[0], 2 * next_rows[1] * LANES // max(width, 1)
    u, v = scores[RESPONSE_SCORE], scores[PREDICTOR_SCORE]
    for j in range(0, width, LANES):
        sums = u_products = v_products = odd_u_products = odd_v_products = odd_squares = splat(0.0)
        squares = splat(MIN_SQUARED_NORM)
        for i in range(0, row_count, 2):  # Two rows per iteration hide the latency of the sums.
            prefetch(prefetch_address)
            prefetch_address += prefetch_step
            even, odd = load(tile, i * width + j), load(tile, (i + 1) * width + j)
            sums = sums + (even + odd)
            u_products = u_products + even * splat(u[np.uint64(i)])
            v_products = v_products + even * splat(v[np.uint64(i)])
            squares = squares + even * even
            odd_u_products = odd_u_products + odd * splat(u[np.uint64(i + 1)])
            odd_v_products = odd_v_products + odd * splat(v[np.uint64(i + 1)])
            odd_squares = odd_squares + odd * odd
        add_to(totals, SUMS * width + j, sums)
        add_to(totals, (SUMS + 1) * width + j, u_products + odd_u_products)
        add_to(totals, (SUMS + 2) * width + j, v_products + odd_v_products)
        # The Cauchy-Schwarz inequality, applied per tile so that one outlier does not loosen the bound of all rows.
        for k in range(SCORE_COUNT):
            add_to(totals, (BOUNDS + k) * width + j, sqrt(squares + odd_squares) * splat(score_norms[k]))


@internal_kernel
def _add_column(column: Vector, scores: Matrix, score_norms: Vector, j: int, checksum: MutableMatrix) -> None:
    """Add the products of `column`, which fills whole SIMD vectors, with the `scores` to column `j` of `checksum`."""
    sums = u_products = v_products = squares = splat(0.0)
    for i in range(0, len(column), LANES):
        values = load(column, i)
        sums = sums + values
        u_products = u_products + values * load(scores, RESPONSE_SCORE * scores.shape[1] + i)
        v_products = v_products + values * load(scores, PREDICTOR_SCORE * scores.shape[1] + i)
        squares = squares + values * values
    checksum[SUMS, j] += sum_lanes(sums)
    checksum[SUMS + 1, j] += sum_lanes(u_products)
    checksum[SUMS + 2, j] += sum_lanes(v_products)
    for k in range(SCORE_COUNT):
        checksum[BOUNDS + k, j] += np.sqrt(sum_lanes(squares) + MIN_SQUARED_NORM) * score_norms[k]


@kernel
def compute_checksum(
    X: RowRangeView, dense_block_count: int, weights: Vector, weight_scale: float, Y: Matrix, coefficients: Matrix
) -> FloatArray:
    """Return the checksum of the rows of `X` with nonzero `weights`. `Y` has one row per response.

    The blocks of `X` after the first `dense_block_count` are sparse, and are not shifted. `coefficients` has one column
    per column of the checksum. Empty `weights` mean 1, and all weights are multiplied by `weight_scale`.
    """
    p = 0
    for block_index in range(dense_block_count):
        p += X.blocks[block_index]["column_count"]
    dense = shifted = RowRangeView(X.blocks[:dense_block_count], p, X.first_row, X.n)
    for r in range(len(Y)):
        shifted = append_column(shifted, Y[r])
    shift = estimate_scaler(append_column(shifted, weights) if len(weights) else shifted, weights).shift
    scaler = ColumnScaler(shift, make_identity_scaler(p).scale)
    checksum = zeros((CHECKSUM_ROW_COUNT, X.p + 1 + len(Y)))
    checksum[SHIFT, X.p] = weight_scale * (shift[-1] if len(weights) else 1.0)
    for r in range(len(Y)):
        checksum[SHIFT, X.p + 1 + r] = shift[p + r]

    width, block = pad_width(p), X.blocks[0]
    is_contiguous = dense_block_count == 1 and block["dtype_code"] == FLOAT64 and block["column_stride"] == 8
    chunk_size = max(TILE_SIZE // max(width, 8), 16 if is_contiguous else 32) // 8 * 8
    tile, totals = zeros((chunk_size, width)), zeros((CHECKSUM_ROW_COUNT, width))
    columns, scores, score_norms = zeros((1 + len(Y), chunk_size)), zeros((2, chunk_size)), empty(SCORE_COUNT)
    u, v = scores[RESPONSE_SCORE], scores[PREDICTOR_SCORE]
    no_shift, padded_coefficients, overlapping_coefficients = zeros(width), zeros(width), zeros(width)
    for j in range(p):
        padded_coefficients[j] = coefficients[PREDICTOR_SCORE, j]
        overlapping_coefficients[j if j < width - LANES else j + width - p] = coefficients[PREDICTOR_SCORE, j]
    for start in range(0, X.n, chunk_size):
        row_count = min(chunk_size, X.n - start)
        padded_count = (row_count + 7) // 8 * 8
        if is_contiguous and p >= LANES and row_count == padded_count:
            rows = get_row_address(X, 0, start), block["row_stride"]
            _score_rows(rows, shift[:p], overlapping_coefficients, tile[:padded_count], v)
        else:
            if p:
                copy_rows(dense, start, scaler, tile[:row_count])
            _score_rows(
                (int(np.int64(tile.ctypes.data)), 8 * width), no_shift, padded_coefficients, tile[:padded_count], v
            )
        for c in range(0 if len(weights) else 1, len(columns)):
            source, factor = (Y[c - 1][start:], 1.0) if c else (weights[start:], weight_scale)
            column, column_shift = columns[c], checksum[SHIFT, X.p + c]
            for i in range(row_count):
                column[i] = factor * source[i] - column_shift
        for i in range(0 if len(weights) else row_count, padded_count):
            if i >= row_count or weights[start + i] == 0:
                v[i] = 0.0
                for j in range(p):
                    tile[i, j] = 0.0
                for c in range(len(columns)):
                    columns[c, i] = 0.0
        for r in range(len(Y)):
            column, coefficient = columns[1 + r], coefficients[RESPONSE_SCORE, X.p + 1 + r]
            for i in range(padded_count):
                u[i] = coefficient * column[i] + (u[i] if r else 0.0)
        for i in range(row_count if p < X.p else 0):
            if len(weights) == 0 or weights[start + i]:
                v[i] = _add_sparse_row(X, dense, start + i, coefficients, u[i], v[i], checksum)
        u_squares = v_squares = splat(MIN_SQUARED_NORM)
        for i in range(0, padded_count, LANES):
            u_squares, v_squares = u_squares + load(u, i) * load(u, i), v_squares + load(v, i) * load(v, i)
        score_norms[0] = np.sqrt(row_count)
        score_norms[1], score_norms[2] = np.sqrt(sum_lanes(u_squares)), np.sqrt(sum_lanes(v_squares))
        _add_tile(tile[:padded_count], scores, score_norms, get_prefetch_range(X, start + row_count, tile), totals)
        for c in range(0 if len(weights) else 1, len(columns)):
            _add_column(columns[c][:padded_count], scores, score_norms, X.p + c, checksum)
    for j in range(p):
        for k in range(CHECKSUM_ROW_COUNT):
            checksum[k, j] = shift[j] if k == SHIFT else totals[k, j]
    return checksum


@kernel
def add_checksums(first: Matrix, second: Matrix, second_row_count: int, coefficients: Matrix) -> FloatArray:
    """Return the checksum of the rows of `first` and of `second`, relative to the shift of `first`."""
    width = first.shape[1]
    merged, offsets = empty(first.shape), empty(width)
    for j in range(width):
        merged[SHIFT, j] = first[SHIFT, j]
    for row in range(SUMS, CHECKSUM_ROW_COUNT, SCORE_COUNT):
        for j in range(width):
            offset = second[SHIFT, j] - first[SHIFT, j]
            offsets[j] = offset if row == SUMS else abs(offset)
            merged[row, j] = first[row, j] + (second[row, j] + second_row_count * offsets[j])
        for k in range(SCORE_COUNT - 1):
            score_sum = score_offset = 0.0
            for j in range(width):
                score_sum += coefficients[k, j] * second[row, j]
                score_offset += coefficients[k, j] * offsets[j]
            for j in range(width):
                correction = score_sum * offsets[j] + score_offset * (second[row, j] + second_row_count * offsets[j])
                merged[row + 1 + k, j] = first[row + 1 + k, j] + (second[row + 1 + k, j] + correction)
    return merged
