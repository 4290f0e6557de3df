"""Evaluate cumulative spline basis functions."""

from .._jit import kernel
from .._typing import IndexVector, Matrix, MutableMatrix


@kernel
def write_basis(values: Matrix, source_indices: IndexVector, supports: Matrix, out: MutableMatrix) -> None:
    """Set `out[j]` to basis function j of `values[source_indices[j]]`. Both arrays have one row per column of X.

    Function j is the normalized integral of the linear B-spline on the three increasing nodes `supports[j]`.
    """
    for j in range(len(out)):
        start, peak, stop = supports[j, 0], supports[j, 1], supports[j, 2]
        peak_value = (peak - start) / (stop - start)
        column, basis = values[source_indices[j]], out[j]
        for i in range(len(basis)):
            left = min(max((column[i] - start) / (peak - start), 0.0), 1.0)
            right = min(max((stop - column[i]) / (stop - peak), 0.0), 1.0)
            basis[i] = peak_value * left * left + (1 - peak_value) * (1 - right * right)
