"""Difference of covariances (Lee and Lee 2012): the eigenvectors of sum f_s (C_s - C)^2, with C = sum f_s C_s.

f_s is the proportion of slice s, and C_s is the covariance of the whitened predictors z in it.
The matrix has the span of the paper's successive differences, and does not depend on the order of the classes.
Its test is SAVE's, on rows that are centered within their slices and whitened again.
"""

from collections.abc import Iterator

from .._decomposition.compiled_solver import DimensionChoice, Problem, Spectrum, make_untested_choice
from .._decomposition.sliced import SlicedAnalysis, SlicedEstimator, SlicedState
from .._decomposition.sliced_spectrum import WhitenedSlices
from .._decomposition.whitening import Whitening
from .._inference import save_test
from .._inference.dimension_tests import DimensionTestSpec
from .._inference.fourth_moment_kernels import is_small_problem
from .._inference.null_distributions import HypothesisResult, StatisticWithNull
from .._jit import internal_kernel, kernel, zeros
from .._kernels import linear_algebra
from .._kernels.whitening import compute_unscaled_whitening_matrix
from .._typing import FloatArray, MatrixStack, MutableMatrix, MutableVector, Vector
from . import save, sir
from .method import CONSTANT_VARIANCE_CONDITION, NamedMethod

ROUNDING_VARIANCE = 2e-13  # the largest within-slice variance of z that is treated as rounding error


@internal_kernel
def _pool_covariances(proportions: Vector, covariances: MatrixStack) -> FloatArray:
    """Return C = sum f_s C_s, the average of `covariances` weighted by `proportions`."""
    h, p, _ = covariances.shape
    pooled = zeros((p, p))
    for s in range(h):
        for i in range(p):
            for j in range(p):
                pooled[i, j] += proportions[s] * covariances[s, i, j]
    return pooled


@kernel
def compute_matrix_factor(slices: WhitenedSlices) -> MutableMatrix:
    """Return the matrix A that stacks the blocks sqrt(f_s) (C - C_s) of `slices`, so that A'A is DOC's matrix.

    These are SAVE's blocks with C in place of I. C equals I minus SIR's matrix.
    """
    C = linear_algebra.compute_gram(sir.compute_matrix_factor(slices))
    for i in range(len(C)):
        for j in range(len(C)):
            C[i, j] = slices.total_covariance[i, j] - C[i, j]
    return save.compute_matrix_factor(
        WhitenedSlices(slices.proportions, slices.means, slices.covariances, C, slices.first_slice)
    )


@kernel
def _compute_within_slice_basis(slices: WhitenedSlices) -> tuple[FloatArray, FloatArray]:
    """Return a whitening matrix of C, and the eigenvectors of DOC's matrix after that whitening, as a basis in z.

    Both omit the directions that are constant within every slice.
    """
    within_whitener = compute_unscaled_whitening_matrix(
        _pool_covariances(slices.proportions, slices.covariances), ROUNDING_VARIANCE
    )
    if within_whitener.shape[1] == 0:
        return within_whitener, within_whitener
    covariances = linear_algebra.change_basis(slices.covariances, within_whitener)
    whitened = WhitenedSlices(
        slices.proportions, slices.means, covariances, _pool_covariances(slices.proportions, covariances), 0
    )
    matrix = linear_algebra.compute_gram(save.compute_matrix_factor(whitened))
    eigenvectors = linear_algebra.decompose_symmetric(matrix, True)[1]
    return within_whitener, linear_algebra.matmul(within_whitener, eigenvectors)


@kernel
def _compute_statistics_in_basis(slices: WhitenedSlices, basis: MutableMatrix, whitening: Whitening) -> MutableVector:
    """Return SAVE's statistic of `slices` along `basis[:, m:]` for each m, with n - h in place of n."""
    # Centering uses one degree of freedom per slice.
    n = whitening.effective_n * (1 - len(slices.proportions) / whitening.n)
    return save_test.compute_save_statistics(
        slices.proportions, linear_algebra.change_basis(slices.covariances, basis), n
    )


@kernel
def compute_statistics(slices: WhitenedSlices, spectrum: Spectrum, whitening: Whitening) -> MutableVector:
    """Return DOC's statistic of `slices` for each m. `spectrum` is unused: the test has separate eigenvectors."""
    return _compute_statistics_in_basis(slices, _compute_within_slice_basis(slices)[1], whitening)


def iterate_dimension_tests(analysis: SlicedAnalysis) -> Iterator[HypothesisResult]:
    """Yield DOC's general tests of m = 0, 1, ... for `analysis`."""
    whitener = analysis.whitening.matrix
    within_whitener, basis = _compute_within_slice_basis(analysis.slices)
    if basis.shape[1]:
        statistics = save_test.iterate_general_statistics(
            analysis,
            _compute_statistics_in_basis(analysis.slices, basis, analysis.whitening),
            basis=whitener @ basis,
            triangular_basis=whitener @ within_whitener,
            centers=analysis.slice_statistics.moments.means,
        )
        yield from map(StatisticWithNull.run_test, statistics)
    yield from [HypothesisResult(0.0, 1.0)] * (analysis.whitening.rank - basis.shape[1])


@internal_kernel
def choose_dimension(problem: Problem, state: SlicedState) -> DimensionChoice:
    """Run DOC's general tests on `state` at `problem.alpha`; run none if C is singular or the problem is not small."""
    basis = _compute_within_slice_basis(state.slices)[1]
    if not is_small_problem(state.whitening) or basis.shape[1] < len(basis):
        return make_untested_choice(state.directions)
    statistics = _compute_statistics_in_basis(state.slices, basis, state.whitening)
    test_state = save_test.make_test_state(problem, state, basis, True)
    return save_test.run_sequential_tests(test_state, statistics, state.directions, problem.alpha)


DOC = NamedMethod(
    name="doc",
    title="Difference of covariances",
    assumes=CONSTANT_VARIANCE_CONDITION,
    estimator=SlicedEstimator(
        compute_matrix_factor,
        is_second_order=True,
        default_slice_count=save.DEFAULT_SLICE_COUNT,
        min_default_slice_size=save.MIN_DEFAULT_SLICE_SIZE,
        compute_statistics=compute_statistics,
    ),
    test=DimensionTestSpec(iterate_dimension_tests, save_test.compute_normal_df, choose_dimension),
)
