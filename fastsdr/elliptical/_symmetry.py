"""Test X for elliptical symmetry, and compute row weights that make it closer to elliptical."""

from math import comb
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .._argument_types import SeedLike
from .._data import EMPTY, Dataset, Options, Table, check_count, check_memory, validate_table
from .._data.input_types import PredictorInput
from .._decomposition.whitening import compute_checked_whitening
from .._inference.fourth_moment_kernels import compute_product_gram
from .._inference.null_distributions import run_chi_square_test
from .._moments.map_reduce import split_gram_blocks
from .._moments.slice_moments import compute_slice_moments
from .._parallel import enter_public_call, get_default_thread_count, map_parallel
from .._typing import FloatArray

# Fraction of rows that `symmetry_test` excludes, because they are too near the center to have a reliable direction.
EXCLUDED_CENTRAL_FRACTION = 0.05
INLIER_FRACTION = 0.9  # Fraction of rows from which `weights` estimates the target's mean and covariance.
TRIMMING_ITERATION_COUNT = 3  # Number of times that those rows are selected.
DRAW_CHUNK_SIZE = 2**18  # Maximum number of draws from the target that are in memory at once.


class SymmetryTest(NamedTuple):
    """The result of `symmetry_test`.

    Attributes
    ----------
    statistic : float
        Test statistic, which is asymptotically chi-square if X is elliptical.
    df : int
        Degrees of freedom.
    p_value : float
        A small value is evidence that X is not elliptical.
    """

    statistic: float
    df: int
    p_value: float


def _whiten_rows(table: Table, weights: FloatArray = EMPTY) -> FloatArray:
    """Return all rows of `table`, whitened by their mean and covariance under `weights`."""
    data = Dataset(table, (), weights)
    if data.n < table.p + 2:
        raise ValueError(f"X needs at least p + 2 rows, but has shape {(table.n, table.p)}")
    with enter_public_call(table.n, table.p):
        return compute_checked_whitening(compute_slice_moments(data), Options()).make_projection()(table, None)


def symmetry_test(X: PredictorInput) -> SymmetryTest:
    """Test that the rows of `X` have an elliptically symmetric distribution.

    If `X` is elliptical, the directions of its whitened rows are uniform on the sphere. The statistic sums their
    squared means over the spherical harmonics of degrees 3 and 4, whose null distribution is not affected by
    whitening. The test is affine invariant.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Data of rank 2 or more, with at least ``n_features + 2`` rows.

    Returns
    -------
    SymmetryTest
        The statistic, its degrees of freedom and the p-value.

    References
    ----------
    Manzotti, Pérez and Quiroz (2002).

    Examples
    --------
    >>> import numpy as np
    >>> from fastsdr import elliptical
    >>> X = np.random.default_rng(0).exponential(size=(1000, 3))
    >>> print(elliptical.symmetry_test(X).p_value < 0.01)
    True
    """
    z = _whiten_rows(validate_table(X))
    n, p = z.shape
    if p < 2:
        raise ValueError(f"the test needs X of rank 2 or more, but X has rank {p}")
    product_count = p * (p + 1) // 2
    check_memory(40 * product_count**2, f"the fourth moments of {p} predictors", "test fewer predictors")
    radii = np.sqrt(np.einsum("ij,ij->i", z, z))
    is_included = radii > np.quantile(radii, EXCLUDED_CENTRAL_FRACTION)
    z /= np.where(is_included, radii, 1.0)[:, None]
    rows = np.c_[z, np.zeros(n)]
    row_weights = is_included.astype(float)
    blocks = [slice(*bounds) for bounds in split_gram_blocks(n, product_count)]
    grams = map_parallel(lambda block: compute_product_gram(rows[block], row_weights[block], True, False), blocks, None)
    term_count = 1 + p + product_count
    gram = np.sum(grams, axis=0)[:term_count, :term_count]
    # By the addition theorem, the statistic needs only s_k, the sum of (u_a . u_b)^k over all pairs of unit rows.
    multiplicities = np.r_[np.ones(1 + p), 2 - np.eye(p)[np.triu_indices(p)]]
    squares = (np.triu(gram) + np.triu(gram, 1).T) ** 2 * multiplicities * multiplicities[:, None]
    linear = slice(1, 1 + p)
    quadratic = slice(1 + p, None)
    s0 = squares[0, 0]
    s1 = squares[0, linear].sum()
    s2 = squares[0, quadratic].sum()
    s3 = squares[linear, quadratic].sum()
    s4 = squares[quadratic, quadratic].sum()
    # The number of spherical harmonics of each degree.
    cubic_df, quartic_df = (comb(p + degree - 1, degree) - comb(p + degree - 3, degree - 2) for degree in (3, 4))
    cubic_sum = cubic_df * ((p + 2) * s3 - 3 * s1) / (p - 1)
    quartic_sum = quartic_df * ((p + 2) * ((p + 4) * s4 - 6 * s2) + 3 * s0) / (p * p - 1)
    statistic = float((cubic_sum + quartic_sum) / max(is_included.sum(), 1))
    df = cubic_df + quartic_df
    return SymmetryTest(statistic, df, run_chi_square_test(statistic, df).p_value)


