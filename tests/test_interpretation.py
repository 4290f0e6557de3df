"""Test loadings, correlations, printed summaries, `to_frame` and `drop_one`."""

import numpy as np
import pandas as pd
import pytest

import fastsdr
from asv_bench.studies import interpretation

from .helpers import ALL_METHODS, NAMED_METHODS, assert_close, make_problem

MAX_SUMMARY_LINE_COUNT = 34  # a table of 30 rows, with its title, header and footer


def assert_statistics_match_data(fit, X, weights=None):
    """Assert that the loadings, correlations and `inverse_transform` of `fit` match a direct computation from `X`."""
    tolerance = 1e-7  # rounding error with badly scaled or rank-deficient X
    reduced = fit.transform(X)
    covariance = np.cov(np.c_[X, reduced].T, aweights=weights, bias=True)
    p, sd = X.shape[1], np.sqrt(covariance.diagonal())
    assert_close(fit.loadings, fit.directions * sd[:p, None], tolerance)
    assert_close(fit.correlations, (covariance / sd / sd[:, None])[:p, p:], tolerance)
    design = np.c_[reduced, np.ones(len(X))]
    sqrt_weights = np.ones((len(X), 1)) if weights is None else np.sqrt(weights)[:, None]
    coefficients = np.linalg.lstsq(design * sqrt_weights, X * sqrt_weights)[0]
    assert_close(fit.inverse_transform(reduced), design @ coefficients, tolerance)


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize(("n", "weighted"), [(600, False), (600, True), (40_000, False)])
def test_loadings_correlations_and_inverse_transform_match_data(method, n, weighted):
    X, y = make_problem(n)
    X = X * [1, 100, 0.01, 5] + 7
    weights = np.arange(n) % 4 if weighted else None
    assert_statistics_match_data(fastsdr.fit(X, y, method, dimension=2, weights=weights), X, weights)


@pytest.mark.parametrize("method", ["auto", "sir", "ols_phd"])
def test_statistics_match_data_for_wide_data_fit_batches_and_fit_many(method):
    X, y = make_problem(60, 90)
    assert_statistics_match_data(fastsdr.fit(X, y, method, dimension=2, shrinkage="auto"), X)
    X, y = make_problem()
    assert_statistics_match_data(fastsdr.fit_batches(lambda: zip(np.split(X, 3), np.split(y, 3)), method), X)
    fits = fastsdr.fit_many(X, np.array([y, -y]), method, dimension=2)
    assert_statistics_match_data(fits[1], X)
    assert_close(fits.loadings[1], fits[1].loadings)
    assert_close(fits.correlations[1], fits[1].correlations)


@pytest.mark.parametrize("method", ["auto", "save"])
def test_constant_column_has_zero_loadings_and_dimension_0_has_none(method):
    X, y = make_problem()
    X[:, 3] = 0.1
    fit, null_fit = fastsdr.fit(X, y, method), fastsdr.fit(X, y[::-1], method)
    assert not fit.loadings[3].any()
    assert not fit.correlations[3].any()
    assert null_fit.loadings.shape == null_fit.correlations.shape == (4, 0)
    assert_close(null_fit.inverse_transform(null_fit.transform(X[:2])), np.tile(X.mean(axis=0), (2, 1)))
    with pytest.raises(ValueError, match="each of the 2 directions, but has 4"):
        fit.inverse_transform(X)


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_summary_lists_informative_columns_first_regardless_of_scale(method):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 60))).add_prefix("irrelevant")
    # A rare indicator and a nearly collinear pair have large coefficients, but no effect on y.
    frame["rare indicator"] = np.arange(3000) == 0
    frame["minutes"] = rng.normal(size=3000)
    frame["charge"] = 0.17 * frame.minutes + 1e-4 * rng.normal(size=3000)
    frame["area"], frame["year"] = 1e4 * rng.normal(size=3000), 30 * rng.normal(size=3000)
    fit = fastsdr.fit(frame, frame.area / 1e4 + frame.year / 50 + 0.5 * rng.normal(size=3000), method)
    lines = str(fit).splitlines()
    header_index = next(index for index, line in enumerate(lines) if line.startswith("column"))
    assert [line.split()[0] for line in lines[header_index + 1 : header_index + 3]] == ["area", "year"]
    assert len(lines) <= MAX_SUMMARY_LINE_COUNT
    table = fit.to_frame()
    assert (len(table), table.index[0]) == (65, "area")
    assert_close(
        table.loc[frame.columns].filter(regex="loading|correlation").to_numpy(), np.c_[fit.loadings, fit.correlations]
    )


