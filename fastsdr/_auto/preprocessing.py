"""Prepare a sample for the search: remove outliers, merge duplicate rows, sort the rows by value, and standardize."""

from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csc_array, hstack

from .._data import DEFAULT_SLICES, EMPTY, ColumnSchema, Dataset, Encoding, Response, Table
from .._data.column_blocks import CONVERSION_CHUNK_SIZE, SparseBlock
from .._decomposition.whitening import CONSTANT_X_MESSAGE, standardize_in_place
from .._kernels.rows import ColumnScaler
from .._moments.duplicates import are_duplicates
from .._moments.map_reduce import Projection
from .._moments.sampling import make_projection_vector
from .._moments.slicing import require_slice_count, slice_response
from .._prediction.decoders import number_by_first_appearance
from .._prediction.outlier_bounds import OutlierBounds
from .._typing import FloatArray, IntArray
from .conventions import MIN_ROWS_PER_TERM
from .ordered_sample import DependenceType
from .outliers import MAX_OUTLIER_FRACTION, MIN_DISTANCE_RATIO, are_informative, compute_outlier_bounds
from .sparse_columns import SampleMatrix, SparseColumns, compute_magnitude_range, replace_columns, standardize_sparse

FOLD_COUNT = 5  # maximum number of cross-validation folds


class SearchSample(NamedTuple):
    """The preprocessed rows on which the subspace search runs."""

    X: SampleMatrix  # each column with mean 0 and variance 1, or all 0
    y: tuple[Response, ...]
    weights: FloatArray  # with mean 1
    clusters: IntArray | None  # numbered by first appearance
    mean: FloatArray
    sd: FloatArray  # 0 for a constant column
    outlier_bounds: OutlierBounds
    outlier_counts: IntArray  # number of low and of high outliers in each column
    excluded_count: int  # number of rows excluded for containing an outlier
    duplicate_count: int
    schema: ColumnSchema
    dependence_type: DependenceType | None = None  # set if `clusters` was derived from the row order
    positions: IntArray | None = None  # for serial dependence: the rank of each row in the original order

    @property
    def weights_and_clusters(self) -> tuple[FloatArray, IntArray | None]:
        """The arguments of `compute_effective_sample_size` for this sample."""
        return self.weights, self.clusters

    def mask_columns(self, is_kept: NDArray[np.bool_]) -> SearchSample:
        """Return a copy in which the columns outside `is_kept` are constant, so that column indices stay valid."""
        return self._replace(X=self.X * is_kept, sd=self.sd * is_kept)


def _compute_sort_keys(X: FloatArray | csc_array, threads: int | None) -> FloatArray:
    """Return a sort key for each row of `X` that depends on neither the row order nor the units of the columns."""
    if isinstance(X, np.ndarray):
        low, high, table = X.min(axis=0), X.max(axis=0), Table([X])
    else:
        low, high, table = X.min(axis=0).toarray(), X.max(axis=0).toarray(), Table([SparseBlock.from_scipy(X)])
    half_range = high / 2 - low / 2
    scaler = ColumnScaler(low, 1 / np.where(half_range > 1e-300, half_range, np.inf))
    return Projection(scaler, make_projection_vector(X.shape[1]))(table, threads)[:, 0]


def _iterate_columns(X: FloatArray | csc_array, row_indices: IntArray) -> Iterable[FloatArray]:
    """Return the columns of `X[row_indices]` one at a time, as dense vectors; if sparse, the densest first."""
    if isinstance(X, np.ndarray):
        return (column[row_indices] for column in X.T)
    X = X[row_indices]
    columns = SparseColumns(X, np.zeros(X.shape[1]))
    return (columns[:, j] for j in np.argsort(-np.diff(X.indptr)))


def find_repeats(columns: list[FloatArray]) -> NDArray[np.bool_]:
    """Return whether each row equals the previous row in all `columns`."""
    return np.concatenate([[False], np.logical_and.reduce([column[1:] == column[:-1] for column in columns])])


