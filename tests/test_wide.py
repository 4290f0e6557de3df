"""Test shrinkage, data with more predictors than rows, and multiple responses."""

import tracemalloc

import numpy as np
import pytest
from scipy.linalg import eigh

import fastsdr
from asv_bench.studies.wide import draw_factor_model

from .helpers import ALL_METHODS, SLICED_METHODS, assert_close, assert_same_up_to_sign, make_problem

# The error of an eigenvector is the rounding error divided by the gap to the nearest eigenvalue.
DIRECTION_TOLERANCE = 1e-7


@pytest.mark.parametrize(("n", "p"), [(300, 6), (40, 39), (40, 90)])
@pytest.mark.parametrize("method", ["sir", "save"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_shrinkage_solves_the_ridge_eigenproblem(n, p, method, is_weighted):
    X, y = make_problem(n, p)
    X, w = X * np.arange(1, p + 1) + 3, np.arange(n) % 4 if is_weighted else np.ones(n)
    fit = fastsdr.fit(X, y, method, dimension=2, slices=3, shrinkage=0.3, weights=w)
    w, slice_indices = w / w.sum(), np.searchsorted(fit.cut_points, y)
    sd = np.sqrt(w @ (X - w @ X) ** 2)
    Z = (X - w @ X) / sd
    R, matrix = Z.T * w @ Z, 0
    shrunk = 0.7 * R + 0.3 * np.eye(p)
    for mask in (slice_indices == s for s in range(3)):
        mean, difference = np.average(Z[mask], 0, w[mask]), R - np.cov(Z[mask].T, aweights=w[mask], bias=True)
        matrix += w[mask].sum() * (
            np.outer(mean, mean) if method == "sir" else difference @ np.linalg.solve(shrunk, difference)
        )
    eigenvalues, eigenvectors = eigh(matrix, shrunk)
    expected = eigenvectors[:, :-3:-1] / np.sqrt(w @ (Z @ eigenvectors[:, :-3:-1]) ** 2) / sd[:, None]
    assert_close(fit.eigenvalues[:2], eigenvalues[:-3:-1])
    assert_same_up_to_sign(fit.directions, expected, DIRECTION_TOLERANCE)
    assert_close(fit.mean, w @ X)


def test_automatic_shrinkage_is_equal_in_memory_and_streamed():
    X, y = make_problem(40, 60)
    streamed = fastsdr.Moments(4).update(X, y).fit("sir", dimension=1, shrinkage="auto")
    fit = fastsdr.fit(X, y, "sir", dimension=1, slices=4, shrinkage="auto")
    square_sum = (np.corrcoef(X.T) ** 2).sum()
    assert fit.shrinkage == pytest.approx(
        min(1, ((1 - 2 / 60) * square_sum + 60**2) / ((41 - 2 / 60) * (square_sum - 60)))
    )
    assert streamed.shrinkage == pytest.approx(fit.shrinkage)
    assert_close(streamed.directions, fit.directions, DIRECTION_TOLERANCE)


@pytest.mark.parametrize("method", ["auto", "sir", "ols_phd"])
def test_latent_factor_is_recovered_from_wide_data(method):
    rng, results = np.random.default_rng(0), []
    for _ in range(5):
        X, y, new_X, latent_factor = draw_factor_model(rng)
        fit = fastsdr.fit(X, y, method, shrinkage="auto")
        results.append(
            (fit.dimension, abs(np.corrcoef(fit.transform(new_X)[:, 0], latent_factor)[0, 1]) if fit.dimension else 0)
        )
    assert np.median(results, axis=0)[0] == 1
    # The bound on the median correlation with the latent factor allows for the sampling error of 100 rows.
    assert np.median(results, axis=0)[1] > 0.9


@pytest.mark.parametrize("method", [name for name in ALL_METHODS if name != "phd_quadratic"])
def test_wide_noise_has_dimension_zero(method):
    rng = np.random.default_rng(0)
    assert fastsdr.fit(draw_factor_model(rng)[0][:60], rng.normal(size=60), method, shrinkage="auto").dimension == 0


def test_wide_fit_allocates_no_p_by_p_matrix():
    X = np.random.default_rng(0).normal(size=(200, 20_000))
    # Load the kernels before tracing memory.
    fastsdr.fit(X[:30, :40], X[:30, 0], "sir", dimension=1, shrinkage="auto")
    tracemalloc.start()
    fit = fastsdr.fit(X, X[:, 0], "sir", dimension=1, shrinkage="auto")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # A p-by-p matrix would be 100 times the size of X.
    assert peak_bytes < X.nbytes / 2
    assert fit.rank == 199
    with pytest.raises(ValueError, match=r"n = 200 rows and p = 20000.*shrinkage"):
        fastsdr.fit(X, X[:, 0], "sir")


def test_wide_x_of_low_rank_needs_no_shrinkage():
    X, y = make_problem(80)
    wide_X = np.c_[X @ np.random.default_rng(0).normal(size=(4, 100)), np.full(80, 0.1)]
    assert_same_up_to_sign(
        fastsdr.fit(wide_X, y, "sir").transform(wide_X), fastsdr.fit(X, y, "sir").transform(X), DIRECTION_TOLERANCE
    )


@pytest.mark.parametrize("method", ["auto", "sir", "save", "directional"])
def test_multiple_responses_recover_joint_subspace(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 6))
    Y = np.c_[X[:, 0], np.exp(X[:, 1]), np.zeros(4000)] + 0.3 * rng.normal(size=(4000, 3))
    # The bound allows for the sampling error of 4000 rows.
    assert fastsdr.subspace_distance(fastsdr.fit(X, Y, method), np.eye(6)[:, :2]) < 0.15


@pytest.mark.parametrize("method", [method for method in SLICED_METHODS if method != "cume"])
def test_multiple_responses_are_sliced_on_a_grid(method):
    X, y = make_problem()
    cell_indices = (y > np.median(y)) * 2 + (X[:, 3] > np.median(X[:, 3]))
    assert_close(
        fastsdr.fit(X, np.c_[y, X[:, 3]], method, slices=2).eigenvalues,
        fastsdr.fit(X, cell_indices, method).eigenvalues,
    )


def test_unsupported_multiple_responses_raise_value_error():
    X, y = make_problem(100)
    with pytest.raises(ValueError, match="one response"):
        fastsdr.fit(X, np.c_[y, y], "phd_y")
    with pytest.raises(ValueError, match="use method='auto'"):
        fastsdr.fit(X, np.random.default_rng(0).normal(size=(100, 9)), "sir")


@pytest.mark.parametrize("method", ["sir", "ols_phd"])
def test_shrinkage_detects_rare_events_in_many_rows(method):
    X = np.random.default_rng(0).normal(size=(400_000, 4))
    fit = fastsdr.fit(X, (X[:, 0] > np.sort(X[:, 0])[-11]) * 1.0, method, shrinkage=0.1)
    # The direction is estimated from only 10 events.
    assert fastsdr.subspace_distance(fit.directions[:, 0], np.eye(4)[0]) < 0.3
    assert fit.test.null == "parallel analysis"


@pytest.mark.parametrize(("alpha", "permutation_count"), [(0.05, 199), (0.002, 999)])
def test_permutation_count_increases_for_small_alpha(alpha, permutation_count):
    fit = fastsdr.fit(*make_problem(200), "sir", shrinkage=0.1, alpha=alpha)
    assert fit.dimension > 0
    assert fit.test.p_value[0] == 1 / (permutation_count + 1)
    with pytest.raises(ValueError, match="alpha must be at least"):
        fastsdr.fit(*make_problem(200), "sir", shrinkage=0.1, alpha=1e-5)


@pytest.mark.parametrize("method", ["sir", "phd_y"])
def test_parallel_analysis_is_invariant_to_row_order(method):
    X, y, order = make_problem(120)[0], make_problem(120, seed=1)[1], np.random.default_rng(0).permutation(120)
    first, second = (fastsdr.fit(X[rows], y[rows], method, shrinkage=0.1) for rows in (order, order[::-1]))
    # The bounds exclude the extreme p-values, which different permutations would also produce.
    assert 0.02 < first.test.p_value[0] == second.test.p_value[0] < 1


def test_shrunk_ols_phd_counts_ols_direction_only_outside_hessian_subspace():
    X = np.random.default_rng(0).normal(size=(2000, 5))
    inside, outside = (fastsdr.fit(X, X[:, 0] ** 2 + X[:, j], "ols_phd", shrinkage=0.05) for j in (0, 1))
    assert (inside.dimension, outside.dimension) == (1, 2)


def test_sir_memory_is_linear_in_class_count():
    X, labels = make_problem(40_000)[0], np.arange(40_000) % 10_000
    # Load the kernels before tracing memory.
    fastsdr.fit(X[:900], labels[:900] % 300, "sir", slices="classes")
    tracemalloc.start()
    assert fastsdr.fit(X, labels, "sir", slices="classes").dimension == 0
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # A matrix of 10,000 by 10,000 classes would take 800 MB.
    assert peak_bytes < 50e6


def test_auto_memory_is_bounded_with_many_responses():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 150))
    Y = X[:, :2] @ rng.normal(size=(2, 200)) + rng.normal(size=(600, 200))
    # Load the kernels before tracing memory.
    fastsdr.fit(X[:100, :20], Y[:100, :9])
    tracemalloc.start()
    assert fastsdr.fit(X, Y).dimension == 2
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # A regression guard: working memory must stay within a fixed multiple of the input size.
    assert peak_bytes < 40 * (X.nbytes + Y.nbytes)
