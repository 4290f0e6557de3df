"""The shortcuts of the dimension tests give the p-values of the general implementations."""

import numpy as np
import pytest

import fastsdr
from fastsdr._inference import permutation


def make_data(n, p, column_type="normal"):
    rng = np.random.default_rng(p)
    X = rng.normal(size=(n, p)) @ rng.normal(size=(p, p))
    if column_type == "indicator":
        X[:, 1:3] = np.eye(3)[rng.choice(3, n, p=[0.05, 0.05, 0.9]), :2]
    elif column_type == "heavy-tailed":
        X /= rng.chisquare(3, (n, 1)) ** 0.5
    z = X[:, 0] / X[:, 0].std()
    return X, 1e3 + 0.3 * z + 0.15 * z**2 + rng.normal(size=n)


@pytest.mark.parametrize("method", ["cume", "sir", "phd_quadratic"])
@pytest.mark.parametrize(
    ("n", "p", "column_type"), [(150, 4, "normal"), (700, 13, "normal"), (90, 4, "indicator"), (200, 5, "heavy-tailed")]
)
def test_permuted_statistics_match_the_solver(method, n, p, column_type, monkeypatch):
    X, y = make_data(n, p, column_type)
    options = {"null": "permutation", "max_dimension": 3, "resamples": 99, "rng": 0}
    test = fastsdr.dimension_test(X, y, method, **options)
    monkeypatch.setattr(permutation, "_make_permuted_statistic", lambda *arguments: None)
    expected = fastsdr.dimension_test(X, y, method, **options)
    np.testing.assert_allclose(test.statistic, expected.statistic, rtol=1e-8, atol=1e-9)
    np.testing.assert_array_equal(test.p_value, expected.p_value)


@pytest.mark.parametrize("method", ["cume", "phd_quadratic"])
def test_regular_data_needs_no_solver_calls(method, monkeypatch):
    monkeypatch.delattr(permutation, "_compute_permuted_statistics")
    assert fastsdr.fit(*make_data(2000, 5), method).dimension == 1


@pytest.mark.parametrize("column_type", ["normal", "indicator", "heavy-tailed"])
@pytest.mark.parametrize(("n", "p", "slices"), [(400, 5, 10), (60, 8, 12), (30, 3, 2), (3000, 25, 10)])
def test_tridiagonal_p_values_match_those_from_eigenvalues(n, p, slices, column_type):
    X, y = make_data(n, p, column_type)
    Y = y + np.array([0, 0.3, 3])[:, None] * X[:, 0] / X[:, 0].std()
    fits = fastsdr.fit_many(X, Y, "sir", slices=slices, alpha=0.7)
    assert not fits._fallback_results
    for fit, response in zip(fits, Y):
        expected = fastsdr.dimension_test(X, response, "sir", slices=slices, max_dimension=len(fit.test.p_value) - 1)
        np.testing.assert_allclose(fit.test.p_value, expected.p_value, rtol=1e-6, atol=1e-280)
