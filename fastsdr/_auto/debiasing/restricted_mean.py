"""Debias the marginal effects on the restricted mean of a censored time, by the delta method from a hazard model.

Every column has a proportional effect beside the link, which estimates what selection or shrinkage left out. For a
linear link, or at dimension 0, the model is proportional hazards regression on all columns.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np

from ..._data import check_memory
from ..._prediction.hazard import HazardLoss
from ..._typing import FloatArray
from .contrasts import Contrasts
from .hazard_model import HazardDesign, HazardFit, select_link
from .rows import Chunk, Rows
from .sandwich import Estimates, find_aliased_contrasts, summarize_influence
from .series import compute_forward_differences, make_constant_series


class _RestrictedMean(NamedTuple):
    """The restricted mean as a function of X, in units of the range of the event times, and its gradient."""

    design: HazardDesign
    coefficients: FloatArray
    durations: FloatArray  # of the cells of time
    exposures: FloatArray  # from the middle of the previous cell to that of each cell, in each slice
    time_counts: FloatArray  # the number of distinct event times in each cell

    @classmethod
    def from_fit(cls, fit: HazardFit) -> _RestrictedMean:
        """Return the function for `fit`."""
        hazard = fit.design.hazard
        hazards, durations = hazard.cumulative_hazards[1:-1], np.diff(hazard.times) / (np.ptp(hazard.times) or 1.0)
        # The midpoint rule on sqrt(m) cells of equal hazard errs by O(1 / m) for m times, below the sampling error.
        edges = np.union1d(hazard.edges, np.linspace(0, hazard.edges[-1], isqrt(len(hazards)) + 1))
        _, cells, time_counts = np.unique(np.searchsorted(edges, hazards), return_inverse=True, return_counts=True)
        cell_durations = np.bincount(cells, durations)
        exposures = hazard.compute_exposures((np.bincount(cells, durations * hazards) / cell_durations)[:, None])
        return cls(
            fit.design, fit.coefficients, cell_durations, np.diff(exposures, axis=0, prepend=0), time_counts + 0.0
        )

    def evaluate(self, u: FloatArray) -> FloatArray:
        """Return the restricted mean at the rows `u` of X, followed by its gradient in the coefficients, as rows."""
        regression = self.design.make_regression(u, np.zeros((len(u), 2)), np.ones(len(u)))
        ratios = np.exp(regression.compute_log_ratios(self.coefficients).clip(max=100))
        # The product-limit form is exact for tied times.
        complements = np.maximum(1 - ratios @ self.exposures.T / self.time_counts, 1e-12)
        areas = np.exp((self.time_counts * np.log(complements)).cumsum(axis=1)) * self.durations
        later_areas = areas[:, ::-1].cumsum(axis=1)[:, ::-1]
        slopes = -ratios * (np.where(complements > 1e-12, later_areas / complements, 0.0) @ self.exposures)
        return np.c_[areas.sum(axis=1), regression.compute_row_gradients(slopes)].T

    def compute_gradients(self, u: FloatArray) -> FloatArray:
        """Return the derivatives of `evaluate` in each column of `u`."""
        return compute_forward_differences(self.evaluate, u)


def estimate_restricted_mean_effects(
    rows: Rows, sample_rows: Rows, hazard: HazardLoss, directions: FloatArray, contrasts: Contrasts, rank: int
) -> tuple[Estimates, float]:
    """Estimate the effects from `rows`, averaged over `sample_rows`, with shape (1, p). Return them and their unit."""
    p, dimension = directions.shape
    check_memory(2**10 * p**2 * (1 + dimension), f"the covariance of {p} marginal effects", "use fewer columns")
    (correlations,) = rows.sum_over_chunks(lambda chunk: [chunk.X.T * chunk.weights @ chunk.X], p)
    variances, axes = np.linalg.eigh(correlations)
    null_space, axes, sd = axes[:, : p - rank], axes[:, p - rank :], np.sqrt(abs(variances[p - rank :])) + 1e-300
    complement = axes / sd @ np.linalg.qr((axes * sd).T @ directions, "complete").Q[:, dimension:]
    design = HazardDesign(hazard, 1, directions, make_constant_series(), complement, complement)
    if dimension:
        design = select_link(sample_rows, hazard, directions, complement.size // p * dimension)
        is_linear = design.slope_count == dimension  # the step then repeats the proportional effects
        design = design._replace(linear=complement, complement=complement, link=None if is_linear else design.link)
    fit = HazardFit(rows, design)
    function, identity = _RestrictedMean.from_fit(fit), np.eye(p)

    def compute_sums(chunk: Chunk) -> list[FloatArray]:
        """Return the sums for the mean effects and their Jacobian, and for the variance of that mean over rows."""
        row_effects = contrasts.compute_series_effects(function, identity, chunk.X, np.asarray)
        # The effects also vary with the scales and the proportions, by these multiples of themselves.
        terms = np.c_[row_effects[:, 0].T, chunk.X[:, : contrasts.count] ** 2, chunk.X, np.ones(len(chunk.X))]
        unit_terms = chunk.sum_by_unit(terms * chunk.weights[:, None])
        return [row_effects @ chunk.weights, unit_terms.T @ unit_terms]

    means, products = sample_rows.sum_over_chunks(compute_sums, p * len(fit.coefficients))
    effects, jacobian = means[:, 0], means[:, 1:]
    scale_effects, level_effects = effects * contrasts.is_numeric / 2, np.zeros((contrasts.count, p))
    for levels in contrasts.factors:
        level_effects[np.ix_(levels, levels)] = -effects[levels] * contrasts.sd[levels]
    to_influence = np.c_[np.eye(contrasts.count), np.diag(scale_effects), level_effects, -effects - scale_effects]

    covariance, fourth_powers = rows.sum_over_chunks(
        lambda chunk: summarize_influence(fit.compute_influence(chunk) @ jacobian.T, chunk), fit.width
    )
    prior_influence = fit.prior_influence @ jacobian.T
    covariance += to_influence @ products @ to_influence.T + prior_influence.T @ prior_influence
    effects = np.where(find_aliased_contrasts(contrasts.make_linear_contrasts(), null_space), np.nan, effects)
    estimates = Estimates.from_influence(effects[None], [covariance[None], fourth_powers[None]], fit.df)
    return estimates, float(np.ptp(hazard.times))
