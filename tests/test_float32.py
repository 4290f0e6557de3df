"""Test that products use float32 only where its rounding error does not affect the result."""

import numpy as np
import pytest

import fastsdr
from fastsdr._moments import slice_moments

from .helpers import METHODS_WITH_TEST, assert_same_fit

ROW_COUNT, COLUMN_COUNT = 12_000, 131  # Above the smallest shape for which float32 is faster.


def make_embeddings(decay, seed=0):
    """Return float32 X whose covariance has the eigenvalues j**-decay, and y."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
    rotation = np.linalg.qr(rng.normal(size=(COLUMN_COUNT, COLUMN_COUNT))).Q
    X = (Z * np.arange(1, COLUMN_COUNT + 1) ** (-decay / 2)) @ rotation + 0.1
    return X.astype(np.float32), Z[:, 0] + Z[:, -1] ** 2 + 0.3 * rng.normal(size=ROW_COUNT)


@pytest.mark.parametrize("method", METHODS_WITH_TEST)
@pytest.mark.parametrize("decay", [0, 0.8])
def test_float32_subspace_is_close_to_float64_subspace(method, decay):
    X, y = make_embeddings(decay)
    X[:, 7] = 0
    weights = np.linspace(1, 2, ROW_COUNT) if decay else None
    float32_X = np.asfortranarray(X) if method == "doc" else X
    float32_fit, float64_fit = (
        fastsdr.fit(predictors, y, method, dimension=2, weights=weights) for predictors in (float32_X, X.astype(float))
    )
    # The lower bound shows that float32 was used. The upper bound is its rounding error, amplified by whitening.
    assert 1e-12 < fastsdr.subspace_distance(float32_fit, float64_fit, X) < 1e-4


@pytest.mark.parametrize("method", ["save", "phd_residual"])
@pytest.mark.parametrize("case", ["ill-conditioned", "duplicate column", "outlier row", "exactly linear y"])
def test_float64_is_used_if_float32_would_be_inaccurate(method, case):
    X, y = make_embeddings(3 if case == "ill-conditioned" else 0)
    if case == "duplicate column":
        X[:, 1] = X[:, 0]
    if case == "outlier row":  # The pilot sample does not contain this row.
        X[1] = 1e5
    if case == "exactly linear y":
        assert fastsdr.fit(X, X.astype(float) @ np.sin(np.arange(COLUMN_COUNT)), "phd_residual").dimension == 0
    else:
        # Float32 products would exceed this tolerance by orders of magnitude.
        assert_same_fit(
            *(fastsdr.fit(predictors, y, method, dimension=2) for predictors in (X, X.astype(float))), 1e-11
        )


def test_float32_fit_is_independent_of_thread_count_and_reports_missing_value():
    X, y = make_embeddings(0)
    assert_same_fit(*(fastsdr.fit(X, y, "save", dimension=2, threads=threads) for threads in (1, 3)), 0)
    assert slice_moments.is_float32_faster(fastsdr._data.validate_table(X))
    X[5, 9] = np.nan
    with pytest.raises(ValueError, match="row 5, column 9"):
        fastsdr.fit(X, y, "save", dimension=2)


def test_batches_can_mix_float32_and_float64():
    X, y = make_embeddings(0)
    batches = [(X[:11_000], y[:11_000]), (X[11_000:].astype(float), y[11_000:])]
    fit = fastsdr.fit_batches(lambda: batches, "phd_y", dimension=1)
    # The bound is the rounding error of the float32 batch.
    assert fastsdr.subspace_distance(fit, fastsdr.fit(X.astype(float), y, "phd_y", dimension=1)) < 1e-5
