"""The linear learner: a linear link along the ridge regression direction, which cannot overfit a weak trend."""

from typing import NamedTuple, Self

import numpy as np

from ..._typing import FloatArray
from ..models import Learner, Model, TrainingSet
from ..ridge import compute_ridge_statistics
from .proportional_hazards import fit_proportional_hazards


class LinearLink(NamedTuple):
    """The outputs `intercepts + u @ slopes`, clipped to [`low`, `high`]. The loss is that of the scored outputs."""

    intercepts: FloatArray
    slopes: FloatArray
    scored_slopes: FloatArray  # `slopes`, with 0 for the outputs that are not scored
    low: FloatArray
    high: FloatArray

    @property
    def name(self) -> str:
        """The value of `Fit.found_by`."""
        return "linear"

    @classmethod
    def from_training_set(cls, training: TrainingSet, intercepts: FloatArray, slopes: FloatArray) -> Self:
        """Return the link that is clipped to the range of the outputs in `training`."""
        columns = np.ascontiguousarray(training.outputs.T)
        return cls(intercepts, slopes, slopes * training.targets.is_scored_output, columns.min(1), columns.max(1))

    def compute_outputs(self, u: FloatArray) -> FloatArray:
        """Predict the outputs for each row of `u`."""
        return (self.intercepts + u @ self.slopes).clip(self.low, self.high)

    def compute_negative_gradient(self, u: FloatArray, outputs: FloatArray) -> FloatArray:
        """Return the negative gradient in `u` of each row's loss, given the observed `outputs`."""
        return (outputs - self.intercepts - u @ self.slopes) @ self.scored_slopes.T

    def compute_expected_hessian(self, u: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the Hessian of the loss in `u`, which is the same for all rows."""
        return self.scored_slopes @ self.scored_slopes.T


def _fit_linear_model(training: TrainingSet) -> Model:
    """Fit a one-dimensional linear model by ridge regression."""
    if hazard := training.targets.hazard:
        return fit_proportional_hazards(training, hazard)
    variances, axes = training.components
    means, covariances, ridge = compute_ridge_statistics(training)
    coefficients = covariances / (variances + ridge)[:, None]
    sd = np.sqrt(variances)[:, None]
    fitted = (coefficients * sd)[:, training.targets.is_response_output]  # in whitened coordinates
    leading_direction = np.linalg.svd(fitted, full_matrices=False).U[:, :1]
    link = LinearLink.from_training_set(training, means, leading_direction.T @ (coefficients * sd))
    return Model(axes @ (leading_direction / sd), link, ridge)


def _refit_model(training: TrainingSet, _: Model) -> Model:
    """Fit the linear model on `training`. It needs no initial model."""
    return _fit_linear_model(training)


LINEAR = Learner(
    is_applicable=lambda training, dimension: training.shrinkage is None and (dimension or 1) == 1,
    fit_path=lambda training, dimension: [_fit_linear_model(training)],
    refit=_refit_model,
)
