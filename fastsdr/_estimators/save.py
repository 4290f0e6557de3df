"""Sliced average variance estimation (Cook and Weisberg 1991): the eigenvectors of sum f_s (I - C_s)^2.

f_s is the proportion of slice s, and C_s is the covariance of the whitened predictors z in it.
"""

import numpy as np

from .._decomposition.sliced import SlicedEstimator
from .._decomposition.sliced_spectrum import WhitenedSlices
from .._inference import coordinate_tests, save_test
from .._inference.dimension_tests import DimensionTestSpec
from .._jit import empty, kernel
from .._typing import MutableMatrix
from .method import CONSTANT_VARIANCE_CONDITION, NamedMethod

DEFAULT_SLICE_COUNT = 5  # the default number of slices of every method that compares covariances
MIN_DEFAULT_SLICE_SIZE = 10  # minimum number of rows in one of those slices


@kernel
def compute_matrix_factor(slices: WhitenedSlices) -> MutableMatrix:
    """Return the matrix A that stacks the blocks sqrt(f_s) (I - C_s) of `slices`, so that A'A is SAVE's matrix."""
    h, p, _ = slices.covariances.shape
    A = empty((h * p, p))
    for s in range(h):
        sqrt_f = np.sqrt(slices.proportions[slices.first_slice + s])
        for i in range(p):
            for j in range(p):
                A[s * p + i, j] = sqrt_f * (slices.total_covariance[i, j] - slices.covariances[s, i, j])
    return A


SAVE = NamedMethod(
    name="save",
    title="Sliced average variance estimation",
    assumes=CONSTANT_VARIANCE_CONDITION,
    estimator=SlicedEstimator(
        compute_matrix_factor,
        is_second_order=True,
        default_slice_count=DEFAULT_SLICE_COUNT,
        min_default_slice_size=MIN_DEFAULT_SLICE_SIZE,
        compute_statistics=save_test.compute_statistics,
    ),
    test=DimensionTestSpec(save_test.iterate_dimension_tests, save_test.compute_normal_df, save_test.choose_dimension),
    coordinate_tests=coordinate_tests.CoordinateStatistics(
        save_test.compute_joint_statistic, save_test.compute_column_statistics
    ),
).attach_partial_method(
    assumes=f"the levels of given have similar covariances of X, and in each, {CONSTANT_VARIANCE_CONDITION}"
)
