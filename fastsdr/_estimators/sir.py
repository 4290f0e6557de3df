"""Sliced inverse regression (Li 1991): the eigenvectors of sum f_s m_s m_s'.

f_s is the proportion of slice s, and m_s is the mean of the whitened predictors z in it.
"""

import numpy as np

from .._decomposition.censored import CensoredEstimator
from .._decomposition.sliced import SlicedEstimator
from .._decomposition.sliced_spectrum import WhitenedSlices
from .._inference import censored_tests, coordinate_tests, sir_coordinate_test, sir_test
from .._inference.dimension_tests import DimensionTestSpec
from .._jit import empty, kernel
from .._typing import IntArray, MutableMatrix
from .method import LINEARITY_CONDITION, NamedMethod


@kernel
def compute_matrix_factor(slices: WhitenedSlices) -> MutableMatrix:
    """Return the matrix A with rows sqrt(f_s) m_s' from `slices`, so that A'A is SIR's matrix."""
    h, p = slices.means.shape
    A = empty((h, p))
    for s in range(h):
        for j in range(p):
            A[s, j] = np.sqrt(slices.proportions[s]) * slices.means[s, j]
    return A


def compute_normal_df(rank: int | IntArray, contrast_count: int | IntArray, m: int | IntArray) -> int | IntArray:
    """Return the normal-theory degrees of freedom for dimension `m`: (p - m)(h - 1 - m), with p = `rank`."""
    return (rank - m) * (contrast_count - m)


ESTIMATOR = SlicedEstimator(
    compute_matrix_factor, is_second_order=False, default_slice_count=10, min_default_slice_size=5
)

CENSORED_SIR = NamedMethod(
    name="sir",
    title="Sliced inverse regression for censored times",
    assumes="censoring is independent of the event time given X; among the rows at risk, " + LINEARITY_CONDITION,
    estimator=CensoredEstimator(),
    test=DimensionTestSpec(censored_tests.iterate_dimension_tests, censored_tests.compute_normal_df),
    coordinate_tests=coordinate_tests.CoordinateStatistics(
        censored_tests.compute_joint_statistic, censored_tests.compute_column_statistics, censored_tests.drop_columns
    ),
)

SIR = NamedMethod(
    name="sir",
    title="Sliced inverse regression",
    assumes=LINEARITY_CONDITION,
    estimator=ESTIMATOR,
    test=DimensionTestSpec(sir_test.iterate_dimension_tests, compute_normal_df, sir_test.choose_dimension),
    coordinate_tests=coordinate_tests.CoordinateStatistics(
        sir_coordinate_test.compute_joint_statistic, sir_coordinate_test.compute_column_statistics
    ),
    censored_method=CENSORED_SIR,
).attach_partial_method(
    assumes=f"small levels of given share the pooled covariance of X, and in each level, {LINEARITY_CONDITION}"
)
