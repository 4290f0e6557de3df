"""Principal Hessian directions (Li 1992; Cook 1998): the eigenvectors of the mean of e z z'.

z is the whitened x. e is y - mean(y) for `phd_y`, and y - mean(y) - b'z with b = cov(z, y) for `phd_residual`.
"""

from .._decomposition.hessian import Hessian, HessianEstimator, HessianSums, Regression
from .._inference import phd_test, save_test
from .._inference.dimension_tests import DimensionTestSpec
from .._jit import empty, kernel
from .._kernels.hessian import compute_residual_products
from .._kernels.linear_algebra import change_basis
from .._kernels.rows import RowRangeView
from .._typing import Vector
from .method import CONSTANT_VARIANCE_CONDITION, NamedMethod


@kernel
def accumulate_sums(XY: RowRangeView, weights: Vector, regression: Regression) -> HessianSums:
    """Return the weighted sums of e x x' and e^2 over the centered rows of `XY`, with e from `regression`."""
    _, scaler, mean, _, _, coefficients, _, use_float32 = regression
    products, residual_square_sum = compute_residual_products(XY, weights, scaler, mean, coefficients, use_float32)
    return HessianSums(products, residual_square_sum)


@kernel
def finalize_hessian(sums: HessianSums, total_weight: float, regression: Regression) -> Hessian:
    """Return the mean of e z z' and the variance of e from `sums`; both are 0 if e is only rounding error."""
    p = len(regression.whitening.mean)
    scale = 1 / total_weight if sums.residual_square_sum / total_weight > regression.rounding_variance else 0.0
    mean = empty((1, p, p))
    for i in range(p):
        for j in range(p):
            mean[0, i, j] = sums.products[i, j] * scale
    return Hessian(change_basis(mean, regression.whitening.matrix)[0], noise_variance=sums.residual_square_sum * scale)


DIMENSION_TEST = DimensionTestSpec(
    phd_test.iterate_dimension_tests, save_test.compute_normal_df, phd_test.choose_dimension
)

PHD_Y = NamedMethod(
    name="phd_y",
    title="Principal Hessian directions of y",
    assumes=f"{CONSTANT_VARIANCE_CONDITION}; y has no linear trend",
    estimator=HessianEstimator(accumulate_sums, finalize_hessian, is_detrended=False),
    test=DIMENSION_TEST,
)

PHD_RESIDUAL = NamedMethod(
    name="phd_residual",
    title="Principal Hessian directions of residuals",
    assumes=CONSTANT_VARIANCE_CONDITION,
    estimator=HessianEstimator(accumulate_sums, finalize_hessian, is_detrended=True),
    test=DIMENSION_TEST,
)
