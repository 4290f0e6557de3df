"""A mixture of logistic distributions for the latent score of y: its likelihood, mean, CDF and quantiles.

A row of network outputs holds the locations of the components, then their log scales, then the logits of their weights.
An observation is an interval of latent scores, which is wide for tied values.
"""

import numpy as np

from .._jit import expensive_kernel, internal_kernel, jitable, kernel, zeros
from .._typing import (
    Float32Matrix,
    FloatArray,
    Matrix,
    MutableFloat32Matrix,
    MutableFloat32Vector,
    MutableMatrix,
    MutableVector,
    Vector,
)
from .network import approximate_exp

COMPONENT_COUNT = 3
OUTPUT_COUNT = 3 * COMPONENT_COUNT
SCRATCH_ROW_COUNT = COMPONENT_COUNT + 3  # Rows of the buffer that `compute_mixture_errors` needs.

# The grid on which expectations are tabulated. Locations and log scales are clipped to it.
MAX_LOCATION = 8.0
LOCATION_COUNT = 1024
LOCATION_STEP = 2 * MAX_LOCATION / LOCATION_COUNT
MIN_LOG_SCALE, MAX_LOG_SCALE = -5.5, 1.0
SCALE_COUNT = 96
LOG_SCALE_STEP = (MAX_LOG_SCALE - MIN_LOG_SCALE) / (SCALE_COUNT - 1)

MAX_SCALE_ERROR = 10.0  # Bound on the gradient in a log scale, so that one distant row cannot disrupt Adam.
QUANTILE_TOLERANCE = 1e-9  # In latent scores.


@kernel
def compute_mixture_errors(
    outputs: Float32Matrix, intervals: Float32Matrix, errors: MutableFloat32Matrix, scratch: MutableFloat32Matrix
) -> None:
    """Set `errors` to the gradient in `outputs` of the negative log-likelihood of the (lower, upper) `intervals`.

    All four arrays have a column per observation.
    """
    n, k = outputs.shape[1], COMPONENT_COUNT
    zero, one = np.float32(0), np.float32(1)
    for j in range(OUTPUT_COUNT):
        for i in range(n):
            errors[j, i] = outputs[j, i]
    lower, upper = intervals[0], intervals[1]
    max_logits, weight_sums, likelihood_sums = scratch[k], scratch[k + 1], scratch[k + 2]
    for i in range(n):
        max_logits[i] = max(outputs[2 * k, i], outputs[2 * k + 1, i], outputs[2 * k + 2, i])
        weight_sums[i] = likelihood_sums[i] = zero

    for c in range(k):
        locations, log_scales, logits, likelihoods = errors[c], errors[k + c], errors[2 * k + c], scratch[c]
        for i in range(n):
            log_scale = min(max(log_scales[i], np.float32(MIN_LOG_SCALE)), np.float32(MAX_LOG_SCALE))
            inverse_scale = one / approximate_exp(log_scale)
            a = (lower[i] - locations[i]) * inverse_scale
            b = (upper[i] - locations[i]) * inverse_scale
            width = (upper[i] - lower[i]) * inverse_scale
            # F(b) - F(a) = (1 - F(a)) F(b) (1 - exp(-width)), which does not cancel for a narrow interval.
            exp_a, exp_b, exp_width = approximate_exp(-abs(a)), approximate_exp(-abs(b)), approximate_exp(-width)
            above_a = (exp_a if a > 0 else one) / (one + exp_a)
            below_b = (one if b > 0 else exp_b) / (one + exp_b)
            width_factor = width * (one - np.float32(0.5) * width) if width < np.float32(0.03) else one - exp_width
            scale_error = b * (one - below_b) - a * (one - above_a) + width * exp_width / width_factor
            is_beyond_bound = (log_scales[i] - log_scale) * scale_error < 0
            locations[i] = (above_a - below_b) * inverse_scale
            log_scales[i] = zero if is_beyond_bound else max(scale_error, np.float32(-MAX_SCALE_ERROR))
            logits[i] = approximate_exp(logits[i] - max_logits[i])
            likelihoods[i] = logits[i] * above_a * below_b * width_factor + np.float32(1e-30)
        for i in range(n):
            weight_sums[i] += logits[i]
            likelihood_sums[i] += likelihoods[i]

    for c in range(k):
        locations, log_scales, logits, likelihoods = errors[c], errors[k + c], errors[2 * k + c], scratch[c]
        for i in range(n):
            posterior = likelihoods[i] / likelihood_sums[i]
            locations[i] *= posterior
            log_scales[i] *= posterior
            logits[i] = logits[i] / weight_sums[i] - posterior


