"""Summarize the linear term and the basis columns of a spline as one variable.

The contribution of such a variable to a reduced predictor is the sum of its encoded columns times their coefficients.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._typing import FloatArray, IntArray


def _iterate_covariance_factors(fit: Any) -> Iterator[tuple[IntArray, FloatArray]]:
    """Yield the encoded columns of each spline of the `Fit` `fit`, and a triangular R whose R'R is their covariance.

    For coefficients b, the norm of R @ b is the standard deviation of the contribution, and its first entry has the
    sign of the contribution's correlation with the column. Outliers are omitted, as they are from `fit.sd`.
    """
    bounds = fit._predictor and fit._predictor.outlier_bounds
    for spline, indices in zip(fit._encoding.splines, fit._encoding.spline_indices):
        grid, probabilities = np.array(spline.grid), np.array(spline.probabilities)
        if bounds:
            is_inlier = (bounds.low[indices[0]] <= grid) & (grid <= bounds.high[indices[0]])
            grid, probabilities = grid[is_inlier], probabilities[is_inlier] / probabilities[is_inlier].sum()
        columns = np.c_[grid, spline.compute_basis(grid)]
        factor = np.linalg.qr((columns - probabilities @ columns) * np.sqrt(probabilities)[:, None], "r")
        yield indices, factor * np.copysign(1.0, factor[0, 0])


def merge_spline_rows(fit: Any, loadings: FloatArray, correlations: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the `loadings` and `correlations` of the encoded columns of `fit`, with one row for each spline.

    The loading is the standard deviation of the contribution, with the sign of its correlation with the column. The
    correlation is that of the contribution divided by the loading, as it is for a linear term.
    """
    row_count = fit._encoding.basis_start
    merged_loadings, merged_correlations = loadings[:row_count].copy(), correlations[:row_count].copy()
    for indices, factor in _iterate_covariance_factors(fit):
        contributions = factor @ fit.directions[indices]
        signed_sd = np.copysign(np.linalg.norm(contributions, axis=0), contributions[0])
        covariances = (loadings[indices] * correlations[indices]).sum(axis=0)
        is_curved = loadings[indices[1:]].any(axis=0) & (signed_sd != 0)
        merged_loadings[indices[0], is_curved] = signed_sd[is_curved]
        merged_correlations[indices[0], is_curved] = np.clip(covariances[is_curved] / signed_sd[is_curved], -1, 1)
    return merged_loadings, merged_correlations


def merge_spline_deviations(fit: Any, deviations: FloatArray) -> FloatArray:
    """Convert `deviations` of the encoded loadings of `fit`, of shape (resamples, p, dimension), to `fit.loadings`.

    A spline gets the standard deviation of the change in its contribution, which bounds the change in its loading. The
    change in the loading itself would give an irrelevant variable an interval that excludes 0.
    """
    if not (fit._encoding and fit._encoding.splines):
        return deviations
    merged = deviations[:, : fit._encoding.basis_start].copy()
    for indices, factor in _iterate_covariance_factors(fit):
        if deviations[:, indices[1:]].any():
            sd = fit.sd[indices, None]
            changes = factor @ (deviations[:, indices] / np.where(sd > 0, sd, np.inf))
            contributions = factor @ fit.directions[indices]
            projections = (changes * contributions).sum(axis=1) * np.copysign(1.0, contributions[0])
            signs = np.where(contributions.any(axis=0), projections, changes[:, 0])
            merged[:, indices[0]] = np.copysign(np.linalg.norm(changes, axis=1), signs)
    return merged
