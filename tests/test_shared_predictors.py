"""`fit_many` with one X and many responses gives the results of separate fits."""

import numpy as np
import pytest

import fastsdr


def make_responses(n, p, count=11):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) @ rng.normal(size=(p, p)) * rng.uniform(0.01, 100, p) + 50
    indices = rng.normal(size=(count, p)) / X.std(axis=0) @ (X - 50).T / p**0.5
    return X, indices * rng.uniform(0, 1, (count, 1)) + rng.normal(size=(count, n))


def assert_equal_to_separate_fits(X, Y, method, **options):
    fits = fastsdr.fit_many(X, Y, method, **options)
    for fit, y in zip(fits, Y, strict=True):
        expected = fastsdr.fit(X, y, method, **options)
        assert (fit.n, fit.rank) == (expected.n, expected.rank)
        for name in ("slice_sizes", "cut_points", "classes"):
            np.testing.assert_array_equal(getattr(fit, name), getattr(expected, name))
        for name in ("loadings", "correlations", "importance", "eigenvalues", "mean", "sd"):
            np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-6, atol=1e-7, err_msg=name)
    return fits


@pytest.mark.parametrize("method", ["sir", "cume"])
@pytest.mark.parametrize(("n", "p", "dimension"), [(300, 30, 1), (300, 30, 3), (2000, 13, 2), (100, 3, 3), (90, 4, 0)])
def test_numeric_responses_match_separate_fits(method, n, p, dimension):
    fits = assert_equal_to_separate_fits(*make_responses(n, p), method, dimension=dimension)
    assert not fits._fallback_results


def test_constant_and_collinear_columns_match_separate_fits():
    X, Y = make_responses(300, 20)
    X[:, 3], X[:, 7] = 2.5, X[:, 0] - X[:, 1]
    assert not assert_equal_to_separate_fits(X, Y, "sir", dimension=2)._fallback_results


@pytest.mark.parametrize("slices", [None, "classes", 3, [-0.5, 0.5]])
def test_responses_with_different_slice_counts_match_separate_fits(slices):
    X, Y = make_responses(400, 15)
    Y = np.clip(Y.round(), -1, 1 + np.arange(len(Y))[:, None] % 2)
    assert_equal_to_separate_fits(X, Y, "sir", dimension=1, slices=slices)


def test_class_codes_get_one_slice_each():
    rng = np.random.default_rng(0)
    codes = rng.integers(60, size=1500)
    X = rng.normal(size=(1500, 12)) + 3 * rng.normal(size=(60, 12))[codes]
    fits = assert_equal_to_separate_fits(X, np.stack([codes, (3 * X[:, 0]).round()]), "sir", dimension=2)
    assert len(fits[0].slice_sizes) == 60
    assert list(fits._fallback_results) == [0]


def test_invalid_responses_are_masked_without_affecting_the_others():
    X, Y = make_responses(200, 12)
    expected = fastsdr.fit_many(X, Y, "sir", dimension=2)
    Y[1, 5], Y[4], Y[9] = np.nan, 1.0, Y[9] > 0
    fits = fastsdr.fit_many(X, Y, "sir", dimension=2, on_error="mask")
    assert list(fits.errors) == [1, 4, 9]
    np.testing.assert_allclose(fits.loadings[fits.ok], expected.loadings[fits.ok], atol=1e-9)


def test_normal_tests_match_separate_tests():
    X, Y = make_responses(300, 14)
    fits = fastsdr.fit_many(X, Y, "sir", dimension=1, test="normal")
    expected = fastsdr.dimension_test(X, Y[3], "sir", null="normal", max_dimension=4)
    np.testing.assert_allclose(fits.test.p_value[3, :5], expected.p_value, rtol=1e-6)
