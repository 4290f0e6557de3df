"""Copies of a matrix in which a group of columns is permuted jointly."""

from typing import NamedTuple

import numpy as np

from .._jit import empty, internal_kernel
from .._typing import FloatArray, IntArray, Matrix, MutableMatrix, Vector
from .hashing import draw_permutation

IDENTITY_SEED = 0  # The seed that selects the identity permutation.
# The smallest fraction of a column's sum of squares that the earlier columns may leave unexplained, if a permuted
# statistic is computed by a Cholesky decomposition. Otherwise the general solver, which handles collinearity, is used.
MIN_PIVOT_RATIO = 1e-5


class SplitWeights(NamedTuple):
    """Row weights as products of a `fixed` factor, tied to y, and a factor that is `permuted` with the columns."""

    fixed: Vector
    permuted: Vector


@internal_kernel
def draw_row_order(n: int, seed: int) -> IntArray:
    """Return the permutation of `range(n)` for `seed`. Entry i is the row that is paired with y[i]."""
    order = draw_permutation(n, seed)
    if seed == IDENTITY_SEED:
        for i in range(n):
            order[i] = i
    return order


@internal_kernel
def permute_columns(
    Z: Matrix, fixed_column_count: int, weights: SplitWeights, seed: int, out: MutableMatrix
) -> FloatArray:
    """Copy `Z` to `out`, permuting the rows of all but the first `fixed_column_count` columns as `seed` determines.

    Return the row weights of `out`.
    """
    order = draw_row_order(len(Z), seed)
    for i in range(len(Z)):
        source = np.uint64(order[i])
        for j in range(np.uint64(Z.shape[1])):
            out[i, j] = Z[source, j]
        for j in range(np.uint64(fixed_column_count)):
            out[i, j] = Z[i, j]
    permuted_weights = empty(len(weights.fixed))
    for i in range(len(permuted_weights)):
        permuted_weights[i] = weights.fixed[i] * weights.permuted[order[i]]
    return permuted_weights
