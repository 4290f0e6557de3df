"""Cumulative mean estimation (Zhu, Zhu and Feng 2010): the eigenvectors of sum f_s c_s c_s'.

c_s is the sum of f_r m_r over r <= s, where f_r is the proportion of slice r and m_r is the mean of the whitened
predictors z in it. The paper uses one slice per row. Many slices approximate that closely, without sorting the rows.
"""

import numpy as np

from .._decomposition.sliced import SlicedEstimator
from .._decomposition.sliced_spectrum import WhitenedSlices
from .._jit import empty, kernel, zeros
from .._typing import MutableMatrix
from .method import LINEARITY_CONDITION, NamedMethod


@kernel
def compute_matrix_factor(slices: WhitenedSlices) -> MutableMatrix:
    """Return the matrix A with rows sqrt(f_s) c_s' from `slices`, so that A'A is CUME's matrix."""
    h, p = slices.means.shape
    A, c = empty((h, p)), zeros(p)
    for s in range(h):
        for j in range(p):
            c[j] += slices.proportions[s] * slices.means[s, j]
            A[s, j] = np.sqrt(slices.proportions[s]) * c[j]
    return A


CUME = NamedMethod(
    name="cume",
    title="Cumulative mean estimation",
    assumes=f"{LINEARITY_CONDITION}; the order of y has meaning",
    estimator=SlicedEstimator(
        compute_matrix_factor,
        is_second_order=False,
        default_slice_count=128,
        min_default_slice_size=1,
        uses_slice_order=True,
    ),
)
