"""Summaries and normalization of row weights. An empty array means equal weights."""

import numpy as np

from .._jit import empty, internal_kernel, kernel
from .._typing import FloatArray, Vector


@kernel
def compute_effective_n(weights: Vector, weight_norms: Vector) -> float:
    """Return Kish's effective sample size `sum(w)**2 / sum(w**2)`.

    For each group of rows, `weights` holds `sum(w)` and `weight_norms` holds `sqrt(sum(w**2))`. For single rows, both
    are the row weights.
    """
    total_weight = square_sum = 0.0
    for i in range(len(weights)):
        total_weight += weights[i]
    for i in range(len(weight_norms)):
        square_sum += (weight_norms[i] / total_weight) ** 2
    return 1 / square_sum


@internal_kernel
def normalize_to_unit_max(weights: Vector) -> FloatArray:
    """Return `weights / max(weights)`, or an empty array if a weight is negative or not finite, or all are 0."""
    max_weight = 0.0
    scaled = empty(len(weights))
    for weight in weights:
        if not 0 <= weight < np.inf:
            return scaled[:0]
        max_weight = max(max_weight, weight)
    for i in range(len(weights)):
        scaled[i] = weights[i] / max_weight
    return scaled if max_weight else scaled[:0]
