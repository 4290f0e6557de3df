"""Test that SIR's general test on `Moments` counts duplicate rows once."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import fastsdr

CUTS = [-0.8, -0.2, 0.3, 0.9]
REPEATED_INDICES = {
    "all twice": lambda n, rng: np.r_[:n, :n],
    "some batches": lambda n, rng: np.r_[:n, : n // 5, : n // 5],
    "few frequent rows": lambda n, rng: rng.permutation(np.r_[:n, np.arange(3).repeat(n // 10)]),
}


def accumulate(X, y, batch_size, slices=None):
    moments = fastsdr.Moments(slices, threads=1)
    for start in range(0, len(y), batch_size):
        moments.update(X[start : start + batch_size], y[start : start + batch_size])
    return moments


def get_p_value(moments):
    return moments.dimension_test("sir", max_dimension=0).p_value[0]


def get_effective_sizes(moments):
    """Return each slice's effective sample size after deduplication, or None if no duplicates are detected."""
    source = moments._make_source(moments._take_snapshot()).deduplicate()
    return source and (source.state.moments.weights / source.state.moments.weight_norms) ** 2


def draw_noise(n, rng, p=4):
    return rng.normal(size=(n, p)), rng.normal(size=n)


@pytest.mark.parametrize("pattern", REPEATED_INDICES)
def test_repeated_noise_has_no_direction(pattern):
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(80):
        (X, y), indices = draw_noise(500, rng), REPEATED_INDICES[pattern](500, rng)
        rejection_count += accumulate(X[indices], y[indices], 500).fit("sir").dimension > 0
    assert rejection_count <= 3  # The nominal count is 0.8.


def test_repeated_signal_keeps_its_direction():
    X, noise = draw_noise(300, np.random.default_rng(0))
    y = X[:, 0] + noise
    assert fastsdr.Moments().update(X, y).update(X, y).fit("sir").dimension == 1


@pytest.mark.parametrize("pattern", REPEATED_INDICES)
@pytest.mark.parametrize("n", [600, 30_000])
@pytest.mark.parametrize("response_type", ["numbers", "labels", "few fractions", "dates"])
def test_effective_sizes_match_exact_counts(pattern, n, response_type):
    rng = np.random.default_rng(1)
    (X, values), indices = draw_noise(n, rng), REPEATED_INDICES[pattern](n, rng)
    codes, days = np.searchsorted(CUTS, values), np.timedelta64(1, "D")
    y, slices = {
        "numbers": (values, CUTS),
        "labels": (np.array(list("abcde"))[codes], None),
        "few fractions": (codes + 1 / 3, None),
        "dates": (np.datetime64("2020-01-01") + codes * days, None),
    }[response_type]
    counts = np.bincount(indices)
    expected = np.bincount(codes, counts) ** 2 / np.bincount(codes, counts**2)
    sizes = get_effective_sizes(accumulate(X[indices], y[indices], 700, slices))
    assert_allclose(sizes, expected, rtol=1e-9 if n == 600 else 0.35)


@pytest.mark.parametrize("n", [400, 20_000])
@pytest.mark.parametrize("design", ["binary", "zero-inflated"])
def test_equal_rows_of_discrete_data_are_not_duplicates(n, design):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(n, 4 if n == 400 else 12)) + 0.0
    if design == "zero-inflated":
        X = rng.normal(size=(n, 4)) * (rng.random((n, 1)) < 0.5)
    assert get_effective_sizes(accumulate(X, rng.integers(2, size=n), 1000)) is None


@pytest.mark.parametrize("convert", [np.asfortranarray, np.float32, scipy.sparse.csr_array, pd.DataFrame])
def test_duplicates_of_discrete_rows_are_detected_in_any_container(convert):
    rng = np.random.default_rng(0)
    X, y = rng.integers(2, size=(3000, 40)) + 0.0, rng.integers(2, size=3000)
    sizes = get_effective_sizes(fastsdr.Moments().update(X, y).update(convert(X), y))
    assert_allclose(sizes, np.bincount(y))


@pytest.mark.parametrize("n", [300, 10_000])
def test_duplicates_are_counted_across_merges_checkpoints_and_batch_sizes(n):
    X, y = draw_noise(n, np.random.default_rng(0))
    once = accumulate(X, y, n, CUTS)
    file = io.BytesIO()
    once.save(file)
    file.seek(0)
    expected = get_p_value(accumulate(np.r_[X, X], np.r_[y, y], 2 * n, CUTS))
    assert expected == pytest.approx(get_p_value(once), abs=0.05)
    for moments in (
        once.merge(once),
        fastsdr.load(file).update(X, y),
        pickle.loads(pickle.dumps(once)).update(X, y),
        accumulate(np.r_[X, X], np.r_[y, y], 7, CUTS),
        once.coarsen(CUTS).update(X, y),
    ):
        assert get_p_value(moments) == pytest.approx(expected)


def test_checkpoint_without_duplicate_counts_loads():
    X, y = draw_noise(300, np.random.default_rng(0))
    original = accumulate(X, y, 300, CUTS)
    state = original.__getstate__()
    state["fields"] = {
        key: value for key, value in state["fields"].items() if not key.startswith(("duplicates.", "halflife"))
    }
    moments = object.__new__(fastsdr.Moments)
    moments.__setstate__(state)
    assert get_p_value(moments) == get_p_value(original)
    assert get_effective_sizes(moments.update(X, y)) is None
    assert get_effective_sizes(moments.update(X, y)) is not None


def test_rows_of_zero_weight_are_not_duplicates():
    X, y = draw_noise(600, np.random.default_rng(0))
    is_first_half = np.arange(600) < 300
    assert get_effective_sizes(fastsdr.Moments().update(X, y, is_first_half).update(X, y, ~is_first_half)) is None


def test_rows_with_frequency_weights_are_not_duplicates():
    X, y = draw_noise(600, np.random.default_rng(0))
    moments = fastsdr.Moments().update(np.r_[X, X], np.r_[y, y], frequency_weights=np.full(1200, 2))
    assert get_effective_sizes(moments) is None
