"""Decide when to multiply in float32: X is float32, it is faster, and whitening does not amplify the error too much."""

import numpy as np

from .._data import Table
from .._kernels.linear_algebra import compute_inverse_trace
from .._typing import FloatArray

# The smallest shape of X at which float32 products are faster.
MIN_FLOAT32_COLUMNS = 128
MIN_FLOAT32_ROWS_PER_COLUMN = 64
# The size of the pilot sample whose conditioning decides whether to attempt float32 on all rows.
PILOT_ROWS_PER_COLUMN = 3
# The rounding error of a correlation, multiplied by sqrt(n).
FLOAT32_CORRELATION_ERROR = 2e-6
# The error stops decreasing above this n, because the remainder is the same in every tile.
MAX_AVERAGED_ROW_COUNT = 10**5
# The upper bound on that error multiplied by the trace of the inverse correlation matrix.
FLOAT32_TOLERANCE = 1e-5


def is_float32_faster(X: Table) -> bool:
    """Return whether the shape and dtypes of `X` make float32 products faster than float64 products."""
    if X.p < MIN_FLOAT32_COLUMNS or X.n < MIN_FLOAT32_ROWS_PER_COLUMN * X.p:
        return False
    float32_column_count = sum(
        block.shape[1] for block in X.blocks if getattr(block, "dtype", None) in (np.float32, np.float16)
    )
    return float32_column_count >= X.p - 1  # pHd appends y as one float64 column.


def is_float32_accurate(covariance: FloatArray, mean_squares: FloatArray, n: float) -> bool:
    """Return whether `covariance`, of `n` rows, is well enough conditioned for float32 products.

    `mean_squares` holds each column's mean square as it was accumulated, which determines its rounding error.
    """
    nonzero_columns = np.flatnonzero(mean_squares)
    if len(nonzero_columns) == 0:
        return False
    inverse_rms = 1 / np.sqrt(mean_squares[nonzero_columns])
    scaled_covariance = covariance[np.ix_(nonzero_columns, nonzero_columns)] * inverse_rms * inverse_rms[:, None]
    inverse_trace = compute_inverse_trace(np.ascontiguousarray(scaled_covariance))
    return inverse_trace * FLOAT32_CORRELATION_ERROR / np.sqrt(min(n, MAX_AVERAGED_ROW_COUNT)) < FLOAT32_TOLERANCE