def _find_outliers(X: FloatArray, y: Response, is_exempt: NDArray[np.bool_]) -> tuple[OutlierBounds, NDArray[np.bool_]]:
    """Return the outlier bounds and the outlier mask of `X`, without informative values and columns `is_exempt`."""
    bounds = compute_outlier_bounds(X)
    bounds.low[is_exempt] = -np.inf
    bounds.high[is_exempt] = np.inf
    is_outlier = bounds.find_outliers(X)
    if is_outlier.any():
        # With this many slices, outliers cannot be most of one, as a subpopulation can.
        requirements = require_slice_count(round(1 / (2 * MAX_OUTLIER_FRACTION)), min_default_size=1)
        labels = slice_response(y, EMPTY, DEFAULT_SLICES, requirements).assign_slices((y,))
        for j in np.flatnonzero(is_outlier.any(axis=0)):
            if are_informative(X[is_outlier[:, j], j], labels[is_outlier[:, j]], labels):
                bounds.low[j] = -np.inf
                bounds.high[j] = np.inf
                is_outlier[:, j] = False
    return bounds, is_outlier


class _Outliers(NamedTuple):
    """The outliers of a matrix."""

    bounds: OutlierBounds
    counts: IntArray  # number of low and of high outliers in each column
    has_outlier: NDArray[np.bool_]  # for each row


def _impute_outliers(X: FloatArray, y: Response, encoding: Encoding | None) -> _Outliers:
    """Find the outliers of `X`, and replace them in place by the medians of their columns.

    Indicators have no outliers, and the basis columns of a spline have those of its linear term.
    """
    n, p = X.shape
    indices = np.flatnonzero(~encoding.is_indicator) if encoding else np.arange(p)
    bounds, counts = np.repeat([[-np.inf], [0.0], [np.inf]], p, axis=1), np.zeros((2, p), np.int64)
    has_outlier = np.zeros(n, bool)
    if len(indices):
        values = X if len(indices) == p else X.take(indices, axis=1)
        examined_bounds, is_outlier = _find_outliers(values, y, indices >= (encoding.basis_start if encoding else p))
        bounds[:, indices] = examined_bounds
        if is_outlier.any():
            has_outlier = is_outlier.any(axis=1)
            counts[:, indices] = examined_bounds.count_outliers(values[has_outlier])
            mask = np.zeros((has_outlier.sum(), p), bool)
            mask[:, indices] = is_outlier[has_outlier]
            X[has_outlier] = np.where(encoding.extend_to_basis(mask) if encoding else mask, bounds[1], X[has_outlier])
    return _Outliers(OutlierBounds(*bounds), counts, has_outlier)


def _impute_sparse_outliers(X: csc_array, y: Response, encoding: Encoding | None) -> tuple[csc_array, _Outliers]:
    """Return a copy of `X` with the outliers replaced as by `_impute_outliers`, and those outliers.

    A column with median 0 is examined only if it has enough nonzero values for a tail, and they differ enough in size.
    """
    n, p = X.shape
    low, high = compute_magnitude_range(X)
    entry_counts = np.diff(X.indptr)
    has_tail = (entry_counts > MIN_ROWS_PER_TERM) & (high / MIN_DISTANCE_RATIO >= low)
    is_examined = has_tail | (2 * entry_counts >= n - 1)
    indices = np.flatnonzero(is_examined & ~encoding.is_indicator if encoding else is_examined)
    bounds = np.repeat([[-np.inf], [0.0], [np.inf]], p, axis=1)
    counts, has_outlier = np.zeros((2, p), np.int64), np.zeros(n, bool)
    chunks = []
    chunk_width = CONVERSION_CHUNK_SIZE // n + 1
    for start in range(0, len(indices), chunk_width):
        columns = indices[start : start + chunk_width]
        chunk = X[:, columns].toarray()
        bounds[:, columns], counts[:, columns], has_chunk_outlier = _impute_outliers(chunk, y, None)
        has_outlier |= has_chunk_outlier
        chunks.append(csc_array(chunk))
    if has_outlier.any():
        X = replace_columns(X, indices, hstack(chunks))
    return X, _Outliers(OutlierBounds(*bounds), counts, has_outlier)


