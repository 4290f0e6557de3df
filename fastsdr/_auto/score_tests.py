"""Score tests that the residuals of a regression are uncorrelated with further features, and their combination."""

import numpy as np
from scipy.special import chdtrc, ndtr

from .._typing import FloatArray
from .conventions import RANK_TOLERANCE
from .independence_test import FOLD_VARIANCE_INFLATION
from .least_squares import ROUNDING_TOLERANCE, Regression, orthonormalize_columns


def _compute_variance_factors(regression: Regression, feature: FloatArray) -> FloatArray:
    """Return the factor by which fitting `regression` shrinks the variance of each cluster's score for `feature`."""
    return np.maximum(1 - regression.compute_cluster_leverages(feature), RANK_TOLERANCE)


def compute_score_p_values(regression: Regression, features: FloatArray, residuals: FloatArray) -> FloatArray:
    """Return, for each column of `residuals`, the p-value for no correlation with any column of `features`.

    Both arrays must be residuals of `regression`. The test uses the smaller of two chi-square statistics. One has a
    leverage-corrected sandwich variance, which allows for heteroscedasticity and clusters. The other has the pooled
    variance, because the sandwich is too small where a rare outcome happens not to occur.
    """
    rows = regression.rows
    features = orthonormalize_columns(features, rows.weights)
    p_values = np.ones(residuals.shape[1])
    if not features.size:
        return p_values
    scales = np.column_stack([_compute_variance_factors(regression, feature) for feature in features.T]) ** -0.5
    for index, residual in enumerate(residuals.T):
        weighted = residual * rows.weights
        if (variance := weighted @ residual) > ROUNDING_TOLERANCE:
            score = weighted @ features
            contributions = rows.sum_by_cluster(features * weighted[:, None]) * scales
            covariance = contributions.T @ contributions
            covariance.flat[:: len(score) + 1] += ROUNDING_TOLERANCE * variance / len(residual)
            pooled_statistic = regression.residual_df * (score @ score) / variance
            statistic = min(score @ np.linalg.solve(covariance, score), pooled_statistic)
            p_values[index] = chdtrc(len(score), max(statistic, 0.0))
    return p_values


def compute_prediction_p_value(regression: Regression, predictions: FloatArray, residuals: FloatArray) -> float:
    """Return the one-sided p-value for no correlation of cross-validated `predictions` with `residuals`.

    Both arrays must be residuals of `regression`, with one column per output. The variance is the larger of the two
    in `compute_score_p_values`.
    """
    weights = regression.rows.weights
    contributions = regression.rows.sum_by_cluster(np.einsum("ij,ij->i", predictions, residuals) * weights)
    if (score := contributions.sum()) <= ROUNDING_TOLERANCE:
        return 1.0
    pooled_variance = np.vdot(predictions.T * weights @ predictions, residuals.T * weights @ residuals)
    variance = max(
        contributions**2 @ (1 / _compute_variance_factors(regression, predictions[:, 0])),
        pooled_variance / max(regression.residual_df, 1),
    )
    return float(ndtr(-score / np.sqrt(FOLD_VARIANCE_INFLATION * variance)))


def combine_p_values(p_values: FloatArray, weights: FloatArray | None = None) -> float:
    """Return the p-value of the weighted Simes test that all hypotheses are true. `weights` are equal by default."""
    order = np.argsort(p_values)
    cumulative_weights = np.arange(1.0, len(order) + 1) if weights is None else np.cumsum(weights[order])
    return float((p_values[order] * cumulative_weights[-1] / cumulative_weights).min())