@internal_kernel
def scale_weights_by_spread(outputs: Float32Matrix, weights: MutableFloat32Vector, out: MutableFloat32Vector) -> None:
    """Set `out` to `weights` times the mean scale of the mixture in each column of `outputs`, relative to the average.

    Unweighted, the likelihood favors rows that are already fitted sharply, and explains the others as noise. Weights
    that depend on the inputs alone leave the optimal conditional distribution unchanged.
    """
    k, total = COMPONENT_COUNT, np.float32(0)
    for i in range(len(weights)):
        max_logit = max(outputs[2 * k, i], outputs[2 * k + 1, i], outputs[2 * k + 2, i])
        scale_sum = weight_sum = np.float32(0)
        for c in range(k):
            weight = approximate_exp(outputs[2 * k + c, i] - max_logit)
            log_scale = min(max(outputs[k + c, i], np.float32(MIN_LOG_SCALE)), np.float32(MAX_LOG_SCALE))
            scale_sum += weight * approximate_exp(log_scale)
            weight_sum += weight
        out[i] = scale_sum / weight_sum
    for i in range(len(weights)):
        total += out[i]
    for i in range(len(weights)):
        out[i] *= weights[i] * (np.float32(len(weights)) / total)


@jitable
def _get_location(outputs: Float32Matrix, i: int, c: int) -> float:
    """Return the location of component `c` in row `i`, clipped to the grid."""
    return min(max(float(outputs[i, c]), -MAX_LOCATION), MAX_LOCATION - 2 * LOCATION_STEP)


@jitable
def _get_log_scale(outputs: Float32Matrix, i: int, c: int) -> float:
    """Return the log scale of component `c` in row `i`, clipped to the grid."""
    return min(max(float(outputs[i, COMPONENT_COUNT + c]), MIN_LOG_SCALE), MAX_LOG_SCALE - 1e-9)


@jitable
def _find_grid_cell(outputs: Float32Matrix, i: int, c: int) -> tuple[np.uint64, np.uint64, float, float]:
    """Return the scale and location indices of the grid cell of component `c` in row `i`, and its offsets within it."""
    scale_position = (_get_log_scale(outputs, i, c) - MIN_LOG_SCALE) * (1 / LOG_SCALE_STEP)
    location_position = (_get_location(outputs, i, c) + MAX_LOCATION) * (1 / LOCATION_STEP)
    row, column = int(scale_position), int(location_position)
    return np.uint64(row), np.uint64(column), scale_position - row, location_position - column


@expensive_kernel()
def compute_means(outputs: Float32Matrix, table: Matrix, out: MutableVector) -> None:
    """Set `out` to the mean of y, by bilinear interpolation in `table`, which holds it for each scale and location.

    In this kernel and the following ones, the logits in `outputs` have been replaced by their softmax.
    """
    one = np.uint64(1)
    for i in range(len(out)):
        total = weight_sum = 0.0
        for c in range(COMPONENT_COUNT):
            row, column, row_offset, column_offset = _find_grid_cell(outputs, i, c)
            low = table[row, column] + column_offset * (table[row, column + one] - table[row, column])
            high = table[row + one, column]
            high += column_offset * (table[row + one, column + one] - high)
            weight = float(outputs[i, 2 * COMPONENT_COUNT + c])
            total += weight * (low + row_offset * (high - low))
            weight_sum += weight
        out[i] = total / weight_sum