def _assign_blocks(positions: IntArray) -> IntArray:
    """Return the contiguous block of each of `positions`, a permutation. Each fold consists of whole blocks.

    Both the number and the length of the blocks grow with the row count, so that their variance is consistent.
    """
    block_count = FOLD_COUNT * ceil(len(positions) ** (1 / 3) / 2)
    return positions * block_count // len(positions)


def preprocess_sample(data: Dataset, dependence_type: DependenceType | None = None) -> SearchSample:
    """Return the search sample for `data`, whose X must be a finite float64 copy because it is modified in place.

    X is one block, which stays sparse if it is.
    If `dependence_type` is "serial", the clusters of `data` are row indices, and become contiguous blocks.
    """
    X, weights = data.X.blocks[0], data.get_full_weights()
    if type(X) is SparseBlock:
        X, outliers = _impute_sparse_outliers(X.to_csr().tocsc(), data.y[0], data.X.encoding)
    else:
        outliers = _impute_outliers(X, data.y[0], data.X.encoding)
    # If there are too many rows to exclude, they are kept with the imputed medians.
    is_excluded = outliers.has_outlier & (2 * outliers.has_outlier.sum() <= len(weights))

    keys = _compute_sort_keys(X, data.threads)
    order = np.argsort(keys)
    if find_repeats([keys[order]]).any():
        order = np.lexsort([weights, *data.response_key_columns, keys])
    order = order[~is_excluded[order]]
    weights, duplicate_count = weights[order], 0
    is_repeat = find_repeats([keys[order], *(column[order] for column in data.response_key_columns)])
    if is_repeat.any() and not data.has_frequencies:
        distinct_indices = order[~is_repeat]
        responses = [column[distinct_indices] for column in data.response_key_columns]
        starts = np.flatnonzero(~is_repeat)
        if are_duplicates(
            _iterate_columns(X, distinct_indices),
            responses,
            keys[distinct_indices],
            np.diff(starts, append=len(order)) - 1.0,
        ):
            order = distinct_indices
            weights = np.add.reduceat(weights, starts)
            duplicate_count = int(is_repeat.sum())

    X = X[order]
    if isinstance(X, np.ndarray):
        mean, sd = standardize_in_place(X, weights / weights.sum())
    else:
        X, mean, sd = standardize_sparse(X, weights / weights.sum())
    if not sd.any():
        raise ValueError(CONSTANT_X_MESSAGE)
    clusters = positions = None
    if data.clusters is not None:
        labels = data.clusters.values[order]
        if dependence_type == "serial":
            positions = np.argsort(np.argsort(labels, kind="stable"))
        clusters = number_by_first_appearance(labels if positions is None else _assign_blocks(positions))
    return SearchSample(
        X=X,
        y=tuple(y.take(order) for y in data.y),
        weights=weights / weights.mean(),
        clusters=clusters,
        mean=mean,
        sd=sd,
        outlier_bounds=outliers.bounds,
        outlier_counts=outliers.counts,
        excluded_count=int(is_excluded.sum()),
        duplicate_count=duplicate_count,
        schema=data.X.schema,
        dependence_type=dependence_type,
        positions=positions,
    )


def assign_stratified_folds(sample: SearchSample, strata: NDArray[np.generic]) -> list[IntArray]:
    """Return the row indices of each fold, stratified by `strata`, with each cluster of `sample` in a single fold.

    The folds of serially dependent rows are contiguous instead of stratified.
    """
    if sample.positions is not None:
        contiguous_folds = sample.positions * FOLD_COUNT // len(strata)
        return [np.flatnonzero(contiguous_folds == fold) for fold in np.unique(contiguous_folds)]
    first_indices = (
        np.arange(len(strata)) if sample.clusters is None else np.unique(sample.clusters, return_index=True)[1]
    )
    shuffled = np.random.default_rng(0).permutation(len(first_indices))
    folds = np.empty(len(first_indices), np.int64)
    folds[shuffled[np.argsort(strata[first_indices[shuffled]], kind="stable")]] = (
        np.arange(len(first_indices)) % FOLD_COUNT
    )
    folds = folds if sample.clusters is None else folds[sample.clusters]
    return [np.flatnonzero(folds == fold) for fold in range(min(FOLD_COUNT, len(first_indices)))]
