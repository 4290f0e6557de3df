"""Block coordinate descent for the group elastic net with several targets.

The objective is `|targets - coefficients.T @ columns|**2 / 2 + sum(l1 * w * |B| + l2 * |B|**2 / 2)`. The sum is over
the groups: B is a group's rows of `coefficients`, w is its penalty factor, and all norms are Frobenius norms. The
columns of a group are orthonormal or zero, so each block update has a closed form.
"""

from typing import NamedTuple

import numpy as np

from .._jit import empty, expensive_kernel, internal_kernel, jitable, zeros
from .._jit.simd import LANES, add_to, load, splat, sum_lanes
from .._typing import IndexVector, Matrix, MutableMatrix, MutableVector, Vector

ROW_MULTIPLE = 2 * LANES  # The observations are padded with zeros to a multiple of this.


class GroupedDesign(NamedTuple):
    """A design matrix whose groups are contiguous."""

    columns: Matrix  # one predictor per row, one observation per column
    group_offsets: IndexVector  # group g is `columns[group_offsets[g] : group_offsets[g + 1]]`
    penalty_factors: Vector  # one per group


class SparseDesign(NamedTuple):
    """A design matrix in CSC format. Each column, minus its entry of `means`, has variance 1 under `weights`."""

    column_offsets: IndexVector
    row_indices: IndexVector
    values: Vector
    means: Vector
    weights: Vector  # one per observation, with sum 1


class DescentState(NamedTuple):
    """The iterate, which is updated in place and is the warm start for the next penalty."""

    coefficients: MutableMatrix  # one row per predictor, one column per target
    residuals: MutableMatrix  # one row per target
    group_norms: MutableVector  # the norm of each group's coefficients


@jitable
def _multiply_rows(a: Matrix, a_row: int, b: Matrix, b_row: int) -> float:
    """Return `a[a_row] @ b[b_row]`."""
    n = a.shape[1]
    even = splat(0.0)
    odd = splat(0.0)
    for i in range(0, n, ROW_MULTIPLE):
        even = even + load(a, a_row * n + i) * load(b, b_row * n + i)
        odd = odd + load(a, a_row * n + i + LANES) * load(b, b_row * n + i + LANES)
    return sum_lanes(even + odd)


@internal_kernel
def _sweep_groups(
    design: GroupedDesign, state: DescentState, groups: IndexVector, l1: float, l2: float, buffer: MutableMatrix
) -> float:
    """Minimize the objective over each of `groups` in turn; return the largest change in a coefficient."""
    columns, offsets, penalty_factors = design
    coefficients, residuals, group_norms = state
    target_count, n = residuals.shape
    max_change = 0.0
    for group in groups:
        squared_norm = 0.0
        for j in range(offsets[group], offsets[group + 1]):
            for target in range(target_count):
                unpenalized = coefficients[j, target] + _multiply_rows(columns, j, residuals, target)
                buffer[j, target] = unpenalized
                squared_norm += unpenalized * unpenalized
        threshold = l1 * penalty_factors[group]
        if squared_norm <= threshold * threshold and group_norms[group] == 0:
            continue
        norm = np.sqrt(squared_norm)
        factor = (1 - threshold / norm) / (1 + l2) if norm > threshold else 0.0
        group_norms[group] = factor * norm
        for j in range(offsets[group], offsets[group + 1]):
            for target in range(target_count):
                decrease = coefficients[j, target] - factor * buffer[j, target]
                coefficients[j, target] = factor * buffer[j, target]
                max_change = max(max_change, abs(decrease))
                for i in range(0, n, LANES):
                    add_to(residuals, target * n + i, splat(decrease) * load(columns, j * n + i))
    return max_change


@expensive_kernel()
def solve_elastic_net(
    design: GroupedDesign, state: DescentState, l1: float, l2: float, tolerance: float, max_sweep_count: int
) -> None:
    """Update `state` until a sweep over all groups changes no coefficient by more than `tolerance`.

    Between those sweeps, only the active set (the groups with nonzero coefficients) is iterated to convergence.
    """
    group_count = len(state.group_norms)
    buffer = empty(state.coefficients.shape)
    all_groups = empty(group_count, np.int64)
    active_groups = empty(group_count, np.int64)
    for group in range(group_count):
        all_groups[group] = group
    sweep_count = 0
    while sweep_count < max_sweep_count and _sweep_groups(design, state, all_groups, l1, l2, buffer) > tolerance:
        active_count = 0
        for group in range(group_count):
            if state.group_norms[group] > 0:
                active_groups[active_count] = group
                active_count += 1
        while sweep_count < max_sweep_count:
            sweep_count += 1
            if _sweep_groups(design, state, active_groups[:active_count], l1, l2, buffer) <= tolerance:
                break


@expensive_kernel()
def sweep_sparse_columns(
    design: SparseDesign, state: DescentState, columns: IndexVector, l1: float, l2: float
) -> float:
    """Minimize the objective over each of `columns` in turn; return the largest change in a coefficient.

    The residuals are unweighted and centered. Centering a column shifts all of them, so that is applied at the end.
    """
    offsets, row_indices, values, means, weights = design
    coefficients, residuals, group_norms = state
    target_count, n = residuals.shape
    unpenalized = empty(target_count)
    residual_means = zeros(target_count)
    max_change = 0.0
    for j in columns:
        squared_norm = 0.0
        for target in range(target_count):
            total = coefficients[j, target] - means[j] * residual_means[target]
            for entry in range(np.uint64(offsets[j]), np.uint64(offsets[j + 1])):
                row = np.uint64(row_indices[entry])
                total += values[entry] * weights[row] * residuals[target, row]
            unpenalized[target] = total
            squared_norm += total * total
        if squared_norm <= l1 * l1 and group_norms[j] == 0:
            continue
        norm = np.sqrt(squared_norm)
        factor = (1 - l1 / norm) / (1 + l2) if norm > l1 else 0.0
        group_norms[j] = factor * norm
        for target in range(target_count):
            decrease = coefficients[j, target] - factor * unpenalized[target]
            coefficients[j, target] = factor * unpenalized[target]
            max_change = max(max_change, abs(decrease))
            residual_means[target] += decrease * means[j]
            for entry in range(np.uint64(offsets[j]), np.uint64(offsets[j + 1])):
                residuals[target, np.uint64(row_indices[entry])] += decrease * values[entry]
    for target in range(target_count):
        for i in range(n):
            residuals[target, i] -= residual_means[target]
    return max_change
