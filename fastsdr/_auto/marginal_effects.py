"""Average marginal effects: the change in the prediction per standard deviation of a column, or for a level."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._data.splines import Spline
from .._decomposition.whitening import Reduction
from .._parallel import map_parallel
from .._prediction.predictor import Predictor
from .._prediction.reducer import SINGLE_DRAW
from .._typing import FloatArray, IntArray
from .preprocessing import SearchSample
from .sparse_columns import compute_ranges

EVALUATION_COUNT = 2**15  # Rows times columns at which the prediction is evaluated, within the limits below.
MIN_ROW_COUNT, MAX_ROW_COUNT = 256, 4096
RELATIVE_STEP = 0.05  # Of a finite difference to each side, in standard deviations of the column.
CHUNK_SIZE = 2**17  # Inputs and outputs that one task holds.


def _select_rows(reduced: FloatArray, weights: FloatArray, count: int) -> tuple[IntArray, FloatArray]:
    """Return about `count` rows at even steps of weight along the first reduced predictor, and their weights."""
    if len(weights) <= count:
        return np.arange(len(weights)), weights / weights.sum()
    order = np.argsort(reduced[:, 0], kind="stable")
    cumulative = weights[order].cumsum()
    positions = np.searchsorted(cumulative, (np.arange(count) + 0.5) * (cumulative[-1] / count))
    indices, counts = np.unique(order[positions], return_counts=True)
    return indices, counts / count


def find_neighboring_values(X: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the ends of a finite difference around each value of the standardized `X`.

    They stay within the range of the column, and reach at least its next distinct values. So a discrete column is
    evaluated only at values that occur.
    """
    order = np.argsort(X, axis=0)
    ordered = np.take_along_axis(X, order, axis=0)
    is_change = np.diff(ordered, axis=0) > 0
    previous = np.maximum.accumulate(np.r_[ordered[:1], np.where(is_change, ordered[:-1], -np.inf)])
    following = np.minimum.accumulate(np.r_[np.where(is_change, ordered[1:], np.inf), ordered[-1:]][::-1])[::-1]
    margin = np.where(is_change.any(axis=0), 0.0, RELATIVE_STEP)  # These rows can miss the other values of a column.
    low, high = np.empty_like(X), np.empty_like(X)
    np.put_along_axis(low, order, np.minimum(previous, ordered - RELATIVE_STEP).clip(min=ordered[0] - margin), axis=0)
    np.put_along_axis(
        high, order, np.maximum(following, ordered + RELATIVE_STEP).clip(max=ordered[-1] + margin), axis=0
    )
    return low, high


def compute_marginal_effects(
    sample: SearchSample, reduction: Reduction, predictor: Predictor, threads: int | None
) -> FloatArray:
    """Return the effect of each column on each of the predictor's expectations, averaged over rows of `sample`.

    A column with a spline changes together with its basis columns, which have no effects of their own.
    """
    # A copy of each model is discarded with its table of means, so that only one table exists at a time.
    predictors = (predictor._replace(models=(replace(model),)) for model in predictor.models)
    return np.concatenate([_compute_response_effects(sample, reduction, each, threads) for each in predictors], axis=1)


