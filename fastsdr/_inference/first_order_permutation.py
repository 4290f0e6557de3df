"""The permuted statistics of a first-order sliced method on unweighted rows, without permuted copies of Z.

A permutation of `Z[:, m:]` changes only the slice means of those columns and their covariance with `Z[:, :m]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._decomposition.sliced_spectrum import MatrixFactorKernel, WhitenedSlices
from .._jit import empty, expensive_kernel, internal_kernel
from .._jit.simd import LANES, load, splat, store
from .._kernels.gram import pad_width
from .._kernels.linear_algebra import (
    compute_gram,
    copy_submatrix,
    decompose_symmetric,
    invert_cholesky_factor,
    matmul,
    transpose_matrix,
)
from .._kernels.permutation import MIN_PIVOT_RATIO, draw_row_order
from .._moments.slicing import assign_slices
from .._typing import FloatArray, IndexVector, IntArray, Matrix, MatrixStack, MutableMatrix, MutableVector, Vector


class _SlicedRows(NamedTuple):
    """The centered rows of Z, with their moments before any permutation."""

    row_indices: IndexVector  # Sorted by slice.
    slice_offsets: IndexVector  # The range of `row_indices` of each slice.
    fixed_columns: Matrix  # `Z[row_indices, :m].T`, or one row of zeros if m is 0.
    panels: MatrixStack  # `Z[:, m:]` in panels of LANES columns, so that a pass gathers rows from a small array.
    proportions: Vector
    means: Matrix
    covariance: Matrix


@internal_kernel
def _write_permuted_moments(
    rows: _SlicedRows, m: int, seed: int, means: MutableMatrix, covariance: MutableMatrix
) -> None:
    """Overwrite the entries of the slice `means` and of the upper triangle of `covariance` that `seed` changes."""
    n, (h, p) = len(rows.row_indices), means.shape
    order = draw_row_order(n, seed)
    offsets = empty(n, np.int64)
    for i in range(n):
        offsets[i] = order[np.uint64(rows.row_indices[i])] * LANES
    lanes = empty(LANES)
    for panel_index in range(len(rows.panels)):
        panel, first_column = rows.panels[panel_index], m + panel_index * LANES
        column_count = min(LANES, p - first_column)
        for k in range(len(rows.fixed_columns)):
            fixed_column = rows.fixed_columns[k]
            products = splat(0.0)
            for s in range(h):
                start, stop = rows.slice_offsets[s], rows.slice_offsets[s + 1]
                total = slice_products = splat(0.0)
                for i in range(np.uint64(start), np.uint64(stop)):
                    values = load(panel, offsets[i])
                    total = total + values
                    slice_products = slice_products + values * splat(fixed_column[i])
                products = products + slice_products
                store(lanes, 0, total / splat(float(max(stop - start, 1))))
                for j in range(column_count):
                    means[s, first_column + j] = lanes[j]
            store(lanes, 0, products)
            for j in range(column_count if m else 0):
                covariance[k, first_column + j] = lanes[j] / n


@expensive_kernel()
def _compute_statistics(
    compute_matrix_factor: MatrixFactorKernel, rows: _SlicedRows, m: int, seeds: IndexVector, out: MutableVector
) -> None:
    """Write the statistic for `m` under each of `seeds` to `out`; NaN if the permuted Z is nearly singular."""
    n, (h, p) = len(rows.row_indices), rows.means.shape
    means = copy_submatrix(rows.means, (0, h), (0, p))
    for b in range(len(seeds)):
        W = copy_submatrix(rows.covariance, (0, p), (0, p))
        _write_permuted_moments(rows, m, seeds[b], means, W)
        is_regular = invert_cholesky_factor(W)
        for j in range(p):
            is_regular = is_regular and W[j, j] ** 2 * rows.covariance[j, j] < 1 / MIN_PIVOT_RATIO
        if not is_regular:
            out[b] = np.nan
            continue
        # A first-order factor is linear in the slice means, so it can be whitened afterward.
        gram = compute_gram(
            compute_matrix_factor(WhitenedSlices(rows.proportions, means, empty((0, 0, 0)), empty((0, 0)), 0))
        )
        candidate_matrix = matmul(transpose_matrix(W), matmul(gram, W))
        total = 0.0
        if m:
            for value in decompose_symmetric(candidate_matrix, False)[0][m : h - 1]:
                total += abs(value)
        else:
            for j in range(p):
                total += candidate_matrix[j, j]
        out[b] = n * total


def make_first_order_statistic(
    compute_matrix_factor: MatrixFactorKernel, Z: FloatArray, y: FloatArray, cuts: FloatArray, m: int
) -> Callable[[IntArray], FloatArray]:
    """Return the function that maps seeds to the statistics for `m`, with `y` sliced at `cuts`."""
    n, p = Z.shape
    Z = Z - np.ones(n) @ Z / n
    slice_indices = assign_slices(y, cuts)
    row_indices = np.argsort(slice_indices, kind="stable")
    slice_sizes = np.bincount(slice_indices, minlength=len(cuts) + 1)
    means = np.zeros((len(slice_sizes), p))
    for k in range(m):
        means[:, k] = np.bincount(slice_indices, Z[:, k], len(slice_sizes)) / np.maximum(slice_sizes, 1)
    permuted_columns = np.zeros((n, pad_width(p - m)))
    permuted_columns[:, : p - m] = Z[:, m:]
    rows = _SlicedRows(
        row_indices=row_indices,
        slice_offsets=np.r_[0, slice_sizes.cumsum()],
        fixed_columns=Z[row_indices, :m].T.copy() if m else np.zeros((1, n)),
        panels=permuted_columns.reshape(n, -1, LANES).swapaxes(0, 1).copy(),
        proportions=slice_sizes / n,
        means=means,
        covariance=Z.T @ Z / n,
    )

    def compute_statistics(seeds: IntArray) -> FloatArray:
        statistics = np.empty(len(seeds))
        _compute_statistics(compute_matrix_factor, rows, m, seeds, statistics)
        return statistics

    return compute_statistics
