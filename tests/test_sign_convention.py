"""A direction's sign follows a clear trend in y, and otherwise its largest loading, on every code path."""

import numpy as np
import pandas as pd
import pytest

import fastsdr

from . import reference_implementations
from .helpers import ALL_METHODS, NAMED_METHODS, SLICED_METHODS, assert_close


def make_trend_problem(n=400):
    """Return X and a y that increases with an index whose largest coefficient is negative."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 4))
    return X, np.exp(0.5 * (0.6 * X[:, 1] - X[:, 0]) + 0.02 * rng.normal(size=n))


def make_labels(y, categories, ordered=True):
    return pd.Series(pd.Categorical(np.where(y > np.quantile(y, 0.8), "high", "low"), categories, ordered=ordered))


def compute_correlation(fit, X, y):
    return np.corrcoef(fit.transform(X)[:, 0], y)[0, 1]


def assert_largest_loadings_are_positive(fit):
    assert np.array_equal(fit.loadings.max(axis=0), abs(fit.loadings).max(axis=0))


def fit_in_batches(X, y, method):
    return fastsdr.fit_batches(lambda: [(X[:150], y[:150]), (X[150:], y[150:])], method, dimension=1)


def fit_with_dask(X, y, method):
    dask_dataframe = pytest.importorskip("dask.dataframe")
    from fastsdr.dask import fit

    frame = dask_dataframe.from_pandas(pd.DataFrame(X).assign(y=y), npartitions=2)
    return fit(frame.drop(columns="y"), frame["y"], method, dimension=1)


def fit_groups(X, y, method, dimension=1):
    fits = fastsdr.fit_many(X, y, method, dimension=dimension, groups=np.zeros(len(X), int))
    assert np.array_equal(fits.directions[0], fits[0].directions)
    return fits[0]


ROUTES = {
    "compiled": lambda X, y, method: fastsdr.fit(X, y, method, dimension=1),
    "shrinkage": lambda X, y, method: fastsdr.fit(X, y, method, dimension=1, shrinkage=0.1),
    "weights": lambda X, y, method: fastsdr.fit(X, y, method, dimension=1, weights=1 + np.arange(len(X)) % 3),
    "fit_batches": fit_in_batches,
    "dask": fit_with_dask,
    "fit_many": fit_groups,
}
SLICED_ROUTES = ROUTES | {
    "compiled tests": fastsdr.fit,
    "fit_many tests": lambda X, y, method: fit_groups(X, y, method, dimension=None),
    "moments": lambda X, y, method: fastsdr.Moments().update(X, y).fit(method, dimension=1),
    "partial": lambda X, y, method: fastsdr.fit(X, y, method, dimension=1, given=np.arange(len(X)) % 2),
}
CLASS_CASES = [
    *((route, method) for route in SLICED_ROUTES for method in ("sir", "save")),
    *((route, method) for route in ("compiled", "fit_batches") for method in ("cume", "auto")),
]


# "doc" compares only covariances, so it cannot estimate a direction with a linear trend.
@pytest.mark.parametrize("method", [method for method in ALL_METHODS if method != "doc"])
def test_sign_follows_y_and_is_invariant_to_scale_and_row_order(method):
    X, y = make_trend_problem()
    fit = fastsdr.fit(X, y, method, dimension=1)
    assert compute_correlation(fit, X, y) > 0.8
    assert compute_correlation(fastsdr.fit(X, -y, method, dimension=1), X, -y) > 0.8
    assert_close(fit.correlations[:, 0], np.corrcoef(fit.transform(X).T, X.T)[0, 1:])
    assert_close(fastsdr.fit(X[::-1], 1e-6 * y[::-1], method, dimension=1).directions, fit.directions, 1e-3)


@pytest.mark.parametrize(("route", "method"), [*CLASS_CASES, *((route, "phd_y") for route in ROUTES)])
def test_reduced_predictor_increases_with_numeric_y(route, method):
    X, y = make_trend_problem()
    assert compute_correlation(SLICED_ROUTES[route](X, y, method), X, y) > 0.8


@pytest.mark.parametrize(("route", "method"), CLASS_CASES)
@pytest.mark.parametrize("categories", [["low", "high"], ["high", "low"]])
def test_reduced_predictor_increases_toward_second_class(route, method, categories):
    X, y = make_trend_problem()
    labels = make_labels(y, categories)
    fit = SLICED_ROUTES[route](X, labels, method)
    assert route == "partial" or fit.classes.tolist() == categories
    assert compute_correlation(fit, X, labels == categories[1]) > 0.5


@pytest.mark.parametrize("method", ["sir", "auto"])
def test_unordered_classes_use_sorted_order(method):
    X, y = make_trend_problem()
    for response in (y, -y):
        labels = make_labels(response, ["low", "high"], ordered=False)
        fit = fastsdr.fit(X, labels, method, dimension=1)
        assert compute_correlation(fit, X, labels == fit.classes[1]) > 0.5


def test_fit_many_orders_the_two_classes_of_each_problem():
    X, y = make_trend_problem()
    groups = np.arange(len(y)) % 2
    codes = (y > 1) + groups
    labels = pd.Series(pd.Categorical.from_codes(codes, [20, 10, 30], ordered=True))
    fits = fastsdr.fit_many(X, labels, "sir", dimension=1, groups=groups)
    assert [fit.classes.tolist() for fit in fits] == [[20, 10], [10, 30]]
    assert all(compute_correlation(fit, X, y) > 0.8 for fit in fits)


@pytest.mark.parametrize(("route", "method"), CLASS_CASES)
def test_three_classes_have_no_trend(route, method):
    X, y = make_trend_problem()
    labels = pd.Series(pd.qcut(y, 3, labels=list("abc")))
    assert_largest_loadings_are_positive(SLICED_ROUTES[route](X, labels, method))


@pytest.mark.parametrize(("route", "method"), [("compiled", "sir"), ("partial", "sir"), ("compiled", "auto")])
def test_several_responses_have_no_trend(route, method):
    X, y = make_trend_problem()
    assert_largest_loadings_are_positive(SLICED_ROUTES[route](X, np.c_[y, y + X[:, 2] / 9], method))


@pytest.mark.parametrize("method", ["save", "phd_y", "auto"])
def test_symmetric_link_has_no_trend(method):
    X, y = make_trend_problem()
    for response in (np.log(y) ** 2, -(np.log(y) ** 2)):
        assert_largest_loadings_are_positive(fastsdr.fit(X, response, method, dimension=1))


@pytest.mark.parametrize("method", NAMED_METHODS)
def test_signs_match_reference_near_threshold(method):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(200, 3))
    noise, weights = rng.normal(size=200), rng.uniform(0.2, 1, 200)
    for slope in np.linspace(-0.6, 0.6, 25):
        y = slope * X[:, 0] + 0.5 * X[:, 0] ** 2 + noise
        cuts = reference_implementations.compute_quantile_cuts(y, 4, weights) if method in SLICED_METHODS else ()
        expected = reference_implementations.Problem(X, y, cuts, weights).compute_directions(method, 2)
        options = {"dimension": 2} | ({"slices": cuts} if len(cuts) else {})
        assert_close(fastsdr.fit(X, y, method, weights=weights, **options).directions, expected, 1e-6)
        assert_close(fastsdr.fit_batches(lambda y=y: [(X, y, weights)], method, **options).directions, expected, 1e-6)


@pytest.mark.parametrize("method", ["sir", "ols_phd"])
def test_wide_fit_follows_trend(method):
    X, y = make_trend_problem(60)
    X = np.c_[X, np.random.default_rng(1).normal(size=(60, 70))]
    for response in (y, -y):
        assert compute_correlation(fastsdr.fit(X, response, method, dimension=1, shrinkage=0.5), X, response) > 0.5


def test_wide_fit_follows_class_order():
    X, y = make_trend_problem(60)
    X = np.c_[X, np.random.default_rng(1).normal(size=(60, 70))]
    for categories in (["low", "high"], ["high", "low"]):
        labels = make_labels(y, categories)
        fit = fastsdr.fit(X, labels, "sir", dimension=1, shrinkage=0.5)
        assert compute_correlation(fit, X, labels == categories[1]) > 0.5


def test_partial_fit_follows_trend_within_levels():
    X, y = make_trend_problem()
    levels = np.arange(len(y)) % 2
    shifted = X + np.outer(levels, [10, 0, 0, 0])  # Between the levels, y increases with column 0.
    for method in ("sir", "save"):
        assert fastsdr.fit(shifted, y + 100 * levels, method, dimension=1, given=levels).loadings[0, 0] < 0


@pytest.mark.parametrize("method", ["sir", "phd_y", "auto"])
def test_bootstrap_resamples_have_sign_of_fit(method):
    X, y = make_trend_problem()
    response = y if method == "phd_y" else make_labels(y, ["low", "high"])
    result = fastsdr.bootstrap(X, response, method, dimension=1, resamples=10, rng=0)
    assert result.fit.loadings[0, 0] < 0
    assert (result.loadings[:, 0, 0] < 0).all()
