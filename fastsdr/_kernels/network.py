"""A small float32 network on the reduced predictors u: two smooth hidden layers and a linear skip connection.

Activations have one row per unit and one column per observation, so that every loop vectorizes over observations
however narrow a layer is. Every width is a multiple of WIDTH_MULTIPLE. The last unit of u and of each hidden layer is
the constant 1, so the last row of each weight matrix is its bias.
"""

from typing import NamedTuple

import numpy as np

from .._jit import expensive_kernel, internal_kernel, jitable, kernel, view_flat, zeros
from .._jit.simd import LANES, multiply_float32_block, set_float32_dot_products
from .._typing import (
    Float32Array,
    Float32Matrix,
    IndexMatrix,
    MutableFloat32Matrix,
)

WIDTH_MULTIPLE = 4  # Units in a register block.
MIN_BATCH_SIZE = 4 * LANES  # Observations in a register block.
BATCH_SIZE = 64  # Observations per training step.


class Layers(NamedTuple):
    """Weight matrices: `outputs = f(f(u @ first) @ second) @ last + u @ linear`, with activation function f."""

    first: MutableFloat32Matrix
    second: MutableFloat32Matrix
    last: MutableFloat32Matrix
    linear: MutableFloat32Matrix


class Activations(NamedTuple):
    """One value for each unit of the network and each observation of a batch."""

    u: MutableFloat32Matrix
    first_hidden: MutableFloat32Matrix
    second_hidden: MutableFloat32Matrix
    outputs: MutableFloat32Matrix


@kernel
def allocate_float32(row_count: int, width: int) -> Float32Array:
    """Return a zeroed float32 matrix of shape `(row_count, width)`, aligned for SIMD vectors."""
    return zeros((row_count, width), np.float32)


@internal_kernel
def allocate_activations(layers: Layers, batch_size: int) -> Activations:
    """Return zeroed activations of `layers` for `batch_size` observations, a multiple of MIN_BATCH_SIZE."""
    hidden_width, output_width = layers.last.shape
    return Activations(
        allocate_float32(len(layers.first), batch_size),
        allocate_float32(hidden_width, batch_size),
        allocate_float32(hidden_width, batch_size),
        allocate_float32(output_width, batch_size),
    )


@internal_kernel
def apply_weights(
    weights: MutableFloat32Matrix, is_forward: bool, values: Float32Matrix, out: MutableFloat32Matrix, adds: bool
) -> None:
    """Set `out` to `weights.T @ values` if `is_forward`, or else to `weights @ values`; add to `out` if `adds`."""
    batch_size = out.shape[1]
    row_stride, column_stride = (1, weights.shape[1]) if is_forward else (weights.shape[1], 1)
    for j in range(0, batch_size, MIN_BATCH_SIZE):
        for i in range(0, len(out), WIDTH_MULTIPLE):
            block = (weights, i * row_stride, row_stride, column_stride)
            target = (out, i * batch_size + j, batch_size)
            multiply_float32_block(len(values), block, (values, j, batch_size), target, adds)


@internal_kernel
def set_gradient(inputs: Float32Matrix, errors: Float32Matrix, out: MutableFloat32Matrix) -> None:
    """Set `out` to `inputs @ errors.T`, the gradient in the weights between them."""
    width = len(errors)
    for i in range(0, len(inputs), 2):
        for j in range(0, width, WIDTH_MULTIPLE):
            rows = (inputs, i * BATCH_SIZE, BATCH_SIZE)
            set_float32_dot_products(rows, (errors, j * BATCH_SIZE, BATCH_SIZE), (out, i * width + j, width))


@internal_kernel
def _apply_activation(values: MutableFloat32Matrix, derivatives: MutableFloat32Matrix) -> None:
    """Replace each a in `values` by `(a + sqrt(1 + a**2) - 1) / 2`, and write its derivative to `derivatives`.

    The last unit is set to the constant 1. If `derivatives` has no columns, none is computed.
    """
    flat = view_flat(values)
    flat_derivatives = view_flat(derivatives)
    one = np.float32(1)
    half = np.float32(0.5)
    size = len(flat) - values.shape[1]
    if len(flat_derivatives):
        for i in range(size):
            a = flat[i]
            root = np.sqrt(one + a * a)
            flat[i], flat_derivatives[i] = half * (a + root - one), half + half * a / root
    else:
        for i in range(size):
            flat[i] = half * (flat[i] + np.sqrt(one + flat[i] * flat[i]) - one)
    for i in range(values.shape[1]):
        values[-1, i] = 1


@jitable
def approximate_exp(value: np.float32) -> np.float32:
    """Return exp(`value`) for `value` up to about 1, as exp(`value` / 32)**32 by a Taylor series, which vectorizes."""
    one = np.float32(1)
    x = max(value, np.float32(-30)) * np.float32(1 / 32)
    power = one + x * (one + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * np.float32(1 / 24))))
    for _ in range(5):
        power *= power
    return power


