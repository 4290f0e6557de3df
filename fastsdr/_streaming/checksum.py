"""A checksum of a data set that tolerates rounding, and depends on neither the row order nor the batch boundaries."""

from functools import lru_cache, reduce
from typing import NamedTuple, Self

import numpy as np

from .._data import Dataset, Table
from .._data.column_blocks import SparseBlock
from .._kernels.checksum import BOUNDS, SCORE_COUNT, SHIFT, SUMS, add_checksums, compute_checksum
from .._kernels.rows import RowRangeView
from .._parallel import map_parallel, split_into_blocks
from .._typing import FloatArray

# A value may differ between passes by SPREAD_TOLERANCE * |value - shift| + OFFSET_TOLERANCE * |shift|. The first term
# covers the summation error, and a standardization whose mean and standard deviation vary in their last bits.
SPREAD_TOLERANCE = 1e-11
OFFSET_TOLERANCE = 2 * np.finfo(np.float64).eps
UNDERFLOW_TOLERANCE = np.finfo(np.float64).tiny


@lru_cache(maxsize=8)
def _make_coefficients(p: int, response_count: int) -> FloatArray:
    """Return the fixed coefficients of the response score and the predictor score, for the columns [X, weights, y]."""
    coefficients = np.zeros((SCORE_COUNT - 1, p + 1 + response_count))
    rng = np.random.default_rng(0)
    coefficients[0, p + 1 :] = rng.uniform(0.5, 1, response_count)
    coefficients[1, :p] = rng.uniform(0.5, 1, p)
    return coefficients


class Checksum(NamedTuple):
    """Sums over the rows z = [x, weight, y] - shift that have a positive weight.

    The sum of z detects a changed cell. The sums of z times each score in `coefficients @ z` detect cells that move
    between rows. `_kernels.checksum` describes the rows of `matrix`.
    """

    row_count: int
    coefficients: FloatArray
    matrix: FloatArray

    @classmethod
    def from_dataset(cls, data: Dataset) -> Checksum:
        """Compute the checksum of `data`, whose X is encoded."""
        table, responses = data.X, [y.to_batch_invariant() for y in data.y]
        coefficients = table_coefficients = _make_coefficients(table.p, len(responses))
        dense_blocks = [block for block in table.blocks if type(block) is not SparseBlock]
        inverse_order = None
        if len(dense_blocks) < len(table.blocks):  # The kernel needs the sparse blocks last.
            order = np.r_[np.argsort(table.is_sparse_column, kind="stable"), table.p : coefficients.shape[1]]
            table_coefficients, inverse_order = np.ascontiguousarray(coefficients[:, order]), np.argsort(order)
            table = Table(dense_blocks + [block for block in table.blocks if type(block) is SparseBlock])
        row_cycles = 10 + table.mean_entry_count

        def compute_view_checksum(view: RowRangeView, rows: slice) -> Checksum:
            weights = data.weights[rows]
            Y = responses[0][None, rows] if len(responses) == 1 else np.array([y[rows] for y in responses])
            matrix = compute_checksum(
                view, len(dense_blocks), weights, data.weight_scale, np.ascontiguousarray(Y), table_coefficients
            )
            row_count = int(np.count_nonzero(weights)) if len(weights) else view.n
            return cls(row_count, coefficients, matrix if inverse_order is None else matrix.take(inverse_order, 1))

        def compute_block_checksum(row_range: tuple[int, int]) -> Checksum:
            views = table.iterate_views(*row_range, row_cycles)
            return reduce(Checksum.merge, (compute_view_checksum(view, rows) for view, rows in views))

        blocks = split_into_blocks(table.n, row_cycles)
        return reduce(Checksum.merge, map_parallel(compute_block_checksum, blocks, data.threads))

    def merge(self, other: Checksum) -> Checksum:
        """Return the checksum of the rows of `self` and `other`, relative to the shift of the larger one."""
        larger, smaller = (self, other) if self.row_count >= other.row_count else (other, self)
        matrix = add_checksums(larger.matrix, smaller.matrix, smaller.row_count, self.coefficients)
        return Checksum(self.row_count + other.row_count, self.coefficients, matrix)

    @np.errstate(all="ignore")
    def is_close(self, other: Self) -> bool:
        """Return whether `other` differs from `self` by rounding only. A sum that overflowed is not compared."""
        if self.row_count != other.row_count or not np.array_equal(self.coefficients, other.coefficients):
            return False
        negated = self.matrix.copy()
        negated[SUMS:BOUNDS] *= -1
        combined = add_checksums(negated, other.matrix, other.row_count, self.coefficients)
        differences, bounds = abs(combined[SUMS:BOUNDS]), combined[BOUNDS:]
        mean_errors = SPREAD_TOLERANCE * bounds[0] / self.row_count + OFFSET_TOLERANCE * abs(combined[SHIFT])
        tolerances = SPREAD_TOLERANCE * bounds + UNDERFLOW_TOLERANCE
        tolerances[0] += self.row_count * mean_errors
        tolerances[1:] += np.outer(self.coefficients @ bounds[0], mean_errors)
        tolerances[1:] += np.outer(self.coefficients @ mean_errors, bounds[0])
        return not (np.isfinite(differences) & (differences > tolerances)).any()
