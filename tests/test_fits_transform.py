"""Test `transform` on the result of `fit_many`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastsdr


def transform_naively(fits, i, X):
    reduced = np.full((len(X), fits.directions.shape[2]), 0.0 if fits.ok[i] else np.nan)
    if fits.ok[i]:
        reduced[:, : fits.dimension[i]] = fits[i].transform(X)
    return reduced


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.booleans(), st.integers(1, 5))
def test_stacked_and_shared_x_match_each_fit(seed, is_shared, row_count):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4, 200, 3)) + 10
    y = X[:, :, 0] * [[1], [0], [1], [0]] + rng.normal(size=(4, 200)) * [[0.3], [1], [0.3], [0]]
    fits = fastsdr.fit_many(X, y, "sir", on_error="mask")
    new_X = X[0, :row_count] if is_shared else X[:, :row_count]
    expected = [transform_naively(fits, i, new_X if is_shared else new_X[i]) for i in range(4)]
    assert fits.ok.tolist() == [True, True, True, False]
    assert_allclose(fits.transform(new_X), expected, atol=1e-12)


def test_grouped_frame_matches_each_fit():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=600), "b": rng.normal(size=600), "c": rng.choice(["u", "v"], 600)})
    y, groups = X["a"] + rng.normal(size=600), rng.choice(["north", "east", "west"], 600)
    X.loc[5, "b"] = np.nan
    fits = fastsdr.fit_many(X, y, "sir", groups=groups, dimension=1, missing="drop")
    reduced = fits.transform(X[["c", "b", "a"]], groups=groups)
    assert np.flatnonzero(np.isnan(reduced)).tolist() == [5]
    for i, label in enumerate(fits.groups):
        assert_allclose(reduced[groups == label], fits[i].transform(X[groups == label]))
        assert_allclose(fits.transform(X)[i], fits[i].transform(X))
    with pytest.raises(ValueError, match="label 'south' in row 1, which was not fitted"):
        fits.transform(X[:2], groups=["east", "south"])


def test_invalid_input_raises():
    X = np.random.default_rng(0).normal(size=(3, 50, 2))
    fits = fastsdr.fit_many(X, X[:, :, 0], "sir", dimension=1)
    for invalid_X in (X[:2], X[:, :, :1], X[0, 0]):
        with pytest.raises(ValueError, match=r"X must have shape \(3, n, 2\)"):
            fits.transform(invalid_X)
    with pytest.raises(ValueError, match="groups applies only"):
        fits.transform(X[0], groups=np.zeros(50))
    X[1, 4, 0] = np.nan
    with pytest.raises(ValueError, match=r"problem 1.*row 4"):
        fits.transform(X)
