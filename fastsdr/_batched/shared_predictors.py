"""Fit a first-order sliced method to many responses that share one X, which is whitened once.

A response then costs one addition per cell of X, and an eigenproblem whose order is at most the number of slices.
"""

from typing import Annotated, NamedTuple, Self

import numpy as np
from numba import types
from numpy.typing import NDArray

from .._data import Table
from .._decomposition.compiled_solver import (
    Directions,
    FitArrays,
    Solution,
    Spectrum,
    apply_class_order,
    make_untested_choice,
)
from .._decomposition.sliced import needs_slice_per_value
from .._decomposition.sliced_spectrum import MatrixFactorKernel, WhitenedSlices
from .._decomposition.trend import compute_slice_trend
from .._decomposition.whitening import Reduction, Whitening, compute_whitened_covariance, convert_to_input_units
from .._jit import empty, internal_kernel, kernel, zeros
from .._jit.simd import LANES, add_to, load
from .._kernels.gram import pad_width
from .._kernels.linear_algebra import compute_gram, copy_submatrix, decompose_symmetric, matmul, transpose_matrix
from .._kernels.moments import SliceMoments, normalize_to_unit_sum
from .._kernels.null_weights import compute_suffix_sums
from .._kernels.rows import is_all_finite
from .._kernels.slicing import SliceRule, compute_per_value_cuts, compute_slice_edges, write_slice_indices
from .._kernels.whitening import choose_signs
from .._typing import FloatArray, IntArray, Matrix, MutableMatrix, UInt32Vector, Vector
from .solver_loop import SolutionArrays, store_solution

# An eigenvector of A'A is derived from one of AA' only if its eigenvalue exceeds this fraction of the largest.
MIN_EIGENVALUE_RATIO = 1e-10
GROUP_SIZE = 8  # The number of responses that share one pass over Z.
TILE_VALUE_COUNT = 2**14  # The values of Z that all responses of a group read in turn, from the L2 cache.

type SliceIndexMatrix = Annotated[NDArray[np.uint32], types.uint32[:, ::1]]


class SharedPredictors(NamedTuple):
    """A whitened copy of X."""

    whitening: Whitening
    Z: Matrix  # The columns are padded with zeros to whole SIMD vectors.

    @classmethod
    def from_table(cls, X: Table, whitening: Whitening, threads: int | None) -> Self:
        """Apply `whitening` to `X`."""
        Z = whitening.make_projection(np.eye(whitening.rank, pad_width(whitening.rank)))(X, threads)
        storage = np.empty(Z.size + LANES)
        start = -storage.ctypes.data // storage.itemsize % LANES
        aligned = storage[start : start + Z.size].reshape(Z.shape)  # No vector load then spans two cache lines.
        aligned[:] = Z
        return cls(whitening, aligned)


