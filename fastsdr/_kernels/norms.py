"""Sums of the squared norms of the product vectors w(v), whose entries are v_i^2 - 1 and sqrt(2) v_i v_j.

Each row of the matrix t starts with v and ends with the residual e.
"""

from typing import NamedTuple

import numpy as np

from .._jit import empty, kernel, zeros
from .._jit.simd import LANES, load, splat, store, sum_lanes
from .._typing import Matrix, MutableMatrix, UInt32Vector, Vector

BATCH_SIZE = 256  # Maximum rows per batch in `compute_norm_sums`.
DRAW_BIN_COUNT = 64  # Number of bins in the histogram of the sampled rows' uniform draws.


class ProjectedRows(NamedTuple):
    """The rows t, with `weights` (empty if equal) and `slice_indices` (empty if no result depends on them).

    Row i represents `frequencies[i]` observations of weight `weights[i]` each, or one if `frequencies` is empty.
    """

    t: Matrix
    weights: Vector
    frequencies: Vector
    slice_indices: UInt32Vector
    squared_norms: Vector  # |v|^2


class ProductParameters(NamedTuple):
    """Properties of v and e that are known before a pass over the rows."""

    r: int  # Number of components of v.
    n: int
    effective_n: float
    total_weight: float  # Sum of the weights of all rows.
    has_residual: bool  # If False, e = 1.
    is_detrended: bool  # Whether e is a least-squares residual on v, so that w is also replaced by its residual.
    noise_variance: float  # Mean of e^2.
    per_row_factors: Vector  # Per-slice factors of `NormSums.per_row` and `NormSums.pooled`; may be empty.
    pooled_factors: Vector


class NormSums(NamedTuple):
    """Sums over rows of `weight**2 * |w|**2` times a factor. Entry m omits the first m components of v."""

    trace: Vector  # Factor: e^2.
    squared: Vector  # Sum of the squares of the terms of `trace`.
    per_row: Vector  # Factor: e^2 times the coefficient of the row's diagonal term in the statistic.
    pooled: Vector  # Factor: the coefficient that the row would have with the y of another row.
    residual_square_sum: float  # Sum of (weight * e)^2.


@kernel
def make_projected_rows(
    t: MutableMatrix, weights: Vector, frequencies: Vector, slice_indices: UInt32Vector, offsets: Matrix, r: int
) -> ProjectedRows:
    """Center each row of `t` at its slice's offset, in place, and return the rows with the squared norms of v.

    On entry, `offsets[0]` has been subtracted from every row. v is the first `r` columns.
    Rows with weight 0 are set to 0.
    """
    squared_norms = empty(len(t))
    width = np.uint64(t.shape[1])
    vectorized_stop = r // LANES * LANES
    for i in range(np.uint64(len(t))):
        if len(weights) and weights[i] == 0:  # The squares of such a row could overflow.
            for j in range(width):
                t[i, j] = 0.0
        elif len(offsets) > 1:
            row_offset = np.int64(i * width)
            slice_offset = np.int64(slice_indices[i] * width)
            for j in range(0, vectorized_stop, LANES):
                store(t, row_offset + j, load(t, row_offset + j) - (load(offsets, slice_offset + j) - load(offsets, j)))
            for j in range(np.uint64(vectorized_stop), width):
                t[i, j] -= offsets[slice_indices[i], j] - offsets[0, j]
        lane_sums = splat(0.0)
        for j in range(0, vectorized_stop, LANES):
            v = load(t, np.int64(i * width) + j)
            lane_sums = lane_sums + v * v
        squared_norm = sum_lanes(lane_sums)
        for j in range(np.uint64(vectorized_stop), np.uint64(r)):
            squared_norm += t[i, j] ** 2
        squared_norms[i] = squared_norm
    return ProjectedRows(t, weights, frequencies, slice_indices, squared_norms)


