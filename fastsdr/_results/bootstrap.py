"""The result of `bootstrap`."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from .._typing import FloatArray
from . import summaries
from .base import Result
from .fit import Fit
from .variables import VariableSummary

TABLE_LEVEL = 0.95  # The level of the intervals in tables and plots.
PARAMETERS = ("loadings", "marginal_effects")


def compute_subspace_distances(loadings: FloatArray, reference: FloatArray) -> FloatArray:
    """Return `subspace_distance` between each matrix in the stack `loadings` and `reference`."""
    bases, reference_basis = np.linalg.qr(loadings).Q, np.linalg.qr(reference).Q
    residuals = bases - reference_basis @ (reference_basis.T @ bases)
    return np.sqrt(np.clip(np.linalg.eigvalsh(residuals.mT @ residuals)[:, -1], 0, 1))


def _compute_half_width(deviations: FloatArray, level: float) -> FloatArray:
    """Return the `level` quantile of the absolute `deviations` over the resamples, which are axis 0."""
    return np.quantile(abs(deviations), level, axis=0, method="weibull")


class DebiasedEstimates(NamedTuple):
    """Estimates without selection or shrinkage, with one row per column of X."""

    values: FloatArray
    standard_errors: FloatArray  # NaN where only the resamples give an interval, as for the loading of a spline
    df: FloatArray  # of each standard error
    resamples: FloatArray  # along axis 0

    def compute_t_ratios(self, level: float) -> FloatArray:
        """Return the factor by which the uncertainty of each standard error widens an interval at `level`."""
        return stdtrit(self.df, (1 + level) / 2) / ndtri((1 + level) / 2)

    def compute_half_widths(self, level: float) -> FloatArray:
        """Return the half-widths of the intervals at `level`."""
        half_widths = ndtri((1 + level) / 2) * self.standard_errors
        is_resampled = np.isnan(half_widths)
        half_widths[is_resampled] = _compute_half_width(
            self.resamples[:, is_resampled] - self.values[is_resampled], level
        )
        return half_widths * self.compute_t_ratios(level)


class VariableIntervals(NamedTuple):
    """Estimates with intervals at `TABLE_LEVEL`, with one row per variable."""

    values: FloatArray
    standard_errors: FloatArray
    low: FloatArray
    high: FloatArray


def _aggregate_estimates(
    variables: VariableSummary, estimates: DebiasedEstimates, aggregate: Callable[[FloatArray], FloatArray]
) -> VariableIntervals:
    """Return the intervals of `variables`. `aggregate` gives each factor the standard deviation over its levels.

    The error in that standard deviation is at most the standard deviation of the errors of the levels.
    """
    is_factor, starts = variables.is_factor, np.flatnonzero(variables.is_first_column)
    values, standard_errors = aggregate(estimates.values), estimates.standard_errors[starts]
    half_widths = estimates.compute_half_widths(TABLE_LEVEL)[starts]
    if is_factor.any():
        deviations = (estimates.resamples - estimates.values) * estimates.compute_t_ratios(TABLE_LEVEL)
        half_widths[is_factor] = _compute_half_width(aggregate(deviations)[:, is_factor], TABLE_LEVEL)
        resamples, scale = aggregate(estimates.resamples)[:, is_factor], half_widths[is_factor] + np.finfo(float).tiny
        standard_errors[is_factor] = (resamples / scale).std(axis=0, ddof=1) * scale
    low = values - half_widths
    low[is_factor] = np.maximum(low[is_factor], 0)
    return VariableIntervals(values, standard_errors, low, values + half_widths)


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Result):
    """The variation of a fit over bootstrap resamples, at the dimension of that fit.

    For "auto", the resamples, the intervals and the table are centered on debiased estimates, which use every column
    and no shrinkage. They differ from `fit.loadings` and `fit.marginal_effects`, which serve prediction. `to_frame`
    has one row per variable, with the estimates and their 95% intervals; NaN marks those that the data do not allow.

    Attributes
    ----------
    fit : Fit
        The fit to all rows.
    loadings : ndarray of shape (resamples, p, dimension)
        The loadings of each resample, aligned with `fit.loadings` by rotation and sign changes. For a column with a
        spline, the distance from the estimate is the standard deviation of the change in its whole function. NaN if
        `interval` raises an error for the loadings.
    distances : ndarray of shape (resamples,)
        The `subspace_distance` of each resample from the estimate, computed on standardized columns. NaN if
        `loadings` is.
    """

    fit: Fit
    loadings: FloatArray
    distances: FloatArray
    # For "auto": the estimates, or the message that says why the data allow no interval.
    _debiased_loadings: DebiasedEstimates | str | None = None
    _debiased_effects: DebiasedEstimates | str | None = None

    def interval(
        self, level: float = 0.95, parameter: Literal["loadings", "marginal_effects"] = "loadings"
    ) -> tuple[FloatArray, FloatArray]:
        """Compute a symmetric confidence interval for each loading, or for each marginal effect.

        For a named method, an interval is centered on `fit.loadings` and contains the fraction `level` of the
        resamples. For "auto", it is a t interval around the debiased estimate, with the standard error of infinitely
        many resamples, so it need not contain a value of `fit` that was shrunk or set to 0.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level, strictly between 0 and 1.
        parameter : {"loadings", "marginal_effects"}, default "loadings"
            The attribute of `fit` whose population value to cover. "marginal_effects" requires ``method="auto"``.

        Returns
        -------
        low, high : ndarray of the shape of that attribute
            The lower and upper bounds. They are NaN for the marginal effect of an aliased column.

        Raises
        ------
        ValueError
            If the data allow no valid interval, such as with fewer rows than columns for "auto".
        """
        if isinstance(level, bool) or not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"level must lie strictly between 0 and 1, not {level!r}")
        if not (isinstance(parameter, str) and parameter in PARAMETERS):
            raise ValueError(f"parameter must be 'loadings' or 'marginal_effects', not {parameter!r}")
        estimates = self._debiased_loadings if parameter == "loadings" else self._debiased_effects
        if isinstance(estimates, str):
            raise ValueError(estimates)
        if estimates is not None:
            shape = getattr(self.fit, parameter).shape
            center, half_width = estimates.values.reshape(shape), estimates.compute_half_widths(level).reshape(shape)
        elif parameter == "loadings":
            center, half_width = self.fit.loadings, _compute_half_width(self.loadings - self.fit.loadings, level)
        elif self.fit.method == "auto":
            raise ValueError("this result is from a release that stored no marginal effects; call bootstrap again")
        else:
            raise ValueError(f"parameter='marginal_effects' requires method='auto', not {self.fit.method!r}")
        return center - half_width, center + half_width

    def _compute_loading_intervals(self) -> VariableIntervals:
        """Return the loadings of each variable with their intervals."""
        variables = VariableSummary(self.fit)
        if isinstance(self._debiased_loadings, DebiasedEstimates):
            return _aggregate_estimates(variables, self._debiased_loadings, variables.aggregate_loadings)
        values = variables.loadings
        half_width = _compute_half_width(variables.aggregate_loadings(self.loadings - self.fit.loadings), TABLE_LEVEL)
        low = values - half_width
        low[variables.is_factor] = np.maximum(low[variables.is_factor], 0)
        return VariableIntervals(values, np.full_like(values, np.nan), low, values + half_width)

    def _make_loading_table(self) -> dict[str, Any]:
        """Return the loadings of each variable with their intervals, by decreasing importance."""
        values, _, low, high = self._compute_loading_intervals()
        return summaries.make_variable_table(VariableSummary(self.fit), loading=values, low=low, high=high)

    def _compute_effect_intervals(self) -> dict[str, VariableIntervals]:
        """Return the marginal effects in the row order of the table, by the heading of `Fit.to_frame`."""
        estimates, variables = self._debiased_effects, VariableSummary(self.fit)
        if estimates is None:
            return {}
        if isinstance(estimates, str):
            return {
                heading: VariableIntervals(values, *np.full((3, len(values)), np.nan))
                for heading, values in summaries.make_effect_columns(variables).items()
            }

        def aggregate_effects(effects: FloatArray) -> FloatArray:
            """Convert `effects` of shape (..., p, outputs) to one row per variable."""
            aggregated = effects.copy()
            for columns in variables.factor_slices.values():
                weighted = np.sqrt(abs(self.fit.mean[columns, None])) * effects[..., columns, :]
                aggregated[..., columns.start, :] = np.hypot.reduce(weighted, axis=-2, initial=0.0)
            return aggregated[..., variables.is_first_column, :]

        intervals, order = _aggregate_estimates(variables, estimates, aggregate_effects), variables.rank_by_importance()
        return {
            heading: VariableIntervals._make(matrix[order, index] for matrix in intervals)
            for heading, index in zip(summaries.make_effect_columns(variables), variables.effect_indices.values())
        }

    def _make_table(self) -> dict[str, Any]:
        """Return the loadings and any marginal effects of each variable, with their 95% intervals."""
        table = self._make_loading_table()
        for heading, intervals in self._compute_effect_intervals().items():
            table |= dict(zip([heading, f"{heading} se", f"{heading} low", f"{heading} high"], intervals))
        return table

    def __repr__(self) -> str:
        return summaries.format_bootstrap(self)
