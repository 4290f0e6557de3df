"""Row weights of a bootstrap resample."""

import numpy as np

from .._jit import empty, kernel
from .._typing import FloatArray, IndexVector, Vector
from .hashing import draw_uniform

IDENTITY_SEED = 0  # The seed that leaves the weights unchanged.


@kernel
def draw_bootstrap_weights(weights: Vector, resampling_unit_ids: IndexVector, seed: int) -> FloatArray:
    """Return `weights` times one standard exponential draw per resampling unit, determined by `seed`.

    This is the Bayesian bootstrap (Rubin 1981), so no row is dropped or repeated. Empty `weights` mean equal weights.
    """
    out = empty(len(resampling_unit_ids))
    for i in range(len(resampling_unit_ids)):
        factor = 1.0 if seed == IDENTITY_SEED else -np.log(draw_uniform(seed, resampling_unit_ids[i]))
        out[i] = factor * weights[i] if len(weights) else factor
    return out