@expensive_kernel()
def compute_grid_weights(outputs: Float32Matrix, weights: Vector) -> FloatArray:
    """Return the weight of all rows' components at each grid point, which is the adjoint of `compute_means`."""
    grid, one = zeros((SCALE_COUNT, LOCATION_COUNT)), np.uint64(1)
    for i in range(len(weights)):
        for c in range(COMPONENT_COUNT):
            row, column, row_offset, column_offset = _find_grid_cell(outputs, i, c)
            weight = weights[i] * outputs[i, 2 * COMPONENT_COUNT + c]
            grid[row, column] += weight * (1 - row_offset) * (1 - column_offset)
            grid[row, column + one] += weight * (1 - row_offset) * column_offset
            grid[row + one, column] += weight * row_offset * (1 - column_offset)
            grid[row + one, column + one] += weight * row_offset * column_offset
    return grid


@internal_kernel
def _read_components(outputs: Float32Matrix, draw_weights: Vector, components: MutableMatrix) -> None:
    """Set each row of `components` to a location, an inverse scale and a weight, for all draws in `outputs`."""
    for i in range(len(draw_weights)):
        weight_sum = 0.0
        for c in range(COMPONENT_COUNT):
            weight_sum += outputs[i, 2 * COMPONENT_COUNT + c]
        for c in range(COMPONENT_COUNT):
            row = i * COMPONENT_COUNT + c
            components[row, 0] = _get_location(outputs, i, c)
            components[row, 1] = np.exp(-_get_log_scale(outputs, i, c))
            components[row, 2] = draw_weights[i] * outputs[i, 2 * COMPONENT_COUNT + c] / weight_sum


@jitable
def _evaluate_mixture(components: Matrix, score: float) -> tuple[float, float]:
    """Return the CDF and the density of the mixture of `components` at `score`."""
    cdf = density = 0.0
    for c in range(len(components)):
        probability = 1 / (1 + np.exp((components[c, 0] - score) * components[c, 1]))
        cdf += components[c, 2] * probability
        density += components[c, 2] * probability * (1 - probability) * components[c, 1]
    return cdf, density


@expensive_kernel()
def compute_latent_cdf(outputs: Float32Matrix, draw_weights: Vector, scores: Vector, out: MutableMatrix) -> None:
    """Set `out[i, j]` to the probability that the latent score of row i is at most `scores[j]`.

    The distribution of row i is the mixture of `len(draw_weights)` consecutive rows of `outputs`.
    """
    draw_count = len(draw_weights)
    components = zeros((draw_count * COMPONENT_COUNT, 3))
    for i in range(len(out)):
        _read_components(outputs[i * draw_count : (i + 1) * draw_count], draw_weights, components)
        for j in range(len(scores)):
            out[i, j] = 1.0 if scores[j] == np.inf else min(_evaluate_mixture(components, scores[j])[0], 1.0)


@internal_kernel
def _invert_mixture(components: Matrix, probability: float) -> float:
    """Return the score at which the CDF of `components` is `probability`, by Newton steps within a bracket."""
    logit = np.log(probability / (1 - probability))
    if not np.isfinite(logit):
        return logit
    low, high, score = np.inf, -np.inf, 0.0
    for c in range(len(components)):
        quantile = components[c, 0] + logit / components[c, 1]
        low, high = min(low, quantile), max(high, quantile)
        score += components[c, 2] * quantile
    for _ in range(100):
        cdf, density = _evaluate_mixture(components, score)
        if cdf < probability:
            low = score
        else:
            high = score
        step = (probability - cdf) / density
        if abs(step) < QUANTILE_TOLERANCE or high - low < QUANTILE_TOLERANCE:
            break
        score = score + step if low < score + step < high else (low + high) / 2
    return score


@expensive_kernel()
def compute_latent_quantiles(
    outputs: Float32Matrix, draw_weights: Vector, probabilities: Vector, out: MutableMatrix
) -> None:
    """Set `out[i, j]` to the latent quantile of row i at `probabilities[j]`; see `compute_latent_cdf`."""
    draw_count = len(draw_weights)
    components = zeros((draw_count * COMPONENT_COUNT, 3))
    for i in range(len(out)):
        _read_components(outputs[i * draw_count : (i + 1) * draw_count], draw_weights, components)
        for j in range(len(probabilities)):
            out[i, j] = _invert_mixture(components, probabilities[j])
