"""Minibatch training of the network by Adam, and joint training of the network and its input directions."""

from typing import NamedTuple

import numpy as np

from .._jit import expensive_kernel, internal_kernel, kernel, view_flat, zeros
from .._typing import Float32Matrix, MutableFloat32Matrix, MutableFloat32Vector, MutableIndexMatrix, Vector
from .hashing import hash_below, hash_integer
from .network import (
    BATCH_SIZE,
    Activations,
    Layers,
    allocate_activations,
    allocate_float32,
    apply_weights,
    approximate_exp,
    run_backward_pass,
    run_forward_pass,
    set_gradient,
)

ADAM_BETA1, ADAM_BETA2 = 0.9, 0.99  # Decay rates of Adam's first and second moments (Kingma and Ba 2015).
WARMUP_STEPS = 20  # Number of steps over which the learning rate rises linearly.
RATE_DECAY_SLOPE = 1.5  # The learning rate is constant until a third of the steps, and then decays linearly.
FINAL_RATE_FACTOR = 0.01  # Learning rate of the last step, relative to the maximum.
MAX_EXPECTED_EVENTS = 5.0  # Bound on the expected number of events of one row in one slice of time.


class TrainingData(NamedTuple):
    """Inputs, targets and input noise. Each row of `softmax_ranges` is a range of outputs with class probabilities.

    The first three arrays stack the batches, each of which has a column per observation.
    """

    z: MutableFloat32Matrix
    targets: MutableFloat32Matrix
    weights: MutableFloat32Matrix  # One row per batch, with an average sum of 1.
    softmax_ranges: MutableIndexMatrix
    noise_sd: MutableFloat32Vector  # Standard deviation of the noise that is added to each column of z.
    noise_pool: MutableFloat32Vector  # Pregenerated noise, which is scaled by `noise_sd`.
    # Empty unless y is censored. A column for each slice of `HazardLoss`: its lower edge, its width, and its basis.
    hazard_table: MutableFloat32Matrix


class Schedule(NamedTuple):
    """Hyperparameters of one training run."""

    step_count: int
    learning_rate: float
    direction_learning_rate: float  # 0 keeps the directions fixed.
    weight_decays: Vector  # For each matrix of `Layers`.
    seed: int


class Optimizer(NamedTuple):
    """The buffers of one training run, and Adam's moment estimates."""

    activations: Activations
    derivatives: Activations
    errors: Activations
    gradients: Layers
    first_moments: Layers
    second_moments: Layers


@internal_kernel
def _allocate_layers(layers: Layers) -> Layers:
    """Return zeroed matrices with the shapes of `layers`."""
    input_width = len(layers.first)
    hidden_width, output_width = layers.last.shape
    return Layers(
        allocate_float32(input_width, hidden_width),
        allocate_float32(hidden_width, hidden_width),
        allocate_float32(hidden_width, output_width),
        allocate_float32(input_width, output_width),
    )


@internal_kernel
def allocate_optimizer(layers: Layers) -> Optimizer:
    """Return a zeroed optimizer state for `layers`."""
    return Optimizer(
        allocate_activations(layers, BATCH_SIZE),
        allocate_activations(layers, BATCH_SIZE),
        allocate_activations(layers, BATCH_SIZE),
        _allocate_layers(layers),
        _allocate_layers(layers),
        _allocate_layers(layers),
    )


@internal_kernel
def _take_adam_step(
    matrix: MutableFloat32Matrix,
    gradient: MutableFloat32Matrix,
    first_moment: MutableFloat32Matrix,
    second_moment: MutableFloat32Matrix,
    learning_rate: float,
    weight_decay: float,
) -> None:
    """Update `matrix`, `first_moment` and `second_moment` in place by one Adam step.

    `weight_decay` times the weights is first added to `gradient`, in place.
    """
    weights = view_flat(matrix)
    gradients = view_flat(gradient)
    first_moments = view_flat(first_moment)
    second_moments = view_flat(second_moment)
    for i in range(len(weights) - matrix.shape[1]):  # The last row is the bias, which does not decay.
        gradients[i] += np.float32(weight_decay) * weights[i]
    for i in range(len(weights)):
        first_moments[i] += np.float32(1 - ADAM_BETA1) * (gradients[i] - first_moments[i])
        second_moments[i] += np.float32(1 - ADAM_BETA2) * (
            gradients[i] * gradients[i] + np.float32(1e-16) - second_moments[i]
        )
        weights[i] -= np.float32(learning_rate) * first_moments[i] / np.sqrt(second_moments[i])


@internal_kernel
def update_layers(
    layers: Layers, optimizer: Optimizer, weights: MutableFloat32Vector, schedule: Schedule, step: int
) -> float:
    """Backpropagate `optimizer.errors.outputs` times the observations' `weights`, and take Adam's step number `step`.

    Return the step's learning rate factor.
    """
    activations, derivatives, errors, gradients, first_moments, second_moments = optimizer
    for j in range(len(errors.outputs)):
        for i in range(len(weights)):
            errors.outputs[j, i] *= weights[i]
    run_backward_pass(layers, derivatives, errors, schedule.direction_learning_rate > 0)
    rate_factor = min(1.0, step / WARMUP_STEPS, RATE_DECAY_SLOPE * (1 - step / schedule.step_count) + FINAL_RATE_FACTOR)
    rate_factor *= np.sqrt(1 - ADAM_BETA2 ** float(step)) / (1 - ADAM_BETA1 ** float(step))
    for layer in range(4):
        input_layer, output_layer = (layer, layer + 1) if layer < 3 else (0, 3)
        set_gradient(activations[input_layer], errors[output_layer], gradients[layer])
        _take_adam_step(
            layers[layer],
            gradients[layer],
            first_moments[layer],
            second_moments[layer],
            rate_factor * schedule.learning_rate,
            schedule.weight_decays[layer],
        )
    return rate_factor


