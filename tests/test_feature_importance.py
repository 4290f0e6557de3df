"""Test the level, the power and the statistic of `drop_one` for "auto", and the regressions behind it."""

import numpy as np
import pandas as pd
import pytest

import fastsdr
from asv_bench.studies.drop_one import PROBLEMS, compute_glm_p_value, simulate_rejection_rates
from fastsdr._auto import feature_importance
from fastsdr._auto.least_squares import Design, RowStructure
from fastsdr._auto.score_tests import combine_p_values

from .helpers import assert_close, make_problem


def test_dropping_variable_from_design_equals_refitting_without_it():
    rng = np.random.default_rng(0)
    weights, y = rng.dirichlet(np.full(60, 5)), rng.normal(size=(60, 2))
    X = np.c_[rng.normal(size=(60, 2)), np.eye(3)[np.arange(60) % 3]]  # The indicators sum to the intercept.
    variable_ids, folds = np.array([0, 1, 2, 2, 2]), np.split(np.arange(60), 5)
    design = Design(X, variable_ids, RowStructure(weights, None, folds))
    for variable_id in range(3):
        kept = np.c_[X[:, variable_ids != variable_id], np.ones(60)]

        def compute_hat_matrix(row_weights, kept=kept):
            return kept @ np.linalg.pinv(kept * np.sqrt(row_weights)[:, None], 1e-10) * np.sqrt(row_weights)

        regression = design.make_regression(variable_id)
        residuals = regression.compute_residuals(y)
        assert_close(residuals, y - compute_hat_matrix(weights) @ y, 1e-9)
        assert_close(regression.leverages, compute_hat_matrix(weights).diagonal(), 1e-9)
        expected = [(y - compute_hat_matrix(weights * ~np.isin(range(60), fold)) @ y)[fold] for fold in folds]
        assert_close(regression.compute_held_out_residuals(residuals), np.vstack(expected), 1e-5)  # for the ridge


def test_weighted_simes_rule_divides_by_cumulative_weight():
    weights = np.array([0.8, 0.2])
    assert combine_p_values(np.array([0.04, 0.9]), weights) == pytest.approx(0.05)
    assert combine_p_values(np.array([0.9, 0.01]), weights) == pytest.approx(0.05)
    assert combine_p_values(np.array([0.03, 0.03]), weights) == pytest.approx(0.03)


@pytest.mark.parametrize("name", ["linear, 600 x 6", "logistic", "Poisson"])
def test_p_value_of_weak_effect_is_near_that_of_glm(name):
    log_p_values = []
    for rng in map(np.random.default_rng, range(8)):
        X, y, family, _ = PROBLEMS[name](rng)
        log_p_values.append(np.log([fastsdr.drop_one(X, y).p_value[1], compute_glm_p_value(X, y, family)]))
    actual, expected = np.mean(log_p_values, axis=0)
    assert 0.7 < actual / expected < 1.2  # The ratio approximates the relative efficiency.


@pytest.mark.parametrize("name", ["product", "oscillation", "proxies, product", "60 clusters"])
def test_relevant_column_is_detected_and_irrelevant_columns_are_not(name):
    power, _, level = simulate_rejection_rates(PROBLEMS[name], 8)
    assert power > 0.7
    assert level < 0.15  # the level 0.05, plus two standard errors of 24 tests


def test_level_holds_for_correlated_lognormal_columns():
    assert simulate_rejection_rates(PROBLEMS["log of lognormal X"], 8)[2] < 0.13  # as above, for 32 tests


def test_statistic_is_decrease_in_r2():
    X = np.random.default_rng(0).uniform(-1, 1, (2000, 4))
    y = 3 * X[:, 0] + X[:, 1]
    result = fastsdr.drop_one(X, y)
    np.testing.assert_allclose(result.statistic, [9, 1, 0, 0] * X.var(axis=0) / y.var(), atol=0.02)
    assert result.p_value[2:].min() > 0.01  # The residuals are rounding error.
    assert "Decrease in the held-out score" in repr(result)


def test_statistic_is_decrease_in_brier_skill():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(4000, 3))
    result = fastsdr.drop_one(X, rng.random(4000) < 0.15 + 0.5 * X[:, 0] + 0.2 * X[:, 1])
    np.testing.assert_allclose(result.statistic, [0.5**2, 0.2**2, 0], atol=0.025)  # X and y have variance 1 / 4.


def test_column_that_affects_only_spread_is_significant_with_statistic_near_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 4))
    result = fastsdr.drop_one(X, X[:, 0] + np.exp(0.4 * X[:, 1]) * rng.normal(size=800))
    assert result.p_value[1] < 1e-6
    assert abs(result.statistic[1]) < 0.02


def test_near_duplicate_columns_of_wide_data_are_each_redundant():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 150))
    y = X[:, 0] + X[:, 2] + 0.3 * rng.normal(size=100)
    X[:, 1] = X[:, 0] + 1e-3 * rng.normal(size=100)
    result = fastsdr.drop_one(X, y)
    assert result.p_value[2] < 1e-4 < 0.01 < result.p_value[:2].min()
    assert result.statistic[:2].max() < 0.05 < result.statistic[2]


def test_column_that_determines_only_missingness_of_response_is_irrelevant():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 4))
    Y = X[:, :2] + 0.5 * rng.normal(size=(800, 2))
    Y[X[:, 2] > 0, 1] = np.nan
    assert (fastsdr.drop_one(X, Y, missing="impute").p_value < 0.01).tolist() == [True, True, False, False]


def test_result_is_independent_of_units_row_order_and_threads():
    X, y = make_problem(300)
    expected = fastsdr.drop_one(X, y, threads=1)
    actual = fastsdr.drop_one((X * [1e3, 1, 1e-3, 5] + 7)[::-1], y[::-1], threads=2)
    assert_close(actual.statistic, expected.statistic, 1e-4)  # The optimizer amplifies rounding error.
    assert_close(actual.p_value, expected.p_value, 1e-4)


def test_number_of_refits_is_bounded(monkeypatch):
    refit, dropped = feature_importance.refit_fold_models, []

    def record_refit(state, indices):
        dropped.append(indices)
        return refit(state, indices)

    monkeypatch.setattr(feature_importance, "refit_fold_models", record_refit)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 8)) + 2 * rng.normal(size=(600, 1))
    fastsdr.drop_one(X, (X @ np.resize([1, -1], 8)) ** 2 + rng.normal(size=600))
    assert len(dropped) == feature_importance.MAX_REFIT_COUNT


@pytest.mark.parametrize(("n", "p"), [(4, 1), (6, 3), (12, 30), (200, 1)])
def test_small_problem_gives_finite_results(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    result = fastsdr.drop_one(pd.DataFrame(X), X[:, 0] + 0.1 * rng.normal(size=n))
    assert np.isfinite(result.statistic).all()
    assert ((result.p_value >= 0) & (result.p_value <= 1)).all()
