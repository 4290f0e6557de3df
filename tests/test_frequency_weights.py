"""`frequency_weights` gives the result of the expanded table, at a cost that does not depend on the total count."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import fastsdr

SLICED_METHODS = ["sir", "save", "doc", "directional", "cume"]
METHODS = [*SLICED_METHODS, "phd_y", "phd_residual", "ols_phd", "phd_quadratic"]


def make_table(n=600, seed=0):
    """Return the distinct rows of a discrete sample and their counts, with two more rows of count 0."""
    rng = np.random.default_rng(seed)
    X = rng.choice([-1.7, -0.6, 0.3, 1.9], (n, 3))
    y = np.round(0.6 * X[:, 0] + 0.3 * X[:, 1] ** 2 + rng.normal(size=n))
    rows, counts = np.unique(np.c_[X, y], axis=0, return_counts=True)
    rows = np.r_[rows, [[50.0, 0, 0, 77], [0, -9, 0, 1]]]
    return rows[:, :3].copy(), rows[:, 3].copy(), np.r_[counts, 0, 0]


def make_weights(X, is_weighted):
    return np.exp(0.4 * X[:, 2] + 0.1 * X[:, 1]) if is_weighted else None


def call_on_both(function, X, y, counts, *arguments, weights=None, given=None, **options):
    """Return the results of `function` for the table of counts and for its expanded rows."""
    row_indices = np.repeat(np.arange(len(y)), counts)
    row_arguments = {name: values for name, values in [("weights", weights), ("given", given)] if values is not None}
    actual = function(X, y, *arguments, frequency_weights=counts, **row_arguments, **options)
    expanded_arguments = {name: values[row_indices] for name, values in row_arguments.items()}
    return actual, function(X.take(row_indices, axis=0), y[row_indices], *arguments, **expanded_arguments, **options)


def assert_same_test(actual, expected):
    assert_allclose(actual.statistic, expected.statistic, rtol=1e-7, atol=1e-9)
    assert_allclose(actual.p_value, expected.p_value, rtol=1e-6, atol=1e-14)


def assert_same_fit(actual, expected):
    assert (actual.n, actual.dimension, actual.rank) == (expected.n, expected.dimension, expected.rank)
    assert_allclose(actual.directions, expected.directions, atol=1e-7)
    assert_array_equal(actual.slice_sizes, expected.slice_sizes)
    if expected.test:
        assert_same_test(actual.test, expected.test)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_named_fit_equals_expanded(method, is_weighted):
    X, y, counts = make_table()
    actual, expected = call_on_both(fastsdr.fit, X, y, counts, method, weights=make_weights(X, is_weighted))
    assert actual.n == counts.sum()
    assert_same_fit(actual, expected)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_dimension_test_equals_expanded(method, is_weighted):
    X, y, counts = make_table()
    options = {"weights": make_weights(X, is_weighted), "resamples": 19, "rng": 0}
    for null in {None, "permutation", None if method in ("cume", "directional", "phd_quadratic") else "normal"}:
        assert_same_test(*call_on_both(fastsdr.dimension_test, X, y, counts, method, null=null, **options))


@pytest.mark.parametrize("is_conditional", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("method", ["sir", "save"])
def test_coordinate_tests_equal_expanded(method, is_weighted, is_conditional):
    X, y, counts = make_table()
    given = np.random.default_rng(1).integers(2, size=len(y)) if is_conditional else None
    options = {"weights": make_weights(X, is_weighted), "given": given}
    assert_same_fit(*call_on_both(fastsdr.fit, X, y, counts, method, **options))
    assert_same_test(*call_on_both(fastsdr.coordinate_test, X, y, counts, method, drop=[1, 2], **options))
    assert_same_test(*call_on_both(fastsdr.drop_one, X, y, counts, method, **options))
    actual, expected = call_on_both(fastsdr.backward_select, X, y, counts, method, **options)
    assert actual.kept == expected.kept
    assert_same_test(actual, expected)


@pytest.mark.parametrize("options", [{"slices": 4}, {"slices": [-0.5, 1.5]}, {"shrinkage": "auto"}], ids=str)
def test_options_equal_expanded(options):
    X, y, counts = make_table()
    assert_same_fit(*call_on_both(fastsdr.fit, X, y + 0.25, counts, "sir", **options))


def test_equal_counts_and_several_responses_equal_expanded():
    X, y, counts = make_table(3000)
    assert_same_fit(*call_on_both(fastsdr.fit, X, y, np.full(len(y), 3), "save"))
    assert_same_fit(*call_on_both(fastsdr.fit, X, np.c_[y, np.round(y + X[:, 2])], counts, "sir"))


@pytest.mark.parametrize("method", ["save", "phd_residual"])
def test_cumulant_null_equals_rows_of_count_one(method):
    rng = np.random.default_rng(0)
    X, y, counts = rng.normal(size=(150, 14)), rng.normal(size=150), rng.integers(1, 4, 150)
    row_indices = np.repeat(np.arange(150), counts)
    expected = fastsdr.dimension_test(X[row_indices], y[row_indices], method, frequency_weights=np.ones(counts.sum()))
    assert_same_test(fastsdr.dimension_test(X, y, method, frequency_weights=counts), expected)


def test_encoding_counts_observations():
    X, y, counts = make_table(3000)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "group": np.where(X[:, 2] > 0, "high", "low")})
    frequent_rows = np.argsort(-counts)[:3]
    frame.loc[frequent_rows[:2], "group"] = ["first", "second"]  # One row each, but too frequent to be pooled.
    frame.loc[frequent_rows[2], "a"] = np.nan
    options = {"missing": "impute", "splines": True, "dimension": 1}
    actual, expected = call_on_both(fastsdr.fit, frame, y, counts, "sir", **options)
    assert_same_fit(actual, expected)
    assert_allclose(actual.transform(frame), expected.transform(frame), atol=1e-6)


@pytest.mark.parametrize("n", [600, 20_000])
def test_auto_equals_expanded(n):
    X, y, counts = make_table(n)
    actual, expected = call_on_both(fastsdr.fit, X, y, counts)
    assert (actual.n, actual.dimension) == (n, expected.dimension)
    assert_allclose(actual.directions, expected.directions, atol=0.02)
    assert_allclose(actual.predict(X[:-2]), expected.predict(X[:-2]), atol=0.05)


def test_auto_drop_one_equals_expanded():
    actual, expected = call_on_both(fastsdr.drop_one, *make_table())
    assert_allclose(actual.statistic, expected.statistic, atol=1e-3)


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_repeated_continuous_rows_are_independent(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    y = 0.1 * X[:, 0] + rng.normal(size=60)
    actual, expanded = call_on_both(fastsdr.fit, X, y, np.full(60, 20), method)
    assert actual.dimension > 0
    assert expanded.dimension == 0
    assert not any("duplicate" in note for note in actual.notes)


@pytest.mark.parametrize("method", ["auto", "sir", "phd_y"])
def test_bootstrap_spread_equals_expanded(method):
    actual, expected = call_on_both(fastsdr.bootstrap, *make_table(3000), method, dimension=1, rng=0)
    assert actual.fit.n == 3000
    assert_allclose(actual.loadings.std(axis=0), expected.loadings.std(axis=0), rtol=0.25)


def test_bootstrap_resamples_clusters_as_units():
    X, y, counts = make_table()
    clusters, row_indices = np.arange(len(y)) % 20, np.repeat(np.arange(len(y)), counts)
    options = {"dimension": 1, "resamples": 10, "rng": 0}
    actual = fastsdr.bootstrap(X, y, "sir", frequency_weights=counts, clusters=clusters, **options)
    expected = fastsdr.bootstrap(X[row_indices], y[row_indices], "sir", clusters=clusters[row_indices], **options)
    assert_allclose(actual.loadings, expected.loadings, atol=1e-8)


def make_trial_table(trial_count):
    """Return 60 cells with `trial_count` trials each as X, y and counts, and the true probability of each row."""
    cells = np.tile(np.indices((5, 4, 3)).reshape(3, -1).T, (2, 1))
    probabilities = expit(cells @ [0.5, -0.4, 0.3] - 1)
    success_counts = np.random.default_rng(0).binomial(trial_count, probabilities[:60])
    return cells, np.repeat([1, 0], 60), np.r_[success_counts, trial_count - success_counts], probabilities


def test_auto_memory_is_bounded_for_large_counts():
    X, y, counts, probabilities = make_trial_table(10**8)
    fastsdr.fit(X, y, frequency_weights=counts // 10**5)  # Compilation allocates memory too.
    tracemalloc.start()
    try:
        fit = fastsdr.fit(X, y, frequency_weights=counts)
        peak_size = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (fit.n, fit.dimension) == (6 * 10**9, 1)
    assert peak_size < 200e6
    assert_allclose(fit.predict_proba(X)[:, 1], probabilities, atol=0.02)


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_bootstrap_spread_follows_total_count(method):
    spreads = []
    for trial_count in (100, 10**6):
        X, y, counts, _ = make_trial_table(trial_count)
        spreads.append(fastsdr.bootstrap(X, y, method, frequency_weights=counts, rng=0).loadings.std(axis=0))
    assert_allclose(spreads[1], spreads[0] / 100, rtol=0.3)


def test_moments_treat_repeated_rows_as_independent():
    rng = np.random.default_rng(0)
    X, y, counts = rng.normal(size=(60, 2)), rng.normal(size=60), np.full(60, 5)
    moments = fastsdr.Moments([0.0]).update(X, y, frequency_weights=counts).update(X, y, frequency_weights=counts)
    assert_same_fit(moments.fit("sir"), fastsdr.fit(X, y, "sir", slices=[0.0], frequency_weights=2 * counts))


@pytest.mark.parametrize("method", METHODS)
def test_named_methods_accept_large_counts(method):
    X, y, counts = make_table()
    fit = fastsdr.fit(X, y, method, frequency_weights=counts * 10**7)
    assert fit.n == 6 * 10**9
    assert fit.dimension > 0


def test_permutation_null_of_large_counts_agrees_with_general_null():
    rng = np.random.default_rng(3)
    rows = np.indices((3, 3, 4)).reshape(3, -1).T + 0.0
    arguments = {"X": rows[:, :2], "y": rows[:, 2], "method": "sir", "frequency_weights": rng.poisson(1e8, 36)}
    expected = fastsdr.dimension_test(**arguments, max_dimension=0)
    actual = fastsdr.dimension_test(**arguments, max_dimension=0, null="permutation", resamples=199, rng=0)
    assert actual.approximate
    assert_allclose(actual.statistic, expected.statistic)
    assert_allclose(actual.p_value, expected.p_value, atol=0.1)


@pytest.mark.parametrize("method", ["sir", "save", "phd_residual"])
def test_batches_equal_one_table(method):
    X, y, counts = make_table()
    counts[:40] = 1
    batches = [
        (X[:40], y[:40]),
        *((X[i : i + 80], y[i : i + 80], None, counts[i : i + 80]) for i in range(40, len(y), 80)),
    ]
    assert_same_fit(fastsdr.fit_batches(lambda: batches, method), fastsdr.fit(X, y, method, frequency_weights=counts))


def test_auto_batches_count_observations():
    X, y, counts, probabilities = make_trial_table(500)
    fit = fastsdr.fit_batches(lambda: [(X[i::3], y[i::3], None, counts[i::3]) for i in range(3)])
    assert fit.n == 30_000
    assert_allclose(fit.predict_proba(X)[:, 1], probabilities, atol=0.03)


@pytest.mark.parametrize("slices", [None, [-0.5, 1.5]], ids=str)
def test_moments_equal_one_table(slices):
    X, y, counts = make_table()
    moments = fastsdr.Moments(slices)
    for rows in np.array_split(np.arange(len(y)), 7):
        moments.update(X[rows], y[rows], frequency_weights=counts[rows])
    assert moments.n == counts.sum()
    assert_same_fit(moments.fit("sir"), fastsdr.fit(X, y, "sir", slices=slices, frequency_weights=counts))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_dask_equals_one_table(is_weighted):
    da = pytest.importorskip("dask.array")
    from fastsdr import dask

    X, y, counts = make_table()
    arguments = {"X": X, "y": y, "frequency_weights": counts} | (
        {"weights": make_weights(X, True)} if is_weighted else {}
    )
    actual = dask.fit(method="sir", **{name: da.from_array(values, 100) for name, values in arguments.items()})
    assert_same_fit(actual, fastsdr.fit(method="sir", **arguments))


def test_sklearn_fit_and_partial_fit():
    pytest.importorskip("sklearn")
    from fastsdr.sklearn import SIR

    X, y, counts = make_table()
    estimator = SIR(slices=[-0.5, 1.5]).fit(X[:100], y[:100], frequency_weights=counts[:100])
    estimator.partial_fit(X[100:], y[100:], frequency_weights=counts[100:])
    expected = fastsdr.fit(X, y, "sir", slices=[-0.5, 1.5], frequency_weights=counts)
    assert_allclose(estimator.transform(X), expected.transform(X), atol=1e-7)


@pytest.mark.parametrize("name", ["AutoSDR", "SDRRegressor", "SDRClassifier", "SAVE", "PHD"])
def test_sklearn_estimators_count_observations(name):
    pytest.importorskip("sklearn")
    from fastsdr import sklearn

    X, y, counts = make_table()
    estimator = getattr(sklearn, name)().fit(X, y > 0 if "Classifier" in name else y, frequency_weights=counts)
    assert estimator.fit_.n == counts.sum()


def make_titanic_table():
    """Return R's `Titanic` table as X, y and counts."""
    levels = [["No", "Yes"], ["Child", "Adult"], ["Male", "Female"], ["1st", "2nd", "3rd", "Crew"]]
    frame = pd.DataFrame(itertools.product(*levels), columns=["Survived", "Age", "Sex", "Class"])
    deaths = [0, 0, 35, 0, 0, 0, 17, 0, 118, 154, 387, 670, 4, 13, 89, 3]
    survivals = [5, 11, 13, 0, 1, 13, 14, 0, 57, 14, 75, 192, 140, 80, 76, 20]
    return frame[["Class", "Sex", "Age"]], frame["Survived"].to_numpy(), np.array(deaths + survivals)


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_titanic_table(method):
    X, y, counts = make_titanic_table()
    actual, expected = call_on_both(fastsdr.fit, X, y, counts, method)
    assert (actual.n, actual.dimension) == (2201, expected.dimension)
    assert actual.dimension > 0
    assert_allclose(actual.transform(X), expected.transform(X), atol=1e-6)
    assert "frequency_weights" not in str(actual)
    assert "frequency_weights" in str(fastsdr.fit(X, y, method, weights=counts))
    assert "frequency_weights" not in str(fastsdr.fit(X, y, method, weights=counts * np.pi))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (1.5, "frequency_weights must be non-negative integers, but row 3 has 1.5"),
        (-1, "frequency_weights must be non-negative integers, but row 3 has -1"),
        (np.nan, "frequency_weights .*row 3"),
        (np.inf, "frequency_weights .*row 3"),
        (1e300, r"frequency_weights must sum to at most 2\*\*53"),
    ],
)
def test_invalid_count_raises(value, message):
    X, y, counts = make_table()
    counts = np.where(np.arange(len(y)) == 3, value, counts)
    with pytest.raises(ValueError, match=message):
        fastsdr.fit(X, y, "sir", frequency_weights=counts)
    with pytest.raises(ValueError, match=message):
        fastsdr.Moments().update(X, y, frequency_weights=counts)


def test_zero_or_misaligned_counts_raise():
    X, y, counts = make_table()
    with pytest.raises(ValueError, match="frequency_weights are all zero"):
        fastsdr.fit(X, y, frequency_weights=0 * counts)
    with pytest.raises(ValueError, match="frequency_weights"):
        fastsdr.fit(X, y, frequency_weights=counts[1:])


def test_missing_count_drops_its_row():
    X, y, counts = make_table()
    actual = fastsdr.fit(X, y, "sir", frequency_weights=np.r_[np.nan, counts[1:]], missing="drop")
    assert_same_fit(actual, fastsdr.fit(X[1:], y[1:], "sir", frequency_weights=counts[1:]))
