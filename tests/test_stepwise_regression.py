"""The Gram matrix form of stepwise regression must agree with least squares on the selected terms."""

import numpy as np
from numpy.testing import assert_allclose

from fastsdr._auto.stepwise_selection import _StepwiseRegression


def make_regression():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(400, 20)) + rng.normal(size=(400, 1))).astype(np.float32)
    X[:, 19] = X[:, 0]
    targets = np.c_[X[:, :8] @ rng.normal(size=8), X[:, 0] * X[:, 9]] + 0.1 * rng.normal(size=(400, 2))
    return _StepwiseRegression(X, targets, rng.uniform(0.5, 2, 400))


def test_residuals_match_least_squares_on_selected_terms():
    regression = make_regression()
    while regression.add_terms(*regression.screen_terms(), threshold=15, max_count=20):
        pass
    design = np.array([regression.sqrt_weights, *(term.values for term in regression.terms)])
    expected = regression.targets - np.linalg.lstsq(design.T, regression.targets.T)[0].T @ design
    assert np.linalg.matrix_rank(design) == len(design) > 8
    assert_allclose(regression.basis @ regression.basis.T, np.eye(len(design)), atol=1e-8)
    assert_allclose(regression.residuals, expected, atol=1e-8)


def test_adding_terms_stops_when_column_limit_is_exceeded():
    regression = make_regression()
    assert regression.add_terms(*regression.screen_terms(), threshold=15, max_count=3)
    assert len(regression.get_selected_columns()) == 4
