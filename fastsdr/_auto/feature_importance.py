"""The importance of each variable given the other variables, and a test that it has none.

Each response is predicted by an additive regression, plus a multiple of the search's cross-validated predictions,
which supply the interactions and the link. To drop a variable, its columns are removed from the regression, and
replaced in the search's model by their predictions from the other variables. The importance is the resulting
decrease in held-out R^2 or Brier skill. The search is refitted only for a few variables that may be proxies for others.

The tests correlate the residuals of y without the variable with the residuals of features of the variable. Their bias
is the product of the errors of the two regressions, so it is small if either one is accurate.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from .._parallel import map_parallel, raise_if_cancelled
from .._prediction.link import Link
from .._typing import FloatArray, IntArray
from .adjustment import Adjustment, Variable, compute_spreads
from .censored_importance import CensoredAnalysis
from .conventions import RANK_TOLERANCE
from .cross_validation import CrossValidator
from .fold_models import FoldModel, fit_fold_models, refit_fold_models
from .least_squares import ROUNDING_TOLERANCE, Regression, RowStructure, orthonormalize_columns
from .pipeline import AutoFitState
from .score_tests import combine_p_values, compute_prediction_p_value, compute_score_p_values

LINEAR_ALPHA_FRACTION = 0.8  # of the significance level, for the linear score; the other scores share the rest
MAX_REFIT_COUNT = 3  # maximum number of variables, per response, without which the search is refitted


class FeatureImportances(NamedTuple):
    """For each variable: the decrease in held-out R^2 or Brier skill without it, and its p-value. NaN if aliased."""

    score_decreases: FloatArray
    p_values: FloatArray


class _VariableResult(NamedTuple):
    """The result of dropping one variable from the models of one response."""

    score_decrease: float
    p_value: float
    is_predictable: bool  # whether the other variables explain most of its variance


class _ResponseAnalysis:
    """The regressions of the response `response_index`, on the rows where it is observed."""

    def __init__(
        self,
        validator: CrossValidator,
        response_index: int,
        variable_indices: list[IntArray],
        fold_models: dict[int, FoldModel],
    ) -> None:
        sample = validator.sample
        y = sample.y[response_index]
        observed = slice(None) if y.is_missing is None else np.flatnonzero(~y.is_missing)
        fold_ids = np.empty(len(sample.X), np.int64)
        for fold, row_indices in enumerate(validator.folds):
            fold_ids[row_indices] = fold
        self.rows = RowStructure(
            weights=sample.weights[observed] / sample.weights[observed].sum(),
            clusters=None if sample.clusters is None else sample.clusters[observed],
            folds=[np.flatnonzero(fold_ids[observed] == fold) for fold in range(len(validator.folds))],
        )
        # The class indicators; or y and its rank, without the squared rank.
        self.is_categorical = y.is_categorical
        output_indices = np.arange(validator.targets.width)[validator.targets.output_slices[response_index]]
        self.output_indices = output_indices if y.is_categorical else output_indices[:2]
        self.is_response_output = validator.targets.is_response_output[self.output_indices]
        self.outputs = validator.outputs[observed][:, self.output_indices]
        self.bounds = self.outputs.min(axis=0), self.outputs.max(axis=0)
        self.variances = self.rows.weights @ (self.outputs - self.rows.weights @ self.outputs) ** 2

        X = np.asarray(sample.X)[observed]
        self.variable_indices = variable_indices
        self.adjustment = Adjustment(X, variable_indices, self.outputs, self.rows, validator.columns.rank)
        self.fold_models = [
            (row_indices, X[row_indices] @ model.directions, model)
            for fold, model in fold_models.items()
            if len(row_indices := self.rows.folds[fold])
        ]
        self.predictions = self._predict_folds(fold_models)

        regression = self.adjustment.prediction_design.make_regression()
        residuals = self._compute_residuals(regression, self.predictions)
        self.loss = self._compute_held_out_loss(regression, self.predictions)
        additive_loss = self._compute_held_out_loss(regression, np.zeros_like(self.outputs))
        self.is_additive = self.loss >= (1 - np.log(len(X)) / len(X)) * additive_loss  # the BIC for one coefficient
        # Of y and its rank, the one that is predicted better has the higher signal-to-noise ratio.
        unexplained = self.rows.weights @ residuals**2 / (self.variances + ROUNDING_TOLERANCE)
        self.primary_outputs = np.arange(len(unexplained)) if y.is_categorical else unexplained.argmin(keepdims=True)

    def _evaluate_link(self, link: Link, u: FloatArray) -> FloatArray:
        """Return the predictions of `link` at `u` for this response's outputs."""
        return link.compute_outputs(u)[:, self.output_indices].clip(*self.bounds)

    def _predict_folds(self, fold_models: dict[int, FoldModel]) -> FloatArray:
        """Return each row's prediction from the model of its fold, or the mean if `fold_models` has none."""
        predictions = np.tile(self.rows.weights @ self.outputs, (len(self.outputs), 1))
        for fold, model in fold_models.items():
            if len(row_indices := self.rows.folds[fold]):
                u = self.adjustment.X[row_indices] @ model.directions
                predictions[row_indices] = self._evaluate_link(model.link, u)
        return predictions

    def _predict_shifted(self, variable_id: int, shifts: FloatArray) -> FloatArray:
        """Return the search's predictions after adding `shifts` to the columns of `variable_id`."""
        predictions = self.predictions.copy()
        for row_indices, u, model in self.fold_models:
            if (directions := model.directions[self.variable_indices[variable_id]]).any():
                predictions[row_indices] = self._evaluate_link(model.link, u + shifts[row_indices] @ directions)
        return predictions

    def _compute_residuals(self, regression: Regression, predictions: FloatArray) -> FloatArray:
        """Return the residuals of each output, given `regression` and its column of `predictions`."""
        residuals, predicted = np.hsplit(regression.compute_residuals(np.hstack([self.outputs, predictions])), 2)
        slopes = self.rows.weights @ (residuals * predicted) / (self.rows.weights @ predicted**2 + ROUNDING_TOLERANCE)
        # A negative slope would recover a fold's noise from the models of the other folds.
        return np.asarray(residuals - predicted * slopes.clip(0, 1))

    def _compute_held_out_loss(self, regression: Regression, predictions: FloatArray) -> float:
        """Return 1 minus the held-out R^2 or Brier skill of `regression` combined with the search's `predictions`."""
        residuals = regression.compute_held_out_residuals(self._compute_residuals(regression, predictions))
        losses = self.rows.weights @ (self.outputs - (self.outputs - residuals).clip(*self.bounds)) ** 2
        return float(losses @ self.is_response_output / (self.variances @ self.is_response_output + ROUNDING_TOLERANCE))

    def _make_nonlinear_features(
        self, regression: Regression, variable: Variable, column_residuals: FloatArray, fitted: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the features of `variable` for the spread of y, and those for curvature and interactions.

        The second set has products with the `fitted` values of y given the other variables.
        """
        modifier = np.tanh((fitted - self.rows.weights @ fitted) / (fitted.std() + ROUNDING_TOLERANCE))[:, None]
        if variable.normal_scores is None:
            return column_residuals, regression.compute_residuals(column_residuals * modifier)
        scores = variable.normal_scores[:, None]
        residuals = regression.compute_residuals(scores)
        expected = scores - residuals
        # Subtracting the square of `expected` removes interactions of the other variables, which the regression lacks.
        products = np.hstack([scores**2 - expected**2, residuals * modifier])
        features = np.hstack([residuals, regression.compute_residuals(products)])
        return features[:, :2], features

    def _compute_spread_residuals(
        self, regression: Regression, residuals: FloatArray, fitted: FloatArray
    ) -> FloatArray:
        """Return the part of the spread of `residuals` that depends on neither `regression` nor the `fitted` mean."""
        weights = self.rows.weights
        studentized = residuals / np.sqrt(np.maximum(1 - regression.leverages, RANK_TOLERANCE))[:, None]
        columns = np.column_stack([compute_spreads(studentized, weights), fitted, fitted * fitted])
        spreads, means = np.hsplit(regression.compute_residuals(columns), [1])
        means = orthonormalize_columns(means, weights)
        return np.asarray(spreads - means @ (means.T * weights @ spreads))

    def _compute_p_value(self, variable_id: int, regression: Regression, predictions: FloatArray) -> float:
        """Combine the score tests of `variable_id`, given the `regression` and the `predictions` without it."""
        variable, primary = self.adjustment.variables[variable_id], self.primary_outputs
        column_residuals = regression.compute_residuals(variable.columns)
        residuals = self._compute_residuals(regression, predictions)
        primary_residuals = residuals[:, primary]
        fitted = self.outputs[:, primary[0]] - primary_residuals[:, 0]
        spread_features, mean_features = self._make_nonlinear_features(regression, variable, column_residuals, fitted)
        basis = regression.compute_residuals(self.adjustment.get_needed_nonlinear_columns(variable_id))
        # A central difference about the columns' expected values has mean 0 given the other variables, even where the
        # model uses this variable as a proxy for them. A one-sided difference does not.
        reflected = self._predict_shifted(variable_id, -2 * column_residuals)
        differences = regression.compute_residuals((self.predictions - reflected)[:, primary])

        linear_p_values = compute_score_p_values(regression, column_residuals, residuals)
        p_values = [
            combine_p_values(linear_p_values[primary]),
            combine_p_values(compute_score_p_values(regression, mean_features, primary_residuals)),
            combine_p_values(compute_score_p_values(regression, basis, primary_residuals)),
            compute_prediction_p_value(regression, differences, primary_residuals),
        ]
        if not self.is_categorical:
            spreads = self._compute_spread_residuals(regression, primary_residuals, fitted)
            p_values += [*compute_score_p_values(regression, spread_features, spreads)]
            p_values += [*np.delete(linear_p_values, primary)]
        weights = np.full(len(p_values), (1 - LINEAR_ALPHA_FRACTION) / (len(p_values) - 1))
        weights[0] = LINEAR_ALPHA_FRACTION
        return combine_p_values(np.array(p_values), weights)

    def _analyze_variable(self, variable_id: int, refits: dict[int, FoldModel] | None = None) -> _VariableResult:
        """Drop `variable_id`. `refits` are the search's models without it, and are used if they predict better."""
        raise_if_cancelled()
        design, test_design = self.adjustment.make_designs(variable_id)
        regression = design.make_regression(variable_id)
        columns = self.adjustment.variables[variable_id].columns
        column_residuals = regression.compute_residuals(columns)
        predictions = self._predict_shifted(variable_id, -column_residuals)
        if refits:
            candidates = predictions, self._predict_folds(refits)
            losses = [self.rows.weights @ self._compute_residuals(regression, values) ** 2 for values in candidates]
            predictions = np.where(losses[0] <= losses[1], *candidates)

        score_decrease = 0.0
        if variable_id in design.variable_ids or not np.array_equal(predictions, self.predictions):
            loss = self.loss
            if design is not self.adjustment.prediction_design:
                loss = self._compute_held_out_loss(design.make_regression(), self.predictions)
            score_decrease = self._compute_held_out_loss(regression, predictions) - loss
        return _VariableResult(
            score_decrease,
            self._compute_p_value(variable_id, test_design.make_regression(variable_id), predictions),
            is_predictable=bool((self.rows.weights @ (2 * column_residuals**2 - columns**2)).sum() < 0),
        )

    def analyze_variables(
        self, variable_ids: list[int], refit_without: Callable[[int], dict[int, FoldModel]], threads: int | None
    ) -> dict[int, _VariableResult]:
        """Drop each of `variable_ids`. `refit_without` returns the search's models without one variable.

        The search's model can depend on a proxy, such as a binned copy of another variable, in a way that the additive
        regression cannot replace. The most important variables that could be such proxies are therefore refitted.
        """
        results = dict(zip(variable_ids, map_parallel(self._analyze_variable, variable_ids, threads)))
        if not self.is_additive:
            proxy_ids = [j for j, result in results.items() if result.is_predictable and result.score_decrease > 0]
            for j in sorted(proxy_ids, key=lambda j: -results[j].score_decrease)[:MAX_REFIT_COUNT]:
                results[j] = self._analyze_variable(j, refit_without(j))
        return results


def compute_feature_importances(state: AutoFitState) -> FeatureImportances:
    """Return the importance and the p-value of each variable of the sample in `state`.

    With several responses, the importances are averaged and the p-values are combined.
    """
    validator = state.selector.validator
    sample = validator.sample
    variable_indices = sample.schema.get_variable_indices()
    varying_ids = [j for j, indices in enumerate(variable_indices) if sample.sd[indices].any()]
    fold_models = fit_fold_models(state)
    importances = FeatureImportances(*np.full((2, len(variable_indices)), np.nan))
    if hazard := validator.targets.hazard:
        censored = CensoredAnalysis(validator, hazard, variable_indices, fold_models, LINEAR_ALPHA_FRACTION)
        variable_ids = [j for j in varying_ids if not censored.adjustment.is_aliased(j)]
        for j, result in zip(variable_ids, map_parallel(censored.analyze_variable, variable_ids, validator.threads)):
            importances.score_decreases[j], importances.p_values[j] = result
        return importances

    @cache
    def refit_without(variable_id: int) -> dict[int, FoldModel]:
        """Return the search's models without `variable_id`; none if no other variable remains."""
        return refit_fold_models(state, variable_indices[variable_id]) if len(varying_ids) > 1 else {}

    response_results = []
    for response_index, y in enumerate(sample.y):
        if len(np.unique(y.get_observed().values)) > 1:
            analysis = _ResponseAnalysis(validator, response_index, variable_indices, fold_models)
            variable_ids = [j for j in varying_ids if not analysis.adjustment.is_aliased(j)]
            response_results.append(analysis.analyze_variables(variable_ids, refit_without, validator.threads))
    for j in varying_ids:
        if results := [by_variable[j] for by_variable in response_results if j in by_variable]:
            importances.score_decreases[j] = np.mean([result.score_decrease for result in results])
            importances.p_values[j] = combine_p_values(np.array([result.p_value for result in results]))
    return importances
