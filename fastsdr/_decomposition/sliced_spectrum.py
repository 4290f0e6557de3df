"""Whiten the slice moments, and decompose the candidate matrix of a sliced method."""

from contextlib import suppress
from functools import reduce
from itertools import batched
from operator import iadd
from typing import Annotated, Any, NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack

from .._jit import empty, jitable, kernel, make_kernel_type, zeros
from .._kernels import linear_algebra
from .._kernels.moments import SliceMoments, normalize_to_unit_sum
from .._parallel import MIN_BLOCK_CYCLES, get_default_thread_count, map_parallel
from .._typing import (
    FloatArray,
    Matrix,
    MatrixStack,
    MutableMatrix,
    Vector,
)
from .compiled_solver import (
    Spectrum,
)
from .whitening import (
    Whitening,
    compute_whitened_covariance,
    make_covariance_whitener,
)

# Computing only the k leading eigenvectors is faster if p is at least k times this.
MIN_COLUMNS_PER_EIGENVECTOR = 32


class WhitenedSlices(NamedTuple):
    """The slice proportions f_s, means m_s and covariances C_s of z, in the notation of the papers."""

    proportions: Vector
    means: Matrix
    # This field and the next are empty unless the estimator is second-order.
    covariances: MatrixStack
    # The covariance of z, which is the identity if there is no shrinkage.
    total_covariance: Matrix
    # The slice index of `covariances[0]`. Large covariances are passed to a matrix factor kernel in chunks.
    first_slice: int


# Returns the factor A of a method's candidate matrix A'A.
type MatrixFactorKernel = Annotated[Any, make_kernel_type([WhitenedSlices], MutableMatrix)]


@kernel
def whiten_slice_means(moments: SliceMoments, whitening: Whitening) -> FloatArray:
    """Return the slice means of `moments` in z, with one row per slice."""
    centered_means = empty(moments.means.shape)
    for s in range(len(centered_means)):
        for j in range(len(whitening.mean)):
            centered_means[s, j] = moments.means[s, j] - whitening.mean[j]
    return linear_algebra.matmul(centered_means, whitening.matrix)


@kernel
def decompose_candidate_matrix(slices: WhitenedSlices, compute_matrix_factor: MatrixFactorKernel) -> Spectrum:
    """Return the eigendecomposition of A'A, where A is `compute_matrix_factor(slices)`."""
    candidate_matrix = linear_algebra.compute_gram(compute_matrix_factor(slices))
    values, vectors = linear_algebra.decompose_symmetric(candidate_matrix, True)
    return Spectrum(values, vectors)


def _compute_leading_eigenvectors(matrix: FloatArray, k: int) -> Spectrum:
    """Return all eigenvalues of the positive semidefinite `matrix`, but only the `k` leading eigenvectors.

    This takes less than half the time of the full decomposition.
    """
    p = len(matrix)
    reflectors, diagonal, off_diagonal, reflector_scales, _ = lapack.dsytrd(matrix, lower=True, lwork=64 * p)
    vectors = eigh_tridiagonal(diagonal, off_diagonal, select="i", select_range=(p - k, p - 1))[1][:, ::-1].copy()
    vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], reflector_scales, vectors[1:], lwork=64 * p)[0]
    return Spectrum(eigvalsh_tridiagonal(diagonal, off_diagonal, lapack_driver="sterf")[::-1], vectors)


def _decompose_large_first_order(
    slices: WhitenedSlices, compute_matrix_factor: MatrixFactorKernel, needs_all_vectors: bool
) -> Spectrum:
    """Return the eigendecomposition of a large candidate matrix that depends on the slice means only.

    Unless `needs_all_vectors`, the eigenvectors of eigenvalue 0 may be omitted.
    """
    h, p = slices.means.shape
    if h >= p:
        return decompose_candidate_matrix(slices, compute_matrix_factor)
    _, singular_values, right_vectors = np.linalg.svd(compute_matrix_factor(slices), full_matrices=needs_all_vectors)
    return Spectrum(np.r_[singular_values**2, np.zeros(p - h)], np.ascontiguousarray(right_vectors.T))


