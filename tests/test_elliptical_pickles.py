"""Test that the classes of `fastsdr.elliptical` pickle under their public path, and that earlier pickles load."""

import pickle

import numpy as np
import pytest
from scipy import stats

from fastsdr.elliptical import Elliptical, Shape, SymmetryTest

MEAN, SCATTER = np.array([1.0, 2.0]), np.array([[2.0, 1.0], [1.0, 2.0]])


@pytest.mark.parametrize("original", [Elliptical(MEAN, SCATTER), Shape(MEAN, SCATTER), SymmetryTest(1.0, 2, 0.5)])
def test_pickle_names_the_public_module(original):
    content = pickle.dumps(original, protocol=0)
    assert f"cfastsdr.elliptical\n{type(original).__name__}\n".encode() in content
    assert content.count(b"fastsdr") == 1
    assert type(pickle.loads(content)) is type(original)


@pytest.mark.parametrize(("radial", "df"), [("normal", None), ("t", 4), ("ball", None), (stats.gamma(3), None)])
def test_restored_distribution_draws_the_same_sample(radial, df):
    original = Elliptical(MEAN, SCATTER, radial, df=df)
    assert np.array_equal(pickle.loads(pickle.dumps(original)).sample(5, rng=0), original.sample(5, rng=0))


def test_distribution_pickled_by_release_0_2_loads():
    """The pickle is assembled here, because a stored one would depend on the private attributes of SciPy's classes."""
    factor = np.linalg.cholesky(SCATTER)
    attributes = {"mean": MEAN, "scatter": SCATTER, "rank": 2, "radial": "t", "df": 4}
    attributes |= {"_root": factor, "_inverse": np.linalg.inv(factor), "_law": stats.f(2, 4)}
    create_object = b"cfastsdr.elliptical.distribution\nElliptical\n" + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    push_attributes = pickle.dumps(attributes, protocol=0).removesuffix(pickle.STOP)
    loaded = pickle.loads(create_object + push_attributes + pickle.BUILD + pickle.STOP)
    np.testing.assert_allclose(loaded.logpdf([0, 1]), stats.multivariate_t(MEAN, SCATTER, df=4).logpdf([0, 1]))
    np.testing.assert_allclose(loaded.covariance, 2 * SCATTER)
