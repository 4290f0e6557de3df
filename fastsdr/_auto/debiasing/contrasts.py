"""The changes in X that define the marginal effects, as in `Fit.marginal_effects`, applied to a series link."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from ..._typing import FloatArray, IntArray
from ..marginal_effects import RELATIVE_STEP
from ..preprocessing import SearchSample

MAX_DISCRETE_VALUE_COUNT = round(1 / RELATIVE_STEP)  # with more values, a derivative replaces their differences


class DifferentiableFunctions(Protocol):
    """Differentiable functions of the rows of u, such as a `Series`."""

    def evaluate(self, u: FloatArray) -> FloatArray:
        """Return the functions, with shape (functions, rows)."""

    def compute_gradients(self, u: FloatArray) -> FloatArray:
        """Return their derivatives, with shape (columns of u, functions, rows)."""


class Contrasts:
    """The contrasts of the columns of `sample`, for rows that are standardized by `mean` and `sd`.

    The basis columns of splines come after the first `count` columns, and have no contrast of their own.
    """

    def __init__(self, sample: SearchSample, mean: FloatArray, sd: FloatArray) -> None:
        encoding, self.count = sample.schema.encoding, sample.schema.basis_start
        self.mean, self.sd = mean, sd
        self.is_numeric = sd[: self.count] > 0
        self.factors: list[IntArray] = []  # the columns of the levels that occur
        for columns in map(encoding.get_factor_slice, encoding.factors) if encoding else ():
            levels = np.arange(self.count)[columns]
            self.factors.append(levels[sd[levels] > 0])
            self.is_numeric[levels] = False
        self.splines = {
            int(columns[0]): (spline, columns[1:])
            for spline, columns in (zip(encoding.splines, encoding.spline_indices) if encoding else ())
            if sd[columns[0]] and sample.sd[columns[0]]
        }
        self.values: dict[int, FloatArray] = {}  # the sorted values of each discrete column and each spline
        first_rows = np.sort(np.asarray(sample.X[: 2 * MAX_DISCRETE_VALUE_COUNT])[:, : self.count], axis=0)
        may_be_discrete = np.count_nonzero(np.diff(first_rows, axis=0), axis=0) < MAX_DISCRETE_VALUE_COUNT
        for j in {*np.flatnonzero(self.is_numeric & may_be_discrete).tolist(), *self.splines}:
            values = np.unique(sample.X[:, j])
            if j in self.splines or 1 < len(values) <= MAX_DISCRETE_VALUE_COUNT:
                self.values[j] = values * (sample.sd[j] / sd[j]) + (sample.mean[j] - mean[j]) / sd[j]

    def make_linear_contrasts(self) -> FloatArray:
        """Return the matrix that maps the coefficients of a linear function to its effects, ignoring basis columns."""
        matrix = np.eye(self.count, len(self.sd)) * self.is_numeric[:, None]
        for levels in self.factors:
            matrix[np.ix_(levels, levels)] = (np.eye(len(levels)) - self.mean[levels]) / self.sd[levels]
        return matrix

    def _compute_changes(self, X: FloatArray, j: int) -> tuple[IntArray, list[FloatArray]]:
        """Return column `j` with any basis columns, and their changes at both ends of its finite difference."""
        values, x = self.values[j], X[:, j]
        if len(values) <= MAX_DISCRETE_VALUE_COUNT:
            indices = np.searchsorted((values[1:] + values[:-1]) / 2, x)
            ends = [values.take(indices + offset, mode="clip") for offset in (-1, 1)]
        else:
            ends = [
                (x + step).clip(np.minimum(values[0], x), np.maximum(values[-1], x))
                for step in (-RELATIVE_STEP, RELATIVE_STEP)
            ]
        if j not in self.splines:
            return np.array([j]), [(end - x)[:, None] for end in ends]
        spline, basis = self.splines[j]
        divisors = np.where(self.sd[basis] > 0, self.sd[basis], np.inf)
        bases = ((spline.compute_basis(self.mean[j] + self.sd[j] * end) - self.mean[basis]) / divisors for end in ends)
        return np.r_[j, basis], [np.c_[end - x, end_basis - X[:, basis]] for end, end_basis in zip(ends, bases)]

    def compute_basis_slopes(self, X: FloatArray, j: int) -> tuple[IntArray, FloatArray]:
        """Return the basis columns of the spline of column `j`, and their slopes in it at the rows of `X`."""
        columns, (below, above) = self._compute_changes(X, j)
        differences = above - below
        return columns[1:], differences[:, 1:] / differences[:, :1]

    def compute_series_effects(
        self,
        series: DifferentiableFunctions,
        directions: FloatArray,
        X: FloatArray,
        aggregate: Callable[[FloatArray], FloatArray],
    ) -> FloatArray:
        """Return the effect of each column, along axis 0, on `series` of `X @ directions`.

        `aggregate` is a linear map that is applied to each array of shape (..., functions, rows).
        """
        u = X @ directions
        effects = np.tensordot(directions[: self.count], aggregate(series.compute_gradients(u)), 1)
        for j in self.values:
            columns, changes = self._compute_changes(X, j)
            below, above = (series.evaluate(u + change @ directions[columns]) for change in changes)
            effects[j] = aggregate((above - below) / (changes[1][:, 0] - changes[0][:, 0]))
        for levels in self.factors:
            level_directions = directions[levels] / self.sd[levels, None]
            other_part = u - X[:, levels] @ directions[levels] - self.mean[levels] @ level_directions
            for level, shift in zip(levels, level_directions):
                effects[level] = aggregate(series.evaluate(other_part + shift))
            effects[levels] -= np.tensordot(self.mean[levels], effects[levels], 1)
        return effects
