"""Test elliptical distributions, the test of elliptical symmetry and the symmetrizing weights."""

import numpy as np
import pytest
from scipy import special, stats

import fastsdr
from fastsdr.elliptical import Elliptical, symmetry_test, weights

from .helpers import assert_close

MEAN, SCATTER = np.array([1.0, -2, 0]), np.array([[2, 0.6, 0], [0.6, 1, -0.3], [0, -0.3, 0.5]])
RADIAL_CASES = [("normal", None, 1), ("t", 9, 9 / 7), ("ball", None, 1 / 5), (stats.gamma(3), None, 12 / 3)]


@pytest.mark.parametrize(("radial", "df", "covariance_factor"), RADIAL_CASES)
def test_samples_have_expected_mean_and_covariance(radial, df, covariance_factor):
    distribution = Elliptical(MEAN, SCATTER, radial, df=df)
    X = distribution.sample(200_000, rng=0)
    assert_close(distribution.covariance, covariance_factor * SCATTER)
    # The next two tolerances allow for the sampling error of 200,000 rows.
    assert_close(np.cov(X.T), distribution.covariance, 0.02)
    assert_close(X.mean(axis=0), MEAN, 0.01)
    assert np.array_equal(distribution.sample(5, rng=1), distribution.sample(5, rng=1))


def test_densities_match_scipy_and_closed_forms():
    x = np.r_[[MEAN], Elliptical(MEAN, SCATTER).sample(50, rng=0)]
    for radial in ("normal", stats.chi(3)):
        assert_close(Elliptical(MEAN, SCATTER, radial).logpdf(x), stats.multivariate_normal(MEAN, SCATTER).logpdf(x))
    assert_close(Elliptical(MEAN, SCATTER, "t", df=4).logpdf(x), stats.multivariate_t(MEAN, SCATTER, 4).logpdf(x))
    is_inside = ((x - MEAN) @ np.linalg.inv(SCATTER) * (x - MEAN)).sum(axis=1) <= 1
    assert_close(Elliptical(MEAN, SCATTER, "ball").pdf(x), is_inside / (4 / 3 * np.pi * np.linalg.det(SCATTER) ** 0.5))
    singular_scatter = np.array([[1.0, 2], [2, 4]])
    assert Elliptical([0, 0], singular_scatter).pdf([[1, 2], [1, 0]]) == pytest.approx(
        [stats.multivariate_normal([0, 0], singular_scatter, True).pdf([1, 2]), 0]
    )


def test_linear_maps_marginals_and_conditionals_match_closed_forms():
    distribution, A = Elliptical(MEAN, SCATTER, "t", df=5), np.array([[1.0, 1, 0], [0, 2, -1]])
    assert_close(distribution.linear(A, [1, 0]).location, [0, -4])
    assert_close(distribution.linear(A).scatter, A @ SCATTER @ A.T)
    assert_close(distribution.marginal([2, 0]).scatter, [[0.5, 0], [0, 2]])
    location, scatter = distribution.conditional([1], [0])
    assert_close(location, [1 + 0.6 * 2, -0.3 * 2])
    assert_close(scatter, np.linalg.inv(np.linalg.inv(SCATTER)[::2, ::2]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Elliptical(MEAN, -SCATTER), "semidefinite"),
        (lambda: Elliptical(MEAN, np.eye(2)), r"shape \(3, 3\)"),
        (lambda: Elliptical(MEAN, SCATTER, "t"), "df"),
        (lambda: Elliptical(MEAN, SCATTER, stats.norm()), r"on \[0, inf\)"),
        (lambda: Elliptical(MEAN, SCATTER, "t", df=2).covariance, "no covariance"),
        (lambda: Elliptical(MEAN, SCATTER).marginal([3]), "below 3"),
        (lambda: symmetry_test(np.arange(9.0)[:, None]), "rank 2"),
        (lambda: symmetry_test([[1, np.nan]] * 9), "row 0, column 1"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_symmetry_statistic_matches_pairwise_sum_and_is_affine_invariant():
    X = np.random.default_rng(0).exponential(size=(200, 3))
    z = np.linalg.qr(X - X.mean(axis=0))[0]
    radii = np.linalg.norm(z, axis=1)
    u = (z / radii[:, None])[radii > np.quantile(radii, 0.05)]
    expected = sum((2 * degree + 1) * special.eval_legendre(degree, u @ u.T).sum() for degree in (3, 4)) / len(u)
    assert symmetry_test(X) == pytest.approx((expected, 16, stats.chi2.sf(expected, 16)))
    assert symmetry_test(X @ SCATTER + 5).statistic == pytest.approx(expected)


@pytest.mark.parametrize(("radial", "df", "p"), [("normal", None, 2), ("t", 6, 3), ("ball", None, 5)])
def test_symmetry_p_values_are_uniform_for_elliptical_x(radial, df, p):
    distribution, rng = Elliptical(np.zeros(p), np.eye(p) + 0.5, radial, df=df), np.random.default_rng(0)
    assert (
        stats.kstest([symmetry_test(distribution.sample(500, rng)).p_value for _ in range(300)], "uniform").pvalue
        > 0.005
    )


def test_weights_reduce_sir_bias_on_skewed_predictors():
    rng = np.random.default_rng(0)
    X = rng.exponential(size=(5000, 3))
    y, symmetrizing_weights = np.cos(X[:, 0] + X[:, 1] / 3 - 0.3 * X[:, 2]), weights(X, rng=0)
    unweighted_error, weighted_error = (
        fastsdr.subspace_distance(fastsdr.fit(X, y, "sir", dimension=1, weights=row_weights), [1, 1 / 3, -0.3])
        for row_weights in (None, symmetrizing_weights)
    )
    assert symmetrizing_weights.mean() == pytest.approx(1)
    # The factors 2 and 3 require a larger improvement than sampling error would give.
    assert weighted_error < unweighted_error / 2
    assert (
        symmetry_test(X[rng.choice(5000, 1000, p=symmetrizing_weights / 5000)]).statistic
        < symmetry_test(X[:1000]).statistic / 3
    )
