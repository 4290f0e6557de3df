"""Debias the marginal effects with a partially linear model: a series in the reduced predictors, plus every column.

The linear terms estimate what selection or shrinkage left out of the reduced predictors. For a linear link, or at
dimension 0, the effects are the coefficients of ordinary least squares.
"""

import numpy as np

from ..._data import Response, check_memory
from ..._prediction.conditional import ClassModel, ConditionalModel
from ..._typing import FloatArray
from ..outliers import find_isolated_values
from .contrasts import Contrasts
from .rows import Chunk, Rows
from .sandwich import Estimates, LeastSquares, count_degrees_of_freedom, find_aliased_contrasts, summarize_influence
from .series import OutputReader, fit_series


def _encode_response(rows: Rows, y: Response, model: ConditionalModel) -> tuple[Rows, OutputReader, float]:
    """Return the rows with a usable `y`, a reader of the outputs whose means `model` predicts, and their unit."""
    if y.is_missing is not None:
        rows = rows.select(~y.is_missing[rows.indices])
    if isinstance(model, ClassModel):
        _, first_indices, codes = np.unique(y.values, return_index=True, return_inverse=True)
        indicators = (y.take(first_indices).to_original()[:, None] == model.decoder.classes) + 0.0
        return rows, lambda indices: indicators[codes[indices]], 1.0
    values = y.to_numeric(model.origin)
    rows = rows.select(~find_isolated_values(values[rows.indices]) | (rows.frequencies > 1))
    center = np.median(values[rows.indices])
    unit = float(abs(values[rows.indices] - center).max()) or 1.0
    return rows, lambda indices: (values[indices, None] - center) / unit, unit


def estimate_effects(
    rows: Rows, y: Response, model: ConditionalModel, directions: FloatArray, contrasts: Contrasts, rank: int
) -> tuple[Estimates, float]:
    """Estimate the effects on the response `y`, with shape (outputs, p). Return them and their unit.

    `model` gives the type of `y` and the order of its classes, and `rank` is that of X. An aliased effect is NaN.
    """
    rows, read_outputs, unit = _encode_response(rows, y, model)
    p, output_count = len(directions), read_outputs(rows.indices[:1]).shape[1]
    count_degrees_of_freedom(rows, rank + 1)
    check_memory(16 * output_count * p**2, f"the covariance of {p} marginal effects", "use fewer columns")
    basis = fit_series(rows, directions, read_outputs, output_count, rank).basis
    width = output_count * p + basis.size

    def make_table(chunk: Chunk) -> FloatArray:
        """Return the weighted design and outputs."""
        table = np.c_[chunk.X, basis.evaluate(chunk.X @ directions).T, read_outputs(chunk.indices)]
        return table * np.sqrt(chunk.weights)[:, None]

    def compute_sums(chunk: Chunk) -> list[FloatArray]:
        """Return the Gram matrix of the table, and the weighted sums of the effects that vary over the rows."""
        table, slopes = make_table(chunk), np.zeros((contrasts.count, p))
        for j in contrasts.splines:
            columns, row_slopes = contrasts.compute_basis_slopes(chunk.X, j)
            slopes[j, columns] = chunk.weights @ row_slopes
        series_effects = contrasts.compute_series_effects(basis, directions, chunk.X, lambda x: x @ chunk.weights)
        return [table.T @ table, np.c_[slopes, series_effects]]

    gram, contrast_matrix = rows.sum_over_chunks(compute_sums, width)
    solution = LeastSquares.from_gram(gram, output_count)
    df = count_degrees_of_freedom(rows, solution.rank)
    varying_effects = (contrast_matrix @ solution.coefficients).T
    contrast_matrix[:, :p] += contrasts.make_linear_contrasts()
    effects = (contrast_matrix @ solution.coefficients).T
    link = basis.combine(solution.coefficients[p:])
    whitened_contrasts = contrast_matrix @ solution.whitener

    def summarize_chunk(chunk: Chunk) -> list[FloatArray]:
        """Summarize the influence through the average over rows, the scales and proportions, and the coefficients."""
        row_effects = contrasts.compute_series_effects(link, directions, chunk.X, np.asarray).transpose(1, 2, 0)
        influence = row_effects - varying_effects[:, None]
        for j in contrasts.splines:
            columns, row_slopes = contrasts.compute_basis_slopes(chunk.X, j)
            influence[:, :, j] += (row_slopes @ solution.coefficients[columns]).T
        influence += effects[:, None] * ((chunk.X[:, : contrasts.count] ** 2 - 1) * (contrasts.is_numeric / 2))
        for levels in contrasts.factors:
            influence[:, :, levels] -= (effects[:, levels] * contrasts.sd[levels] @ chunk.X[:, levels].T)[:, :, None]
        influence *= chunk.weights[:, None]
        whitened, residuals = solution.compute_residuals(
            make_table(chunk), chunk, rows.observation_count - solution.rank
        )
        influence += residuals.T[:, :, None] * (whitened @ whitened_contrasts.T)
        return summarize_influence(np.ascontiguousarray(chunk.sum_by_unit(influence)), chunk)

    sums = rows.sum_over_chunks(summarize_chunk, width)
    is_aliased = find_aliased_contrasts(contrast_matrix, solution.null_space)
    return Estimates.from_influence(np.where(is_aliased, np.nan, effects), sums, df), unit