def _compute_response_effects(
    sample: SearchSample, reduction: Reduction, predictor: Predictor, threads: int | None
) -> FloatArray:
    """Return the marginal effects for a `predictor` of one response."""
    encoding = sample.schema.encoding
    p = sample.schema.basis_start
    dimension = reduction.directions.shape[1]
    input_count = dimension + len(predictor.sentinels)
    width = predictor.compute_expectations(np.zeros((1, input_count)), SINGLE_DRAW).shape[1]
    effects = np.zeros((p, width))
    if dimension == 0:
        return effects

    loadings = reduction.directions * sample.sd[:, None]
    is_used = loadings[:p].any(axis=1)
    splines: dict[int, tuple[Spline, FloatArray]] = {}  # with the coefficients of the basis, by encoded column
    for spline, indices in zip(encoding.splines, encoding.spline_indices) if encoding else ():
        if loadings[indices[1:]].any() and sample.sd[indices[0]]:
            splines[indices[0]] = spline, reduction.directions[indices[1:]]
            is_used[indices[0]] = True
    reduced = sample.X @ loadings + (sample.mean - reduction.mean) @ reduction.directions
    row_count = int(np.clip(EVALUATION_COUNT // is_used.sum(), MIN_ROW_COUNT, MAX_ROW_COUNT))
    row_indices, weights = _select_rows(reduced, sample.weights, row_count)
    X, reduced = sample.X[row_indices], reduced[row_indices]
    column_count = CHUNK_SIZE // (len(X) * (input_count + predictor.output_count)) + 1

    def predict_shifted(shifts: FloatArray) -> FloatArray:
        """Return the expectations, of shape (columns, rows, width), after each of `shifts` of the reduced rows."""
        inputs = np.zeros((len(shifts), len(reduced), input_count))
        inputs[:, :, :dimension] = reduced + shifts
        return predictor.compute_expectations(inputs.reshape(-1, input_count), SINGLE_DRAW).reshape(
            len(shifts), -1, width
        )

    def compute_shifts(columns: IntArray, values: FloatArray) -> FloatArray:
        """Return the change in the reduced rows if each of `columns` in turn takes its standardized `values`."""
        shifts = (values - X[:, columns]).T[:, :, None] * loadings[columns, None]
        for index, j in enumerate(columns):
            if j in splines:
                spline, coefficients = splines[j]
                new, old = (
                    spline.compute_basis(sample.mean[j] + sample.sd[j] * x) for x in (values[:, index], X[:, j])
                )
                shifts[index] += (new - old) @ coefficients
        return shifts

    def set_slopes(columns: IntArray) -> None:
        """Set the effects of the numeric `columns`."""
        low, high = find_neighboring_values(X[:, columns])
        below, above = (predict_shifted(compute_shifts(columns, end)) for end in (low, high))
        slopes = weights @ ((above - below) / (high - low).T[:, :, None])
        effects[columns] = slopes * (reduction.sd[columns] / sample.sd[columns])[:, None]

    def set_level_effects(columns: IntArray) -> None:
        """Set the effects of the levels in `columns`, relative to their average."""
        level_shifts = reduction.directions[columns] - sample.mean[columns] @ reduction.directions[columns]
        current = X[:, columns] @ loadings[columns]
        chunks = np.array_split(level_shifts, len(columns) // column_count + 1)
        means = np.concatenate([weights @ predict_shifted(chunk[:, None] - current) for chunk in chunks if len(chunk)])
        effects[columns] = means - reduction.mean[columns] @ means

    tasks: list[tuple[Callable[[IntArray], None], IntArray]] = []
    is_numeric = is_used.copy()
    if encoding:
        for factor in encoding.factors:
            columns = np.arange(p)[encoding.get_factor_slice(factor)]
            is_numeric[columns] = False
            tasks += [(set_level_effects, columns)] if is_used[columns].any() else []
    if row_count == MIN_ROW_COUNT:
        # With many columns, most move the reduced rows by less than one finite difference. The chain rule suffices.
        norms = np.linalg.norm(loadings[:p], axis=1)
        is_weak = is_numeric & (compute_ranges(X)[:p] * norms < 2 * RELATIVE_STEP)
        is_weak[list(splines)] = False
        step = RELATIVE_STEP * (norms.max() or 1.0)
        shifts = step * np.eye(dimension)[:, None]
        gradient = weights @ (predict_shifted(shifts) - predict_shifted(-shifts)) / (2 * step)
        effects[is_weak] = (reduction.directions * reduction.sd[:, None])[:p][is_weak] @ gradient
        is_numeric &= ~is_weak
    numeric = np.flatnonzero(is_numeric)
    tasks += [(set_slopes, numeric[start : start + column_count]) for start in range(0, len(numeric), column_count)]
    map_parallel(lambda task: task[0](task[1]), tasks, threads)
    return effects
