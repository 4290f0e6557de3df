"""Test that `fit_many` matches separate calls of `fit`, and that it reports or masks invalid problems."""

import pickle

import numpy as np
import pandas as pd
import pytest

import fastsdr

from .helpers import (
    ALL_METHODS,
    METHODS_WITH_TEST,
    NAMED_METHODS,
    SLICED_METHODS,
    assert_close,
    assert_same_fit,
    make_problem,
    make_slice_options,
)

TOLERANCE = 1e-8  # The compiled loop and a single fit sum in different orders.
P_VALUE_TOLERANCE = 1e-6  # A tail probability amplifies the rounding error of its statistic.


def make_problem_stack(problem_count=6, n=200, p=4):
    """Return X of shape (problem_count, n, p) and y of shape (problem_count, n), with a different seed per problem."""
    X, y = zip(*(make_problem(n, p, seed) for seed in range(problem_count)))
    return np.array(X), np.array(y)


def assert_same_fits(fits, expected_fits, allow_fallback=False):
    """Assert that `fits` matches `expected_fits`, and that the compiled loop solved all unless `allow_fallback`."""
    assert len(fits) == len(expected_fits)
    assert fits.ok.all()
    assert allow_fallback or not fits._fallback_results
    for i, (fit, expected) in enumerate(zip(fits, expected_fits)):
        assert_same_fit(fit, expected, TOLERANCE)
        assert_close(fits.directions[i, :, : expected.dimension], expected.directions, TOLERANCE)
        assert fits.dimension[i] == expected.dimension


@pytest.mark.parametrize("method", NAMED_METHODS)
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("slices", [None, 7, [0, 1, 2]], ids=["default_slices", "slice_count", "cut_points"])
def test_stacked_shared_and_grouped_inputs_match_single_fits(method, weighted, slices):
    X, y = make_problem_stack()
    weights = np.random.default_rng(0).integers(0, 9, y.shape) if weighted else None
    options = {"method": method, "dimension": 2, **make_slice_options(method, slices)}

    def select_weights(index):
        return weights[index] if weighted else None

    expected_fits = [fastsdr.fit(X[i], y[i], weights=select_weights(i), **options) for i in range(6)]
    assert_same_fits(fastsdr.fit_many(X, y, weights=weights, **options), expected_fits)

    expected_fits = [fastsdr.fit(X[0], y[i], weights=select_weights(i), **options) for i in range(6)]
    assert_same_fits(fastsdr.fit_many(X[0], y, weights=weights, **options), expected_fits)

    groups = np.random.default_rng(0).choice(["c", "a", "b"], y.shape, p=[0.6, 0.3, 0.1])
    group_masks = [groups == label for label in "abc"]
    expected_fits = [fastsdr.fit(X[mask], y[mask], weights=select_weights(mask), **options) for mask in group_masks]
    frame, row_weights = pd.DataFrame(X.reshape(-1, 4)), weights.ravel() if weighted else None
    fits = fastsdr.fit_many(frame, y.ravel(), groups=groups.ravel(), weights=row_weights, **options)
    assert_same_fits(fits, expected_fits)
    assert (fits.groups.tolist(), fits[-1].feature_names) == (list("abc"), tuple("0123"))


@pytest.mark.parametrize("method", SLICED_METHODS)
@pytest.mark.parametrize(
    "make_response",
    [
        pytest.param(np.round, id="rounded"),
        pytest.param(lambda y: np.maximum(y, 1), id="censored"),
        pytest.param(lambda y: y > 1, id="binary"),
        pytest.param(lambda y: np.digitize(y, [0, 2]).astype(str), id="strings"),
        pytest.param(lambda y: 2**60 + (99 * y).astype(int), id="large_integers"),
    ],
)
def test_ties_classes_and_rank_deficiency_match_single_fits(method, make_response):
    X, y = make_problem_stack()
    X, y = X.astype("f4"), make_response(y)
    X[2, :, 3] = X[2, :, 0]
    expected_fits = [fastsdr.fit(*problem, method, dimension=1) for problem in zip(X, y)]
    assert_same_fits(fastsdr.fit_many(X, y, method, dimension=1), expected_fits)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_selected_dimensions_match_single_fits(method):
    X, y = make_problem_stack(3, 500)
    y[1] = np.random.default_rng(0).normal(size=500)
    fits = fastsdr.fit_many(X, y, method)
    assert_same_fits(fits, [fastsdr.fit(*problem, method) for problem in zip(X, y)], allow_fallback=True)
    assert not fits.directions[1].any()


@pytest.mark.parametrize("method", ["sir", "phd_residual"])
def test_result_is_independent_of_thread_count_and_picklable(method):
    X, y = make_problem_stack(300, 60, 3)
    serial, parallel = (fastsdr.fit_many(X, y, method, dimension=1, threads=threads) for threads in (1, 4))
    assert np.array_equal(serial.directions, parallel.directions)
    assert_same_fit(pickle.loads(pickle.dumps(parallel))[299], fastsdr.fit(X[299], y[299], method, dimension=1))


