"""Detect serial dependence and adjacent replicates from the order of the rows.

Shuffled folds are misleading only if adjacent rows resemble each other both in X and in the part of y that X does not
explain. Sorting independent rows also makes adjacent rows similar, so sort keys and design factors are not evidence.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from .._data import Dataset, Response, Table
from .._prediction.decoders import number_by_first_appearance
from .._prediction.hazard import HazardLoss
from .._typing import FloatArray, IntArray
from .conventions import DIAGNOSTIC_ALPHA, MIN_ROWS_PER_TERM, REFINEMENT_ALPHA

MAX_PROBE_SIZE = 4096  # maximum number of rows on which the order is tested
MAX_PROBE_VALUE_COUNT = 2**21  # maximum rows * columns of the probe, unless one window has more
WINDOW_SIZE = 512  # number of consecutive rows in each part of the probe
# A column with at most this many values may be a design factor. One with more is sorted if at most one in this many
# steps opposes the others, so a factor that cycles through its levels in order is exempt at any number of levels.
MAX_FACTOR_LEVEL_COUNT = 10
MIN_CLASS_SIZE = 10  # a sort key with at least this many rows per value is a class, whose effect X explains
MAX_REPLICATE_DISTANCE = 0.1  # squared distance between replicates, relative to that between unrelated rows
MIN_REPLICATE_FRACTION = (
    0.25  # fraction of the rows that must replicate their predecessor, beyond that of unrelated rows
)


class ReplicateMetric(NamedTuple):
    """A squared distance between rows that is 1 on average, with each column clipped to `low` and `high`."""

    column_indices: IntArray
    low: FloatArray
    high: FloatArray
    scale: FloatArray

    def compute_distances(self, X: FloatArray, lag: int = 1) -> FloatArray:
        """Return the squared distance from each row of `X` to the row `lag` rows later."""
        values = X[:, self.column_indices].clip(self.low, self.high) * self.scale
        return np.square(values[lag:] - values[:-lag]).mean(axis=1)

    def assign_groups(self, X: Table) -> IntArray:
        """Return for each row of `X` the index of its group of adjacent replicates."""
        chunk_size = max(MAX_PROBE_VALUE_COUNT // X.p, 1)
        distances = [
            self.compute_distances(X.take(slice(start, start + chunk_size + 1)))
            for start in range(0, X.n - 1, chunk_size)
        ]
        return np.r_[0, np.cumsum(np.concatenate(distances) > MAX_REPLICATE_DISTANCE)]


class RowDependence(NamedTuple):
    """Dependence between adjacent rows. It is serial if `replicate_metric` is None."""

    replicate_metric: ReplicateMetric | None = None
    is_sorted_by_response: bool = False  # if so, contiguous folds would each hold out a range of y


def compute_probe_size(p: int) -> int:
    """Return the maximum number of rows of `p` columns on which the order is tested, a multiple of `WINDOW_SIZE`."""
    return max(min(MAX_PROBE_SIZE, MAX_PROBE_VALUE_COUNT // p) // WINDOW_SIZE, 1) * WINDOW_SIZE


def _select_probe_rows(data: Dataset) -> IntArray:
    """Return the indices of all rows of positive weight, or of evenly spaced windows of them if there are too many."""
    n, size = data.n, compute_probe_size(data.X.p)
    indices = np.arange(min(n, size))
    if n > size:
        starts = np.linspace(0, n - WINDOW_SIZE, size // WINDOW_SIZE).astype(np.int64)
        indices = np.add.outer(starts, indices[:WINDOW_SIZE]).ravel()
    return indices if n == data.X.n else np.flatnonzero(data.weights)[indices]


def _rank_columns(values: FloatArray) -> FloatArray:
    """Return the centered midranks of each column of `values`."""
    ranks = np.empty(values.shape[::-1])
    for rank, column in zip(ranks, values.T):
        _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
        rank[:] = (2 * counts.cumsum() - counts - len(column))[inverse]
    return ranks.T


def _count_distinct_values(values: FloatArray) -> IntArray:
    """Return the number of distinct values in each column of `values`."""
    return 1 + np.count_nonzero(np.diff(np.sort(values, axis=0), axis=0), axis=0)


def _find_grouped_columns(values: FloatArray) -> NDArray[np.bool_]:
    """Return which columns of `values` hold integer codes, each of which occupies one run of rows."""
    run_counts = 1 + np.count_nonzero(np.diff(values, axis=0), axis=0)
    return (run_counts == _count_distinct_values(values)) & (values == values.round()).all(axis=0)


def _find_sorted_columns(values: FloatArray) -> NDArray[np.bool_]:
    """Return which nonconstant columns of `values` are grouped, or monotone apart from a few restarts."""
    steps = np.diff(values, axis=0)
    increase_counts, decrease_counts = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
    change_counts = increase_counts + decrease_counts
    is_monotone = MAX_FACTOR_LEVEL_COUNT * np.minimum(increase_counts, decrease_counts) <= change_counts
    return (change_counts > 0) & (is_monotone | _find_grouped_columns(values))


def _compute_autocorrelation_scores(centered: FloatArray) -> FloatArray:
    """Return the z-score of the lag-1 autocorrelation of each column of `centered`."""
    products = centered[1:] * centered[:-1]
    # The second bound applies to a rare class, for which a single adjacent pair would be significant otherwise.
    variances = np.maximum(np.square(centered).sum(axis=0) ** 2 / len(centered), np.square(products).max(axis=0))
    return products.sum(axis=0) / np.sqrt(variances + 1e-300)


def _assign_classes(keys: FloatArray, max_change_count: float) -> IntArray:
    """Return the run of equal rows to which each row belongs, in the columns of `keys` that rarely change."""
    is_change = np.diff(keys, axis=0) != 0
    is_class = is_change.sum(axis=0) <= max(max_change_count, 2)  # the indicator of a middle level changes twice
    return np.r_[0, np.cumsum(is_change[:, is_class].any(axis=1))]


def _subtract_class_means(values: FloatArray, classes: IntArray) -> FloatArray:
    """Return `values` minus their mean in each run of `classes`."""
    sizes = np.bincount(classes)
    return values - (np.add.reduceat(values, sizes.cumsum() - sizes) / sizes[:, None])[classes]


def _make_local_scorer(keys: FloatArray) -> Callable[[FloatArray], FloatArray]:
    """Return a function from columns to z-scores of serial dependence, for rows sorted by the columns of `keys`.

    Sorted independent rows are a function of the key plus white noise, so the two adjacent rows interpolate a row no
    better than two rows a few steps away. The score is that of a sign test of the two interpolation errors.
    """
    n = len(keys)
    lag = round(n ** (1 / 3))
    # The function may jump where a sorted class changes, so rows near such a change are omitted.
    class_indices = _assign_classes(keys, n / (4 * lag))
    rows = lag + np.flatnonzero(class_indices[2 * lag :] == class_indices[: -2 * lag])

    def compute_scores(values: FloatArray) -> FloatArray:
        """Return the z-score of each column of `values`."""
        near, far = (abs(2 * values[rows] - values[rows - k] - values[rows + k]) for k in (1, lag))
        return np.sign(far - near).sum(axis=0) / np.sqrt(max(len(rows), 1))

    return compute_scores


def _find_deterministic_columns(ranks: FloatArray) -> NDArray[np.bool_]:
    """Return which columns of `ranks` rarely reverse direction, as a smooth function of a sort key does."""
    steps = np.diff(ranks, axis=0)
    reversal_counts = (steps[1:] * steps[:-1] < 0).sum(axis=0)
    return (MAX_FACTOR_LEVEL_COUNT * reversal_counts <= len(ranks)) & (steps != 0).all(axis=0)


def _are_residuals_dependent(
    X: FloatArray, y: FloatArray, classes: IntArray, compute_scores: Callable[[FloatArray], FloatArray]
) -> bool:
    """Return whether the residuals of `y` on `classes`, and linearly on `X` unless it is too wide, are dependent."""
    n, p = X.shape
    y = (y - y[0]) / np.ptp(y, axis=0)
    residuals = _subtract_class_means(y, classes)
    basis = np.empty((n, 0))
    if n >= MIN_ROWS_PER_TERM * p:  # a larger regression would absorb the dependence of its residuals
        X = _subtract_class_means((X - X[0]) / (np.ptp(X, axis=0) + 1e-300), classes)
        variances, axes = np.linalg.eigh(X.T @ X)
        is_retained = variances > 1e-10 * n
        basis = X @ (axes[:, is_retained] / np.sqrt(variances[is_retained]))
        residuals -= basis @ (basis.T @ residuals)
    is_inexact = residuals.std(axis=0) > 1e-6 * y.std(axis=0)
    # Regression on autocorrelated columns gives independent errors a negative autocorrelation.
    bias = np.vdot(basis[1:], basis[:-1]) / np.sqrt(n)
    return bool((compute_scores(_rank_columns(residuals))[is_inexact] + bias > -ndtri(REFINEMENT_ALPHA / 2)).any())


def _fit_replicate_metric(X: FloatArray, column_indices: IntArray) -> ReplicateMetric | None:
    """Return a metric on `column_indices` if the rows of `X` form tight groups, each far from the previous group."""
    low, high = np.quantile(X[:, column_indices], [0.05, 0.95], axis=0)
    column_indices, low, high = (values[high > low] for values in (column_indices, low, high))
    if not len(column_indices):
        return None
    sd = ((X[:, column_indices].clip(low, high) - low) / (high - low)).std(axis=0) * (high - low)
    metric = ReplicateMetric(column_indices, low, high, 0.5**0.5 / sd)
    distances = metric.compute_distances(X)
    is_replicate = distances <= MAX_REPLICATE_DISTANCE
    null_fraction = np.mean(metric.compute_distances(X, len(X) // 10) <= MAX_REPLICATE_DISTANCE)
    # The largest distances may lie between two windows of the probe.
    boundary_distances = np.sort(distances[~is_replicate])[::-1][len(X) // WINDOW_SIZE :]
    if is_replicate.mean() - null_fraction < MIN_REPLICATE_FRACTION or not len(boundary_distances):
        return None
    return metric if np.median(boundary_distances) > 0.5 else None


def _stack_responses(responses: tuple[Response, ...], rows: IntArray) -> FloatArray:
    """Return `rows` of `responses` as columns, with classes numbered independently of their labels.

    Censored times become martingale residuals, because the censoring often depends on the order of entry.
    """
    if responses[0].events is not None:
        y = responses[0].take(rows)
        return HazardLoss.from_response(y, np.ones(len(rows))).encode_response(y)[:, :1]
    columns = [number_by_first_appearance(y.values[rows]) if y.is_categorical else y.values[rows] for y in responses]
    return np.stack(columns, axis=1, dtype=np.float64)


def _is_significant(scores: FloatArray) -> NDArray[np.bool_]:
    """Return which of the z-scores `scores` are significant at `DIAGNOSTIC_ALPHA`, with a Bonferroni correction."""
    return scores > -ndtri(DIAGNOSTIC_ALPHA / max(len(scores), 1))


def detect_row_dependence(data: Dataset) -> RowDependence | None:
    """Return the dependence between adjacent rows of `data`, or None. X is read only if y is autocorrelated."""
    if data.has_frequencies:  # they state that the observations are independent
        return None
    rows = _select_probe_rows(data)
    if len(rows) <= MAX_FACTOR_LEVEL_COUNT:  # every column may be a design factor
        return None
    y = _stack_responses(data.y, rows)
    if not _is_significant(_compute_autocorrelation_scores(_rank_columns(y))).any():
        return None
    with np.errstate(over="ignore", invalid="ignore"):  # The passes over all rows report values that are not finite.
        X = data.X.take(rows)
        if not np.isfinite(np.ptp(X, axis=0)).all():
            return None
        # Exact duplicates are merged in any order.
        is_distinct = np.r_[True, (X[1:] != X[:-1]).any(axis=1) | (y[1:] != y[:-1]).any(axis=1)]
        if is_distinct.sum() <= MAX_FACTOR_LEVEL_COUNT:
            return None
        keys = y if data.y[0].events is None else np.column_stack(data.y[0].take(rows).key_columns)
        is_sorted_by_response = bool(_find_sorted_columns(keys[is_distinct]).any())
        return _classify_dependence(X[is_distinct], y[is_distinct], data.X.schema.source_columns, is_sorted_by_response)


def _classify_dependence(
    X: FloatArray, y: FloatArray, source_columns: IntArray, is_sorted_by_response: bool
) -> RowDependence | None:
    """Return the dependence between adjacent rows of `X` and `y`. `source_columns` maps columns to variables."""
    is_key = np.isin(source_columns, source_columns[_find_sorted_columns(X)])
    is_tested_column = ~is_key & (_count_distinct_values(X) > MAX_FACTOR_LEVEL_COUNT)
    y_ranks = _rank_columns(y)
    is_autocorrelated = _is_significant(_compute_autocorrelation_scores(y_ranks))
    if not is_tested_column.any() or not is_autocorrelated.any():
        return None
    classes = _assign_classes(X[:, is_key], len(X) / MIN_CLASS_SIZE)

    if metric := _fit_replicate_metric(X, np.flatnonzero(is_tested_column)):
        group_count = metric.assign_groups(Table([X]))[-1] + 1
        # If the groups are the classes of y, holding out a group would remove its class from the training rows.
        are_classes = _find_grouped_columns(y) & (2 * _count_distinct_values(y) > group_count)
        if are_classes.any() or not _are_residuals_dependent(
            X, y[:, is_autocorrelated], classes, _compute_autocorrelation_scores
        ):
            return None
        return RowDependence(metric, is_sorted_by_response)
    if is_sorted_by_response:
        return None

    X_ranks = _rank_columns(X[:, is_tested_column])
    compute_scores: Callable[[FloatArray], FloatArray] = _compute_autocorrelation_scores
    if is_key.any():
        compute_scores = _make_local_scorer(X[:, is_key])
        X_ranks = X_ranks[:, ~_find_deterministic_columns(X_ranks)]
    is_autocorrelated &= _is_significant(compute_scores(y_ranks))
    if not is_autocorrelated.any() or not _is_significant(compute_scores(X_ranks)).any():
        return None
    return RowDependence() if _are_residuals_dependent(X, y[:, is_autocorrelated], classes, compute_scores) else None
