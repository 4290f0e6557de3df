"""The interface of the links that the search for directions fits."""

from typing import Protocol

from .._typing import FloatArray


class Link(Protocol):
    """A fitted function from the reduced predictors u to the outputs. Arrays hold one observation per row."""

    @property
    def name(self) -> str:
        """The value of `Fit.found_by`."""

    def compute_outputs(self, u: FloatArray) -> FloatArray:
        """Predict the outputs for each row of `u`."""

    def compute_negative_gradient(self, u: FloatArray, outputs: FloatArray) -> FloatArray:
        """Return the negative gradient in `u` of each row's loss, given the observed `outputs`."""

    def compute_expected_hessian(self, u: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the mean, under `weights`, of the expected Hessian of the loss in `u`."""