@internal_kernel
def _update_directions(
    directions: MutableFloat32Matrix,
    gradient: MutableFloat32Matrix,
    first_moment: MutableFloat32Matrix,
    second_moment: float,
    learning_rate: float,
) -> float:
    """Update `directions` and `first_moment` in place by one Adam step, and return the new `second_moment`.

    All entries share one second moment, so that the step is invariant to rotations of z.
    """
    weights = view_flat(directions)
    gradients = view_flat(gradient)
    first_moments = view_flat(first_moment)
    lane_sums = zeros(16, np.float32)  # Both widths of `directions` are multiples of 4.
    for vector_index in range(np.uint64(len(gradients) // 16)):
        for j in range(np.uint64(16)):
            lane_sums[j] += gradients[vector_index * np.uint64(16) + j] ** 2
    second_moment *= ADAM_BETA2
    for j in range(16):
        second_moment += (1 - ADAM_BETA2) * lane_sums[j]
    step_size = np.float32(learning_rate / (np.sqrt(second_moment) + 1e-12))
    for i in range(len(weights)):
        first_moments[i] += np.float32(1 - ADAM_BETA1) * (gradients[i] - first_moments[i])
        weights[i] -= step_size * first_moments[i]
    return second_moment


@kernel
def set_hazard_errors(
    table: Float32Matrix,
    predictions: Float32Matrix,
    targets: Float32Matrix,
    errors: MutableFloat32Matrix,
    values: MutableFloat32Vector,
) -> None:
    """Set `errors` to the gradient in `predictions` of the `HazardLoss` of `targets`. `values` is a scratch buffer."""
    n, term_count = len(values), len(table) - 2
    cumulative_hazards = targets[term_count]
    for k in range(term_count):
        for i in range(n):
            errors[k, i] = -targets[k, i]
    for s in range(table.shape[1]):
        lower_edge, width = table[0, s], table[1, s]
        for i in range(n):
            values[i] = 0
        for k in range(term_count):
            terms, factor = predictions[k], table[2 + k, s]
            for i in range(n):
                values[i] += factor * terms[i]
        for i in range(n):
            exposure = min(max(cumulative_hazards[i] - lower_edge, np.float32(0)), width)
            expected = exposure * approximate_exp(min(values[i], np.float32(30)))
            values[i] = min(expected, np.float32(MAX_EXPECTED_EVENTS)) - exposure
        for k in range(term_count):
            gradients, factor = errors[k], table[2 + k, s]
            for i in range(n):
                gradients[i] += factor * values[i]


@internal_kernel
def _add_noise(z: Float32Matrix, training_data: TrainingData, seed: int, out: MutableFloat32Matrix) -> None:
    """Set `out` to the batch `z` plus the noise that `seed` selects."""
    offset = np.uint64(hash_below(len(training_data.noise_pool) - out.size, hash_integer(seed)))
    for j in range(np.uint64(len(out))):
        sd = training_data.noise_sd[j]
        for i in range(np.uint64(out.shape[1])):
            out[j, i] = z[j, i] + sd * training_data.noise_pool[offset + j * np.uint64(BATCH_SIZE) + i]


@expensive_kernel()
def train_network(
    directions: MutableFloat32Matrix, k: int, layers: Layers, training_data: TrainingData, schedule: Schedule
) -> None:
    """Train `layers` and the first `k` columns of `directions` in place, cycling through `training_data` in order."""
    z, targets, weights, softmax_ranges, _, _, hazard_table = training_data
    optimizer = allocate_optimizer(layers)
    activations, errors = optimizer.activations, optimizer.errors
    (width, input_width), target_width = directions.shape, len(targets) // len(weights)
    batch = allocate_float32(width, BATCH_SIZE)
    direction_gradient = allocate_float32(width, input_width)
    direction_first_moment = allocate_float32(width, input_width)
    direction_second_moment = 0.0
    scratch = allocate_float32(2, BATCH_SIZE)
    first_index = hash_below(len(weights), hash_integer(schedule.seed))
    for step in range(1, schedule.step_count + 1):
        index = (first_index + step) % len(weights)
        _add_noise(z[index * width : (index + 1) * width], training_data, step + (schedule.seed << 32), batch)
        apply_weights(directions, True, batch, activations.u, False)
        run_forward_pass(layers, softmax_ranges, activations, optimizer.derivatives, scratch)
        batch_targets = targets[index * target_width : (index + 1) * target_width]
        if len(hazard_table):
            set_hazard_errors(hazard_table, activations.outputs, batch_targets, errors.outputs, scratch[0])
        else:
            for j in range(target_width):
                for i in range(batch.shape[1]):
                    errors.outputs[j, i] = activations.outputs[j, i] - batch_targets[j, i]
        rate_factor = update_layers(layers, optimizer, weights[index], schedule, step)
        if schedule.direction_learning_rate:
            for j in range(k, input_width):
                for i in range(batch.shape[1]):
                    errors.u[j, i] = 0
            set_gradient(batch, errors.u, direction_gradient)
            direction_second_moment = _update_directions(
                directions,
                direction_gradient,
                direction_first_moment,
                direction_second_moment,
                rate_factor * schedule.direction_learning_rate * np.sqrt(k),
            )
