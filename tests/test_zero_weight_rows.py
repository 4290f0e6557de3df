"""Test that rows of weight 0, including merged duplicates, never enter a subsample or change a hypothesis test."""

import numpy as np
import pytest

import fastsdr
from fastsdr._data import validate_dataset
from fastsdr._moments.sampling import draw_systematic_sample

from .helpers import NAMED_METHODS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def data():
    """Return X and y with enough rows and columns that the null distributions are estimated from a subsample."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(750, 40))
    return X, X[:, 0] ** 2 + rng.normal(size=750)


def make_response(y, method):
    """Return `y`, as two classes if `method` requires them."""
    return y > np.median(y) if method == "doc" else y


@pytest.mark.parametrize("method", NAMED_METHODS)
@pytest.mark.parametrize("copy_weights", [None, [1.0, 0.0], [0.0, 1.0]], ids=["equal", "last zero", "first zero"])
def test_duplicate_rows_do_not_change_the_p_values(data, method, copy_weights):
    X, y = data[0], make_response(data[1], method)
    X = X[:, :24] if method == "phd_quadratic" else X  # The row count limits the columns of a quadratic fit.
    expected = fastsdr.fit(X, y, method)
    weights = copy_weights and np.tile(copy_weights, len(y))
    actual = fastsdr.fit(np.repeat(X, 2, 0), np.repeat(y, 2), method, weights=weights)
    assert actual.dimension == expected.dimension
    np.testing.assert_allclose(actual.test.p_value, expected.test.p_value, rtol=1e-6)


@pytest.mark.parametrize("balance", [False, True])
def test_systematic_sample_excludes_rows_of_weight_zero(data, balance):
    X, y = data
    weights = np.tile([1.0, 0.0], len(y))
    # The last column is constant over the rows of positive weight, so it does not affect the sort keys.
    dataset = validate_dataset(np.c_[np.repeat(X, 2, 0), weights], np.repeat(y, 2), weights)
    sample = draw_systematic_sample(dataset, 100, balance=balance)
    assert set(sample.X.take(slice(None))[:, -1]) == {1.0}