@internal_kernel
def _sum_by_slice(Z: Matrix, slice_indices: SliceIndexMatrix, max_slice_count: int) -> FloatArray:
    """Return the array whose entry (r, s) is the sum of the rows i of `Z` for which `slice_indices[r, i]` is s."""
    n, width = Z.shape
    sums = zeros((len(slice_indices), max_slice_count, width))
    tile_size = max(TILE_VALUE_COUNT // width, 16)
    for start in range(0, n, tile_size):
        for r in range(len(slice_indices)):
            for i in range(start, min(start + tile_size, n)):
                destination = (r * max_slice_count + slice_indices[r, i]) * width
                for j in range(0, width, LANES):
                    add_to(sums, destination + j, load(Z, i * width + j))
    return sums


@internal_kernel
def _compute_slice_means(sums: Matrix, slice_indices: UInt32Vector, whitening: Whitening) -> SliceMoments:
    """Return the row counts and the means of z of the slices with the given `sums`, without covariances."""
    h, rank = len(sums), whitening.matrix.shape[1]
    row_counts = zeros(h)
    for s in slice_indices:
        row_counts[s] += 1
    means, weight_norms = empty((h, rank)), empty(h)
    for s in range(h):
        weight_norms[s] = np.sqrt(row_counts[s])
        inverse_count = 1 / max(row_counts[s], 1.0)
        for j in range(rank):
            means[s, j] = sums[s, j] * inverse_count
    return SliceMoments(whitening.scaler, row_counts, row_counts, weight_norms, means, empty((0, 0, 0)))


@internal_kernel
def _are_slices_usable(
    predictors: SharedPredictors, y: Vector, rule: SliceRule, cuts: Vector, moments: SliceMoments
) -> bool:
    """Return whether `fit` would slice `y` at `cuts` without an error. `moments` holds the slice means of z."""
    min_size = max(rule.requirements.min_size, 2) if rule.max_class_count else rule.requirements.min_size
    for row_count in moments.row_counts:
        if row_count < min_size:
            return False
    per_value_cuts = compute_per_value_cuts(y, empty(0), empty(0), rule, cuts)
    if len(per_value_cuts) == 0:
        return True
    whitening = predictors.whitening
    identity = compute_whitened_covariance(whitening)
    zero_mean = zeros(len(identity))
    identity_whitening = Whitening(
        whitening.n, whitening.effective_n, whitening.scaler, zero_mean, identity, identity, 0.0, empty(0, np.int64)
    )
    slice_indices = empty((1, len(y)), np.uint32)
    write_slice_indices(y, per_value_cuts, slice_indices[0])
    sums = _sum_by_slice(predictors.Z, slice_indices, len(per_value_cuts) + 1)
    per_value_moments = _compute_slice_means(sums[0], slice_indices[0], whitening)
    return not needs_slice_per_value(moments, per_value_moments, identity_whitening)


@internal_kernel
def _decompose_factor(A: Matrix, dimension: int) -> Spectrum:
    """Return the eigenvalues of A'A and its first `dimension` eigenvectors, from the smaller of A'A and AA'.

    The rows of `A` are linearly dependent, so the eigenvalues after the first `len(A) - 1` are 0. The result has no
    eigenvectors if one of them is undetermined.
    """
    h, rank = A.shape
    values, vectors = decompose_symmetric(compute_gram(A if h >= rank else transpose_matrix(A)), True)
    all_values = zeros(rank)
    for j in range(min(rank, h - 1)):
        all_values[j] = abs(values[j])
    if dimension > rank or (dimension and not all_values[dimension - 1] > MIN_EIGENVALUE_RATIO * all_values[0]):
        return Spectrum(all_values, empty((0, 0)))
    leading_vectors = copy_submatrix(vectors, (0, len(vectors)), (0, dimension))
    if h >= rank:
        return Spectrum(all_values, leading_vectors)
    for s in range(h):
        for c in range(dimension):
            leading_vectors[s, c] /= np.sqrt(all_values[c])
    return Spectrum(all_values, transpose_matrix(matmul(transpose_matrix(leading_vectors), A)))


@internal_kernel
def _slice_responses(Y: Matrix, rule: SliceRule, slice_indices: SliceIndexMatrix, edges: MutableMatrix) -> IntArray:
    """Write the `edges` and `slice_indices` of each row of `Y`, and return the slice counts; 0 for an invalid row."""
    slice_counts = zeros(len(Y), np.int64)
    for r in range(len(Y)):
        cut_count = 0
        if is_all_finite(Y[r]):
            row_edges = compute_slice_edges(Y[r], empty(0), empty(0), Y.shape[1], rule)
            slice_count = len(row_edges) if rule.max_class_count else len(row_edges) + 1
            if 1 < slice_count <= edges.shape[1]:
                slice_counts[r], cut_count = slice_count, slice_count - 1
                for s in range(len(row_edges)):
                    edges[r, s] = row_edges[s]
        write_slice_indices(Y[r], edges[r][:cut_count], slice_indices[r])
    return slice_counts


@kernel
def _decompose_responses(
    compute_matrix_factor: MatrixFactorKernel,
    predictors: SharedPredictors,
    Y: Matrix,
    rule: SliceRule,
    class_keys: Vector,
    output: SolutionArrays,
) -> tuple[FloatArray, FloatArray]:
    """Write the solution of each row of `Y` to `output` as `solve_problem_range` does, but without its reduction.

    Return the directions in z, and their arguments to `choose_signs`, with `dimension` consecutive entries per row.
    """
    whitening = predictors.whitening
    dimension = output.importance.shape[1]
    rank = whitening.matrix.shape[1]
    all_vectors, trend_z_scores = zeros((len(Y) * dimension, rank)), zeros(len(Y) * dimension)
    empty_vector = empty(0)
    no_reduction = Reduction(empty_vector, empty_vector, empty((0, 0)), empty((0, 0)))
    slice_indices = empty((GROUP_SIZE, Y.shape[1]), np.uint32)
    slice_counts, sums = empty(0, np.int64), empty((0, 0, 0))
    for i in range(len(Y)):
        r = i % GROUP_SIZE
        if r == 0:
            slice_counts = _slice_responses(Y[i : i + GROUP_SIZE], rule, slice_indices, output.edges[i:])
            max_slice_count = 1
            for slice_count in slice_counts:
                max_slice_count = max(max_slice_count, slice_count)
            sums = _sum_by_slice(predictors.Z, slice_indices[: len(slice_counts)], max_slice_count)
        y, h = Y[i], slice_counts[r]
        if h == 0:
            continue
        cuts = output.edges[i][: h - 1]
        edges = output.edges[i][:h] if rule.max_class_count else cuts
        moments = _compute_slice_means(sums[r][:h], slice_indices[r], whitening)
        if not _are_slices_usable(predictors, y, rule, cuts, moments):
            continue
        proportions = normalize_to_unit_sum(moments.weights)
        slices = WhitenedSlices(proportions, moments.means, moments.covariances, empty((0, 0)), 0)
        values, vectors = _decompose_factor(compute_matrix_factor(slices), dimension)
        if len(vectors) == 0:
            continue
        order_sign = 0.0 if rule.max_class_count and len(edges) > 2 else 1.0
        trend = compute_slice_trend(moments, empty(0, np.int64), order_sign)
        choice = make_untested_choice(Directions(vectors, values[:dimension], values, 0))
        statistics = compute_suffix_sums(values, whitening.effective_n)
        solution = Solution(True, whitening, choice, statistics, edges, moments.row_counts, trend)
        trend = apply_class_order(solution, class_keys).trend
        for c in range(dimension):
            covariance = 0.0
            for j in range(rank):
                all_vectors[i * dimension + c, j] = vectors[j, c]
                covariance += vectors[j, c] * trend[j]
            trend_z_scores[i * dimension + c] = covariance * np.sqrt(whitening.effective_n)
        fit_arrays = FitArrays(len(y), rank, 0, no_reduction, values[:dimension], values, edges, moments.row_counts)
        store_solution(fit_arrays, solution, i, output)
    return all_vectors, trend_z_scores


def solve_responses(
    compute_matrix_factor: MatrixFactorKernel,
    predictors: SharedPredictors,
    Y: FloatArray,
    rule: SliceRule,
    class_keys: FloatArray,
    output: SolutionArrays,
) -> None:
    """Fit each row of `Y`, and write the solutions to `output`. One matrix product converts all directions."""
    vectors, trend_z_scores = _decompose_responses(compute_matrix_factor, predictors, Y, rule, class_keys, output)
    is_solved = output.n > 0
    if not is_solved.any():
        return
    whitening, dimension = predictors.whitening, output.importance.shape[1]
    is_kept = is_solved.repeat(dimension)
    vectors, trend_z_scores = vectors[is_kept].T.copy(), trend_z_scores[is_kept]
    reduction = convert_to_input_units(whitening, vectors, vectors.shape[1], np.zeros(len(whitening.mean)))
    # The conversion chose signs without a trend. Recover them, and choose again with each response's own trend.
    covariances = reduction.correlations * (reduction.sd * whitening.scaler.scale)[:, None]
    signs = np.sign(np.einsum("jc,jc->c", whitening.matrix @ vectors, covariances))
    signs = choose_signs(reduction.directions, reduction.sd, signs * trend_z_scores)
    mean, sd, directions, correlations = output.reductions
    mean[is_solved], sd[is_solved] = reduction.mean, reduction.sd
    for stack, columns in ((directions, reduction.directions), (correlations, reduction.correlations)):
        stack[is_solved] = (columns * signs + 0.0).reshape(len(columns), is_solved.sum(), dimension).swapaxes(0, 1)
