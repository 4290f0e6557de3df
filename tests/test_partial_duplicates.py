"""Test the general statistic of partial SIR with duplicate rows and unequal level covariances."""

import numpy as np
from numpy.testing import assert_allclose

import fastsdr


def test_general_statistic_is_the_sum_of_trailing_eigenvalues():
    rng = np.random.default_rng(0)
    levels = np.arange(600) % 2
    X = rng.normal(size=(600, 3)) * np.where(levels[:, None], [1, 4, 0.3], 1)
    y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=600)
    for copy_count in (1, 2):
        rows = np.tile(np.arange(600), copy_count)
        options = {"given": levels[rows], "slices": 5}
        eigenvalues = fastsdr.fit(X[rows], y[rows], "sir", dimension=1, **options).eigenvalues
        general = fastsdr.dimension_test(X[rows], y[rows], "sir", null="general", **options).statistic
        normal = fastsdr.dimension_test(X[rows], y[rows], "sir", null="normal", **options).statistic
        assert not np.allclose(general[:2], normal[:2])
        assert_allclose(general[:2], [len(rows) * eigenvalues[m:].sum() for m in range(2)])
