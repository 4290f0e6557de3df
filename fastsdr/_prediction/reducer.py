"""Convert encoded rows of X to the inputs of a conditional model, and map a prediction over a table in chunks."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._data import Table
from .._data.column_blocks import SparseBlock
from .._kernels.projection import project_bounded_rows
from .._kernels.rows import ColumnScaler
from .._moments.map_reduce import CHUNK_SIZE, Projection
from .._parallel import enter_public_call, map_parallel
from .._typing import FloatArray, IntArray
from .outlier_bounds import OutlierBounds

MAX_CHUNK_ROWS = 2**14  # Rows that one task predicts.
MAX_DRAW_COUNT = 64  # Combinations of levels over which the prediction for unknown levels is averaged.
NO_SENTINELS: IntArray = np.empty(0, np.int64)
SINGLE_DRAW = np.ones(1)

# From inputs and the weights of m draws, to predictions. Each m consecutive rows of the inputs belong to one row of X.
type PredictFunction = Callable[[FloatArray, FloatArray], NDArray[Any]]


def average_draws(values: FloatArray, draw_weights: FloatArray) -> FloatArray:
    """Return the weighted average of each `len(draw_weights)` consecutive rows of `values`."""
    if len(draw_weights) == 1:
        return values
    return draw_weights @ values.reshape(-1, len(draw_weights), values.shape[1])


class Reducer:
    """The map from a row to its reduced predictors, followed by an indicator for each of `sentinels`.

    The column's median replaces a value outside `outlier_bounds`. A sentinel is a group of such values that is large
    enough for its own prediction: index j stands for the low outliers of column j, and p + j for the high ones.
    """

    def __init__(
        self,
        mean: FloatArray,
        directions: FloatArray,
        outlier_bounds: OutlierBounds | None = None,
        sentinels: IntArray = NO_SENTINELS,
    ) -> None:
        self.mean = mean
        self.directions = directions
        self.outlier_bounds = outlier_bounds
        self.sentinels = sentinels
        scaler = ColumnScaler(np.ascontiguousarray(mean), np.ones(len(mean)))
        self._projection = Projection(scaler, directions) if directions.shape[1] else None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Reducer, (self.mean, self.directions, self.outlier_bounds, self.sentinels)  # The projection is per CPU.

    @cached_property
    def _bounded_projection(self) -> tuple[FloatArray, FloatArray, int]:
        """The `limits` and `matrix` of `project_bounded_rows`, and the number of inputs. Infinity is out of bounds."""
        max_float = np.finfo(np.float64).max
        low, _, high = self.outlier_bounds or (-np.inf, None, np.inf)
        limits = np.array(np.broadcast_arrays(low, self.mean, high), np.float64).clip(-max_float, max_float)
        return limits, np.ascontiguousarray(self.directions), self.directions.shape[1] + len(self.sentinels)

    def try_compute_inputs(self, rows: FloatArray) -> FloatArray | None:
        """Return the inputs for a few C-contiguous encoded `rows`, or None if a value is an outlier or not finite."""
        limits, matrix, input_count = self._bounded_projection
        inputs = np.zeros((len(rows), input_count))
        return inputs if project_bounded_rows(rows, limits, matrix, inputs) else None

    def _project(self, X: Table, threads: int | None) -> FloatArray:
        """Return `(X - mean) @ directions`."""
        if self._projection:
            return self._projection(X, threads)
        X.check_finite()
        return np.empty((X.n, 0))

    def _compute_chunk_inputs(self, chunk: Table) -> FloatArray:
        """Return the inputs for the few rows of `chunk`, on the calling thread."""
        if not (bounds := self.outlier_bounds):
            return self._project(chunk, 1)
        values = chunk.take(slice(None))
        is_high, columns = np.divmod(self.sentinels, chunk.p)
        indicators = np.where(
            is_high, values[:, columns] > bounds.high[columns], values[:, columns] < bounds.low[columns]
        )
        is_outlier = bounds.find_outliers(values) & np.isfinite(values)
        if chunk.encoding:  # Basis functions are monotone, so their medians are their values at the column's median.
            is_outlier = chunk.encoding.extend_to_basis(is_outlier)
        np.copyto(values, bounds.median, where=is_outlier)
        return np.concatenate([self._project(Table([values]), 1), indicators], axis=1)

    def _map_chunks(
        self, function: Callable[[Table], NDArray[Any]], X: Table, width: int, threads: int | None
    ) -> NDArray[Any]:
        """Concatenate `function` of each chunk of `X`, where a row needs `width` values of working memory."""
        size = max(min(2 * CHUNK_SIZE // width, MAX_CHUNK_ROWS, 16 * CHUNK_SIZE // X.p), 1)
        try:
            with enter_public_call(X.n, 1):
                if X.n <= size and X.is_kernel_readable:
                    return function(X)
                chunks = [slice(start, start + size) for start in range(0, max(X.n, 1), size)]
                return np.concatenate(map_parallel(lambda rows: function(X.to_kernel_readable(rows)), chunks, threads))
        except ValueError:
            X.check_finite()  # Report the row's index in X, not in its chunk.
            raise

    def compute_inputs(self, X: Table, threads: int | None) -> FloatArray:
        """Return the inputs for all rows of `X`."""
        if self.outlier_bounds:
            return self._map_chunks(self._compute_chunk_inputs, X, 1, threads)
        return self._project(X, threads)

    def _draw_level_offsets(self, factor_columns: list[slice]) -> tuple[FloatArray, FloatArray]:
        """Return the change in the inputs from the average to each combination of levels, and its probability."""
        offsets, weights = np.zeros((1, self.directions.shape[1])), SINGLE_DRAW
        for columns in factor_columns:
            proportions, effects = self.mean[columns].clip(min=0), self.directions[columns]
            offsets = (offsets[:, None] + (effects - proportions @ effects)).reshape(-1, effects.shape[1])
            weights = np.outer(weights, proportions / proportions.sum()).ravel()
            if len(weights) > MAX_DRAW_COUNT:  # Take a systematic sample along the first direction.
                order = np.argsort(offsets[:, 0])
                targets = (np.arange(MAX_DRAW_COUNT) + 0.5) / MAX_DRAW_COUNT
                offsets = offsets[order[np.searchsorted(weights[order].cumsum(), targets)]]
                weights = np.full(MAX_DRAW_COUNT, 1 / MAX_DRAW_COUNT)
        return np.pad(offsets, ((0, 0), (0, len(self.sentinels)))), weights

    def _iterate_unknown_levels(self, chunk: Table) -> Iterator[tuple[IntArray, list[slice]]]:
        """Yield each group of rows in which the same factors have an unknown level, and those factors' columns.

        The encoding gives such a row the proportions of all levels, where another row has a single 1.
        """
        masks, factor_columns = [], []
        for block, columns in chunk.iterate_blocks():
            if type(block) is SparseBlock and block.matrix.nnz > block.matrix.shape[0]:
                is_factor = (
                    chunk.encoding and chunk.encoding.source_columns[columns.start] in chunk.encoding.factors_by_column
                )
                if is_factor and self.directions[columns].any():
                    masks.append((np.diff(block.matrix.indptr) > 1)[block.row_indices])
                    factor_columns.append(columns)
        if masks:
            patterns, indices = np.unique(np.array(masks).T, axis=0, return_inverse=True)
            for index in np.flatnonzero(patterns.any(axis=1)):
                yield np.flatnonzero(indices == index), [factor_columns[j] for j in np.flatnonzero(patterns[index])]

    def map_rows(self, predict: PredictFunction, X: Table, width: int, threads: int | None) -> NDArray[Any]:
        """Return `predict` for each row of `X`, with an unknown level averaged over the factor's levels.

        A row needs about `width` values of working memory.
        """

        def predict_chunk(chunk: Table) -> NDArray[Any]:
            """Return the predictions for `chunk`."""
            inputs = self._compute_chunk_inputs(chunk)
            predictions = predict(inputs, SINGLE_DRAW)
            for row_indices, factor_columns in self._iterate_unknown_levels(chunk) if chunk.encoding else ():
                offsets, weights = self._draw_level_offsets(factor_columns)
                for rows in np.array_split(row_indices, len(row_indices) * len(weights) * width // CHUNK_SIZE + 1):
                    predictions[rows] = predict((inputs[rows, None] + offsets).reshape(-1, inputs.shape[1]), weights)
            return predictions

        return self._map_chunks(predict_chunk, X, width, threads)
