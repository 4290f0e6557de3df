"""The group elastic net, and the automatic method on sparse signals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import MultiTaskElasticNet

import fastsdr
from fastsdr._auto.cross_validation import CrossValidator
from fastsdr._auto.elastic_net_path import L2_RATIO, ElasticNetProblem
from fastsdr._auto.learners.nonlinear import NONLINEAR
from fastsdr._auto.stepwise_selection import _eliminate_backward


def make_sparse_signal(seed, n, p, active_count, noise_sd=0.5):
    """Return X and y with `n` training rows, followed by 500 test rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n + 500, p))
    return X, X[:, :active_count].sum(axis=1) / np.sqrt(active_count) + noise_sd * rng.normal(size=len(X))


def compute_r2(y, predicted):
    return 1 - np.mean((y - predicted) ** 2) / y.var()


@pytest.mark.parametrize("target_count", [1, 3])
def test_warm_started_path_matches_scikit_learn(target_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(45, 70)) + 0.5 * rng.normal(size=(45, 1))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    targets = X[:, :4] @ rng.normal(size=(4, target_count)) + rng.normal(size=(45, target_count))
    problem = ElasticNetProblem(X, np.arange(70), targets, np.ones(45))
    for penalty in problem.max_penalty * np.array([1.001, 0.9, 0.3, 0.1]):
        problem.solve(penalty, tolerance=1e-10)
        reference = MultiTaskElasticNet(penalty * (1 + L2_RATIO), l1_ratio=1 / (1 + L2_RATIO), tol=1e-12)
        expected = reference.fit(X, targets).coef_.T
        assert expected.any() == (penalty < problem.max_penalty)
        assert_allclose(problem.to_column_coefficients(problem.state.coefficients), expected, atol=1e-6)


def test_weighted_groups_satisfy_the_optimality_conditions():
    rng = np.random.default_rng(1)
    variable_ids = np.array([0, 1, 1, 1, 2, 3, 3, 4, 5, 0])
    X = rng.normal(size=(61, 10)) + 1
    X[:, 1:4] = np.eye(3)[np.arange(61) % 3]  # rank 2 after centering
    X[:, 7] = 0
    targets = X[:, [0, 1]] * [1, 3] + 0.3 * rng.normal(size=(61, 2))
    weights = rng.dirichlet(np.full(61, 3))
    problem = ElasticNetProblem(X, variable_ids, targets, weights)
    penalty = 0.2 * problem.max_penalty
    problem.solve(penalty, tolerance=1e-10)
    coefficients = problem.to_column_coefficients(problem.state.coefficients)
    assert_array_equal(coefficients.any(axis=1), variable_ids < 2)

    design, response = ((values - weights @ values) * np.sqrt(weights)[:, None] for values in (X, targets))
    residuals = response - design @ coefficients
    for variable in range(6):
        columns = design[:, variable_ids == variable]
        fitted = columns @ coefficients[variable_ids == variable]
        gradient = columns @ np.linalg.pinv(columns, 1e-8) @ residuals - L2_RATIO * penalty * fitted
        threshold = penalty * np.sqrt(np.linalg.matrix_rank(columns, 1e-8))
        if fitted.any():
            assert_allclose(gradient, threshold * fitted / np.linalg.norm(fitted), atol=1e-8)
        else:
            assert np.linalg.norm(gradient) <= threshold


def test_backward_elimination_matches_refitting():
    rng = np.random.default_rng(2)
    design = rng.normal(size=(60, 15)) + rng.normal(size=(60, 1))
    targets = design[:, :6] @ rng.normal(scale=0.3, size=(6, 2)) + rng.normal(size=(60, 2))
    expected = list(range(15))
    while True:
        coefficients, residual_sums, *_ = np.linalg.lstsq(design[:, expected], targets)
        scales = np.linalg.inv(design[:, expected].T @ design[:, expected]).diagonal()
        wald_statistics = (coefficients**2 / residual_sums).sum(axis=1) * (59 - len(expected)) / scales
        if wald_statistics.min() > 6:
            break
        del expected[wald_statistics.argmin()]
    assert 1 < len(expected) < 10
    assert_array_equal(np.flatnonzero(_eliminate_backward(design, targets, 60, 6)), expected)


def test_many_weak_columns_are_found_and_scored_on_held_out_rows():
    X, y = make_sparse_signal(0, 200, 1000, 15)
    fit = fastsdr.fit(X[:200], y[:200])
    r2 = compute_r2(y[200:], fit.predict(X[200:]))
    assert fit.found_by == ("linear",)
    assert r2 > 0.55
    assert r2 - 0.25 < fit.scores[1] < r2 + 0.05
    assert fit.directions[:15].all()
    assert np.count_nonzero(fit.directions) < 150


def test_fit_does_not_depend_on_threads_units_or_row_order():
    X, y = (values[:120] for values in make_sparse_signal(1, 120, 300, 12))
    expected = fastsdr.fit(X, y, threads=1)
    assert 12 < np.count_nonzero(expected.directions) < 100
    assert_allclose(fastsdr.fit(X[::-1] * np.arange(1, 301), y[::-1], threads=2).loadings, expected.loadings, atol=1e-6)


def test_three_classes_have_two_sparse_directions():
    rng = np.random.default_rng(3)
    labels = np.arange(740) % 3
    X = rng.normal(size=(740, 1000))
    X[:, :30] += 0.9 * np.equal.outer(labels, np.arange(30) % 3)
    fit = fastsdr.fit(X[:240], labels[:240])
    assert fit.found_by == ("linear", "linear")
    assert np.mean(fit.predict(X[240:]) == labels[240:]) > 0.88


def test_factor_levels_are_selected_together():
    rng = np.random.default_rng(4)
    codes = rng.integers(3, size=(200, 150))
    y = (codes[:, :12] == 1).sum(axis=1) + 0.8 * rng.normal(size=200)
    fit = fastsdr.fit(pd.DataFrame(np.array(list("abc"))[codes]).add_prefix("x"), y)
    is_used = fit.directions.reshape(150, 3) != 0
    assert is_used[:12].all()
    assert_array_equal(is_used.any(axis=1), is_used.all(axis=1))
    assert not is_used.all()


def test_select_false_keeps_all_columns():
    X, y = (values[:100] for values in make_sparse_signal(5, 100, 150, 10))
    assert fastsdr.fit(X, y, select=False, dimension=1).directions.all()


def test_network_on_all_columns_is_skipped_for_a_sparse_signal_in_wide_data(monkeypatch):
    candidates = set()
    evaluate_fold = CrossValidator.evaluate_fold

    def record_learner(validator, candidate, fold):
        candidates.add(candidate)
        return evaluate_fold(validator, candidate, fold)

    monkeypatch.setattr(CrossValidator, "evaluate_fold", record_learner)
    X, y = (values[:150] for values in make_sparse_signal(6, 150, 500, 4))
    assert fastsdr.fit(X, y).directions[:4].all()
    assert (NONLINEAR, False) not in candidates
    assert fastsdr.fit(X, y[::-1]).dimension == 0
    assert (NONLINEAR, False) in candidates


def test_network_still_finds_a_dense_nonlinear_signal_in_wide_data():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(650, 4))
    X = factors @ rng.normal(size=(4, 300)) + rng.normal(size=(650, 300))
    y = factors[:, 0] + factors[:, 1] ** 2 + 0.3 * rng.normal(size=650)
    assert compute_r2(y[150:], fastsdr.fit(X[:150], y[:150]).predict(X[150:])) > 0.85
