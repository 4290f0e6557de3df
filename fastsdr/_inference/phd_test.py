"""pHd's general test of the hypothesis that the mean Hessian has rank m (Li 1992; Cook 1998).

The statistic is n times the sum of the last p - m squared eigenvalues, divided by 2 var(e). Its chi-square weights are
the eigenvalues of var(e w) / (2 var(e)). The Python and compiled routes both take them from `compute_product_null`.
"""

from collections.abc import Iterator

import numpy as np

from .._decomposition.compiled_solver import DimensionChoice, Problem, make_untested_choice
from .._decomposition.hessian import (
    HessianAnalysis,
    HessianState,
    Regression,
    append_response,
    compute_statistic_divisor,
)
from .._jit import empty, internal_kernel, jitable, kernel
from .._kernels import linear_algebra
from .._kernels.norms import ProductParameters
from .._typing import FloatArray
from .dimension_tests import allocate_tests, make_dimension_choice, record_test
from .fourth_moment_kernels import (
    compute_fourth_moments,
    compute_product_null,
    is_small_problem,
    make_linear_map,
    map_rows,
)
from .fourth_moments import ProductVariables, iterate_product_nulls
from .null_distributions import (
    CORRECTIONS,
    HypothesisResult,
    StatisticWithNull,
    compute_corrected_p_value,
    compute_null_mean,
    make_singleton,
    scale_null_weights,
)


@kernel
def get_center_row(regression: Regression) -> FloatArray:
    """Return a copy of `regression.mean` as a matrix with one row."""
    center = empty((1, len(regression.mean)))
    for j in range(len(regression.mean)):
        center[0, j] = regression.mean[j]
    return center


@jitable
def _make_setting(
    regression: Regression, total_weight: float, is_detrended: bool, noise_variance: float
) -> ProductParameters:
    """Return the `ProductParameters` in which v spans all of z and e is the residual of `regression`."""
    whitening, no_factors = regression.whitening, regression.mean[:0]
    r, n, effective_n = whitening.matrix.shape[1], whitening.n, whitening.effective_n
    return ProductParameters(
        r, n, effective_n, total_weight, True, is_detrended, noise_variance, no_factors, no_factors
    )


def iterate_dimension_tests(analysis: HessianAnalysis) -> Iterator[HypothesisResult]:
    """Yield pHd's general tests of m = 0, 1, ... for `analysis`."""
    whitening, regression, noise_variance = analysis.whitening, analysis.regression, analysis.noise_variance
    if not noise_variance:
        yield from [HypothesisResult(0.0, 1.0)] * whitening.rank
        return
    variables = ProductVariables(
        setting=_make_setting(regression, analysis.total_weight, analysis.estimator.is_detrended, noise_variance),
        scaler=regression.scaler,
        centers=get_center_row(regression),
        basis=whitening.matrix @ analysis.spectrum.vectors,
        triangular_basis=whitening.matrix,
        get_table=append_response,
        residual_coefficients=regression.residual_coefficients,
    )
    scale = np.array([1 / compute_statistic_divisor(noise_variance, whitening.effective_n)])
    product_nulls = iterate_product_nulls(analysis, variables, analysis.spectrum.values)
    for statistic, (product_null, mean_ratio) in zip(analysis.compute_statistics(), product_nulls):
        null = product_null.scale_weights(scale)
        yield StatisticWithNull(
            statistic, null, mean_ratio * null.cumulants.first, is_published_test=not whitening.is_weighted
        ).run_test()


@internal_kernel
def choose_dimension(problem: Problem, state: HessianState) -> DimensionChoice:
    """Run pHd's general tests on `state` at `problem.alpha`; run none if e is zero or the problem is not small."""
    regression, whitening = state.regression, state.regression.whitening
    if not (state.noise_variance and is_small_problem(whitening)):
        return make_untested_choice(state.directions)
    basis = linear_algebra.matmul(whitening.matrix, state.spectrum.vectors)
    linear_map = make_linear_map(regression.scaler, get_center_row(regression), basis, regression.residual_coefficients)
    setting = _make_setting(regression, float(whitening.n), state.is_detrended, state.noise_variance)
    rows = map_rows(state.XY, empty(0, np.uint32), linear_map)
    moments = compute_fourth_moments(rows, setting, state.spectrum.values)
    scale = make_singleton(1 / compute_statistic_divisor(state.noise_variance, whitening.effective_n))
    tests = allocate_tests(state.directions)
    m = 0
    while True:
        product_null, mean_ratio = compute_product_null(moments, m, CORRECTIONS)
        null = scale_null_weights(product_null, scale)
        p_value = compute_corrected_p_value(state.statistics[m], null, mean_ratio * compute_null_mean(null))
        if record_test(tests, m, state.statistics[m], p_value, problem.alpha):
            return make_dimension_choice(tests[: m + 1], state.directions, problem.alpha)
        m += 1