@internal_kernel
def _apply_softmax(logits: MutableFloat32Matrix, scratch: MutableFloat32Matrix) -> None:
    """Replace each column of `logits` by its softmax. `scratch` has at least two rows."""
    max_logits, totals = scratch[0], scratch[1]
    for i in range(len(totals)):
        max_logits[i], totals[i] = logits[0, i], 0
    for j in range(len(logits)):
        for i in range(len(totals)):
            max_logits[i] = logits[j, i] if logits[j, i] > max_logits[i] else max_logits[i]
    for j in range(len(logits)):
        for i in range(len(totals)):
            logits[j, i] = approximate_exp(logits[j, i] - max_logits[i])
            totals[i] += logits[j, i]
    for j in range(len(logits)):
        for i in range(len(totals)):
            logits[j, i] /= totals[i]


@internal_kernel
def run_forward_pass(
    layers: Layers,
    softmax_ranges: IndexMatrix,
    activations: Activations,
    derivatives: Activations,
    scratch: MutableFloat32Matrix,
) -> None:
    """Fill `activations` from `activations.u`, and write the activation function's derivatives to `derivatives`.

    `scratch` has at least two rows, and a column per observation.
    """
    for i in range(activations.u.shape[1]):
        activations.u[-1, i] = 1
    for layer in range(3):
        apply_weights(layers[layer], True, activations[layer], activations[layer + 1], False)
        if layer < 2:
            _apply_activation(activations[layer + 1], derivatives[layer + 1])
    apply_weights(layers.linear, True, activations.u, activations.outputs, True)
    for i in range(len(softmax_ranges)):
        _apply_softmax(activations.outputs[softmax_ranges[i, 0] : softmax_ranges[i, 1]], scratch)


@internal_kernel
def run_backward_pass(layers: Layers, derivatives: Activations, errors: Activations, reaches_inputs: bool) -> None:
    """Backpropagate `errors.outputs` (for classes, errors of the logits) to the other fields of `errors`.

    `errors.u` is computed only if `reaches_inputs`.
    """
    for layer in range(2, 0, -1):
        apply_weights(layers[layer], False, errors[layer + 1], errors[layer], False)
        flat = view_flat(errors[layer])
        flat_derivatives = view_flat(derivatives[layer])
        for i in range(len(flat)):
            flat[i] *= flat_derivatives[i]
    if reaches_inputs:
        apply_weights(layers.first, False, errors.first_hidden, errors.u, False)
        apply_weights(layers.linear, False, errors.outputs, errors.u, True)


@internal_kernel
def _read_batch(rows: Float32Matrix, start: int, batch: MutableFloat32Matrix) -> None:
    """Copy the observations of `rows` from `start` to the columns of `batch`, as far as both have them."""
    for j in range(np.uint64(rows.shape[1])):
        for i in range(np.uint64(min(batch.shape[1], len(rows) - start))):
            batch[j, i] = rows[np.uint64(start) + i, j]


@internal_kernel
def write_batch(batch: Float32Matrix, rows: MutableFloat32Matrix, start: int) -> None:
    """Copy the columns of `batch` to the observations of `rows` from `start`, as far as both have them."""
    for j in range(np.uint64(rows.shape[1])):
        for i in range(np.uint64(min(batch.shape[1], len(rows) - start))):
            rows[np.uint64(start) + i, j] = batch[j, i]


@expensive_kernel()
def evaluate_network(
    layers: Layers,
    softmax_ranges: IndexMatrix,
    u: Float32Matrix,
    output_errors: Float32Matrix,
    subtracts_outputs: bool,
    out: MutableFloat32Matrix,
) -> None:
    """Set `out` to the outputs at `u` or, if `output_errors` is not empty, to those errors backpropagated to `u`.

    These three arrays hold one observation per row. If `subtracts_outputs`, `output_errors` holds the targets instead.
    """
    activations = allocate_activations(layers, BATCH_SIZE)
    derivatives = allocate_activations(layers, BATCH_SIZE if len(output_errors) else 0)
    errors = allocate_activations(layers, BATCH_SIZE)
    scratch = allocate_float32(2, BATCH_SIZE)
    for start in range(0, len(u), BATCH_SIZE):
        _read_batch(u, start, activations.u)
        run_forward_pass(layers, softmax_ranges, activations, derivatives, scratch)
        if len(output_errors):
            _read_batch(output_errors, start, errors.outputs)
            for j in range(output_errors.shape[1] if subtracts_outputs else 0):
                for i in range(errors.outputs.shape[1]):
                    errors.outputs[j, i] -= activations.outputs[j, i]
            run_backward_pass(layers, derivatives, errors, True)
        write_batch(errors.u if len(output_errors) else activations.outputs, out, start)
