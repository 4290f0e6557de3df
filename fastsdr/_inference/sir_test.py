"""SIR's general test of the hypothesis that the slice means span m dimensions (Li 1991; Bura and Cook 2001).

The statistic is n times the sum of the last p - m eigenvalues. Its chi-square weights are the eigenvalues of
S = (V0'Q kron I) blockdiag(T'C_s T) (Q V0 kron I). T holds the last p - m eigenvectors, V0 the last h - m right
singular vectors of the matrix with columns sqrt(f_s) m_s, and Q = I - sqrt(f) sqrt(f)'.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .._data import Dataset
from .._decomposition.compiled_solver import DimensionChoice, Problem, make_untested_choice
from .._decomposition.slice_weighting import SliceWeighting, compute_slice_weighting
from .._decomposition.sliced import SlicedAnalysis, SlicedState
from .._decomposition.whitening import change_basis_parallel
from .._jit import empty, internal_kernel, jitable, kernel
from .._kernels import linear_algebra, null_weights
from .._kernels.moments import SliceMoments
from .._kernels.tridiagonal import tridiagonalize
from .._moments.slice_moments import change_scaler, compute_slice_moments
from .._moments.slicing import GridSlicing, Slicing
from .._moments.stored_source import StoredMomentsSource
from .._typing import FloatArray, Matrix, MatrixStack, Vector
from .dimension_tests import allocate_tests, make_dimension_choice, record_test
from .null_distributions import (
    MAX_WEIGHT_COUNT,
    CumulantApproximation,
    HypothesisResult,
    StatisticWithNull,
    WeightedChiSquare,
    compute_tridiagonal_p_value,
)


def _compute_squared_weight_moments(slicing: Slicing | GridSlicing, data: Dataset) -> SliceMoments:
    """Return the moments of `data` in each slice of `slicing`, with the row weights squared."""
    return compute_slice_moments(
        data._replace(weights=data.weight_norms**2, weight_scale=1.0),
        *slicing.get_keys_and_cuts(data.y),
        per_slice_covariances=True,
    )


def _compute_sandwich_covariances(analysis: SlicedAnalysis) -> FloatArray:
    """Return the sandwich form of the slice covariances of `analysis`, which multiplies each row by its weight."""
    slicing, moments = analysis.slice_statistics
    squared = change_scaler(analysis.source.reduce(partial(_compute_squared_weight_moments, slicing)), moments.scaler)
    mean_differences = squared.means - moments.means
    second_moments = squared.covariances + mean_differences[:, :, None] * mean_differences[:, None, :]
    return second_moments * analysis.weighting.variance_inflation[:, None, None]


class RotatedSlices(NamedTuple):
    """The slice means and covariances in the basis of SIR's eigenvectors."""

    means: Matrix
    covariances: MatrixStack
    weighting: SliceWeighting


@jitable
def has_few_weights(slices: RotatedSlices, m: int) -> bool:
    """Return whether the null of `slices` for dimension `m` has at most `MAX_WEIGHT_COUNT` chi-square weights."""
    h, rank = slices.means.shape
    level_count = len(slices.weighting.centering)
    return (h - level_count - m) * (rank - m) <= MAX_WEIGHT_COUNT


@kernel
def _compute_contrasts(slices: RotatedSlices, m: int) -> tuple[FloatArray, FloatArray]:
    """Return U and the diagonal of I - U'U, which is Bura and Cook's projector Q V0 V0'Q for dimension `m`."""
    means, _, weighting = slices
    h, level_count = len(means), len(weighting.centering)
    U, projector_diagonal = empty((level_count + m, h)), empty(h)
    for k in range(level_count + m):
        squared_norm = 0.0
        for s in range(h):
            if k < level_count:
                U[k, s] = weighting.centering[k, s]
            else:
                U[k, s] = np.sqrt(weighting.proportions[s]) * means[s, k - level_count]
            squared_norm += U[k, s] ** 2
        for s in range(h):
            U[k, s] /= np.sqrt(squared_norm) if squared_norm > 1e-24 else np.inf
    for s in range(h):
        projector_diagonal[s] = 1.0
        for k in range(level_count + m):
            projector_diagonal[s] -= U[k, s] ** 2
    return U, projector_diagonal


@kernel
def _estimate_alternative_mean(slices: RotatedSlices, projector_diagonal: Vector, m: int) -> float:
    """Return the larger of the per-row and pooled estimates of the mean of the statistic for dimension `m`."""
    means, covariances, weighting = slices
    per_row_mean = pooled_trace = effective_contrast_count = 0.0
    for s in range(len(means)):
        trace = 0.0  # of the second moments about 0, which is the value of the trailing means under the hypothesis
        for j in range(m, means.shape[1]):
            trace += covariances[s, j, j] + weighting.variance_inflation[s] * means[s, j] ** 2
        per_row_mean += projector_diagonal[s] * trace
        pooled_trace += weighting.proportions[s] * weighting.weight_balance_factor[s] * trace
        effective_contrast_count += projector_diagonal[s] * weighting.variance_inflation[s]
    return max(per_row_mean, effective_contrast_count * pooled_trace)


