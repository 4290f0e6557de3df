"""Test `Moments(halflife=...)` and the slice properties against naive references."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastsdr

CUTS = [-0.5, 0.5]


def accumulate(X, y, batch_size, slices=None, halflife=None):
    moments = fastsdr.Moments(slices, halflife=halflife, threads=1)
    for start in range(0, len(y), batch_size):
        moments.update(X[start : start + batch_size], y[start : start + batch_size])
    return moments


def compute_age_weights(weights, halflife):
    later_counts = np.array([np.count_nonzero(weights[i + 1 :]) for i in range(len(weights))])
    return weights * 0.5 ** (later_counts / halflife) if halflife else weights


def assert_slices_match(moments, X, slice_indices, weights, tolerance=1e-9):
    allow_masked = [slice_indices == index for index in np.unique(slice_indices)]
    assert_allclose(moments.slice_weights, [weights[mask].sum() for mask in allow_masked], rtol=tolerance)
    means = [np.average(X[mask], axis=0, weights=weights[mask]) for mask in allow_masked]
    assert_allclose(moments.slice_means, means, rtol=tolerance, atol=tolerance)
    covariances = [np.cov(X[mask].T, aweights=weights[mask], bias=True) for mask in allow_masked]
    assert_allclose(moments.slice_covariances, covariances, rtol=tolerance, atol=tolerance)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    halflife=st.none() | st.floats(2, 2000),
    bounds=st.lists(st.integers(0, 900), max_size=8),
    is_weighted=st.booleans(),
    slices=st.sampled_from([CUTS, "classes", None]),
)
def test_slice_moments_match_reference_for_any_batching(seed, halflife, bounds, is_weighted, slices):
    rng = np.random.default_rng(seed)
    X, slice_indices = rng.normal(size=(900, 3)) * [1, 30, 0.1] + [0, 500, -2], np.arange(900) % 3
    weights = rng.choice([0, 0.5, 3], 900) if is_weighted else np.ones(900)
    weights[-6:] = 1
    y = slice_indices - 1.0 if slices else np.array(["a", "b", "c"])[slice_indices]
    moments = fastsdr.Moments(slices, halflife=halflife)
    for rows in np.split(np.arange(900), sorted(bounds)):
        moments.update(X[rows], y[rows], weights[rows] if is_weighted else None)
    assert moments.n == np.count_nonzero(weights)
    assert_slices_match(moments, X, slice_indices, compute_age_weights(weights, halflife))


def test_fit_and_normal_test_match_weighted_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 4))
    y, weights = X[:, 0] + rng.normal(size=1000), compute_age_weights(np.ones(1000), 100)
    moments = accumulate(X, y, 1, CUTS, 100)
    for method in ("sir", "save"):
        fit = moments.fit(method, dimension=1)
        assert_allclose(fit.directions, fastsdr.fit(X, y, method, slices=CUTS, weights=weights, dimension=1).directions)
        expected = fastsdr.dimension_test(X, y, method, slices=CUTS, weights=weights, null="normal")
        assert_allclose(moments.dimension_test(method, null="normal").statistic, expected.statistic)
        assert fit.n == pytest.approx(weights.sum() ** 2 / (weights**2).sum(), abs=2)


@pytest.mark.parametrize("copy_count", [1, 3])
def test_general_test_holds_its_level(copy_count):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(100):
        X, y = rng.normal(size=(500, 4)).repeat(copy_count, 0), rng.normal(size=500).repeat(copy_count)
        p_values.append(accumulate(X, y, 1500, CUTS, 60 * copy_count).dimension_test("sir").p_value[0])
    assert 8 <= np.count_nonzero(np.array(p_values) < 0.2) <= 30


@pytest.mark.parametrize("batch_size", [20, 300, 6000])
def test_direction_and_slices_follow_drift(batch_size):
    rng = np.random.default_rng(0)
    X, is_late = rng.normal(size=(6000, 4)), np.arange(6000) >= 3000
    y = np.where(is_late, 1000 + X[:, 1], X[:, 0]) + 0.3 * rng.normal(size=6000)
    moments = accumulate(X, y, batch_size, halflife=150)
    fit = moments.fit("sir")
    assert fit.dimension == 1
    assert abs(fit.directions[1, 0]) > 0.97 * np.linalg.norm(fit.directions)
    assert len(moments.slice_weights) == 10
    assert moments.slice_weights.max() < 0.16 * moments.slice_weights.sum()


@pytest.mark.parametrize("slices", [None, "classes", [0.5, 1.5, 2.5]])
@pytest.mark.parametrize("late_count", [100, 300, 9000])
def test_fit_ignores_values_of_y_that_no_longer_occur(slices, late_count):
    rng = np.random.default_rng(0)
    y = np.r_[rng.integers(4, size=200), rng.choice([1, 3], late_count)] + 0.0
    X = rng.normal(size=(len(y), 2)) + np.outer(y, [2, 0])
    moments = accumulate(X, y, 300, slices, 20)
    assert moments.fit("sir").dimension == 1
    assert moments.fit("save", dimension=1).dimension == 1
    assert late_count == 100 or len(moments.fit("sir").slice_sizes) == 2


@pytest.mark.parametrize("batch_size", [300, 12_000])
@pytest.mark.parametrize(("early_mean", "early_sd", "late_mean"), [(1e15, 1e3, 0), (0, 1, 1e6), (0, 1e12, 0)])
def test_precision_recovers_after_x_drifts_far(batch_size, early_mean, early_sd, late_mean):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12_000, 2)), np.arange(12_000) % 3 - 1.0
    X[:3000], X[3000:] = early_mean + early_sd * X[:3000], late_mean + X[3000:]
    weights = 0.5 ** (np.arange(12_000)[::-1] / 50)
    assert_slices_match(accumulate(X, y, batch_size, CUTS, 50), X, y, weights, 1e-8)


def test_state_does_not_depend_on_the_number_of_earlier_rows():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3000, 2)), rng.normal(size=3000)
    moments = accumulate(X, y, 3000, CUTS, 10)
    moments._duplicate_counter.row_count += 10**12  # Only the counts grow with the length of the stream.
    counts = moments._state.moments.row_counts + 10**12 // 3
    moments._state = moments._state._replace(moments=moments._state.moments._replace(row_counts=counts))
    X, y = rng.normal(size=(300, 2)), rng.normal(size=300)
    fit, expected = (
        moments.update(X, y).fit("sir", dimension=1),
        accumulate(X, y, 300, CUTS, 10).fit("sir", dimension=1),
    )
    assert (moments.n, fit.n) == (10**12 + 3300, expected.n)
    assert_allclose(fit.directions, expected.directions, rtol=1e-6)


@pytest.mark.parametrize("slices", [None, CUTS])
def test_checkpoint_continues_the_stream(slices):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 3)), rng.normal(size=1000)
    moments, file = accumulate(X[:500], y[:500], 500, slices, 80), io.BytesIO()
    moments.save(file)
    file.seek(0)
    copies = [fastsdr.load(file), pickle.loads(pickle.dumps(moments))]
    expected = moments.update(X[500:], y[500:]).dimension_test("sir").p_value
    for restored in copies:
        assert_allclose(restored.update(X[500:], y[500:]).dimension_test("sir").p_value, expected)
        assert repr(restored).endswith("halflife=80) of 1000 rows")


def test_properties_are_copies_with_nan_for_empty_slices():
    moments = fastsdr.Moments([0, 10]).update(np.arange(2000.0).reshape(-1, 2), np.tile([-1.0, 1.0], 500))
    assert_array_equal(moments.slice_weights, [500, 500, 0])
    for name in ("slice_weights", "slice_means", "slice_covariances"):
        expected = getattr(moments, name).copy()
        getattr(moments, name)[...] = -7
        assert_array_equal(getattr(moments, name), expected)
        assert name == "slice_weights" or np.isnan(expected[2]).all()


@pytest.mark.parametrize("slices", [None, 5])
def test_properties_reproduce_sir(slices):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(2000, 3)), columns=list("abc"))
    moments = fastsdr.Moments(slices).update(X, X["a"] + rng.normal(size=2000))
    proportions = moments.slice_weights / moments.slice_weights.sum()
    deviations = moments.slice_means - proportions @ moments.slice_means
    between = deviations.T * proportions @ deviations
    total = between + np.tensordot(proportions, moments.slice_covariances, 1)
    eigenvalues = np.sort(np.linalg.eigvals(np.linalg.solve(total, between)))[::-1]
    assert_allclose(eigenvalues, moments.fit("sir", dimension=1).eigenvalues)


def test_invalid_use_raises():
    for halflife in (0, 0.5, -1, np.inf, np.nan):
        with pytest.raises(ValueError, match="halflife must be a finite number"):
            fastsdr.Moments(halflife=halflife)
    for halflife in ("5", True):
        with pytest.raises(TypeError, match="halflife must be a number"):
            fastsdr.Moments(halflife=halflife)
    with pytest.raises(ValueError, match="cannot merge moments that have a halflife"):
        fastsdr.Moments().merge(fastsdr.Moments(halflife=5))
    with pytest.raises(ValueError, match="no rows yet"):
        _ = fastsdr.Moments().slice_means
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3000, 2)), rng.normal(size=3000)
    with pytest.raises(ValueError, match="general test without weights"):
        fastsdr.Moments(halflife=50).update(X, y, np.exp(X[:, 0])).fit("sir")
    with pytest.raises(ValueError, match="frequency_weights cannot be combined with halflife"):
        fastsdr.Moments(halflife=50).update(X, y, frequency_weights=np.ones(3000))
    X[0, 1] = np.nan  # in a row that is forgotten at once
    with pytest.raises(ValueError, match="row 0"):
        fastsdr.Moments(halflife=5).update(X, y)
