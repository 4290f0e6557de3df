"""The linear learner for a censored response: proportional hazards regression with a ridge penalty."""

import numpy as np

from ..._prediction.hazard import HazardLoss
from ..._prediction.network import NetworkLink
from ..hazard_regression import HazardRegression
from ..models import Model, TrainingSet
from ..ridge import compute_ridge_statistics
from .network import initialize_network


class _LinearHazardLink(NetworkLink):
    """A network whose hidden layers contribute 0."""

    @property
    def name(self) -> str:
        """The value of `Fit.found_by`."""
        return "linear"


def fit_proportional_hazards(training: TrainingSet, hazard: HazardLoss) -> Model:
    """Fit a one-dimensional model whose log hazard ratio is linear in the columns, and the same at all times."""
    variances, axes = training.components
    means, _, ridge = compute_ridge_statistics(training)
    scale = hazard.basis[0, 0]
    whitener = axes / np.sqrt(variances + ridge)
    z = training.columns.values[training.row_indices] @ whitener
    regression = HazardRegression(
        exposures=hazard.compute_exposures(training.outputs),
        events=hazard.count_events(training.outputs),
        weights=training.normalized_weights,
        fixed=scale * z,
        varying=np.empty((len(z), hazard.term_count, 0)),
        basis=hazard.basis,
    )
    # The penalty on the intercepts is that of one row. It keeps them finite in a slice without events.
    penalties = np.r_[np.full(len(hazard.basis), 1 / len(z) / len(hazard.basis)), ridge / (variances + ridge)]
    intercepts, coefficients, _ = np.split(regression.fit_coefficients(penalties), regression.block_starts)
    if not (norm := float(np.linalg.norm(coefficients))) > 1e-12:
        coefficients, norm = np.eye(len(coefficients))[0] * 1e-12, 1e-12
    link = _LinearHazardLink._make(initialize_network(1, training.targets, means))
    link.linear[0, 0] = norm
    link.linear[-1, : hazard.term_count] = intercepts * hazard.event_fractions @ hazard.basis
    direction = coefficients[:, None] / norm
    return Model(whitener @ direction, link.attach_input_bounds(z @ direction), ridge)