@kernel
def compute_norm_sums(
    rows: ProjectedRows, setting: ProductParameters, leading_column: int, dimension_count: int, max_leverage: float
) -> NormSums:
    """Return the `NormSums` of `rows` for each m in `range(dimension_count)`.

    `rows.t` starts with v in any basis. From `leading_column` on, it holds the leading components of v. `max_leverage`
    bounds the leverage in the correction for unequal weights.
    """
    t, weights, frequencies, slice_indices, squared_norms = rows
    sums = zeros((4, dimension_count))
    residual_square_sum = 0.0
    residual_column = np.uint64(t.shape[1] - 1)
    remaining_norms = zeros(BATCH_SIZE)
    weighted_squares = zeros(BATCH_SIZE)
    per_row_weights = zeros(BATCH_SIZE)
    pooled_weights = zeros(BATCH_SIZE)
    observation_squares = zeros(BATCH_SIZE)
    for start in range(np.uint64(0), np.uint64(len(t)), np.uint64(BATCH_SIZE)):
        row_count = min(np.uint64(BATCH_SIZE), np.uint64(len(t)) - start)
        for k in range(row_count):
            i = start + k
            weight = weights[i] if len(weights) else 1.0
            normalized_weight = weight * (1 / setting.total_weight)
            frequency = frequencies[i] if len(frequencies) else 1.0
            observation_squares[k] = (weight * t[i, residual_column]) ** 2
            weighted_square = frequency * observation_squares[k]
            remaining_norms[k] = squared_norms[i]
            weighted_squares[k] = weighted_square
            per_row_weights[k] = weighted_square
            pooled_weights[k] = frequency * weight * weight
            residual_square_sum += weighted_square
            if len(setting.per_row_factors):
                per_row_weights[k] *= setting.per_row_factors[slice_indices[i]]
                pooled_weights[k] *= setting.pooled_factors[slice_indices[i]]
            elif setting.has_residual and len(weights):
                # A large weight gives the row leverage, which shrinks its residual.
                per_row_weights[k] /= (
                    1 - min((normalized_weight - 1 / setting.n) * (1 + squared_norms[i]), max_leverage)
                ) ** 3
            if setting.is_detrended:
                pooled_weights[k] *= 1 - normalized_weight * (1 + squared_norms[i])
        for k in range(row_count, np.uint64(BATCH_SIZE)):
            observation_squares[k] = weighted_squares[k] = per_row_weights[k] = pooled_weights[k] = 0.0
        for m in range(dimension_count):
            trace = square_sum = per_row_sum = pooled_sum = splat(0.0)
            for index in range(0, BATCH_SIZE, LANES):
                v_norms = load(remaining_norms, index)
                product_norms = v_norms * (v_norms - splat(2.0)) + splat(float(setting.r - m))
                terms = load(weighted_squares, index) * product_norms
                trace = trace + terms
                square_sum = square_sum + terms * load(observation_squares, index) * product_norms
                per_row_sum = per_row_sum + load(per_row_weights, index) * product_norms
                pooled_sum = pooled_sum + load(pooled_weights, index) * product_norms
            sums[0, m] += sum_lanes(trace)
            sums[1, m] += sum_lanes(square_sum)
            sums[2, m] += sum_lanes(per_row_sum)
            sums[3, m] += sum_lanes(pooled_sum)
            if m + 1 < dimension_count:
                for k in range(row_count):
                    remaining_norms[k] -= t[start + k, np.uint64(leading_column + m)] ** 2
    return NormSums(sums[0], sums[1], sums[2], sums[3], residual_square_sum)


@kernel
def draw_importance_sample(
    rows: ProjectedRows, setting: ProductParameters, expected_size: float
) -> tuple[ProjectedRows, Vector, Vector]:
    """Sample from `rows` with probabilities that follow their contributions, so that no large one is missed.

    `expected_size` is the approximate sample size over all rows of the data set. Return the sampled rows, their
    inclusion probabilities, and a histogram of their uniform draws. Each draw is taken from the low-order digits of the
    row's values, so the sample does not depend on the order or partition of the rows. Many duplicate rows make the
    histogram nonuniform. `rows.frequencies` must be empty.
    """
    t, weights, frequencies, _, squared_norms = rows
    r = setting.r
    residual_column = np.uint64(t.shape[1] - 1)
    noise_precision = 1 / setting.noise_variance
    # The expected sum of the unnormalized probabilities, for normal data.
    expected_importance_sum = 2 * ((1 + r) ** 2 + 2 * r) * setting.total_weight**2 / setting.effective_n
    sampled_indices = empty(len(t), np.uint32)
    probabilities = empty(len(t))
    draw_counts = zeros(DRAW_BIN_COUNT)
    sample_size = 0
    for i in range(np.uint64(len(t))):
        weight = weights[i] if len(weights) else 1.0
        scaled_square = t[i, residual_column] ** 2 * noise_precision
        probability = (
            (weight * (1 + squared_norms[i])) ** 2 * (scaled_square + 1) * (expected_size / expected_importance_sum)
        )
        draw_source = 1e3 * (squared_norms[i] + scaled_square)
        draw = draw_source - np.floor(draw_source)
        if draw < probability:
            sampled_indices[sample_size] = i
            probabilities[sample_size] = min(probability, 1.0)
            draw_counts[int(draw / probabilities[sample_size] * DRAW_BIN_COUNT)] += 1
            sample_size += 1
    sampled_t = empty((sample_size, t.shape[1]))
    sampled_weights = empty(sample_size)
    sampled_norms = empty(sample_size)
    sampled_probabilities = empty(sample_size)  # A view would keep an array as long as `rows` alive.
    for k in range(sample_size):
        sampled_probabilities[k] = probabilities[k]
        sampled_weights[k] = weights[sampled_indices[k]] if len(weights) else 1.0
        sampled_norms[k] = squared_norms[sampled_indices[k]]
        for j in range(t.shape[1]):
            sampled_t[k, j] = t[sampled_indices[k], j]
    sample = ProjectedRows(sampled_t, sampled_weights, frequencies, empty(0, np.uint32), sampled_norms)
    return sample, sampled_probabilities, draw_counts
