"""Weighted least squares, from which the columns of one variable can be dropped without another factorization."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from .._typing import FloatArray, IntArray
from .conventions import RANK_TOLERANCE

MIN_ROWS_PER_COLUMN = 2  # with fewer, a fit leaves too few degrees of freedom to estimate its own error
ROUNDING_TOLERANCE = 1e-11  # a variance below this fraction of its reference is rounding error


class RowStructure(NamedTuple):
    """The weights of the rows, their clusters, and the row indices of each cross-validation fold."""

    weights: FloatArray  # they sum to 1
    clusters: IntArray | None
    folds: list[IntArray]

    def sum_by_cluster(self, values: FloatArray) -> FloatArray:
        """Return the sum of the rows of `values` in each cluster; `values` itself if there are no clusters."""
        if self.clusters is None:
            return values
        n = len(values)
        return np.asarray(csr_array((np.ones(n), self.clusters, np.arange(n + 1))).T @ values)


def orthonormalize_columns(columns: FloatArray, weights: FloatArray) -> FloatArray:
    """Return a basis of `columns` that is orthonormal under `weights`. A mean square of 1 is the reference scale."""
    variances, axes = np.linalg.eigh(columns.T * weights @ columns)
    is_kept = variances > ROUNDING_TOLERANCE
    return np.asarray(columns @ (axes[:, is_kept] / np.sqrt(variances[is_kept])))


class Design:
    """An intercept and the standardized `columns`, of which column i belongs to the variable `variable_ids[i]`."""

    def __init__(self, columns: FloatArray, variable_ids: IntArray, rows: RowStructure) -> None:
        self.columns = columns
        self.variable_ids = variable_ids
        self.rows = rows
        centered = columns - rows.weights @ columns
        variances, axes = np.linalg.eigh(centered.T * rows.weights @ centered)
        is_kept = variances > ROUNDING_TOLERANCE
        self._axes, self._sd = axes[:, is_kept], np.sqrt(variances[is_kept])
        # Orthonormal under the weights, with the intercept last.
        self.basis = np.c_[centered @ (self._axes / self._sd), np.ones(len(columns))]

    def add_columns(self, columns: list[FloatArray], variable_ids: list[int]) -> Design:
        """Return the design that also has each block of `columns`, for the variable at its index in `variable_ids`."""
        if not columns:
            return self
        added_ids = np.repeat(variable_ids, [block.shape[1] for block in columns])
        return Design(np.hstack([self.columns, *columns]), np.r_[self.variable_ids, added_ids], self.rows)

    @cached_property
    def leverages(self) -> FloatArray:
        """The diagonal of the hat matrix."""
        return np.asarray(self.rows.weights * np.einsum("ij,ij->i", self.basis, self.basis))

    @cached_property
    def fold_factors(self) -> list[tuple[FloatArray, FloatArray]]:
        """For each fold: its rows of `basis`, and the inverse Gram matrix of the other rows."""
        # The ridge sets a coefficient to 0 if only the fold's own rows determine it, as for a rare level.
        identity = (1 + RANK_TOLERANCE) * np.eye(self.basis.shape[1])
        blocks = [self.basis[fold] for fold in self.rows.folds]
        return [
            (block, np.linalg.inv(identity - block.T * self.rows.weights[fold] @ block))
            for fold, block in zip(self.rows.folds, blocks)
        ]

    def make_regression(self, dropped_variable: int | None = None) -> Regression:
        """Return the regression on all columns except those of `dropped_variable`."""
        axes = self._axes[self.variable_ids == dropped_variable]
        if not len(axes):
            return Regression(self, np.zeros((self.basis.shape[1], 0)))
        # The other columns span any combination of these columns that has a component outside the row space.
        fractions, combinations = np.linalg.eigh(axes @ axes.T)
        directions = (combinations[:, fractions > 1 - RANK_TOLERANCE].T @ axes / self._sd).T
        return Regression(self, np.linalg.qr(np.r_[directions, np.zeros((1, directions.shape[1]))]).Q)


class Regression:
    """Least squares on `design.basis`, with coefficients orthogonal to the orthonormal `dropped_directions`."""

    def __init__(self, design: Design, dropped_directions: FloatArray) -> None:
        self.design = design
        self.rows = design.rows
        self.dropped_directions = dropped_directions
        self.residual_df = len(design.basis) - design.basis.shape[1] + dropped_directions.shape[1]

    @cached_property
    def leverages(self) -> FloatArray:
        """The diagonal of the hat matrix."""
        dropped = self.design.basis @ self.dropped_directions
        return np.asarray(self.design.leverages - self.rows.weights * np.einsum("ij,ij->i", dropped, dropped))

    def compute_residuals(self, values: FloatArray) -> FloatArray:
        """Return the residuals of each column of `values`."""
        coefficients = values.T * self.rows.weights @ self.design.basis
        coefficients -= coefficients @ self.dropped_directions @ self.dropped_directions.T
        return np.asarray(values - (coefficients @ self.design.basis.T).T)

    def compute_cluster_leverages(self, values: FloatArray) -> FloatArray:
        """Return the Rayleigh quotient of each cluster's block of the hat matrix, at the vector `values`."""
        if self.rows.clusters is None:
            return self.leverages
        weighted = values * self.rows.weights
        sums = self.rows.sum_by_cluster(self.design.basis * weighted[:, None])
        projected = (sums**2).sum(axis=1) - ((sums @ self.dropped_directions) ** 2).sum(axis=1)
        return np.asarray(projected / (np.bincount(self.rows.clusters, values * weighted) + 1e-300))

    def compute_held_out_residuals(self, residuals: FloatArray) -> FloatArray:
        """Convert the `residuals` of this regression to those of the regressions without each row's fold."""
        held_out = residuals.copy()
        dropped = self.dropped_directions
        for fold, (block, inverse) in zip(self.rows.folds, self.design.fold_factors):
            change = inverse @ (block.T @ (residuals[fold] * self.rows.weights[fold, None]))
            if dropped.size:
                constrained = inverse @ dropped
                change -= constrained @ np.linalg.solve(dropped.T @ constrained, dropped.T @ change)
            held_out[fold] += block @ change
        return held_out
