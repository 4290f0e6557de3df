"""Test the intervals of "auto": agreement with least squares, coverage, refusals, tables and pickles."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastsdr
from asv_bench.studies import interpretation


def make_linear_problem(n=300, p=8):
    """Return X and a y with one strong and one weak effect."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X[:, 0] + 0.05 * X[:, 1] + rng.normal(size=n)


def fit_least_squares(X, y, clusters):
    """Return the coefficients of the standardized `X` and their CR2 standard errors, from the textbook formula."""
    design = np.c_[(X - X.mean(axis=0)) / X.std(axis=0), np.ones(len(X))]
    inverse = np.linalg.pinv(design)
    residuals, hat_matrix = y - design @ inverse @ y, design @ inverse
    influence = []
    for cluster in np.unique(clusters):
        rows = np.flatnonzero(clusters == cluster)
        values, vectors = np.linalg.eigh(np.eye(len(rows)) - hat_matrix[np.ix_(rows, rows)])
        influence.append(inverse[:, rows] @ (vectors / np.sqrt(values) @ vectors.T) @ residuals[rows])
    return (inverse @ y)[:-1], np.linalg.norm(influence, axis=0)[:-1]


@pytest.mark.parametrize(
    "options",
    [{"select": True}, {"shrinkage": 0.5}, {"dimension": 0}, {"clusters": np.arange(300) % 23}],
    ids=lambda options: next(iter(options)),
)
def test_effects_of_linear_link_equal_least_squares(options):
    X, y = make_linear_problem()
    result = fastsdr.bootstrap(X, y, rng=0, **options)
    table = result.to_frame().sort_index()
    coefficients, standard_errors = fit_least_squares(X, y, options.get("clusters", np.arange(300)))
    assert_allclose(table["effect"], coefficients, atol=1e-9)
    # The standard errors also include the sampling error of the column scales, which is small for small effects.
    assert_allclose(table["effect se"][1:], standard_errors[1:], rtol=0.04)
    assert_allclose(result.interval(0.95, "marginal_effects"), table[["effect low", "effect high"]].T)


def test_unselected_columns_have_intervals_of_full_width():
    result = fastsdr.bootstrap(*make_linear_problem(), select=True, rng=0)
    is_unselected = result.fit.loadings[:, 0] == 0
    lower, upper = result.interval()
    assert is_unselected.sum() >= 5
    assert_allclose((upper - lower)[is_unselected], 2 * 1.96 / np.sqrt(300), rtol=0.3)


def test_coverage_with_three_rows_per_column():
    rng = np.random.default_rng(0)
    scenarios = ["weak effects", "classes", "clusters", "weights"]
    runs = [interpretation.simulate_debiased_coverage(scenario, 240, 80, rng) for scenario in scenarios * 3]
    # The coverage of the inactive columns has a standard deviation of 0.033 per run, or 0.01 over these runs.
    assert_allclose(np.mean(runs, axis=0)[[1, 3]], 0.95, atol=0.03)


def test_direction_of_spread_has_interval():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 4))
    result = fastsdr.bootstrap(X, np.exp(0.8 * X[:, 0] + 0.6 * X[:, 1]) * rng.normal(size=1000), dimension=1, rng=0)
    lower, upper = np.sort(np.sign(result.fit.loadings[0, 0]) * np.array(result.interval(0.99))[..., 0], axis=0)
    assert ((lower < [0.8, 0.6, 0, 0]) & (upper > [0.8, 0.6, 0, 0]) & (upper - lower < 0.25)).all()


@pytest.mark.parametrize(
    ("p", "options", "message"),
    [(80, {}, "n = 60 rows and p = 80 columns"), (3, {"clusters": np.arange(60) % 3}, "3 clusters")],
)
def test_too_few_rows_or_clusters_raise(p, options, message):
    result = pickle.loads(pickle.dumps(fastsdr.bootstrap(*make_linear_problem(60, p), dimension=1, **options)))
    for parameter in ("loadings", "marginal_effects"):
        with pytest.raises(ValueError, match=message):
            result.interval(0.95, parameter)
    assert message in " ".join(str(result).split())
    assert "95%" not in str(result)
    assert result.to_frame()[["low 1", "high 1", "effect se", "effect low", "effect high"]].isna().all(axis=None)


def test_unidentified_direction_has_intervals_for_effects_only():
    result = fastsdr.bootstrap(*make_linear_problem(), dimension=2, rng=0)
    with pytest.raises(ValueError, match="a direction is too weak"):
        result.interval()
    assert result.interval(0.95, "marginal_effects")[0][0] > 0.7


def test_aliased_and_single_row_columns_have_no_narrow_interval():
    X, y = make_linear_problem(p=3)
    result = fastsdr.bootstrap(np.c_[X, X[:, 2], np.arange(300) == 0], y, rng=0)
    lower, upper = result.interval(0.95, "marginal_effects")
    assert np.isnan(lower).tolist() == [False, False, True, True, False]
    assert upper[4] - lower[4] > upper[1] - lower[1]
    assert "aliased" in str(result)


def test_table_matches_fit_for_factor_and_ordered_classes():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=2000), "group": rng.choice(list("abc"), 2000)})
    scores = frame["x"] + (frame["group"] == "a") + rng.normal(size=2000)
    result = fastsdr.bootstrap(frame, pd.cut(scores, [-99, 0, 1, 99], labels=["low", "mid", "high"]), rng=0)
    table, fit_table = result.to_frame(), result.fit.to_frame()
    assert table.index.equals(fit_table.index)
    for name in ("effect on low", "effect on mid", "effect on high"):
        assert ((table[f"{name} low"] <= fit_table[name]) & (fit_table[name] <= table[f"{name} high"])).all()
        assert table[f"{name} se"].between(0.002, 0.02).all()
    lower, upper = result.interval(0.999, "marginal_effects")
    assert ((lower < result.fit.marginal_effects) & (result.fit.marginal_effects < upper)).all()
    assert pickle.loads(pickle.dumps(result)).to_frame().equals(table)


def test_effects_follow_splines_and_missing_responses():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1500, 3))
    Y = np.c_[X[:, 0] ** 3 + X[:, 1] ** 2] * [1, -2] + 0.1 * rng.normal(size=(1500, 2))
    Y[:600, 1] = np.nan
    result = fastsdr.bootstrap(X, Y, splines=True, missing="impute", dimension=1, rng=0)
    lower, upper = result.interval(0.999, "marginal_effects")
    expected = np.outer([3**-0.5, 0, 0], [1, -2])  # The mean slope of x**3 is 1.
    assert ((lower < expected) & (expected < upper) & (upper - lower < 0.5)).all()


def test_rows_beyond_search_sample_equal_least_squares():
    X, y = make_linear_problem(40_000, 3)
    weights = np.arange(40_000) % 4 > 0
    table = fastsdr.bootstrap(X, y, weights=weights, rng=0).to_frame().sort_index()
    standardized = (X[weights] - X[weights].mean(axis=0)) / X[weights].std(axis=0)
    assert_allclose(table["effect"], np.linalg.lstsq(standardized, y[weights])[0], atol=1e-9)
    assert_allclose(table["effect se"][1:], 30_000**-0.5, rtol=0.03)


def test_invalid_parameter_raises():
    result = fastsdr.bootstrap(*make_linear_problem(), "sir", resamples=5)
    with pytest.raises(ValueError, match="requires method='auto', not 'sir'"):
        result.interval(0.95, "marginal_effects")
    with pytest.raises(ValueError, match="parameter must be 'loadings' or 'marginal_effects', not 'effects'"):
        result.interval(0.95, "effects")