@internal_kernel
def _compute_null_matrix(slices: RotatedSlices, m: int) -> tuple[FloatArray, int, float]:
    """Return S for dimension `m` padded with zeros, its order, and the alternative mean estimate."""
    U, projector_diagonal = _compute_contrasts(slices, m)
    basis = null_weights.compute_orthogonal_complement(U)
    S = null_weights.compress_block_diagonal(slices.covariances, m, basis)
    return S, len(basis) * (slices.means.shape[1] - m), _estimate_alternative_mean(slices, projector_diagonal, m)


@kernel
def _compute_exact_null(slices: RotatedSlices, m: int) -> tuple[WeightedChiSquare, float]:
    """Return the null for dimension `m`, with the eigenvalues of S as weights, and the alternative mean estimate."""
    S, order, alternative_mean = _compute_null_matrix(slices, m)
    weights = linear_algebra.decompose_symmetric(linear_algebra.copy_submatrix(S, (0, order), (0, order)), False)[0]
    return WeightedChiSquare(weights, 1, 1.0), alternative_mean


def _compute_cumulant_null(slices: RotatedSlices, m: int) -> tuple[CumulantApproximation, float]:
    """Return the three-cumulant approximation of the null for dimension `m`, and the alternative mean estimate.

    The traces of S and S^2 are exact. That of S^3 assumes that the projector reduces all powers by the same factor.
    The h x h projector is not formed, because there may be thousands of slices.
    """
    U, diagonal = _compute_contrasts(slices, m)
    blocks = np.ascontiguousarray(slices.covariances[:, m:, m:])
    flat_blocks = blocks.reshape(len(blocks), -1)
    square_traces = np.einsum("sj,sj->s", flat_blocks, flat_blocks)
    cube_traces = np.array([np.vdot(block @ block.T, block) for block in blocks])
    first = float(diagonal @ np.trace(blocks, axis1=1, axis2=2))
    second = float((2 * diagonal - 1) @ square_traces + sum((((U * row) @ flat_blocks) ** 2).sum() for row in U))
    cube_ratio = (diagonal @ cube_traces) / (diagonal @ square_traces) if second > 0 else 0.0
    return CumulantApproximation(first, second, second * cube_ratio), _estimate_alternative_mean(slices, diagonal, m)


def iterate_dimension_tests(analysis: SlicedAnalysis) -> Iterator[HypothesisResult]:
    """Yield SIR's general tests of m = 0, 1, ... for `analysis`."""
    whitening, vectors = analysis.whitening, analysis.spectrum.vectors
    stored_source = analysis.source if isinstance(analysis.source, StoredMomentsSource) else None
    has_ignorable_weights = stored_source is not None and stored_source.has_ignorable_weights
    is_published_test = analysis.slice_levels is None and not (whitening.is_weighted or has_ignorable_weights)
    covariances = analysis.slice_statistics.moments.covariances
    if has_ignorable_weights:
        covariances = covariances * analysis.weighting.variance_inflation[:, None, None]
    elif whitening.is_weighted or (stored_source and stored_source.has_unequal_weights):
        covariances = _compute_sandwich_covariances(analysis)
    covariances = change_basis_parallel(covariances, whitening.matrix @ vectors, analysis.source.threads)
    slices = RotatedSlices(analysis.slices.means @ vectors, covariances, analysis.weighting)
    # Centering within levels uses one degree of freedom per level, which the whitening does not account for.
    df_correction = 1.0 if analysis.slice_levels is None else analysis.weighting.df_correction
    statistics = null_weights.compute_suffix_sums(analysis.spectrum.values, whitening.effective_n)
    for m, statistic in enumerate(statistics[: analysis.max_dimension].tolist()):
        compute_null = _compute_exact_null if has_few_weights(slices, m) else _compute_cumulant_null
        null, alternative_mean = compute_null(slices, m)
        yield StatisticWithNull(statistic, null, df_correction * alternative_mean, is_published_test).run_test()


@internal_kernel
def rotate_slices(state: SlicedState, vectors: Matrix) -> RotatedSlices:
    """Return the slice moments of the unweighted `state` in the basis `vectors` of z."""
    basis = linear_algebra.matmul(state.whitening.matrix, vectors)
    covariances = linear_algebra.change_basis(state.moments.covariances, basis)
    weighting = compute_slice_weighting(state.moments, state.whitening, empty(0, np.int64))
    return RotatedSlices(linear_algebra.matmul(state.slices.means, vectors), covariances, weighting)


@internal_kernel
def compute_p_value(slices: RotatedSlices, m: int, statistic: float) -> float:
    """Return the p-value of SIR's `statistic` for dimension `m`."""
    S, order, alternative_mean = _compute_null_matrix(slices, m)
    return compute_tridiagonal_p_value(statistic, tridiagonalize(S, order), alternative_mean)


@internal_kernel
def choose_dimension(problem: Problem, state: SlicedState) -> DimensionChoice:
    """Run SIR's general tests on `state` at `problem.alpha`; run none if the null has too many weights."""
    slices = rotate_slices(state, state.spectrum.vectors)
    if not has_few_weights(slices, 0):
        return make_untested_choice(state.directions)
    statistics = null_weights.compute_suffix_sums(state.spectrum.values, state.whitening.effective_n)
    tests = allocate_tests(state.directions)
    m = 0
    while not record_test(tests, m, statistics[m], compute_p_value(slices, m, statistics[m]), problem.alpha):
        m += 1
    return make_dimension_choice(tests[: m + 1], state.directions, problem.alpha)
