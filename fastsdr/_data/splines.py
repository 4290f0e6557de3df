"""Choose the knots of a numeric column from a mergeable summary of its values, and evaluate its spline basis.

The basis is cumulative: each function rises from 0 to 1 around the interval between two knots, and is constant
elsewhere. A coefficient is thus an increment of the fitted function, and a ridge penalty acts as a random-walk prior.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from .._kernels.splines import write_basis
from .._typing import FloatArray, IntArray
from .column_blocks import ColumnBlock, LazyBlock, to_dense
from .input_types import ColumnIndexer, RowIndexer

SUMMARY_SIZE = 1024  # Maximum number of points in a `QuantileSummary`.
GRID_SIZE = 256  # Maximum number of points that a `Spline` stores to describe its column.
TIE_TOLERANCE = 1e-9  # Added to a cumulative probability, so that rounding errors do not decide an exact tie.
NO_ROW_COUNTS: FloatArray = np.empty(0)  # Each row is one observation.


def choose_basis_size(effective_n: float) -> int:
    """Return the maximum number of basis functions of a column that has `effective_n` observed values."""
    return int(np.clip(0.2 * np.sqrt(effective_n) + TIE_TOLERANCE, 2, 32))


class Spline(NamedTuple):
    """Hold the basis of one input column. Function j rises from 0 at `nodes[j]` to 1 at `nodes[j + 2]`."""

    column: int
    nodes: tuple[float, ...]
    grid: tuple[float, ...]  # increasing values that approximate the distribution of the imputed column
    probabilities: tuple[float, ...]  # of the values in `grid`

    @property
    def width(self) -> int:
        """The number of basis functions."""
        return len(self.nodes) - 2

    def get_supports(self) -> FloatArray:
        """Return the three nodes of each basis function."""
        return np.column_stack([self.nodes[:-2], self.nodes[1:-1], self.nodes[2:]])

    def compute_basis(self, values: FloatArray) -> FloatArray:
        """Return the basis functions at the 1-D `values`, with shape (len(values), width)."""
        return compute_basis(values[:, None], np.zeros(self.width, np.int64), self.get_supports())


def compute_basis(values: FloatArray, source_indices: IntArray, supports: FloatArray) -> FloatArray:
    """Return an array whose column j is the function with the nodes `supports[j]` of `values[:, source_indices[j]]`."""
    basis = np.empty((len(supports), len(values)))
    write_basis(np.ascontiguousarray(values.T, np.float64), source_indices, np.ascontiguousarray(supports), basis)
    return basis.T


def _read_basis(
    block: ColumnBlock, source_columns: IntArray, supports: FloatArray, rows: RowIndexer, columns: ColumnIndexer
) -> FloatArray:
    """Return `rows` and `columns` of the basis whose column j is a function of `source_columns[j]` of `block`."""
    required_columns, source_indices = np.unique(source_columns[columns], return_inverse=True)
    return compute_basis(to_dense(block, rows, required_columns), source_indices, supports[columns])


def make_basis_block(block: ColumnBlock, start: int, splines: Sequence[Spline]) -> LazyBlock:
    """Return the basis columns of `splines`, given the `block` whose first column is input column `start`."""
    source_columns = np.repeat([spline.column - start for spline in splines], [spline.width for spline in splines])
    supports = np.concatenate([spline.get_supports() for spline in splines])
    return LazyBlock((block.shape[0], len(supports)), partial(_read_basis, block, source_columns, supports))


def _cap_probabilities(weights: FloatArray, count: int) -> FloatArray:
    """Return probabilities proportional to `min(weights, cap)`, with the largest cap at which none exceeds 1 / `count`.

    There must be more than `count` weights.
    """
    probabilities = weights / weights.sum()
    if probabilities.max() * count <= 1:
        return probabilities
    ascending = np.sort(probabilities)
    cap = (ascending.cumsum()[-count:] / np.arange(1, count + 1)).min()
    capped = np.minimum(probabilities, cap)
    return capped / capped.sum()


def _merge_ties(values: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the distinct `values` in increasing order, and the sum of the `weights` of each."""
    distinct_values, indices = np.unique(values, return_inverse=True)
    return distinct_values, np.bincount(indices, weights)


