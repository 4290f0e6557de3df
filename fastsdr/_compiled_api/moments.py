"""Accumulate slice moments in a buffer, one row at a time, and solve a sliced estimator from them.

The buffer holds a header, the cut points, the row count of each slice, and then vectors of the padded column count: the
shift, a scratch vector, and for each slice its mean and the rows of its scatter matrix. The shift is the first row.
"""

import numpy as np

from .._decomposition.compiled_solver import is_whitening_usable
from .._decomposition.sliced_spectrum import MatrixFactorKernel, compute_sliced_spectrum
from .._decomposition.trend import compute_slice_trend
from .._decomposition.whitening import compute_whitening, convert_to_input_units
from .._estimators.save import compute_matrix_factor as compute_save_factor
from .._estimators.sir import compute_matrix_factor as compute_sir_factor
from .._jit import empty, internal_kernel, jitable, zeros
from .._jit.simd import LANES, add_to, load, splat
from .._kernels import linear_algebra
from .._kernels.moments import SliceMoments
from .._kernels.rows import ColumnScaler
from .._typing import MutableMatrix, MutableVector, Vector
from .buffers import BUFFER_SIZE, COLUMN_COUNT, COMMON_FIELD_COUNT, FORMAT_TAG, StridedVector, check_buffer, check_row
from .entry_points import entry_point

MOMENTS_FORMAT = 7_200_001.0

CUT_COUNT, ROW_COUNT, CUTS = range(COMMON_FIELD_COUNT, COMMON_FIELD_COUNT + 3)  # Fields of the header.
PADDING = 8  # A multiple of LANES on every CPU, so that a pickled buffer is portable.
# Bounds within which sums of squares neither overflow nor underflow.
MAX_MAGNITUDE = 1e140
MIN_SCATTER = 1e-280
MAX_BUFFER_SIZE = 2.0**48  # Larger sizes could overflow the offsets.


@jitable
def _pad_size(size: int) -> int:
    """Return `size` rounded up to a multiple of PADDING."""
    return (size + PADDING - 1) & -PADDING


@jitable
def _get_shift_offset(cut_count: int) -> int:
    """Return the offset of the shift in a buffer with `cut_count` cut points."""
    return _pad_size(CUTS + 2 * cut_count + 1)


@jitable
def _get_slice_offset(p: int, cut_count: int, s: int) -> int:
    """Return the offset of the mean of slice `s` in a buffer for `p` columns and `cut_count` cut points."""
    return _get_shift_offset(cut_count) + (2 + s * (p + 1)) * _pad_size(p)


@entry_point
def allocate_state(p: int, cuts: StridedVector) -> MutableVector:
    """Return the buffer of moments for `p` columns and the slices that `cuts` define, without any rows."""
    if p < 1 or (p + 1.0) * (p + 8.0) * (len(cuts) + 1) > MAX_BUFFER_SIZE:
        raise ValueError("p must be at least 1, and small enough to store a p x p matrix for each slice")
    if cuts.ndim != 1 or len(cuts) == 0:
        raise ValueError("cut_points must be 1-D and have at least one value")
    for s in range(len(cuts)):
        if not abs(cuts[s]) < np.inf or (s > 0 and cuts[s] <= cuts[s - 1]):
            raise ValueError("cut_points must be finite and strictly increasing")
    state = zeros(_get_slice_offset(p, len(cuts), len(cuts) + 1))
    state[FORMAT_TAG], state[BUFFER_SIZE] = MOMENTS_FORMAT, len(state)
    state[COLUMN_COUNT], state[CUT_COUNT] = p, len(cuts)
    for s in range(len(cuts)):
        state[CUTS + s] = cuts[s]
    return state


