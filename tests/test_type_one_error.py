"""Test the type I error rate and the power of the default tests on data where asymptotic null distributions fail."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastsdr
from asv_bench.studies import size
from fastsdr._streaming import duplicate_sketch

from .helpers import METHODS_WITH_TEST, NAMED_METHODS, SLICED_METHODS, assert_same_fit, make_problem

RUN_COUNT = 150
# The nominal 5% plus three standard errors of RUN_COUNT runs. Tests add `case.cost`, because it reduces the run count.
MAX_REJECTION_PERCENT = 10
P_VALUE_TOLERANCE = 1e-6  # A small tail probability amplifies the relative rounding error of its statistic.


def estimate_rejection_percent(rejects, method, case):
    """Return the percentage of runs on `case` that reject. Halving the cost doubles the number of runs."""
    return size.measure_rejection_rate(rejects, method, case._replace(cost=max(case.cost // 2, 1)), RUN_COUNT)


@pytest.mark.parametrize("method", METHODS_WITH_TEST)
@pytest.mark.parametrize(
    "case", size.HIGH_LEVERAGE_CASES + size.SMALL_SAMPLE_CASES + size.CLASS_WEIGHT_CASES, ids=lambda case: case.name
)
def test_dimension_test_controls_type_one_error(method, case):
    assert estimate_rejection_percent(size.run_default_test, method, case) <= MAX_REJECTION_PERCENT + case.cost


@pytest.mark.parametrize("method", ["sir", "save"])
@pytest.mark.parametrize(
    "case", size.HIGH_LEVERAGE_CASES + size.CLASS_WEIGHT_CASES + size.GIVEN_LEVEL_CASES, ids=lambda case: case.name
)
def test_drop_one_controls_type_one_error(method, case):
    assert estimate_rejection_percent(size.run_drop_one_test, method, case) <= MAX_REJECTION_PERCENT + case.cost


def test_permutation_test_controls_type_one_error_with_highly_variable_weights():
    # The nominal 5% plus three standard errors of 1500 runs.
    assert (
        size.measure_rejection_rate(size.TABLES["permutation test"][0], "sir", size.LOGNORMAL_WEIGHT_CASE, 1500) < 6.7
    )


@pytest.mark.parametrize("method", METHODS_WITH_TEST)
def test_rare_class_with_different_distribution_is_detected(method):
    rng = np.random.default_rng(0)
    X, y = rng.exponential(size=(2000, 5)), np.arange(2000) < 60
    X[y, 0] = 3 + 4 * rng.normal(size=60)
    assert fastsdr.fit(X, y, method).dimension >= 1


def test_indicator_is_significant_for_thirty_rows_but_not_for_one():
    X, y = make_problem(1000)
    descending_ranks = np.argsort(np.argsort(-y))
    p_values = fastsdr.drop_one(np.c_[X, descending_ranks == 500, descending_ranks < 30], y, "sir").p_value
    assert p_values[-2] > 0.2
    assert p_values[-1] < 1e-4


@pytest.mark.parametrize("method", NAMED_METHODS)
@pytest.mark.parametrize("is_rounded", [False, True])
def test_duplicate_rows_do_not_change_p_values(method, is_rounded):
    X, y = make_problem(300)
    y, row_indices = np.round(y).clip(0, 2) if is_rounded else y, np.random.default_rng(0).permutation(900) % 300
    expected = fastsdr.fit(X, y, method)
    batched_fit = fastsdr.fit_batches(lambda: [(X, y)] * 3, method)
    for fit in (fastsdr.fit(X[row_indices], y[row_indices], method), batched_fit):
        assert (fit.n, fit.dimension) == (900, expected.dimension)
        assert_allclose(fit.test.p_value, expected.test.p_value, rtol=P_VALUE_TOLERANCE)


@pytest.mark.parametrize("method", ["sir", "save"])
def test_statistics_count_duplicate_rows_but_p_values_do_not(method):
    X, y = make_problem(300)
    tripled = X.repeat(3, 0), y.repeat(3)
    for run_test in (fastsdr.drop_one, fastsdr.dimension_test):
        general, normal, distinct = (
            run_test(*tripled, method),
            run_test(*tripled, method, null="normal"),
            run_test(X, y, method),
        )
        assert_allclose(general.statistic, normal.statistic)
        assert_allclose(general.p_value, distinct.p_value, rtol=P_VALUE_TOLERANCE)


def test_equal_rows_of_discrete_data_are_not_duplicates():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(5000, 5))
    y = rng.random(5000) < 0.45 + 0.1 * X[:, 0]
    assert fastsdr.fit(X, y, "sir").dimension == fastsdr.fit_batches(lambda: [(X, y)], "sir").dimension == 1


@pytest.mark.parametrize("method", ["auto", "sir", "save", "ols_phd"])
@pytest.mark.parametrize("point_mass_in", ["y", "X"])
def test_rows_at_point_mass_are_not_duplicates(method, point_mass_in):
    rng = np.random.default_rng(0)
    if point_mass_in == "y":
        X = rng.integers(2, size=(5000, 4))
        y = rng.lognormal(size=5000) * (rng.random(5000) < 0.1 + 0.3 * X[:, 0])
    else:
        X = rng.normal(size=(5000, 4)) * (rng.random((5000, 1)) < 0.3)
        y = X[:, 0] + rng.normal(size=5000) > 1.5
    for fit in (fastsdr.fit(X, y, method), fastsdr.fit_batches(lambda: zip(np.split(X, 5), np.split(y, 5)), method)):
        assert fit.dimension >= 1
        assert "duplicated" not in str(fit)


@pytest.mark.parametrize("has_dominant_row", [False, True])
def test_duplicates_are_detected_in_stream_larger_than_sample(has_dominant_row, monkeypatch):
    monkeypatch.setattr(duplicate_sketch, "MAX_SAMPLE_SIZE", 1)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40_000, 6)), rng.normal(size=40_000)
    batches = [(X, y), (X[[0] * 2000], y[[0] * 2000])] if has_dominant_row else [(X, y), (X[::-1], y[::-1]), (X, y)]
    assert fastsdr.fit_batches(lambda: batches, "sir").dimension == 0
    assert fastsdr.fit_batches(lambda: [(X, y + 0.1 * X[:, 0]) for X, y in batches], "sir").dimension == 1


def test_class_with_one_distinct_row_is_rejected():
    X, _ = make_problem(200)
    row_indices = np.r_[np.arange(200), [0] * 50]
    with pytest.raises(ValueError, match=r"rows are duplicates.*has 1 row"):
        fastsdr.fit(X[row_indices], row_indices == 0, "save")


def make_class_code_problem(class_count, n=4000):
    """Return X and integer class codes, where the class means differ in the first three columns."""
    rng = np.random.default_rng(0)
    X, codes = rng.normal(size=(n, 8)), rng.permutation(n) % class_count
    X[:, :3] += rng.normal(size=(class_count, 3))[codes]
    return X, codes


@pytest.mark.parametrize("method", [name for name in SLICED_METHODS if name != "cume"])
def test_many_class_codes_get_one_slice_each(method):
    X, codes = make_class_code_problem(60)
    expected = fastsdr.fit(X, codes.astype(str), method, dimension=3)
    fits = [
        fastsdr.fit(X, codes, method, dimension=3),
        fastsdr.fit_many(X, codes[None] + 0.0, method, dimension=3)[0],
        fastsdr.fit_batches(lambda: zip(np.split(X, 4), np.split(codes, 4)), method, dimension=3),
        fastsdr.Moments().update(X, codes).fit(method, dimension=3),
    ]
    if method in ("sir", "save"):
        fits.append(fastsdr.fit(X, codes, method, dimension=3, given=np.zeros(len(X))))
    # The slices are equal, so only rounding error remains.
    assert all(fastsdr.subspace_distance(fit, expected) < 1e-8 for fit in fits)


def test_class_codes_are_detected_despite_singleton_classes():
    X, codes = make_class_code_problem(300)
    codes[:40] = 1000 + np.arange(40)
    fit = fastsdr.fit(X, codes, "sir")
    # The bound allows for the sampling error of 4000 rows.
    assert fastsdr.subspace_distance(fit, np.eye(8)[:, :3]) < 0.1


@pytest.mark.parametrize("slope", [0, 0.5])
def test_counts_use_quantile_slices(slope):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 6))
    counts = rng.poisson(60 * np.exp(slope * X[:, 0]))
    fit = fastsdr.fit(X, counts, "sir", dimension=1)
    assert_same_fit(fit, fastsdr.fit(X, counts, "sir", dimension=1, slices=10))
    assert not fastsdr.fit_many(X, counts[None], "sir", dimension=1)._fallback_results


def test_wide_data_with_duplicate_rows_requires_shrinkage():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 300))[np.arange(60) % 50]
    with pytest.raises(ValueError, match="fits any y exactly"):
        fastsdr.fit(X, rng.normal(size=60), "sir", dimension=1)