def _compute_large_candidate_matrix(
    slices: WhitenedSlices,
    covariances: FloatArray,
    whitening: Whitening,
    compute_matrix_factor: MatrixFactorKernel,
    threads: int | None,
) -> FloatArray:
    """Return the candidate matrix of a second-order method, whitening a few of the slice `covariances` at a time.

    The whitened covariances are written to `slices.covariances`, unless that is empty.
    """
    h, rank = slices.means.shape
    whiten_covariances = make_covariance_whitener(whitening)
    chunk_size = int(MIN_BLOCK_CYCLES / (rank**3 / 8 + len(whitening.mean) ** 2)) + 1
    chunks = [slice(start, min(start + chunk_size, h)) for start in range(0, h, chunk_size)]
    # Each thread reuses its buffers, because page faults on new ones would take a tenth of the time.
    buffer_count = min(threads or get_default_thread_count(), len(chunks))
    whitened_buffers = np.empty((buffer_count, 0 if len(slices.covariances) else chunks[0].stop, rank, rank))
    terms = np.zeros((buffer_count, rank, rank))

    def compute_term(task: tuple[int, slice]) -> FloatArray:
        buffer_index, chunk = task
        is_stored = len(slices.covariances) > 0
        whitened = (
            slices.covariances[chunk] if is_stored else whitened_buffers[buffer_index, : chunk.stop - chunk.start]
        )
        whiten_covariances(covariances[chunk], whitened)
        factor = compute_matrix_factor(slices._replace(covariances=whitened, first_slice=chunk.start))
        term: FloatArray = terms[buffer_index]
        linear_algebra.write_upper_gram(factor, term)
        return term

    matrix = np.zeros((rank, rank))
    for batch in batched(chunks, buffer_count, strict=False):  # Terms are added in slice order for any thread count.
        reduce(iadd, map_parallel(compute_term, list(enumerate(batch)), threads), matrix)
    linear_algebra.mirror_upper_triangle(matrix)
    return matrix


def _decompose_large_matrix(matrix: FloatArray, k: int | None) -> Spectrum:
    """Return the eigendecomposition of `matrix`. If `k` is set, the eigenvectors after the first `k` may be omitted."""
    if k and MIN_COLUMNS_PER_EIGENVECTOR * k <= len(matrix):
        with suppress(np.linalg.LinAlgError):  # Bisection cannot separate eigenvalues that differ only by rounding.
            return _compute_leading_eigenvectors(matrix, k)
    return Spectrum(*linear_algebra.decompose_symmetric(matrix, True))


@jitable
def _make_whitened_slices(
    moments: SliceMoments, whitening: Whitening, whitened_covariances: MatrixStack, is_second_order: bool
) -> WhitenedSlices:
    """Return the slice `moments` in z, given their `whitened_covariances`."""
    return WhitenedSlices(
        proportions=normalize_to_unit_sum(moments.weights),
        means=whiten_slice_means(moments, whitening),
        covariances=whitened_covariances,
        total_covariance=compute_whitened_covariance(whitening) if is_second_order else empty((0, 0)),
        first_slice=0,
    )


@jitable
def _remove_rounding_error(spectrum: Spectrum, h: int, is_second_order: bool) -> Spectrum:
    """Return `spectrum` without negative signs and, for a first-order method, with 0 after `h - 1` eigenvalues."""
    values = zeros(len(spectrum.values))
    for j in range(len(values) if is_second_order else min(len(values), h - 1)):
        values[j] = abs(spectrum.values[j])
    return Spectrum(values, spectrum.vectors)


@kernel
def compute_sliced_spectrum(
    moments: SliceMoments, whitening: Whitening, compute_matrix_factor: MatrixFactorKernel, is_second_order: bool
) -> tuple[WhitenedSlices, Spectrum]:
    """Whiten the slice `moments`, and return them with the eigendecomposition of the candidate matrix."""
    h = len(moments.row_counts)
    covariances = linear_algebra.change_basis(moments.covariances[: h if is_second_order else 0], whitening.matrix)
    slices = _make_whitened_slices(moments, whitening, covariances, is_second_order)
    spectrum = decompose_candidate_matrix(slices, compute_matrix_factor)
    return slices, _remove_rounding_error(spectrum, h, is_second_order)


def compute_large_spectrum(
    moments: SliceMoments,
    whitening: Whitening,
    compute_matrix_factor: MatrixFactorKernel,
    is_second_order: bool,
    *,
    needs_test: bool,
    k: int | None,
    threads: int | None,
) -> tuple[WhitenedSlices, Spectrum]:
    """Return `compute_sliced_spectrum` for many columns, computed on up to `threads` threads.

    Unless `needs_test`, eigenvectors of eigenvalue 0 may be omitted. If the dimension `k` is also set, so may the other
    eigenvectors after the first `k`, and the result has no whitened covariances, which only tests read.
    """
    h, rank = len(moments.row_counts), whitening.rank
    k = None if needs_test else k
    covariances = np.empty((h if is_second_order and k is None else 0, rank, rank))
    slices = _make_whitened_slices(moments, whitening, covariances, is_second_order)
    if is_second_order:
        matrix = _compute_large_candidate_matrix(slices, moments.covariances, whitening, compute_matrix_factor, threads)
        spectrum = _decompose_large_matrix(matrix, k)
    else:
        spectrum = _decompose_large_first_order(slices, compute_matrix_factor, needs_test)
    return slices, _remove_rounding_error(spectrum, h, is_second_order)