@entry_point
def add_row(state: MutableVector, row: StridedVector, y: float) -> None:
    """Add `row` to the slice of `y` in `state`, by Welford's update. If an argument is invalid, change nothing."""
    check_row(state, MOMENTS_FORMAT, row)
    p, cut_count, is_in_range = len(row), int(state[CUT_COUNT]), True
    for j in range(p):
        is_in_range &= abs(row[j]) <= MAX_MAGNITUDE
    if not is_in_range:
        raise ValueError("row contains NaN, infinity or a magnitude above 1e140")
    if not abs(y) < np.inf:
        raise ValueError("y is NaN or infinite")

    s = 0
    for i in range(cut_count):
        s += y > state[np.uint64(CUTS + i)]
    width, shift_offset, mean_offset = _pad_size(p), _get_shift_offset(cut_count), _get_slice_offset(p, cut_count, s)
    deviation_offset = shift_offset + width
    if state[ROW_COUNT] == 0:
        for j in range(p):
            state[shift_offset + j] = row[j]
    state[ROW_COUNT] += 1
    state[CUTS + cut_count + s] += 1
    row_fraction = 1 / state[CUTS + cut_count + s]
    for j in range(p):
        deviation = row[j] - state[np.uint64(shift_offset + j)] - state[np.uint64(mean_offset + j)]
        state[np.uint64(deviation_offset + j)] = deviation
        state[np.uint64(mean_offset + j)] += row_fraction * deviation
    for j in range(0, p, LANES):  # Only the vectors that intersect the upper triangle.
        deviations = load(state, deviation_offset + j) * splat(1 - row_fraction)
        for i in range(min(j + LANES, p)):
            add_to(state, mean_offset + (i + 1) * width + j, splat(state[np.uint64(deviation_offset + i)]) * deviations)


@internal_kernel
def _read_slice_moments(state: Vector) -> SliceMoments:
    """Return the moments of the nonempty slices of `state`. Raises ValueError if a column's variance underflowed."""
    p, cut_count = int(state[COLUMN_COUNT]), int(state[CUT_COUNT])
    width, shift_offset = _pad_size(p), _get_shift_offset(cut_count)
    row_counts, weight_norms, scale = empty(cut_count + 1), empty(cut_count + 1), empty(p)
    means, covariances = empty((cut_count + 1, p)), empty((cut_count + 1, p, p))
    h = 0
    for s in range(cut_count + 1):
        row_count, offset = state[CUTS + cut_count + s], _get_slice_offset(p, cut_count, s)
        if row_count == 0:
            continue
        row_counts[h], weight_norms[h] = row_count, np.sqrt(row_count)
        for i in range(p):
            means[h, i] = state[offset + i]
            for j in range(i, p):
                covariances[h, i, j] = covariances[h, j, i] = state[offset + (i + 1) * width + j] / row_count
        h += 1
    for j in range(p):
        scale[j] = 1.0
        is_constant, square_sum = True, 0.0
        for s in range(h):
            is_constant &= means[s, j] == 0 and covariances[s, j, j] == 0
            square_sum += means[s, j] * means[s, j] + covariances[s, j, j]
        if not is_constant and square_sum < MIN_SCATTER:
            raise ValueError("a column of the rows in state varies by less than 1e-140; rescale it")
    scaler = ColumnScaler(state[shift_offset : shift_offset + p], scale)
    return SliceMoments(scaler, row_counts[:h], row_counts[:h], weight_norms[:h], means[:h], covariances[:h])


@internal_kernel
def _solve_state(
    state: Vector, dimension: int, compute_matrix_factor: MatrixFactorKernel, is_second_order: bool
) -> MutableMatrix:
    """Return `dimension` directions from `state`, for the estimator that `compute_matrix_factor` defines."""
    check_buffer(state, MOMENTS_FORMAT)
    moments = _read_slice_moments(state)
    h = len(moments.row_counts)
    if h < 2:
        raise ValueError("state must have rows in at least 2 slices")
    for s in range(h):
        if is_second_order and moments.row_counts[s] < 2:
            raise ValueError("a slice of state has 1 row, and this method needs at least 2; use fewer cut_points")
    whitening = compute_whitening(moments, 0.0, False)
    if not is_whitening_usable(whitening):
        raise ValueError("the rows in state must have a rank of at least 1, and less than their count minus 1")
    if not 1 <= dimension <= whitening.matrix.shape[1]:
        raise ValueError("dimension must be from 1 to the rank of the rows in state")
    if not is_second_order and dimension >= h:
        raise ValueError("dimension must be less than the number of nonempty slices in state")
    _, spectrum = compute_sliced_spectrum(moments, whitening, compute_matrix_factor, is_second_order)
    trend = compute_slice_trend(moments, empty(0, np.int64), 1.0)
    directions = convert_to_input_units(whitening, spectrum.vectors, dimension, trend).directions
    return linear_algebra.copy_submatrix(directions, (0, len(directions)), (0, dimension))  # A mutable copy.


@entry_point
def compute_sir_directions(state: Vector, dimension: int) -> MutableMatrix:
    """Return `dimension` directions of sliced inverse regression from `state`."""
    return _solve_state(state, dimension, compute_sir_factor, False)


@entry_point
def compute_save_directions(state: Vector, dimension: int) -> MutableMatrix:
    """Return `dimension` directions of sliced average variance estimation from `state`."""
    return _solve_state(state, dimension, compute_save_factor, True)
