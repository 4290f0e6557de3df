"""The specialized passes over rows and the large-matrix routines agree with NumPy or with the general routines."""

import tracemalloc

import numpy as np
import pytest

import fastsdr
from fastsdr._data import EMPTY, Dataset, Options, Table
from fastsdr._decomposition.whitening import compute_checked_whitening, compute_whitening, make_covariance_whitener
from fastsdr._kernels.quantiles import find_distinct_values
from fastsdr._kernels.slicing import SliceRequirements, SliceRule, compute_slice_edges
from fastsdr._moments.parallel_quantiles import find_untied_cut_points
from fastsdr._moments.slice_moments import compute_slice_moments
from fastsdr._moments.slicing import assign_slices

LAYOUTS = {
    "row-major": lambda X: X,
    "column-major": np.asfortranarray,
    "padded rows": lambda X: np.c_[X, np.full(len(X), np.nan)][:, :-1],
    "reversed rows": lambda X: X[::-1].copy()[::-1],
}


def assert_moments_match_numpy(X, y, cuts, per_slice, weights=EMPTY):
    data = Dataset(Table([X]), (), weights=weights, threads=2)
    moments = compute_slice_moments(data, y, cuts, per_slice)
    scaled = (X - moments.scaler.shift) * moments.scaler.scale
    slice_indices = np.searchsorted(cuts, y)
    weights = weights if len(weights) else np.ones(len(y))
    pooled = 0
    for s in range(len(cuts) + 1):
        rows, row_weights = scaled[slice_indices == s], weights[slice_indices == s]
        assert moments.row_counts[s] == len(rows)
        if len(rows):
            covariance = np.cov(rows.T, aweights=row_weights, bias=True)
            np.testing.assert_allclose(moments.means[s], np.average(rows, 0, row_weights), atol=1e-12)
            pooled = pooled + covariance * row_weights.sum() / weights.sum()
            if per_slice:
                np.testing.assert_allclose(moments.covariances[s], covariance, atol=1e-12)
    if not per_slice:
        np.testing.assert_allclose(moments.covariances[0], pooled, atol=1e-12)


@pytest.mark.parametrize("p", range(1, 18))
def test_short_rows_match_numpy_in_every_layout(p):
    rng = np.random.default_rng(p)
    X = rng.normal(size=(2501, p)) @ rng.normal(size=(p, p)) * rng.lognormal(0, 3, p) + 100
    y, cuts = rng.normal(size=len(X)), np.array([-9, -0.5, 0, 0.01, 1])  # The first slice is empty.
    for convert in LAYOUTS.values():
        for per_slice in (False, True):
            assert_moments_match_numpy(convert(X), y, cuts, per_slice)


@pytest.mark.parametrize("magnitude", [1e-200, 1e-90, 1e90, 1e200])
def test_short_rows_of_extreme_magnitude_match_numpy(magnitude):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 6)) * [1, magnitude, 1, 1, 1 / magnitude, 1]
    assert_moments_match_numpy(X, rng.normal(size=len(X)), np.array([0.0, 1.0]), True)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_gathered_long_rows_match_numpy(dtype, is_weighted):
    rng = np.random.default_rng(0)
    X = (10 * rng.normal(size=(3003, 101))).astype(dtype)
    weights = rng.uniform(0.1, 1, len(X)) if is_weighted else EMPTY
    assert_moments_match_numpy(X, rng.normal(size=len(X)), np.array([-9, -1, 0, 2.5]), True, weights)


@pytest.mark.parametrize("cut_count", [0, 1, 7, 40, 41])
def test_slice_indices_match_searchsorted(cut_count):
    rng = np.random.default_rng(0)
    cuts = np.arange(float(cut_count))
    for n in (0, 5, 32, 1001):
        y = rng.integers(-2, 2 * cut_count + 2, n) / 2
        assert np.array_equal(assign_slices(y, cuts), np.searchsorted(cuts, y))


def test_distinct_values_match_numpy():
    rng = np.random.default_rng(0)
    y = rng.integers(-300, 300, 5000) * rng.choice([-1.0, 1.0], 5000)
    row_counts = rng.integers(1, 4, len(y)) + 0.0
    expected_values, indices = np.unique(y, return_inverse=True)
    for counts in (EMPTY, row_counts):
        values, sizes = find_distinct_values(y, EMPTY, counts, len(expected_values))
        assert np.array_equal(values, expected_values)
        assert np.array_equal(sizes, np.bincount(indices, counts if len(counts) else None))
    assert len(find_distinct_values(y, EMPTY, EMPTY, len(expected_values) - 1)[0]) == 0


