"""The polynomial link: a smooth, bounded function of the reduced predictors for each output."""

from typing import NamedTuple

import numpy as np

from .._kernels import polynomial as kernels
from .._typing import FloatArray, IntArray


def pad_to_batches(values: FloatArray) -> FloatArray:
    """Return a copy of `values` whose last axis is padded with zeros to a multiple of `BATCH_SIZE`."""
    n = values.shape[-1]
    padded = np.zeros((*values.shape[:-1], -(-n // kernels.BATCH_SIZE) * kernels.BATCH_SIZE))
    padded[..., :n] = values
    return padded


class PolynomialLink(NamedTuple):
    """A polynomial for each output, clipped to [`low`, `high`]."""

    basis_terms: IntArray
    coefficients: FloatArray
    precision: FloatArray  # 0 for an output that is not in the objective of the directions
    low: FloatArray
    high: FloatArray

    @property
    def name(self) -> str:
        """The value of `Fit.found_by`."""
        return "polynomial"

    def compute_outputs(self, u: FloatArray) -> FloatArray:
        """Predict the outputs for each row of `u`."""
        outputs = kernels.evaluate_polynomial(pad_to_batches(u.T), self.basis_terms, self.coefficients)
        return outputs[:, : len(u)].T.clip(self.low, self.high)

    def _compute_derivatives(
        self, u: FloatArray, outputs: FloatArray, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the residuals, the negative gradient in `u` and the expected Hessian, for the objective's outputs."""
        is_in_objective = self.precision > 0
        padded = pad_to_batches(u.T), pad_to_batches(outputs.T[is_in_objective]), pad_to_batches(weights)
        return kernels.compute_derivatives(
            *padded, self.basis_terms, self.coefficients[is_in_objective], self.precision[is_in_objective]
        )

    def compute_negative_gradient(self, u: FloatArray, outputs: FloatArray) -> FloatArray:
        """Return the negative gradient in `u` of each row's loss, given the observed `outputs`."""
        residuals, negative_gradients, _ = self._compute_derivatives(u, outputs, np.ones(len(u)))
        # Ignore rows whose residual exceeds the range of the output: the polynomial is extrapolating there.
        is_in_range = (abs(residuals) <= (self.high - self.low)[self.precision > 0, None]).all(axis=0)
        return (negative_gradients * is_in_range)[:, : len(u)].T

    def compute_expected_hessian(self, u: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the mean, under `weights`, of the expected Hessian of the loss in `u`."""
        return self._compute_derivatives(u, np.zeros((len(u), len(self.precision))), weights / weights.sum())[2]