def _compress_points(values: FloatArray, weights: FloatArray, size: int) -> tuple[FloatArray, FloatArray]:
    """Return the means and weights of at most `size` groups of the distinct, increasing `values`.

    The groups are smallest in the tails, and a value with a large weight is a group of its own.
    """
    if len(values) <= size:
        return values, weights
    probabilities = _cap_probabilities(weights, size // 4)
    boundaries = np.sin(np.linspace(0, np.pi / 2, size, endpoint=False)) ** 2
    starts = np.unique(np.searchsorted(probabilities.cumsum() - probabilities / 2 + TIE_TOLERANCE, boundaries))
    starts = starts[starts < len(values)]
    sizes = np.diff(starts, append=len(values))
    group_weights = np.add.reduceat(weights, starts)
    means = np.add.reduceat(weights / np.repeat(group_weights, sizes) * values, starts)
    return means.clip(values[starts], values[starts + sizes - 1]), group_weights


class QuantileSummary(NamedTuple):
    """Approximate the distribution of a column's observed values. It is exact up to `SUMMARY_SIZE` distinct values."""

    values: FloatArray  # distinct and increasing
    weights: FloatArray
    weight_norm: float  # sqrt(sum(w**2)) over the rows

    @classmethod
    def from_column(
        cls, values: FloatArray, weights: FloatArray, weight_scale: float, row_counts: FloatArray = NO_ROW_COUNTS
    ) -> Self:
        """Summarize the finite `values` that have positive `weights`. The other arguments are as in `Dataset`."""
        is_used = np.isfinite(values)
        if len(row_counts) and not len(weights):
            weights = np.ones(len(values))
        if len(weights):
            is_used &= weights > 0
            values, value_weights = _merge_ties(values[is_used], weights[is_used])
            frequencies = row_counts[is_used] if len(row_counts) else 1.0
            weight_norm = float(np.linalg.norm(weights[is_used] / np.sqrt(frequencies)))
        else:
            values, counts = np.unique(values[is_used], return_counts=True)
            value_weights, weight_norm = counts.astype(np.float64), float(np.sqrt(counts.sum()))
        return cls(*_compress_points(values, weight_scale * value_weights, SUMMARY_SIZE), weight_scale * weight_norm)

    def merge(self, other: QuantileSummary) -> QuantileSummary:
        """Return the summary of the rows of `self` and `other` together."""
        points = _merge_ties(np.r_[self.values, other.values], np.r_[self.weights, other.weights])
        weight_norm = float(np.hypot(self.weight_norm, other.weight_norm))
        return QuantileSummary(*_compress_points(*points, SUMMARY_SIZE), weight_norm)

    def _choose_knots(self) -> FloatArray:
        """Return equally spaced quantiles, where no value counts for more than one knot; or all values if few."""
        knot_count = choose_basis_size(float(self.weights.sum() / self.weight_norm) ** 2) + 1
        if len(self.values) <= knot_count:
            return self.values
        cumulative = _cap_probabilities(self.weights, knot_count).cumsum() + TIE_TOLERANCE
        return np.unique(self.values[np.searchsorted(cumulative, (np.arange(knot_count) + 0.5) / knot_count)])

    def to_spline(self, column: int, imputed_value: float = 0.0, missing_weight: float = 0.0) -> Spline | None:
        """Return the spline of input column `column`, or None if it has fewer than three distinct values."""
        if len(self.values) < 3:
            return None
        knots = self._choose_knots()
        nodes = np.unique(np.r_[knots[0], knots[:-1] / 2 + knots[1:] / 2, knots[-1]])
        if len(knots) == len(self.values):  # With every basis function, the column itself would be aliased.
            nodes = nodes[:-1]
        if len(nodes) < 3:
            return None
        values, weights = self.values, self.weights
        if missing_weight:
            values, weights = _merge_ties(np.r_[values, imputed_value], np.r_[weights, missing_weight])
        grid, weights = _compress_points(values, weights, GRID_SIZE)
        return Spline(column, tuple(nodes.tolist()), tuple(grid.tolist()), tuple((weights / weights.sum()).tolist()))