@pytest.mark.parametrize("method", ["save", "ols_phd"])
def test_invalid_problems_raise_with_index_or_are_masked(method):
    X, y = make_problem_stack(7)
    weights = np.ones((7, 200))
    X[1, 9, 2], y[2], X[3], y[4, 5], weights[5, 0] = np.nan, 1, 2, np.inf, -1
    with pytest.raises(ValueError, match=r"problem 1: X has a missing.* row 9, column 2"):
        fastsdr.fit_many(X, y, method, dimension=2, weights=weights)
    fits = fastsdr.fit_many(X, y, method, dimension=2, weights=weights, on_error="mask")
    assert fits.ok.tolist() == [True, False, False, False, False, False, True]
    assert np.isnan(fits.directions[~fits.ok]).all()
    assert_same_fit(fits[6], fastsdr.fit(X[6], y[6], method, dimension=2))
    for i in range(1, 6):
        with pytest.raises(ValueError) as single_fit_error:
            fastsdr.fit(X[i], y[i], method, dimension=2, weights=weights[i])
        with pytest.raises(ValueError) as indexing_error:
            fits[i]
        assert fits.errors[i] == str(single_fit_error.value) == str(indexing_error.value)


def test_invalid_shapes_small_groups_and_excess_dimension_raise():
    X, y = make_problem_stack()
    with pytest.raises(ValueError, match=r"\(6, 200, 4\) and y \(200, 6\)"):
        fastsdr.fit_many(X, y.T, "sir", dimension=1)
    with pytest.raises(ValueError, match=r"problem 1 \(group 7; row indices are relative to the group\).*shrinkage"):
        fastsdr.fit_many(X[0], y[0], "sir", dimension=1, groups=np.repeat([3, 7], [196, 4]))
    with pytest.raises(ValueError, match=r"problem 0.*slices - 1"):
        fastsdr.fit_many(X, y, "sir", dimension=2, slices=2)


@pytest.mark.parametrize("method", [method for method in METHODS_WITH_TEST if method != "directional"])
@pytest.mark.parametrize("dimension", [1, None])
def test_normal_theory_tests_match_dimension_test(method, dimension):
    X, y = make_problem_stack(4)
    X[1, :, 2], y[3] = 1, 0  # Problem 1 is rank-deficient, and problem 3 is invalid.
    options = make_slice_options(method, 3)
    result = fastsdr.fit_many(X, y, method, dimension=dimension, test="normal", on_error="mask", **options).test
    assert np.isnan(result.p_value[3]).all()
    for i in range(3):
        expected = fastsdr.dimension_test(X[i], y[i], method, null="normal", **options)
        test_count = len(expected.df)
        padding_count = 4 - test_count
        assert_close(result.statistic[i, :test_count], expected.statistic)
        assert result.df[i].tolist() == [*expected.df, *[0] * padding_count]
        expected_p_values = [*expected.p_value, *[1] * padding_count]
        assert result.p_value[i] == pytest.approx(expected_p_values, rel=P_VALUE_TOLERANCE, abs=0)


def test_groups_support_categorical_frames_masked_arrays_and_large_labels():
    X, y = make_problem(2000)
    groups = np.arange(2000) % 2
    labels = pd.DataFrame({"y": pd.Categorical(np.arange(2000) // 2 % 70)})
    assert len(fastsdr.fit_many(X, labels, "sir", dimension=1, groups=groups)[0].classes) == 70
    masked_y = np.ma.array(y > 1, mask=np.arange(2000) == 5)
    fits = fastsdr.fit_many(X, masked_y, "sir", dimension=1, groups=np.ma.array(groups + 2**60), on_error="mask")
    assert (fits.groups.tolist(), fits.ok.tolist()) == ([2**60, 2**60 + 1], [True, False])


@pytest.mark.parametrize("method", METHODS_WITH_TEST)
@pytest.mark.parametrize("scenario", ["continuous", "imbalanced_classes", "noise", "duplicate_rows"])
def test_compiled_dimension_selection_matches_python_implementation(method, scenario):
    X, y = make_problem_stack(n=300)
    y = {"imbalanced_classes": 1.0 * (y > 2), "noise": y[::-1]}.get(scenario, y)
    if scenario == "duplicate_rows":
        X, y = X[:, :100].repeat(3, axis=1), y[:, :100].repeat(3, axis=1)
    fits = fastsdr.fit_many(X, y, method)
    assert len(fits._fallback_results) == (6 if scenario == "duplicate_rows" else 0)
    assert fits.directions.shape == (6, 4, fits.dimension.max())
    for fit, problem in zip(fits, zip(X, y)):
        expected = fastsdr.fit_batches(lambda batch=problem: [batch], method)  # does not use the compiled solver
        assert_same_fit(fit, expected, TOLERANCE)
        assert_close(fit.test.statistic, expected.test.statistic, TOLERANCE)
        assert_close(np.log(fit.test.p_value), np.log(expected.test.p_value), P_VALUE_TOLERANCE)


@pytest.mark.parametrize("is_sorted", [False, True], ids=["interleaved", "sorted"])
def test_missing_group_label_raises_or_drops_row(is_sorted):
    X, y = make_problem()
    groups = (np.arange(600) // 200 if is_sorted else np.arange(600) % 3).astype(float)
    groups[0] = np.nan
    with pytest.raises(ValueError, match="groups has a missing or infinite value at row 0"):
        fastsdr.fit_many(X, y, "sir", groups=groups)
    fits = fastsdr.fit_many(X, y, "sir", groups=groups, missing="drop")
    for fit, expected in zip(fits, fastsdr.fit_many(X[1:], y[1:], "sir", groups=groups[1:]), strict=True):
        assert_same_fit(fit, expected)
