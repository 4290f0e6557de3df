"""Test partial SIR and partial SAVE, which condition on the factor `given`."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastsdr
from asv_bench.studies import size

from . import reference_implementations
from .helpers import assert_close, assert_same_fit, assert_same_up_to_sign, make_problem

METHODS = ["sir", "save"]
# The error of an eigenvector is the rounding error divided by the gap to the nearest eigenvalue.
DIRECTION_TOLERANCE = 1e-7
P_VALUE_TOLERANCE = 1e-5  # A small tail probability amplifies the relative rounding error of its statistic.


def make_grouped_problem(n=900, seed=0, level_count=3):
    """Return X, y and a factor whose levels differ in the mean and scale of X, and in the mean of y."""
    (X, y), levels = make_problem(n, seed=seed), np.random.default_rng(seed).integers(level_count, size=n)
    return X * (1 + np.outer(levels, [0, 0, 0.2, 0.1])) + levels[:, None], y + 3 * levels, levels


@given(st.integers(0, 2**32), st.sampled_from(METHODS), st.integers(1, 4), st.integers(3, 6))
def test_partial_fit_matches_reference(seed, method, level_count, slice_count):
    X, y, levels = make_grouped_problem(seed=seed, level_count=level_count)
    slice_indices = np.zeros(len(y))
    for level in range(level_count):
        mask = levels == level
        if method == "sir":  # The reference is the pooled estimator, which applies if the covariances are equal.
            X[mask] = X[mask] @ np.linalg.inv(np.linalg.cholesky(np.cov(X[mask].T))).T @ np.triu(np.ones((4, 4)))
        cuts = reference_implementations.compute_quantile_cuts(y[mask], slice_count)
        slice_indices[mask] = np.searchsorted(cuts, y[mask])
    eigenvalues, directions, statistics = reference_implementations.fit_partial(X, slice_indices, levels, method)
    fit = fastsdr.fit(X, y, method, given=levels, slices=slice_count, dimension=2)
    assert_close(fit.eigenvalues, eigenvalues)
    assert_same_up_to_sign(fit.directions, directions[:, :2], DIRECTION_TOLERANCE)
    assert_close(fit.mean, X.mean(axis=0))
    test = fastsdr.dimension_test(X, y, method, given=levels, slices=slice_count, null="normal", max_dimension=1)
    assert_close(test.statistic, statistics[:2])
    df = level_count * (slice_count - 1)
    assert test.df.tolist() == ([4 * df, 3 * (df - 1)] if method == "sir" else [10 * df, 6 * df])


def draw_unequal_covariances(rng, n=600, slope=1.0):
    """Return X, y and two levels, in which the first two columns have the correlations -0.7 and 0.7."""
    X, levels = rng.normal(size=(n, 4)), np.arange(n) % 2
    X[:, 1] = (1.4 * levels - 0.7) * X[:, 0] + 0.7 * X[:, 1]
    return X, slope * X[:, 0] + 0.5 * rng.normal(size=n), levels


def test_partial_sir_with_unequal_covariances_matches_reference():
    X, y, levels = draw_unequal_covariances(np.random.default_rng(0))
    cuts, covariances = [-0.5, 0.5], [np.cov(X[levels == level].T, bias=True) for level in (0, 1)]
    pooled, slice_indices, matrix = np.mean(covariances, axis=0), np.searchsorted(cuts, y), np.zeros((4, 4))
    for level, covariance in enumerate(covariances):
        for index in range(3):
            mask = (levels == level) & (slice_indices == index)
            direction = np.linalg.solve(covariance, X[mask].mean(axis=0) - X[levels == level].mean(axis=0))
            matrix += mask.mean() * np.outer(direction, direction) * 4 / np.trace(np.linalg.solve(covariance, pooled))
    eigenvalues, directions = scipy.linalg.eigh(pooled @ matrix @ pooled, pooled)
    for dimension in (1, None):
        fit = fastsdr.fit(X, y, "sir", given=levels, slices=cuts, dimension=dimension)
        assert_close(fit.eigenvalues, eigenvalues[::-1])
        assert_same_up_to_sign(fit.directions, directions[:, -1:], DIRECTION_TOLERANCE)


@pytest.mark.parametrize(("null", "is_weighted"), [("general", False), ("general", True), ("normal", False)])
@pytest.mark.parametrize("dimension", [0, 1])
def test_partial_sir_holds_its_level_with_unequal_covariances(null, is_weighted, dimension):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(60):
        X, y, levels = draw_unequal_covariances(rng, slope=dimension)
        weights = rng.uniform(0.2, 2, 600) if is_weighted else None
        p_values.append(fastsdr.dimension_test(X, y, "sir", given=levels, weights=weights, null=null).p_value)
    rejection_counts = (np.array(p_values) < 0.05).sum(axis=0)
    assert rejection_counts[dimension] <= 7  # The nominal count is 3.
    assert (rejection_counts[:dimension] == 60).all()


def test_partial_sir_pools_levels_that_are_too_small_for_their_own_covariance():
    X, y, levels = draw_unequal_covariances(np.random.default_rng(0), n=58)
    eigenvalues, _, _ = reference_implementations.fit_partial(X, y > 0, levels, "sir")
    assert_close(fastsdr.fit(X, y, "sir", given=levels, slices=[0], dimension=1).eigenvalues, eigenvalues)


@pytest.mark.parametrize("method", METHODS)
def test_partial_fit_is_invariant_to_units_labels_row_order_and_duplicates(method):
    X, y, levels = make_grouped_problem()
    expected, order = fastsdr.fit(X, y, method, given=levels), np.random.default_rng(0).permutation(900)
    assert (expected.dimension, str(expected)[:7]) == (1 if method == "sir" else 2, "Partial")
    rescaled_X = X * [1e-9, 1, 5, 1e9] + [0, 1e4, 0, 0]
    fit = fastsdr.fit(
        rescaled_X[order], y[order], method, given=pd.Categorical(np.array(["z", "a", "m"])[levels[order]])
    )
    assert_close(fit.transform(rescaled_X), expected.transform(X), DIRECTION_TOLERANCE)
    assert_allclose(fit.test.p_value, expected.test.p_value, rtol=P_VALUE_TOLERANCE)
    counts, options = np.arange(900) % 3, {"dimension": 2, "slices": 4}
    weighted = fastsdr.fit(X, y, method, given=levels, weights=counts, **options)
    repeated = fastsdr.fit(X.repeat(counts, 0), y.repeat(counts), method, given=levels.repeat(counts), **options)
    assert_close(weighted.directions, repeated.directions)
    duplicated = fastsdr.fit(np.r_[X, X], np.r_[y, y], method, given=np.r_[levels, levels])
    assert_allclose(duplicated.test.p_value, expected.test.p_value, rtol=P_VALUE_TOLERANCE)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", size.GIVEN_LEVEL_CASES[:2], ids=lambda case: case.name)
def test_partial_test_has_nominal_type_one_error(method, case):
    # The nominal rate is 5%, with a standard error of 0.9% in 600 runs. A lower rate is conservative.
    assert 2 <= size.measure_rejection_rate(size.run_default_test, method, case, 600) <= 7


@pytest.mark.parametrize("method", METHODS)
def test_predictor_that_depends_on_y_only_through_factor_is_dropped(method):
    rng = np.random.default_rng(0)
    X, levels = rng.normal(size=(3000, 3)), rng.integers(2, size=3000)
    X[:, 2] += 3 * levels
    y = X[:, 0] + 4 * levels + 0.3 * rng.normal(size=3000)
    assert fastsdr.backward_select(X, y, method).kept == (0, 2)
    assert fastsdr.backward_select(X, y, method, given=levels).kept == (0,)
    for null in ("general", "normal"):
        test = fastsdr.coordinate_test(X, y, method, drop=[1, 2], given=levels, null=null)
        level_tests = [
            fastsdr.coordinate_test(X[mask], y[mask], method, drop=[1, 2]) for mask in (levels == 0, levels == 1)
        ]
        assert test.statistic == pytest.approx(level_tests[0].statistic + level_tests[1].statistic)
        assert test.p_value > 0.01


@pytest.mark.parametrize("case", size.GIVEN_LEVEL_CASES[3:], ids=lambda case: case.name)
def test_partial_sir_controls_type_one_error_with_many_small_levels(case):
    # The nominal 5% plus about three standard errors of 400 / case.cost = 100 runs.
    assert size.measure_rejection_rate(size.run_default_test, "sir", case, 400) <= 11


def test_slices_can_be_empty_within_a_level():
    X, y, levels = make_grouped_problem()
    y += 30 * levels
    cuts = [1, 34, 67]
    expected = fastsdr.drop_one(X, y > np.take(cuts, levels), "sir", given=levels)
    assert_close(fastsdr.drop_one(X, y, "sir", given=levels, slices=cuts).statistic, expected.statistic)


def test_sir_accepts_tiny_levels_and_levels_with_constant_y():
    X, y, levels = make_grouped_problem()
    y, levels[:3] = y > 2, [7, 7, 8]
    y[levels == 2] = True
    assert fastsdr.fit(X, y, "sir", given=levels).dimension == 1
    assert fastsdr.drop_one(X, y, "sir", given=levels).p_value[0] < 1e-6


def test_column_that_is_constant_within_levels_gets_zero_coefficients():
    X, y, levels = make_grouped_problem()
    for method in METHODS:
        fit, expected = (fastsdr.fit(predictors, y, method, given=levels) for predictors in (np.c_[X, 0.1 * levels], X))
        assert_close(fit.directions, np.r_[expected.directions, np.zeros((1, fit.dimension))], DIRECTION_TOLERANCE)


def test_partial_fit_round_trips_through_checkpoint(tmp_path):
    X, y, levels = make_grouped_problem()
    fit = fastsdr.fit(X, y, "save", given=levels)
    fit.save(tmp_path / "fit.npz")
    assert_same_fit(fastsdr.load(tmp_path / "fit.npz"), fit)
    assert str(fastsdr.load(tmp_path / "fit.npz")) == str(fit)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y, levels: fastsdr.fit(X, y, given=levels), "given applies to 'sir', 'save' only"),
        (lambda X, y, levels: fastsdr.dimension_test(X, y, "doc", given=levels), "given applies to 'sir', 'save' only"),
        (lambda X, y, levels: fastsdr.fit(X, y, "sir", given=levels[1:]), "one value for each of the 900 rows"),
        (lambda X, y, levels: fastsdr.fit(X, y, "sir", given=np.where(y > 3, np.nan, levels)), "given has a missing"),
        (
            lambda X, y, levels: fastsdr.fit(X, y, "sir", given=levels, shrinkage=0.1),
            "cannot be combined with shrinkage",
        ),
        (
            lambda X, y, levels: fastsdr.dimension_test(X, y, "sir", given=levels, null="permutation"),
            "'general', 'normal'",
        ),
        (
            lambda X, y, levels: fastsdr.fit(X, levels, "sir", given=levels),
            r"within each level of given \(3 for 900 rows\), y is constant",
        ),
        (
            lambda X, y, levels: fastsdr.fit(np.c_[X, levels * y], y, "save", given=levels),
            "in level '0' of given, X has rank 4",
        ),
        (
            lambda X, y, levels: fastsdr.drop_one(X, y, "sir", given=np.arange(900) // 2),
            "no level of given has more rows",
        ),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(*make_grouped_problem())
