"""The shortcut for small fits gives the results and the errors of the general path."""

from dataclasses import fields

import numpy as np
import pandas as pd
import polars as pl
import pytest

import fastsdr
from fastsdr import _api
from fastsdr._estimators import NAMED_METHODS
from fastsdr._estimators.small_fit import try_fit_small

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 5))
Y = X[:, 0] + X[:, 2] ** 2 + 0.5 * RNG.normal(size=300)
FRAME = pd.DataFrame(X, columns=list("abcde"))


def replace_value(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


def fit_without_shortcut(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr(_api, "try_fit_small", lambda *_: None)
        return fastsdr.fit(*arguments, **options)


def assert_identical_fit(actual, expected):
    assert str(actual) == str(expected)
    for name in (field.name for field in fields(expected)):
        value, expected_value = getattr(actual, name), getattr(expected, name)
        if isinstance(expected_value, np.ndarray):
            np.testing.assert_array_equal(value, expected_value, strict=True)
            assert not value.flags.writeable
        elif name == "test":
            assert str(value) == str(expected_value)
        else:
            assert value == expected_value


@pytest.mark.parametrize("method", NAMED_METHODS)
@pytest.mark.parametrize("dimension", [None, 0, 2])
def test_shortcut_matches_general_route_for_each_method(monkeypatch, method, dimension):
    fit = try_fit_small(X, Y, method, dimension, None, 0.05)
    if dimension is None and NAMED_METHODS[method].test is None:
        assert fit is None
    else:
        assert_identical_fit(fit, fit_without_shortcut(monkeypatch, X, Y, method, dimension=dimension, alpha=0.05))


@pytest.mark.parametrize(
    ("predictors", "y"),
    [
        (np.asfortranarray(X), Y),
        (X[::-2, ::-1], Y[::-2]),
        (X[:, :1], np.round(Y)),
        (X, pd.Series(Y, index=np.arange(300)[::-1])),
        (FRAME, pd.Series(Y)),
        (FRAME.assign(f=X[:, 0] > 0, g=np.arange(300)), Y),
        (pl.from_numpy(X), Y),
    ],
)
def test_shortcut_matches_general_route_for_each_container(monkeypatch, predictors, y):
    expected = fit_without_shortcut(monkeypatch, predictors, y, "sir", dimension=1, slices=4)
    assert_identical_fit(try_fit_small(predictors, y, "sir", 1, 4, 0.01), expected)


@pytest.mark.parametrize(
    ("predictors", "y"),
    [
        (X.astype(np.float32), Y),
        (X.astype(">f8"), Y),
        (np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(X.shape), Y),
        (np.ma.array(X), Y),
        (X, Y > 1),
        (X, pd.Series(np.round(Y), dtype="category")),
        (pd.DataFrame({"a": pd.Categorical(np.round(X[:, 0]))}), Y),
        (FRAME.assign(f=pd.date_range("2020", periods=300)), Y),
        (X[:5], Y[:5]),
    ],
)
def test_shortcut_declines_other_inputs(predictors, y):
    assert try_fit_small(predictors, y, "sir", 1, None, 0.01) is None


@pytest.mark.parametrize(
    ("predictors", "y", "options"),
    [
        (replace_value(X, (7, 1), np.nan), Y, {}),
        (X, replace_value(Y, 7, np.nan), {}),
        (X, replace_value(Y, 7, np.inf), {"dimension": 1}),
        (X, Y[:-1], {}),
        (X, np.ones(300), {}),
        (X, Y, {"dimension": 6}),
        (X, Y, {"dimension": 2**70}),
        (X, Y, {"dimension": -1}),
        (X, Y, {"dimension": True}),
        (X, Y, {"slices": 1}),
        (X, Y, {"alpha": 1.0}),
        (X, Y, {"threads": 0}),
        (X, Y, {"splines": 0}),
        (FRAME, pd.Series(Y, index=np.arange(300)[::-1]), {}),
        (FRAME.set_axis(list("aacde"), axis=1), Y, {}),
        (pl.from_numpy(X).lazy(), Y, {}),
    ],
)
def test_invalid_input_raises_the_error_of_the_general_route(monkeypatch, predictors, y, options):
    with pytest.raises((TypeError, ValueError)) as expected:
        fit_without_shortcut(monkeypatch, predictors, y, "sir", **options)
    with pytest.raises(expected.type) as actual:
        fastsdr.fit(predictors, y, "sir", **options)
    assert str(actual.value) == str(expected.value)