def weights(X: PredictorInput, *, spread: float = 0.75, draws: int | None = None, rng: SeedLike = None) -> FloatArray:
    """Compute row weights under which `X` is closer to elliptical.

    A normal target distribution is fitted to the central 90% of the rows. Each row's weight is proportional to the
    target probability of its Voronoi cell, the region that is nearer to it than to any other row. Outlying rows get
    weight 0. The method is suitable for up to about ten predictors.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors.
    spread : float, default 0.75
        Standard deviation of the target, relative to that of the central rows. A smaller value gives a more nearly
        elliptical result, with fewer rows of positive weight.
    draws : int, optional
        Number of Monte Carlo draws from the target. The default is ``10 * n_samples``.
    rng : int or numpy.random.Generator, optional
        Seed or generator for the draws.

    Returns
    -------
    ndarray of shape (n_samples,)
        Non-negative weights with mean 1, for the `weights` argument of `fastsdr.fit`.

    References
    ----------
    Cook and Nachtsheim (1994).

    Examples
    --------
    >>> import numpy as np
    >>> from fastsdr import elliptical
    >>> X = np.random.default_rng(0).exponential(size=(1000, 3))
    >>> row_weights = elliptical.weights(X, rng=0)
    >>> print(row_weights.shape, row_weights.mean().round(6))
    (1000,) 1.0
    """
    check_count(draws, "draws", 1)
    if not 0 < spread < np.inf:
        raise ValueError(f"spread must be positive, not {spread}")
    table = validate_table(X)
    generator = np.random.default_rng(rng)
    z = _whiten_rows(table)
    for _ in range(TRIMMING_ITERATION_COUNT):
        squared_distances = (z**2).sum(axis=1)
        is_inlier = squared_distances <= np.quantile(squared_distances, INLIER_FRACTION)
        rewhitened = _whiten_rows(table, is_inlier.astype(float))
        if rewhitened.shape == z.shape:  # The rank drops if a rare indicator column is constant on the inliers.
            z = rewhitened
    points, point_indices, duplicate_counts = np.unique(z, axis=0, return_inverse=True, return_counts=True)
    tree = KDTree(points)
    draws = draws or 10 * table.n
    cell_counts = np.zeros(len(points))
    for start in range(0, draws, DRAW_CHUNK_SIZE):
        target_sample = spread * generator.standard_normal((min(DRAW_CHUNK_SIZE, draws - start), z.shape[1]))
        _, nearest_indices = tree.query(target_sample, workers=get_default_thread_count())
        cell_counts += np.bincount(nearest_indices, minlength=len(points))
    return (cell_counts / duplicate_counts)[point_indices.ravel()] * (table.n / draws)
