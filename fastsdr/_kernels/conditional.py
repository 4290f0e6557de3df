"""The network of a conditional model of y: its input features, its training and its evaluation."""

from typing import NamedTuple

import numpy as np

from .._jit import expensive_kernel, internal_kernel, zeros
from .._jit.simd import select
from .._typing import (
    Float32Matrix,
    IndexMatrix,
    Matrix,
    MatrixStack,
    MutableFloat32Matrix,
)
from .mixture import SCRATCH_ROW_COUNT, compute_mixture_errors, scale_weights_by_spread
from .network import (
    BATCH_SIZE,
    MIN_BATCH_SIZE,
    Layers,
    allocate_activations,
    allocate_float32,
    run_forward_pass,
    write_batch,
)
from .training import Schedule, allocate_optimizer, update_layers

KNOT_COUNT = 32  # Quantiles of each reduced predictor; a power of two, for the binary search.
MAX_FEATURE = 6.0  # Bound on a reduced predictor as a feature, in standard deviations.
INDICATOR_SCALE = 3.0  # An indicator is rare, so at a scale of 1 the prior would shrink its effect too much.


class Observations(NamedTuple):
    """The training rows of a conditional model, as stacked batches with a column per observation."""

    features: Float32Matrix
    targets: Float32Matrix  # The interval of latent scores; or the class index, twice.
    weights: MutableFloat32Matrix  # One row per batch, with an average sum of 1.


@expensive_kernel()
def write_features(knots: MatrixStack, inputs: Matrix, features: MutableFloat32Matrix) -> None:
    """Write a column of `features` for each row of `inputs`, which has the reduced predictors, then any indicators.

    A reduced predictor is clipped to its knots, and gives two features: itself and its normal score. `knots[j]` has the
    rows: quantiles of predictor j, their normal scores, and the slope from each to the next. Indicators are scaled.
    """
    dimension = len(knots)
    for j in range(dimension):
        quantiles, scores, slopes = knots[j, 0], knots[j, 1], knots[j, 2]
        for i in range(len(inputs)):
            value = min(max(inputs[i, j], quantiles[0]), quantiles[KNOT_COUNT - 1])
            index, step = 0, KNOT_COUNT // 2
            while step:
                index += select(quantiles[np.uint64(index + step)] <= value, step, 0)
                step //= 2
            knot = np.uint64(index)
            features[2 * j, i] = scores[knot] + slopes[knot] * (value - quantiles[knot])
            features[2 * j + 1, i] = min(max(value, -MAX_FEATURE), MAX_FEATURE)
    for j in range(dimension, inputs.shape[1]):
        for i in range(len(inputs)):
            features[dimension + j, i] = INDICATOR_SCALE * inputs[i, j]


@expensive_kernel()
def compute_outputs(
    knots: MatrixStack, layers: Layers, softmax_ranges: IndexMatrix, inputs: Matrix, out: MutableFloat32Matrix
) -> None:
    """Set `out` to the leading outputs of `layers` for each row of `inputs`."""
    batch_size = BATCH_SIZE if len(inputs) > MIN_BATCH_SIZE else MIN_BATCH_SIZE
    activations = allocate_activations(layers, batch_size)
    no_derivatives = allocate_activations(layers, 0)
    scratch = allocate_float32(2, batch_size)
    for start in range(0, len(inputs), batch_size):
        write_features(knots, inputs[start : start + batch_size], activations.u)
        run_forward_pass(layers, softmax_ranges, activations, no_derivatives, scratch)
        write_batch(activations.outputs, out, start)


@internal_kernel
def _compute_class_errors(probabilities: Float32Matrix, targets: Float32Matrix, errors: MutableFloat32Matrix) -> None:
    """Set `errors` to the gradient of each observation's cross-entropy in its logits."""
    for j in range(len(errors)):
        for i in range(errors.shape[1]):
            errors[j, i] = probabilities[j, i] - np.float32(targets[0, i] == np.float32(j))


@expensive_kernel()
def train_conditional_network(
    layers: Layers, softmax_ranges: IndexMatrix, observations: Observations, schedule: Schedule
) -> None:
    """Train `layers` in place by penalized likelihood: of classes if there is a softmax, or else of a mixture."""
    features, targets, weights = observations
    feature_count = len(features) // len(weights)
    optimizer = allocate_optimizer(layers)
    activations, errors = optimizer.activations, optimizer.errors.outputs
    scaled_weights = zeros(BATCH_SIZE, np.float32)
    scratch = allocate_float32(SCRATCH_ROW_COUNT, BATCH_SIZE)
    for step in range(1, schedule.step_count + 1):
        index = (step - 1) % len(weights)
        batch_features = features[index * feature_count : (index + 1) * feature_count]
        batch_targets, batch_weights = targets[2 * index : 2 * index + 2], weights[index]
        for j in range(feature_count):
            for i in range(features.shape[1]):
                activations.u[j, i] = batch_features[j, i]
        run_forward_pass(layers, softmax_ranges, activations, optimizer.derivatives, scratch)
        if len(softmax_ranges):
            _compute_class_errors(activations.outputs, batch_targets, errors)
        else:
            compute_mixture_errors(activations.outputs, batch_targets, errors, scratch)
            scale_weights_by_spread(activations.outputs, batch_weights, scaled_weights)
        update_layers(layers, optimizer, batch_weights if len(softmax_ranges) else scaled_weights, schedule, step)
