"""Directional regression (Li and Wang 2007).

The directions are the eigenvectors of 2 sum f_s (C_s + m_s m_s' - I)^2 + 2 V^2 + 2 tr(V) V, where V is SIR's matrix.
f_s, m_s and C_s are the proportion of slice s and the mean and covariance of the whitened predictors z in it.
"""

from collections.abc import Iterator
from itertools import chain, repeat

import numpy as np

from .._decomposition.compiled_solver import DimensionChoice, Problem, make_untested_choice
from .._decomposition.sliced import SlicedAnalysis, SlicedEstimator, SlicedState
from .._decomposition.sliced_spectrum import WhitenedSlices
from .._inference import save_test, sir_test
from .._inference.dimension_tests import DimensionTestSpec, allocate_tests, make_dimension_choice, record_test
from .._inference.fourth_moment_kernels import is_small_problem
from .._inference.null_distributions import HypothesisResult
from .._jit import empty, internal_kernel, jitable, kernel
from .._kernels.linear_algebra import compute_gram, decompose_symmetric
from .._kernels.null_weights import compute_suffix_sums
from .._typing import MutableMatrix
from . import save, sir
from .method import CONSTANT_VARIANCE_CONDITION, NamedMethod


@kernel
def compute_matrix_factor(slices: WhitenedSlices) -> MutableMatrix:
    """Return the matrix A from `slices` such that A'A is the matrix of directional regression.

    A stacks the blocks sqrt(2 f_s) (C_s + m_s m_s' - I), then sqrt(2) V, then SIR's factor times sqrt(2 tr V). If the
    covariances are passed in groups, only the first group includes the last two terms.
    """
    f, m, C, identity, first_slice = slices
    h, p = m.shape
    offset = len(C) * p
    A = empty((offset + (p + h if first_slice == 0 else 0), p))
    for s in range(first_slice, first_slice + len(C)):
        scale = np.sqrt(2 * f[s])
        for i in range(p):
            for j in range(p):
                A[(s - first_slice) * p + i, j] = scale * (
                    C[s - first_slice, i, j] + m[s, i] * m[s, j] - identity[i, j]
                )
    if first_slice > 0:
        return A
    sir_factor = sir.compute_matrix_factor(slices)
    V = compute_gram(sir_factor)
    trace = 0.0
    for i in range(p):
        trace += V[i, i]
        for j in range(p):
            A[offset + i, j] = np.sqrt(2.0) * V[i, j]
    for s in range(h):
        for j in range(p):
            A[offset + p + s, j] = np.sqrt(2 * trace) * sir_factor[s, j]
    return A


@jitable
def _combine_bonferroni(sir_p_value: float, save_p_value: float) -> float:
    """Return the Bonferroni p-value of the joint hypothesis of `sir_p_value` and `save_p_value`."""
    return min(1.0, 2 * min(sir_p_value, save_p_value))


def iterate_dimension_tests(analysis: SlicedAnalysis) -> Iterator[HypothesisResult]:
    """Yield the general tests of m = 0, 1, ... for `analysis`: SIR's and SAVE's, combined by Bonferroni.

    Under the hypothesis, neither the means nor the covariances of the slices differ beyond m directions. SIR cannot
    test m >= h - 1, so SAVE's p-value is used alone there.
    """
    sir_analysis = sir.ESTIMATOR.analyze_slice_statistics(
        analysis.slice_statistics, analysis.source, analysis.options, analysis.whitening, True
    )
    sir_results = chain(sir_test.iterate_dimension_tests(sir_analysis), repeat(None))
    statistics = analysis.compute_statistics()
    save_results = save_test.iterate_dimension_tests(analysis)
    for statistic, save_result, sir_result in zip(statistics, save_results, sir_results):
        if sir_result is None:
            yield save_result._replace(statistic=statistic)
        else:
            p_value = _combine_bonferroni(sir_result.p_value, save_result.p_value)
            is_approximate = sir_result.is_approximate or save_result.is_approximate
            yield HypothesisResult(statistic, p_value, is_approximate=is_approximate)


@internal_kernel
def choose_dimension(problem: Problem, state: SlicedState) -> DimensionChoice:
    """Run the tests of `iterate_dimension_tests` on `state` at `problem.alpha`; run none if the problem is large."""
    slices, whitening, n = state.slices, state.whitening, state.whitening.effective_n
    sir_eigenvalues, sir_eigenvectors = decompose_symmetric(compute_gram(sir.compute_matrix_factor(slices)), True)
    sir_slices = sir_test.rotate_slices(state, sir_eigenvectors)
    if not (is_small_problem(whitening) and sir_test.has_few_weights(sir_slices, 0)):
        return make_untested_choice(state.directions)
    save_state = save_test.make_test_state(problem, state, state.spectrum.vectors, False)
    sir_statistics = compute_suffix_sums(sir_eigenvalues, n)
    save_statistics = save_test.compute_statistics(slices, state.spectrum, whitening)
    statistics = compute_suffix_sums(state.spectrum.values, n)
    tests = allocate_tests(state.directions)
    m = 0
    while True:
        p_value = save_test.compute_p_value(save_state, m, save_statistics[m])
        if m < len(state.cuts):
            p_value = _combine_bonferroni(sir_test.compute_p_value(sir_slices, m, sir_statistics[m]), p_value)
        if record_test(tests, m, statistics[m], p_value, problem.alpha):
            return make_dimension_choice(tests[: m + 1], state.directions, problem.alpha)
        m += 1


DIRECTIONAL = NamedMethod(
    name="directional",
    title="Directional regression",
    assumes=CONSTANT_VARIANCE_CONDITION,
    estimator=SlicedEstimator(
        compute_matrix_factor,
        is_second_order=True,
        default_slice_count=save.DEFAULT_SLICE_COUNT,
        min_default_slice_size=save.MIN_DEFAULT_SLICE_SIZE,
    ),
    test=DimensionTestSpec(iterate_dimension_tests, compute_normal_df=None, choose_dimension=choose_dimension),
)
