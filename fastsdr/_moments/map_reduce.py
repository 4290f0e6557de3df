"""Map-reduce over the rows of X: split them into blocks, process the blocks in parallel, and sum in a fixed order."""

from collections.abc import Callable, Iterator
from functools import reduce, singledispatch
from typing import Any

import numpy as np

from .._data import Table
from .._kernels import projection, sparse
from .._kernels.rows import ColumnScaler, RowRangeView, copy_rows
from .._parallel import map_parallel, split_into_blocks
from .._typing import FloatArray

CHUNK_SIZE = 2**17  # The number of values passed to NumPy at a time, so that they stay in the CPU cache.
MAX_DIRECT_PROJECTION_SIZE = 2**13  # For up to this many values, choosing a kernel costs more than it can save.

# Called with (start, out): writes one row of `out` for each row of X from index `start`.
type ChunkWriter = Callable[[int, FloatArray], None]


@singledispatch
def merge_results(first: Any, second: Any) -> Any:
    """Merge two partial results: with their `merge` method, field by field for tuples, or else with `+`.

    If `first` is None, the result is None.
    """
    if hasattr(first, "merge"):
        return first.merge(second)
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(map(merge_results, first, second))
    return None if first is None else first + second


def estimate_gram_cycles(width: int) -> float:
    """Return the approximate CPU cycles per row of accumulating a Gram matrix of `width` columns."""
    return 30 + 2 * width + width * width / 16


def split_gram_blocks(n: int, width: int, gram_count: int = 1) -> list[tuple[int, int]]:
    """Split `n` rows into (start, stop) blocks that each accumulate `gram_count` Gram matrices of `width` columns.

    Each block allocates its own matrices, so it needs enough rows to amortize their cost.
    """
    return split_into_blocks(n, estimate_gram_cycles(width), gram_count * max(2048, 6 * width))


def sum_over_views[Sum](
    X: Table, compute_partial_sum: Callable[[RowRangeView, slice], Sum], width: int, threads: int | None
) -> Sum:
    """Return the sum of `compute_partial_sum(view, rows)` over views of `X`, where `rows` is the view's row range.

    The blocks are sized for a callback that costs about as much as a Gram matrix of `width` columns.
    """

    def sum_block(row_range: tuple[int, int]) -> Sum:
        views = X.iterate_views(*row_range, estimate_gram_cycles(width))
        return reduce(merge_results, (compute_partial_sum(view, rows) for view, rows in views))

    return reduce(merge_results, map_parallel(sum_block, split_gram_blocks(X.n, width), threads))


def sum_over_chunks[Sum](
    X: Table,
    compute_partial_sum: Callable[[FloatArray, slice], Sum],
    *,
    write_chunk: ChunkWriter,
    width: int,
    cycles: float,
    threads: int | None,
    min_chunk_rows: int = 128,
) -> Sum:
    """Return the sum of `compute_partial_sum(chunk, rows)` over chunks of `X`, where `rows` is the chunk's row range.

    `fill(start, chunk)` writes `width` values per row, for the rows from index `start`. `cycles` is the total cost
    per row, and `min_chunk_rows` is the minimum row count of a full chunk.
    """
    chunk_row_count = max(CHUNK_SIZE // max(width, 16), min_chunk_rows)

    def iterate_partial_sums(start: int, stop: int) -> Iterator[Sum]:
        buffer = np.empty((min(chunk_row_count, stop - start), width))
        for chunk_start in range(start, stop, chunk_row_count):
            chunk = buffer[: min(chunk_row_count, stop - chunk_start)]
            write_chunk(chunk_start, chunk)
            yield compute_partial_sum(chunk, slice(chunk_start, chunk_start + len(chunk)))

    def sum_block(row_range: tuple[int, int]) -> Sum:
        return reduce(merge_results, iterate_partial_sums(*row_range))

    return reduce(merge_results, map_parallel(sum_block, split_into_blocks(X.n, cycles, 256), threads))


def read_scaled_rows(X: Table, scaler: ColumnScaler, start: int, out: FloatArray) -> None:
    """Write `len(out)` rows of `X` from index `start`, transformed by `scaler`, to `out`."""
    for view, rows in X.iterate_views(start, start + len(out), X.p):
        copy_rows(view, 0, scaler, out[rows.start - start : rows.stop - start])


class Projection:
    """The affine map from a row x to `(x - scaler.shift) * scaler.scale @ matrix - offset`."""

    def __init__(self, scaler: ColumnScaler, matrix: FloatArray, offset: FloatArray | None = None) -> None:
        self.scaler = scaler
        self.matrix = projection.pack_matrix(np.ascontiguousarray(matrix))
        self.offset = np.zeros(matrix.shape[1]) if offset is None else np.ascontiguousarray(offset)
        self._unpacked_matrix = matrix

    def _select_kernel(self, X: Table) -> tuple[ChunkWriter, float]:
        """Return a function that projects rows with the fastest kernel for `X`, and its cycles per row."""
        project = projection.project_rows
        scaler, offset = self.scaler, self.offset
        k = len(offset)
        row_cycles = 10 + X.p * (2 + k / 8)
        if X.has_sparse and (sparse_row_cycles := 10 + X.mean_entry_count * (12 + k / 2)) < row_cycles:
            project, row_cycles = sparse.project_sparse, sparse_row_cycles
            # The shift of sparse columns moves into the offset, so that their zeros stay zeros.
            sparse_shift = np.where(X.is_sparse_column, scaler.shift, 0.0)
            offset = offset + (sparse_shift * scaler.scale) @ self._unpacked_matrix
            scaler = ColumnScaler(scaler.shift - sparse_shift, scaler.scale)
        elif k <= projection.MAX_COLUMNWISE_OUTPUTS and X.is_column_major:
            project, row_cycles = projection.project_columns, 2 * k + X.p * (1 + k / 2)

        def write_chunk(start: int, out: FloatArray) -> None:
            for view, rows in X.iterate_views(start, start + len(out), row_cycles):
                if not project(view, scaler, self.matrix, offset, out[rows.start - start : rows.stop - start]):
                    X.check_finite()
                    raise ValueError("X is too far from the fitted data: its reduced predictors overflow")

        return write_chunk, row_cycles

    def __call__(self, X: Table, threads: int | None) -> FloatArray:
        """Return the projection of every row of `X`."""
        out = np.empty((X.n, len(self.offset)))
        is_small = X.is_kernel_readable and 0 < X.n * X.p <= MAX_DIRECT_PROJECTION_SIZE
        if is_small and projection.project_rows(X.view_all_rows(), self.scaler, self.matrix, self.offset, out):
            return out
        write_chunk, row_cycles = self._select_kernel(X)

        def project_block(row_range: tuple[int, int]) -> None:
            start, stop = row_range
            write_chunk(start, out[start:stop])

        map_parallel(project_block, split_into_blocks(X.n, row_cycles), threads)
        return out

    def accumulate_sums[Sum](
        self, X: Table, compute_partial_sum: Callable[[FloatArray, slice], Sum], threads: int | None, cycles: float = 0
    ) -> Sum:
        """Return the sum of `compute_partial_sum(projected_chunk, rows)` over chunks of `X` of bounded size.

        `rows` is the chunk's row range in `X`, and `cycles` is the callback's cost per row.
        """
        write_chunk, row_cycles = self._select_kernel(X)
        return sum_over_chunks(
            X,
            compute_partial_sum,
            write_chunk=write_chunk,
            width=len(self.offset),
            cycles=row_cycles + cycles,
            threads=threads,
        )
