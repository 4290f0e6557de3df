"""The importance of each variable for a censored response, and a test that it has none.

The hazard is modeled by the additive design of `Adjustment`, plus a multiple of the search's cross-validated log hazard
ratios. The tests are score tests in that model without the variable. A regression of residuals would instead detect a
variable that affects only the censoring.
"""

import numpy as np
from scipy.special import chdtrc, ndtr

from .._prediction.hazard import HazardLoss
from .._typing import FloatArray, IntArray
from .adjustment import Adjustment
from .cross_validation import CrossValidator
from .fold_models import FoldModel
from .hazard_regression import HazardRegression
from .independence_test import FOLD_VARIANCE_INFLATION
from .least_squares import ROUNDING_TOLERANCE, Regression, RowStructure, orthonormalize_columns
from .score_tests import combine_p_values
from .selection_rule import compute_effective_sample_size


class CensoredAnalysis:
    """The hazard regressions of the response of `validator`, with and without each variable.

    The test of a linear, proportional effect has `linear_alpha_fraction` of the significance level.
    """

    def __init__(
        self,
        validator: CrossValidator,
        hazard: HazardLoss,
        variable_indices: list[IntArray],
        fold_models: dict[int, FoldModel],
        linear_alpha_fraction: float,
    ) -> None:
        sample, outputs = validator.sample, validator.outputs
        self.hazard, self.variable_indices, self.fold_models = hazard, variable_indices, fold_models
        self.linear_alpha_fraction = linear_alpha_fraction
        self.rows = RowStructure(sample.weights / sample.weights.sum(), sample.clusters, validator.folds)
        self.effective_n = compute_effective_sample_size(sample.weights)
        rank = validator.columns.rank
        self.adjustment = Adjustment(np.asarray(sample.X), variable_indices, outputs[:, :1], self.rows, rank)
        self.exposures, self.events = hazard.compute_exposures(outputs), hazard.count_events(outputs)
        self.predictions = self._predict_folds(np.empty(0, np.int64), sample.X[:, :0])
        self.score = self._compute_score(self.adjustment.prediction_design.make_regression(), self.predictions)

    def _predict_folds(self, column_indices: IntArray, shifts: FloatArray) -> FloatArray:
        """Return the predictions of each row's fold model after adding `shifts` to the columns `column_indices`."""
        predictions = np.zeros((len(shifts), self.hazard.term_count))
        for fold, (directions, link) in self.fold_models.items():
            rows = self.rows.folds[fold]
            u = self.adjustment.X[rows] @ directions + shifts[rows] @ directions[column_indices]
            predictions[rows] = link.compute_outputs(u)[:, :-1]
        return predictions

    def _make_penalties(self, model: HazardRegression) -> FloatArray:
        """Return the penalties of a standard normal prior, which keeps coefficients finite if events are few."""
        return np.full(model.size, 1 / self.effective_n)

    def _fit_model(self, regression: Regression, predictions: FloatArray) -> tuple[HazardRegression, FloatArray]:
        """Return the model with the columns of `regression` and the search's `predictions`, and its coefficients.

        The slope of `predictions` is at least 0: a negative one would recover a fold's noise from the other folds.
        """
        basis, dropped = regression.design.basis, regression.dropped_directions
        fixed = (basis - basis @ dropped @ dropped.T)[:, :-1]
        model = HazardRegression(
            self.exposures, self.events, self.rows.weights, fixed, predictions[:, :, None], self.hazard.basis
        )
        coefficients = model.fit_coefficients(self._make_penalties(model))
        if coefficients[-1] < 0:
            model = model._replace(varying=model.varying[:, :, :0])
            coefficients = model.fit_coefficients(self._make_penalties(model), coefficients[:-1])
        return model, coefficients

    def _compute_score(self, regression: Regression, predictions: FloatArray) -> float:
        """Return the likelihood-ratio R^2 on held-out folds, each of which is removed from the fit by a Newton step."""
        model, coefficients = self._fit_model(regression, predictions)
        penalties = self._make_penalties(model)
        parts = [model.take(fold) for fold in self.rows.folds]
        _, gradients, hessians = zip(*(part.compute_derivatives(coefficients) for part in parts))
        gradient, hessian = sum(gradients) + penalties * coefficients, sum(hessians) + np.diag(penalties)
        loss = -model.compute_loss(np.zeros_like(self.exposures))
        for part, fold_gradient, fold_hessian in zip(parts, gradients, hessians):
            step = np.linalg.solve(hessian - fold_hessian, fold_gradient - gradient)
            # A linear step is inaccurate for the few rows that alone determine a coefficient.
            loss += part.compute_loss(part.compute_log_ratios(coefficients) + part.compute_log_ratios(step).clip(-1, 1))
        return self.hazard.to_scores(np.array(2 * loss)).item()

    def _compute_p_value(
        self, variable_id: int, regression: Regression, column_residuals: FloatArray, predictions: FloatArray
    ) -> float:
        """Combine the score tests of `variable_id`, given the `regression` and the `predictions` without it."""
        model, coefficients = self._fit_model(regression, predictions)
        expected = model.compute_expected_events(coefficients)
        weights, terms = self.rows.weights, np.eye(self.hazard.term_count)
        residuals = (self.events - expected) * weights[:, None]
        nuisance_scores = model.compute_row_gradients(residuals)
        nuisance_inverse = np.linalg.inv(model.compute_information(expected) + np.diag(self._make_penalties(model)))

        def compute_statistic(features: FloatArray) -> tuple[float, FloatArray]:
            """Return the chi-square statistic and the score of `features`, of shape (rows, terms, columns).

            As in `compute_score_p_values`, it is the smaller of those with the sandwich and the model-based variance.
            """
            row_information = model.compute_row_information(expected)
            weighted = row_information @ features
            cross = np.r_[
                np.einsum("sk,skj->sj", model.basis, np.tensordot(expected.T * weights, features, 1)),
                model.fixed.T @ weighted[:, 0] / model.basis[0, 0],
                np.tensordot(model.varying, weighted, ((0, 1), (0, 1))),
            ]
            projection = nuisance_inverse @ cross
            row_scores = np.einsum("ik,ikj->ij", residuals @ model.basis, features) - nuisance_scores @ projection
            score, unit_scores = row_scores.sum(axis=0), self.rows.sum_by_cluster(row_scores)
            information = np.tensordot(features, weighted, ((0, 1), (0, 1))) - cross.T @ projection
            floor = ROUNDING_TOLERANCE / len(weights) * np.eye(len(score))
            # Unequal weights can make the model-based variance too small, but then the sandwich is the larger.
            covariances = unit_scores.T @ unit_scores, information / len(weights)
            return min(score @ np.linalg.solve(covariance + floor, score) for covariance in covariances), score

        def test_columns(columns: FloatArray, tested_terms: FloatArray) -> float:
            """Return the p-value for no effect of `columns` on the terms in the rows of `tested_terms`."""
            columns = orthonormalize_columns(columns, weights)
            if not (df := columns.shape[1] * len(tested_terms)):
                return 1.0
            features = np.einsum("ij,tk->iktj", columns, tested_terms).reshape(len(columns), len(terms), df)
            return float(chdtrc(df, max(compute_statistic(features)[0], 0.0)))

        fitted = model.compute_log_ratios(coefficients) @ self.hazard.event_fractions
        modifier = np.tanh((fitted - weights @ fitted) / (fitted.std() + ROUNDING_TOLERANCE))[:, None]
        nonlinear = [column_residuals * modifier]
        if (scores := self.adjustment.variables[variable_id].normal_scores) is not None:
            nonlinear += [scores[:, None], scores[:, None] ** 2]
        basis = self.adjustment.get_needed_nonlinear_columns(variable_id)
        differences = self.predictions - self._predict_folds(self.variable_indices[variable_id], -2 * column_residuals)
        statistic, (score,) = compute_statistic(differences[:, :, None])
        p_values = [
            test_columns(column_residuals, terms[:1]),
            test_columns(column_residuals, terms[1:]),
            test_columns(regression.compute_residuals(np.hstack(nonlinear)), terms[:1]),
            test_columns(regression.compute_residuals(basis), terms[:1]),
            ndtr(-np.sqrt(max(statistic, 0.0) / FOLD_VARIANCE_INFLATION)) if score > 0 else 1.0,
        ]
        alpha_fractions = np.full(len(p_values), (1 - self.linear_alpha_fraction) / (len(p_values) - 1))
        alpha_fractions[0] = self.linear_alpha_fraction
        return combine_p_values(np.array(p_values), alpha_fractions)

    def analyze_variable(self, variable_id: int) -> tuple[float, float]:
        """Return the decrease in the held-out score without `variable_id`, and its p-value."""
        design, test_design = self.adjustment.make_designs(variable_id)
        regression = design.make_regression(variable_id)
        column_residuals = regression.compute_residuals(self.adjustment.variables[variable_id].columns)
        predictions = self._predict_folds(self.variable_indices[variable_id], -column_residuals)
        score_decrease = 0.0
        if variable_id in design.variable_ids or not np.array_equal(predictions, self.predictions):
            score = self.score
            if design is not self.adjustment.prediction_design:
                score = self._compute_score(design.make_regression(), self.predictions)
            score_decrease = score - self._compute_score(regression, predictions)
        test_regression = test_design.make_regression(variable_id)
        return score_decrease, self._compute_p_value(variable_id, test_regression, column_residuals, predictions)
