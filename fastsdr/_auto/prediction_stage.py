"""Fit the conditional models of y on the directions that the search found, from all rows and unmodified y."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._data import Dataset, Response, Table
from .._data.factors import MIN_LEVEL_SIZE
from .._decomposition.whitening import Reduction
from .._moments.sampling import MergeableSample, make_projection_vector
from .._moments.source import Source
from .._parallel import map_parallel
from .._prediction.calibration import Fold
from .._prediction.conditional import ConditionalModel
from .._prediction.decoders import choose_origin
from .._prediction.fitting import fit_conditional_model
from .._prediction.likelihoods import HeldOutLoss, ReducedRows
from .._prediction.outlier_bounds import OutlierBounds
from .._prediction.predictor import Predictor
from .._prediction.reducer import Reducer
from .._typing import FloatArray, IntArray
from .model_selection import MAX_HELD_OUT_ROWS, ModelSelectionResult, ModelSelector
from .newton_refinement import FullDataSummary
from .outliers import find_isolated_values
from .preprocessing import SearchSample, find_repeats

MAX_ROW_COUNT = 2**17  # Beyond this many rows, the models are trained on a systematic sample of the reduced rows.
MIN_PARALLEL_ROW_COUNT = 512  # With fewer rows, the folds of one response are trained on the calling thread.


class PredictionStage(NamedTuple):
    """The predictor, its score on held-out rows, and the values of each response that it excluded."""

    predictor: Predictor
    score: float | None
    excluded_values: list[NDArray[np.generic]]


class _Split(NamedTuple):
    """A fold of the search sample, and the inputs of all rows from the search that held it out."""

    training_indices: IntArray
    held_out_indices: IntArray
    inputs: FloatArray


def _make_reducer(reduction: Reduction, bounds: OutlierBounds, outlier_counts: IntArray) -> Reducer:
    """Return the reducer that keeps `bounds` only on the sides where there were outliers."""
    if not outlier_counts.any():
        return Reducer(reduction.mean, reduction.directions)
    has_low, has_high = outlier_counts > 0
    bounds = OutlierBounds(
        np.where(has_low, bounds.low, -np.inf), bounds.median, np.where(has_high, bounds.high, np.inf)
    )
    return Reducer(reduction.mean, reduction.directions, bounds, np.flatnonzero(outlier_counts >= MIN_LEVEL_SIZE))


def _sample_reduced_rows(reducer: Reducer, data: Dataset) -> MergeableSample:
    """Return a sample of `data` in which the inputs of the conditional models replace X."""
    reduced = data._replace(X=Table([reducer.compute_inputs(data.X, data.threads)]), clusters=None)
    return MergeableSample.from_dataset(reduced, MAX_ROW_COUNT, balance=True)


def _sort_rows(data: Dataset, merges_duplicates: bool) -> Dataset:
    """Return `data` in an order that depends only on its values, and optionally with equal rows merged."""
    keys = np.round(data.X.take(slice(None)) @ make_projection_vector(data.X.p)[:, 0], 9)
    columns = [keys, *data.response_key_columns]
    order = np.argsort(keys)
    if find_repeats([keys[order]]).any():
        order = np.lexsort([data.get_full_weights(), *columns[::-1]])
    if not merges_duplicates:
        return data.take(order)
    starts = np.flatnonzero(~find_repeats([column[order] for column in columns]))
    return data.take(order[starts])._replace(weights=np.add.reduceat(data.get_full_weights()[order], starts))


def _make_splits(selector: ModelSelector, selection: ModelSelectionResult, inputs: FloatArray) -> list[_Split]:
    """Return the folds on which the search evaluated its selected candidate.

    A fold's own reduced predictors are mapped to the final ones in `inputs`, by least squares on its training rows.
    """
    assert selection.model
    dimension, validator = selection.model.dimension, selector.validator
    results = {} if selection.fallback_method else selector.results.get(selection.candidate, {})
    splits = list[_Split]()
    for fold, held_out in enumerate(validator.folds[: selector.fold_count]):
        is_shuffled = validator.sample.positions is None  # one contiguous fold does not represent a series
        if is_shuffled and sum(len(split.held_out_indices) for split in splits) >= MAX_HELD_OUT_ROWS:
            break
        training = np.delete(np.arange(len(inputs)), held_out)
        fold_inputs = inputs.copy()
        if result := results.get(fold):
            reduced = result.columns.values @ result.models[:dimension][-1].directions
            design = np.c_[reduced / (reduced[training].std(axis=0) + 1e-300), np.ones(len(inputs))]
            weighted = design[training].T * validator.sample.weights[training]
            coefficients = np.linalg.lstsq(weighted @ design[training], weighted @ inputs[training, :dimension])[0]
            fold_inputs[:, :dimension] = design @ coefficients
        splits.append(_Split(training, held_out, fold_inputs))
    return splits


def _find_unexplained_outliers(rows: ReducedRows) -> NDArray[np.bool_]:
    """Return which rows have an isolated value of y, although none of their inputs is the most extreme.

    For censored y, only a late event qualifies, and only if there is an earlier one.
    """
    if rows.y.is_categorical:
        return np.zeros(len(rows.weights), bool)
    is_isolated = find_isolated_values(rows.y.to_numeric(choose_origin(rows.y)))
    if (events := rows.y.events) is not None:
        is_isolated &= events & (rows.y.values > rows.y.values[events & ~is_isolated].min(initial=np.inf))
    for i in np.flatnonzero(is_isolated):
        others = np.delete(rows.inputs, i, axis=0)
        is_isolated[i] = ((others.min(axis=0) <= rows.inputs[i]) & (rows.inputs[i] <= others.max(axis=0))).all()
    return is_isolated


def _is_observed(y: Response) -> NDArray[np.bool_]:
    """Return which rows of `y` have a value."""
    return np.ones(len(y.values), bool) if y.is_missing is None else ~y.is_missing


def _fit_response(
    rows: ReducedRows,
    sample_rows: ReducedRows,
    splits: list[_Split],
    dimension: int,
    fold_fraction: float,
    threads: int | None,
) -> tuple[ConditionalModel, HeldOutLoss, NDArray[np.generic]]:
    """Return the model of one response, its held-out loss, and the isolated values that it excludes or censors."""
    rows = rows.take(_is_observed(rows.y))
    is_excluded = _find_unexplained_outliers(rows)
    excluded_values = rows.y.take(is_excluded).to_original()
    is_usable = _is_observed(sample_rows.y)
    if rows.y.events is not None:  # The rows stay at risk, and only the horizon changes.
        rows = rows._replace(y=rows.y._replace(events=rows.y.events & ~is_excluded))
        is_excluded[:] = False
    if is_excluded.any():
        is_usable &= ~np.isin(sample_rows.y.to_original(), excluded_values)
    folds = []
    for split in splits:
        training, held_out = (
            indices[is_usable[indices]] for indices in (split.training_indices, split.held_out_indices)
        )
        if len(training) and len(held_out):
            fold_rows = sample_rows._replace(inputs=split.inputs)
            folds.append(Fold(fold_rows.take(training), fold_rows.take(held_out), sample_rows.inputs[held_out]))
    return *fit_conditional_model(rows.take(~is_excluded), dimension, folds, fold_fraction, threads), excluded_values


def fit_predictor(
    source: Source,
    selector: ModelSelector,
    selection: ModelSelectionResult,
    reduction: Reduction,
    summary: FullDataSummary,
) -> PredictionStage:
    """Fit a model of each response of `source` given `reduction`, and score it on the folds of `selector`."""
    sample: SearchSample = selector.validator.sample
    dimension = reduction.directions.shape[1]
    reducer = _make_reducer(reduction, sample.outlier_bounds, summary.outlier_counts)
    data = source.reduce(partial(_sample_reduced_rows, reducer)).to_dataset()
    data = _sort_rows(data, merges_duplicates=sample.duplicate_count > 0)
    inputs = data.X.take(slice(None))

    reduced = (
        sample.X @ (reduction.directions * sample.sd[:, None]) + (sample.mean - reduction.mean) @ reduction.directions
    )
    sample_inputs = np.pad(reduced, ((0, 0), (0, len(reducer.sentinels))))
    splits = _make_splits(selector, selection, sample_inputs) if dimension else []
    fold_fraction = len(splits[0].training_indices) / selector.validator.n if splits else 0.0

    def fit_response(index: int) -> tuple[ConditionalModel, HeldOutLoss, NDArray[np.generic]]:
        """Fit response number `index`, as the type that the search resolved."""
        y = data.y[index]._replace(is_categorical=sample.y[index].is_categorical)
        rows = ReducedRows(inputs, y, data.get_full_weights() / data.get_full_weights().mean())
        sample_rows = ReducedRows(sample_inputs, sample.y[index], sample.weights)
        threads = source.threads if len(data.y) == 1 and len(inputs) >= MIN_PARALLEL_ROW_COUNT else 1
        return _fit_response(rows, sample_rows, splits, dimension, fold_fraction, threads)

    models, losses, excluded_values = zip(*map_parallel(fit_response, range(len(data.y)), source.threads))
    loss, baseline = np.sum(losses, axis=0)
    predictor = Predictor(reducer.outlier_bounds, reducer.sentinels, models)
    return PredictionStage(predictor, float(1 - loss / baseline) if baseline else None, list(excluded_values))
