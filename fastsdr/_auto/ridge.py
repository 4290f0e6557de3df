"""Ridge regression of the outputs, which determines the shrinkage and the initial directions of the network."""

from typing import NamedTuple

import numpy as np

from .._typing import FloatArray
from .columns import Spectrum
from .models import TrainingSet
from .selection_rule import compute_effective_sample_size

RIDGE_GRID = 10 ** np.arange(-13, 3, 0.125)  # candidate ridge penalties
# Maximum penalty, in units of p / n. A larger one suits only a linear signal with R^2 < 0.25, and attenuates any other
# signal.
MAX_RIDGE_FACTOR = 3
MAX_DF_FRACTION = 0.8  # maximum degrees of freedom per row; beyond it, the GCV error is too noisy
# Acceptable increase in the GCV error, as a fraction of the target variance, at one degree of freedom per row.
GCV_TOLERANCE = 0.08


class RidgeStatistics(NamedTuple):
    """The moments that a ridge regression on principal components needs, and its penalty."""

    means: FloatArray  # of the outputs
    covariances: FloatArray  # of each principal component with each output
    ridge: float


def choose_ridge(variances: FloatArray, explained: FloatArray, spectrum: Spectrum, n: float, p: float) -> float:
    """Return the ridge penalty chosen by generalized cross-validation (GCV), for `n` rows and `p` columns.

    `explained` is the fraction of the target variance explained by each principal component. `spectrum` also covers
    any components that `variances` omits. Each column counts toward `p` by its variance.
    """
    shrinkage_factors = RIDGE_GRID[:, None] / (variances + RIDGE_GRID[:, None])
    df_fractions = spectrum.variances / (spectrum.variances + RIDGE_GRID[:, None]) @ spectrum.multiplicities / n
    losses = max(1 - float(explained.sum()), 0) + shrinkage_factors**2 @ explained
    errors = losses / np.maximum(1 - df_fractions - 1 / n, 1 / n) ** 2
    errors[:-1][df_fractions[:-1] > MAX_DF_FRACTION] = np.inf
    # With many degrees of freedom, the training residuals are much smaller than those of new rows. That biases
    # the link fitted to the reduced predictors, so increase the penalty while the GCV error stays near its minimum.
    is_acceptable = errors < errors.min() + GCV_TOLERANCE * df_fractions**2
    best_index = int(errors.argmin())
    while best_index + 1 < len(RIDGE_GRID) and is_acceptable[best_index + 1]:
        best_index += 1
    return min(float(RIDGE_GRID[best_index]), MAX_RIDGE_FACTOR * p / n)


def compute_ridge_statistics(training: TrainingSet) -> RidgeStatistics:
    """Return the output means, the component-output covariances and the ridge penalty for `training`."""
    variances, axes = training.components
    weights = training.normalized_weights
    is_response_output = training.targets.is_response_output
    means = weights @ training.outputs
    centered = training.outputs - means
    weighted = np.zeros((len(training.columns.values), centered.shape[1]))
    weighted[training.row_indices] = centered * weights[:, None]
    covariances = axes.T @ (weighted.T @ training.columns.values).T
    explained = (
        (covariances[:, is_response_output] ** 2).sum(axis=1)
        / variances
        / ((weights @ centered**2)[is_response_output].sum() or 1.0)
    )
    spectrum = training.columns.spectrum or Spectrum(variances, np.ones(len(variances)))
    n = compute_effective_sample_size(weights)
    ridge = choose_ridge(variances, explained, spectrum, n, training.columns.total_variance)
    return RidgeStatistics(means, covariances, ridge * training.sampling_fraction)
