"""The bootstrap of "auto": a multiplier bootstrap of estimates from which selection and shrinkage are removed."""

from dataclasses import replace

import numpy as np

from .._data import Dataset
from .._prediction.predictor import Predictor
from .._results import Bootstrap, Fit
from .._results.bootstrap import DebiasedEstimates, compute_subspace_distances
from .._results.spline_terms import merge_spline_deviations
from .._typing import FloatArray
from .debiasing.contrasts import Contrasts
from .debiasing.effects import estimate_effects
from .debiasing.loadings import estimate_loadings
from .debiasing.restricted_mean import estimate_restricted_mean_effects
from .debiasing.rows import Rows
from .debiasing.sandwich import Estimates, NoIntervalError, count_degrees_of_freedom
from .pipeline import AutoFitState


def _select_rows(state: AutoFitState, data: Dataset, fit: Fit) -> Rows:
    """Return all rows of `data`, or the search sample if it has them all or only its rows have cluster labels."""
    sample = state.selector.validator.sample
    if state.moments is None or (sample.clusters is not None and data.clusters is None):
        return Rows.from_sample(sample, data.threads)
    assert fit.sd is not None
    return Rows.from_dataset(data, sample, fit.mean, fit.sd)


def _draw_resamples(
    estimates: Estimates, unit: float, p: int, count: int, rng: np.random.Generator
) -> DebiasedEstimates:
    """Return `estimates` times `unit` with `count` resamples, arranged with a row for each of `p` columns."""
    standard_errors = np.where(np.isnan(estimates.values), np.nan, estimates.standard_errors)
    vectors = unit * estimates.values, unit * standard_errors, estimates.df
    values, standard_errors, df = (vector.reshape(-1, p).T for vector in vectors)
    return DebiasedEstimates(
        values, standard_errors, df, unit * estimates.draw_resamples(count, rng).reshape(count, -1, p).mT
    )


def _merge_splines(fit: Fit, loadings: DebiasedEstimates) -> DebiasedEstimates:
    """Convert the `loadings` of the encoded columns to the rows of `fit.loadings`, which has one for each spline."""
    if not (fit._encoding and fit._encoding.splines):
        return loadings
    assert fit.sd is not None
    debiased_fit = replace(fit, directions=loadings.values / np.where(fit.sd > 0, fit.sd, np.inf)[:, None])
    values = debiased_fit.loadings
    standard_errors = loadings.standard_errors[: len(values)].copy()
    standard_errors[[columns[0] for columns in fit._encoding.spline_indices]] = np.nan
    resamples = values + merge_spline_deviations(debiased_fit, loadings.resamples - loadings.values)
    return DebiasedEstimates(values, standard_errors, loadings.df[: len(values)], resamples)


def _describe_failure(fit: Fit, parameter: str, error: NoIntervalError) -> str:
    """Return the message that `fit` has no interval for `parameter` because of `error`."""
    size = f"n = {fit.n:,} rows and p = {len(fit.mean):,} columns"
    return f"the {parameter} have no valid interval with {size}: {error}"


def run_bootstrap(state: AutoFitState, data: Dataset, fit: Fit, count: int, rng: np.random.Generator) -> Bootstrap:
    """Return `count` resamples of `fit`, which was made from `state` and `data`."""
    assert isinstance(fit._predictor, Predictor)
    validator, rows = state.selector.validator, _select_rows(state, data, fit)
    sample_rows = Rows.from_sample(validator.sample, data.threads).restandardize(rows.mean, rows.sd)
    directions: FloatArray = fit.directions * rows.sd[:, None]
    loadings: DebiasedEstimates | str | None = None
    effects: DebiasedEstimates | str

    resamples = np.full((count, *fit.loadings.shape), np.nan)
    distances = np.full(count, np.nan if fit.dimension else 0.0)
    if fit.dimension:
        try:
            count_degrees_of_freedom(rows, fit.rank + 1)
            estimates, directions = estimate_loadings(rows, sample_rows, validator.targets, directions)
        except NoIntervalError as error:
            loadings = _describe_failure(fit, "loadings", error)
        else:
            encoded = _draw_resamples(estimates, 1.0, len(directions), count, rng)
            loadings = _merge_splines(fit, encoded)
            resamples, distances = loadings.resamples, compute_subspace_distances(encoded.resamples, encoded.values)

    contrasts = Contrasts(validator.sample, rows.mean, rows.sd)
    try:
        per_response = [
            estimate_restricted_mean_effects(rows, sample_rows, hazard, directions, contrasts, fit.rank)
            if (hazard := validator.targets.hazard)
            else estimate_effects(rows, y, model, directions, contrasts, fit.rank)
            for y, model in zip(rows.y, fit._predictor.models, strict=True)
        ]
    except NoIntervalError as error:
        effects = _describe_failure(fit, "marginal effects", error)
    else:
        drawn = [_draw_resamples(estimates, unit, contrasts.count, count, rng) for estimates, unit in per_response]
        effects = DebiasedEstimates(*(np.concatenate(fields, axis=-1) for fields in zip(*drawn)))
    return Bootstrap(fit, resamples, distances, loadings, effects)
