"""Test whether y depends on X, from the correlation between held-out outputs and their predictions."""

import numpy as np
from scipy.special import stdtr

from .._typing import FloatArray
from .selection_rule import ValidationWeights, compute_effective_sample_size

# Multiplies the p-value, because the tested model is the best of several candidates and dimensions. It is calibrated
# by simulation under the null hypothesis.
MULTIPLICITY_FACTOR = 4
# Each row is used for both training and validation, which can double the variance of a sum over the folds.
FOLD_VARIANCE_INFLATION = 2.0


def rank_predictions(predictions: FloatArray) -> FloatArray:
    """Return the centered ranks of each column of `predictions`, multiplied by the column's standard deviation.

    Ranks keep a few extreme rows from dominating the test.
    """
    columns = np.ascontiguousarray(predictions.T).round(9)
    ranks = np.empty(columns.shape)
    for rank, column, sorted_column in zip(ranks, columns, np.sort(columns)):
        rank[:] = np.searchsorted(sorted_column, column, "left") + np.searchsorted(sorted_column, column, "right")
    return (ranks / len(predictions) - 1).T * columns.std(axis=1)


def compute_independence_p_value(
    predictions: FloatArray,
    outputs: FloatArray,
    validation: ValidationWeights,
    searched_column_count: int,
    is_heteroscedastic: bool = False,
) -> float:
    """Return the p-value for independence of y and X, from the correlation of `outputs` with ranked `predictions`.

    `searched_column_count` is the number of columns from which the model's columns were selected, or 1 if it uses
    all columns. The result includes multiplicity corrections, so it can exceed 1. `is_heteroscedastic` states that the
    variance of `outputs` can depend on X under the null hypothesis, as it does through censoring.
    """
    weights = validation.normalized_weights
    df = compute_effective_sample_size(*validation) - 2
    predictions = predictions - weights @ predictions
    outputs = outputs - weights @ outputs
    products = np.einsum("ij,ij->i", predictions, outputs)
    covariance = float(products @ weights)
    if df < 1 or covariance <= 1e-12:
        return 1.0

    def compute_null_variance(prediction_weights: FloatArray, output_weights: FloatArray) -> float:
        """Return the variance of `covariance` under independence, with the given weights for each factor."""
        return float(np.vdot(predictions.T * prediction_weights @ predictions, outputs.T * output_weights @ outputs))

    # The weights may depend on X or on y. Clip the empirical variance to the range between those two cases.
    low, high = sorted([compute_null_variance(weights**2, weights), compute_null_variance(weights, weights**2)])
    variance = min(max(float(weights**2 @ products**2), low), np.inf if is_heteroscedastic else high)
    if validation.clusters is not None:
        unclustered_variance = ValidationWeights(weights, None).estimate_mean_variance(products)
        variance *= max(validation.estimate_mean_variance(products) / (unclustered_variance or 1.0), 1.0)
    r_squared = covariance**2 / ((weights @ predictions**2).sum() * (weights @ outputs**2).sum())
    t = covariance / np.sqrt(variance * max(1 - r_squared, 1e-12))
    # A spuriously correlated column is selected in most folds, so apply a Bonferroni correction for columns and signs.
    selection_p_value = 2 * searched_column_count * stdtr(df, -t)
    return float(MULTIPLICITY_FACTOR * max(stdtr(df, -t / FOLD_VARIANCE_INFLATION**0.5), selection_p_value))
