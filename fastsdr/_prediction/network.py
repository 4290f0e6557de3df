"""The network link: two smooth hidden layers and a linear skip connection, with a softmax for classes."""

from typing import NamedTuple

import numpy as np

from .._kernels import network as kernels
from .._kernels.network import BATCH_SIZE, WIDTH_MULTIPLE, Layers, allocate_float32
from .._typing import Float32Array, FloatArray, IntArray
from .hazard import HazardLoss

INITIAL_SLOPE = 1.5  # typical norm of the initial weights of a unit in the first layer
_NO_ERRORS = np.empty((0, 0), np.float32)


def pad_layer_width(width: int) -> int:
    """Round `width` up to a multiple of `WIDTH_MULTIPLE`."""
    return -(-width // WIDTH_MULTIPLE) * WIDTH_MULTIPLE


def to_padded_float32(values: FloatArray | Float32Array, row_count: int, width: int) -> Float32Array:
    """Return an aligned float32 copy of `values`, padded with zeros to shape (`row_count`, `width`)."""
    padded = allocate_float32(row_count, width)
    padded[: len(values), : values.shape[1]] = values
    return padded


def shuffle_into_batches(weights: FloatArray) -> tuple[IntArray, Float32Array]:
    """Return the row indices of whole batches in random order, and their weights with one row per batch.

    Some rows occur more than once to fill the last batch, and their weight is divided among the occurrences.
    """
    n = len(weights)
    batch_count = -(-n // BATCH_SIZE)
    indices = np.resize(np.random.default_rng(0).permutation(n), batch_count * BATCH_SIZE)
    occurrence_weights = weights * (batch_count / weights.sum()) / np.bincount(indices)
    return indices, occurrence_weights[indices].astype(np.float32).reshape(batch_count, BATCH_SIZE)


def stack_batches(rows: FloatArray | Float32Array) -> Float32Array:
    """Return the transposes of consecutive batches of `rows`, stacked vertically."""
    batch_count, width = len(rows) // BATCH_SIZE, rows.shape[1]
    stacked = allocate_float32(batch_count * width, BATCH_SIZE)
    stacked.reshape(batch_count, width, BATCH_SIZE)[:] = rows.reshape(batch_count, BATCH_SIZE, width).mT
    return stacked


class NetworkLink(NamedTuple):
    """A network with the weight matrices of `Layers`, whose input u is clipped to [`low`, `high`]."""

    first: Float32Array
    second: Float32Array
    last: Float32Array
    linear: Float32Array
    softmax_ranges: IntArray
    output_count: int
    low: FloatArray
    high: FloatArray
    hazard: HazardLoss | None = None  # the loss, if y is censored

    @property
    def name(self) -> str:
        """The value of `Fit.found_by`."""
        return "network"

    def copy_layers(self) -> Layers:
        """Return aligned, writable copies of the weight matrices."""
        return Layers(
            *(to_padded_float32(matrix, *matrix.shape) for matrix in (self.first, self.second, self.last, self.linear))
        )

    def _evaluate(self, u: FloatArray, errors: FloatArray | None = None, subtracts_outputs: bool = False) -> FloatArray:
        """Return the outputs at `u`; or those `errors`, less the outputs if `subtracts_outputs`, backpropagated."""
        result = np.empty((len(u), self.output_count if errors is None else u.shape[1]), np.float32)
        clipped_u = np.ascontiguousarray(u.clip(self.low, self.high), np.float32)
        output_errors = _NO_ERRORS if errors is None else np.ascontiguousarray(errors, np.float32)
        layers = Layers._make(matrix if matrix.flags.writeable else matrix.copy() for matrix in self[:4])
        kernels.evaluate_network(layers, self.softmax_ranges, clipped_u, output_errors, subtracts_outputs, result)
        return result.astype(np.float64)

    def compute_outputs(self, u: FloatArray) -> FloatArray:
        """Predict the outputs for each row of `u`."""
        return self._evaluate(u)

    def compute_negative_gradient(self, u: FloatArray, outputs: FloatArray) -> FloatArray:
        """Return the negative gradient in `u` of each row's loss given `outputs`, with 0 where `u` is clipped."""
        is_within_bounds = (self.low < u) & (u < self.high)
        if self.hazard:
            return self._evaluate(u, -self.hazard.compute_errors(self._evaluate(u), outputs)) * is_within_bounds
        return self._evaluate(u, outputs, subtracts_outputs=True) * is_within_bounds

    def compute_expected_hessian(self, u: FloatArray, weights: FloatArray) -> FloatArray:
        """Estimate the weighted mean expected Hessian in `u`, from random errors with the covariance of the outputs."""
        errors = np.copysign(1.0, np.random.default_rng(0).random((len(u), self.output_count)) - 0.5)
        probabilities = self._evaluate(u) if len(self.softmax_ranges) else errors
        for start, stop in self.softmax_ranges:
            class_errors = errors[:, start:stop]
            class_errors *= np.sqrt(probabilities[:, start:stop])
            class_errors -= probabilities[:, start:stop] * class_errors.sum(axis=1, keepdims=True)
        if self.hazard:
            errors = self.hazard.draw_errors(self._evaluate(u), np.random.default_rng(0))
        gradients = self._evaluate(u, errors)
        return gradients.T * (weights / weights.sum()) @ gradients

    def transform_inputs(self, matrix_to_inputs: FloatArray) -> NetworkLink:
        """Return the equivalent unclipped network for inputs v, where the current inputs are `v @ matrix_to_inputs`."""
        (k, input_count) = matrix_to_inputs.shape
        width = pad_layer_width(len(matrix_to_inputs) + 1)
        first, linear = (
            to_padded_float32(matrix_to_inputs @ matrix[:input_count], width, matrix.shape[1])
            for matrix in (self.first, self.linear)
        )
        first[-1], linear[-1] = self.first[-1], self.linear[-1]
        return self._replace(first=first, linear=linear, low=np.full(k, -np.inf), high=np.full(k, np.inf))

    def attach_input_bounds(self, u: FloatArray) -> NetworkLink:
        """Return the network with its inputs clipped to the range of `u`."""
        columns = np.ascontiguousarray(u.T, np.float64)
        return self._replace(low=columns.min(axis=1), high=columns.max(axis=1))