def test_results_convert_to_frames_and_have_bounded_summaries():
    X, y = make_problem(1500, 50)
    column_tests, selection = fastsdr.drop_one(X, y, "sir"), fastsdr.backward_select(X, y, "sir")
    frame = column_tests.to_frame()
    assert frame["p-value"].is_monotonic_increasing
    assert_close(frame.sort_index().to_numpy(), np.c_[column_tests.statistic, column_tests.p_value])
    assert selection.to_frame().index.tolist() == list(selection.dropped)
    assert max(len(str(result).splitlines()) for result in (column_tests, selection)) <= MAX_SUMMARY_LINE_COUNT
    dimension_test = fastsdr.dimension_test(X, y, "sir", null="normal")
    assert dimension_test.to_frame().df.tolist() == dimension_test.df.tolist()
    assert fastsdr.coordinate_test(X, y, "sir", drop=[0, 1]).to_frame().index.tolist() == ["0, 1"]
    fits = fastsdr.fit_many(X[:, :3], np.array([y, 0 * y]), "sir", dimension=1, test="normal", on_error="mask")
    assert fits.to_frame().error.notna().tolist() == [False, True]
    assert_close(fits.test.to_frame().loc[0, "statistic"].to_numpy(), fits.test.statistic[0])


@pytest.mark.parametrize("method", NAMED_METHODS)
def test_predict_error_of_named_method_recommends_auto(method):
    X, y = make_problem()
    with pytest.raises(ValueError, match="use method='auto'"):
        fastsdr.fit(X, y, method, dimension=1).predict(X)


@pytest.mark.parametrize("effect", interpretation.EFFECTS)
def test_drop_one_has_high_power_and_nominal_type_one_error(effect):
    rng = np.random.default_rng(0)
    power, type_one_error = np.mean(
        [interpretation.simulate_drop_one(effect, "skewed", 1000, rng) for _ in range(12)], axis=0
    )
    assert power > 0.8  # at least 10 of 12 runs
    assert type_one_error <= 0.08  # the level 0.05, plus the sampling error of 12 runs


def test_drop_one_conditions_on_remaining_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1000, 4)), columns=list("abcd"))
    y = frame.a + frame.b**2 + 0.3 * rng.normal(size=1000)
    frame = frame.assign(a_proxy=frame.a + 1e-3 * rng.normal(size=1000), total=frame.c + frame.d, constant=1.0)
    result = fastsdr.drop_one(frame, y, "auto")
    assert result.aliased.tolist() == [False, False, True, True, False, True, True]
    assert result.to_frame().index[0] == "b"
    assert result.statistic[1] > 0.3  # Column b explains 65% of the variance of y.
    assert result.p_value[[0, 4]].min() > 0.05  # Each of a and a_proxy is redundant given the other.


def test_drop_one_rejects_only_informative_column_of_wide_data_and_none_of_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 300))
    p_values = fastsdr.drop_one(X, X[:, 7] + 0.3 * rng.normal(size=150)).p_value
    assert np.flatnonzero(p_values <= 0.05 / 300).tolist() == [7]  # with the Bonferroni correction
    assert np.mean(p_values <= 0.05) < 0.08  # the level, plus the sampling error of 300 tests
    assert fastsdr.drop_one(X[:, :5], rng.normal(size=150)).p_value.min() > 0.05 / 5


def test_drop_one_counts_duplicate_rows_and_clusters_once():
    X, y = make_problem(300)
    expected_p_values = fastsdr.drop_one(X, y).p_value
    # The optimizer amplifies rounding error.
    assert_close(fastsdr.drop_one(X.repeat(3, 0), y.repeat(3)).p_value, expected_p_values, 1e-6)
    # Ten near-duplicates per row decrease the p-value by many orders of magnitude, unless they are clustered.
    jittered_X = X.repeat(10, 0) + 1e-3 * np.random.default_rng(0).normal(size=(3000, 4))
    threshold = 1e-8 * expected_p_values[0]
    assert fastsdr.drop_one(jittered_X, y.repeat(10), clusters=np.arange(3000) // 10).p_value[0] > threshold
    assert fastsdr.drop_one(jittered_X, y.repeat(10)).p_value[0] > threshold  # Adjacent replicates are detected.
    assert fastsdr.drop_one(jittered_X, y.repeat(10), clusters=np.arange(3000)).p_value[0] < threshold