@pytest.mark.parametrize(
    ("transform", "is_supported"),
    [
        (lambda y: y, True),
        (np.sort, True),
        (lambda y: np.exp(20 * y), True),
        (lambda y: np.round(100 * y), True),
        (lambda y: np.maximum(y, -0.5), False),
        (lambda y: np.round(3 * y), False),
        (lambda y: 1e9 * (y > 0) + y, False),  # Half of y is in one histogram bin.
    ],
)
def test_parallel_cut_points_equal_serial_cut_points(transform, is_supported):
    y = transform(np.random.default_rng(0).normal(size=400_000))
    for slice_count in (0, 7, 20):
        rule = SliceRule(SliceRequirements(10, 5), EMPTY, 0, slice_count)
        for threads in (2, 3):
            cut_points = find_untied_cut_points(y, rule, threads)
            assert (cut_points is not None) == is_supported
            if is_supported:
                assert np.array_equal(cut_points, compute_slice_edges(y, EMPTY, EMPTY, len(y), rule))


def make_collinear_data(noise):
    """Return X with two factors, a constant column, and a sum of two columns that is perturbed by `noise`."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(4000, 5))
    indicators = [np.eye(level_count)[rng.integers(level_count, size=4000)] for level_count in (90, 20)]
    total = numbers[:, 0] + 3 * numbers[:, 1] + noise * rng.normal(size=4000)
    X = np.column_stack([np.full(4000, 7.0), total, numbers, *indicators])
    return X, numbers[:, 0] ** 2 + indicators[1][:, 0] + 0.1 * rng.normal(size=4000)


@pytest.mark.parametrize(("noise", "is_pivoted"), [(0, True), (1e-9, True), (5e-6, False), (1e-2, True)])
def test_pivoted_whitening_matches_eigendecomposition(noise, is_pivoted):
    X, y = make_collinear_data(noise)
    moments = compute_slice_moments(Dataset(Table([X]), ()), y, np.array([0.3, 1.0]), True)
    whitening, expected = compute_checked_whitening(moments, Options()), compute_whitening(moments, 0.0, False)
    assert (len(whitening.independent_columns) > 0) == is_pivoted
    assert whitening.rank == expected.rank
    W = whitening.matrix
    assert not W[0].any()
    pseudoinverse = expected.matrix @ expected.matrix.T
    np.testing.assert_allclose(W @ W.T, pseudoinverse, atol=1e-8 * abs(pseudoinverse).max())
    whitened = np.empty((3, whitening.rank, whitening.rank))
    make_covariance_whitener(whitening)(moments.covariances, whitened)
    np.testing.assert_allclose(whitened, W.T @ moments.covariances @ W, atol=1e-8 if is_pivoted else 1e-3)


@pytest.mark.parametrize("method", ["save", "doc", "directional"])
def test_many_collinear_columns_give_the_fit_of_the_independent_columns(method):
    X, y = make_collinear_data(0)
    independent = X[:, np.r_[2:96, 97:116]]
    fit, expected = (fastsdr.fit(columns, y, method, dimension=1, slices=7, threads=2) for columns in (X, independent))
    np.testing.assert_allclose(fit.eigenvalues, expected.eigenvalues, atol=1e-10)
    np.testing.assert_allclose(abs(fit.transform(X)), abs(expected.transform(independent)), atol=1e-7)
    assert np.array_equal(fit.directions, fastsdr.fit(X, y, method, dimension=1, slices=7, threads=1).directions)


@pytest.mark.parametrize(("dimension", "max_bytes_per_row"), [(1, 0.5), (None, 2)])
@pytest.mark.parametrize("threads", [1, 2])
def test_fit_to_narrow_data_allocates_no_array_as_long_as_y(threads, dimension, max_bytes_per_row):
    rng = np.random.default_rng(0)
    X, y = rng.random((2_000_000, 4)), rng.random(2_000_000)
    fastsdr.fit(X, y, "save", dimension=dimension, threads=threads)
    tracemalloc.start()
    try:
        fastsdr.fit(X, y, "save", dimension=dimension, threads=threads)
        assert tracemalloc.get_traced_memory()[1] < max_bytes_per_row * len(y)
    finally:
        tracemalloc.stop()
