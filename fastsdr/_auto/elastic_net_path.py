"""Regress targets on many columns with a group elastic net, tuned by generalized cross-validation (GCV).

The columns of one variable form a group, and a group enters for all targets at once.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._kernels.coordinate_descent import (
    ROW_MULTIPLE,
    DescentState,
    GroupedDesign,
    SparseDesign,
    solve_elastic_net,
    sweep_sparse_columns,
)
from .._parallel import raise_if_cancelled
from .._typing import FloatArray, IntArray
from .conventions import MAX_ITERATION_COUNT
from .least_squares import MIN_ROWS_PER_COLUMN
from .selection_rule import compute_effective_sample_size
from .sparse_columns import SampleMatrix, SparseColumns, repeat_by_entry, sum_by_column

RELATIVE_PENALTIES = np.geomspace(1, 1e-3, 43)[1:]  # the path, relative to the smallest penalty that selects nothing
L2_RATIO = 0.1  # ratio of the ridge penalty to the group penalty; it shares a coefficient among collinear columns
TOLERANCE = 0.02  # convergence threshold for the change in a coefficient, relative to the penalty


class ElasticNetFit(NamedTuple):
    """A solution on the path, restricted to the columns of its active groups."""

    column_indices: IntArray  # sorted
    variable_ids: IntArray  # the group of each of those columns
    coefficients: FloatArray  # one row per column, one column per target
    targets: FloatArray

    def rank_columns(self) -> IntArray:
        """Return `column_indices`, sorted by decreasing norm of the coefficients."""
        return self.column_indices[np.argsort(-np.linalg.norm(self.coefficients, axis=1).round(9), kind="stable")]

    def take_columns(self, is_kept: NDArray[np.bool_]) -> ElasticNetFit:
        """Return the fit restricted to the columns for which `is_kept` is true."""
        return self._replace(
            column_indices=self.column_indices[is_kept],
            variable_ids=self.variable_ids[is_kept],
            coefficients=self.coefficients[is_kept],
        )


def _estimate_df(state: DescentState, ranks: IntArray, penalty: float) -> float:
    """Return the degrees of freedom per target of `state`, the solution at `penalty` for groups of `ranks`.

    The norm of an active group counts as 1. Its other parameters count by the factor that shrinks them.
    """
    is_active = state.group_norms > 0
    norms, ranks = state.group_norms[is_active], ranks[is_active]
    factors = norms / (norms + penalty * np.sqrt(ranks))
    target_count = len(state.residuals)
    return float((1 + (ranks * target_count - 1) * factors).sum() / target_count)


class ElasticNetProblem:
    """The weighted regression of `targets` on `X`, in which columns with equal `variable_ids` form a group.

    The columns of `X` must have a scale near 1. Each group is centered and orthonormalized, so that the penalty does
    not depend on how its variable is encoded.
    """

    def __init__(self, X: FloatArray, variable_ids: IntArray, targets: FloatArray, weights: FloatArray) -> None:
        n, p = X.shape
        weights = weights / weights.sum()
        sizes = np.bincount(variable_ids)[variable_ids]
        self.order = np.lexsort([variable_ids, sizes])  # groups of equal size are adjacent, and are whitened together
        offsets = np.r_[0, np.flatnonzero(np.diff(variable_ids[self.order])) + 1, p]
        columns = np.zeros((p, n + -n % ROW_MULTIPLE))
        columns[np.argsort(self.order), :n] = X.T
        padded_weights = np.r_[weights, np.zeros(columns.shape[1] - n)]
        columns -= (columns @ padded_weights)[:, None]
        columns *= np.sqrt(padded_weights)
        self.whiteners = list[tuple[slice, FloatArray]]()
        ranks = []
        for size, start, count in zip(*np.unique(sizes[self.order], return_index=True, return_counts=True)):
            groups = columns[start : start + count].reshape(-1, size, columns.shape[1])
            variances, axes = np.linalg.eigh(groups @ groups.mT)
            is_kept = variances > 1e-9
            whiteners = axes / np.sqrt(np.where(is_kept, variances, np.inf))[:, None]
            if size == 1:
                groups *= whiteners
            else:
                groups[:] = whiteners.mT @ groups
            self.whiteners.append((slice(start, start + count), whiteners))
            ranks.append(is_kept.sum(axis=1))
        self.ranks = np.concatenate(ranks)
        self.design = GroupedDesign(columns, offsets, np.sqrt(np.maximum(self.ranks, 1.0)))
        residuals = np.zeros((targets.shape[1], columns.shape[1]))
        residuals[:, :n] = (targets - weights @ targets).T * np.sqrt(weights)
        self.state = DescentState(np.zeros((p, len(residuals))), residuals, np.zeros(len(self.ranks)))
        squared_norms = np.add.reduceat(((columns @ residuals.T) ** 2).sum(axis=1), offsets[:-1])
        self.max_penalty = float((np.sqrt(squared_norms) / self.design.penalty_factors).max())

    def solve(self, penalty: float, tolerance: float = TOLERANCE) -> None:
        """Update `state` to the solution at `penalty`, starting from the current one."""
        raise_if_cancelled()
        solve_elastic_net(
            self.design, self.state, penalty, L2_RATIO * penalty, tolerance * penalty, MAX_ITERATION_COUNT
        )

    def compute_loss(self) -> float:
        """Return the weighted mean of the squared residuals, summed over the targets."""
        return float((self.state.residuals**2).sum())

    def estimate_df(self, penalty: float) -> float:
        """Return the degrees of freedom per target of the solution at `penalty`."""
        return _estimate_df(self.state, self.ranks, penalty)

    def to_column_coefficients(self, coefficients: FloatArray) -> FloatArray:
        """Convert `coefficients` of the orthonormalized groups to coefficients of the columns of `X`."""
        result = np.empty(coefficients.shape)
        for rows, whiteners in self.whiteners:
            blocks = whiteners @ coefficients[rows].reshape(*whiteners.shape[:2], -1)
            result[self.order[rows]] = blocks.reshape(-1, coefficients.shape[1])
        return result


class SparseElasticNetProblem:
    """The counterpart of `ElasticNetProblem` for a sparse `X`, in which each column is a group."""

    def __init__(self, X: SparseColumns, targets: FloatArray, weights: FloatArray) -> None:
        weights = weights / weights.sum()
        stored = X.stored
        means = weights @ stored
        variances = sum_by_column(stored, weights[stored.indices] * stored.data**2) - means**2
        self.scales = 1 / np.sqrt(np.where(variances > 1e-9, variances, np.inf))
        values = stored.data * repeat_by_entry(stored, self.scales)
        self.design = SparseDesign(
            stored.indptr.astype(np.int64), stored.indices.astype(np.int64), values, means * self.scales, weights
        )
        residuals = np.ascontiguousarray((targets - weights @ targets).T)
        self.state = DescentState(np.zeros((X.shape[1], len(residuals))), residuals, np.zeros(X.shape[1]))
        self.max_penalty = float((np.linalg.norm(residuals * weights @ stored, axis=0) * self.scales).max())

    def solve(self, penalty: float, tolerance: float = TOLERANCE) -> None:
        """Update `state` to the solution at `penalty`, with the active set strategy of `solve_elastic_net`."""
        columns = all_columns = np.flatnonzero(self.scales)
        for _ in range(MAX_ITERATION_COUNT):
            raise_if_cancelled()
            change = sweep_sparse_columns(self.design, self.state, columns, penalty, L2_RATIO * penalty)
            if columns is not all_columns:
                columns = all_columns if change <= tolerance * penalty else columns
            elif change <= tolerance * penalty:
                break
            else:
                columns = np.flatnonzero(self.state.group_norms)

    def compute_loss(self) -> float:
        """Return the weighted mean of the squared residuals, summed over the targets."""
        return float((self.state.residuals**2).sum(axis=0) @ self.design.weights)

    def estimate_df(self, penalty: float) -> float:
        """Return the degrees of freedom per target of the solution at `penalty`."""
        return _estimate_df(self.state, np.ones(len(self.scales), np.int64), penalty)

    def to_column_coefficients(self, coefficients: FloatArray) -> FloatArray:
        """Convert `coefficients` of the normalized columns to coefficients of the columns of `X`."""
        return coefficients * self.scales[:, None]


def fit_elastic_net(
    X: SampleMatrix, variable_ids: IntArray, targets: FloatArray, weights: FloatArray
) -> ElasticNetFit | None:
    """Return the solution on the path with the lowest GCV error, or None if no column is correlated with `targets`."""
    problem = (
        SparseElasticNetProblem(X, targets, weights)
        if isinstance(X, SparseColumns) and np.bincount(variable_ids).max() == 1
        else ElasticNetProblem(np.asarray(X), variable_ids, targets, weights)
    )
    if problem.max_penalty < 1e-9:
        return None
    n = compute_effective_sample_size(weights)
    best = None
    min_error = np.inf
    # The path ends once n * log(error) has risen by the largest gain that one irrelevant column is likely to have.
    max_error_ratio = np.exp(2 * np.log(X.shape[1]) / n)
    for penalty in (problem.max_penalty * RELATIVE_PENALTIES).tolist():
        problem.solve(penalty)
        df = 1 + problem.estimate_df(penalty)
        error = problem.compute_loss() / max(n - df, 1) ** 2
        if best is not None and (MIN_ROWS_PER_COLUMN * df > n or error > max_error_ratio * min_error):
            break
        if error < min_error:
            min_error, best = error, problem.state.coefficients.copy()
    assert best is not None
    coefficients = problem.to_column_coefficients(best)
    is_active = np.isin(variable_ids, variable_ids[coefficients.any(axis=1)])
    return ElasticNetFit(np.arange(X.shape[1]), variable_ids, coefficients, targets).take_columns(is_active)
