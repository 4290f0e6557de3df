"""Per-slice counts, means and covariances in one pass over X. Empty `weights` mean equal weights."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from .._jit import empty, internal_kernel, jitable, kernel, make_kernel_type, zeros
from .._jit.simd import END_OF_LIST, LANES, MAX_ROW_PRODUCT_WIDTH, add_row_products, add_to, load, select, splat, store
from .._typing import (
    FloatArray,
    IntArray,
    Matrix,
    MatrixStack,
    MutableIndexVector,
    MutableMatrix,
    MutableMatrixStack,
    MutableVector,
    UInt32Vector,
    Vector,
)
from .gram import (
    BLOCK_DEPTH,
    MAX_UNPACKED_WIDTH,
    GramKernel,
    add_gram,
    allocate_panels,
    compute_tile_stride,
    make_null_prefetch,
    pad_width,
)
from .linear_algebra import mirror_upper_triangle
from .rows import (
    MIN_LONG_ROW_WIDTH,
    ColumnScaler,
    RowRangeView,
    get_prefetch_range,
    get_row_address,
    get_rows_per_read,
    has_adjacent_float64_rows,
    make_identity_scaler,
    make_index_range,
    read_rows,
)
from .slicing import write_slice_indices
from .weights import compute_effective_n

# Bounds on the sum of squares of a scaled column, within which fourth powers neither underflow nor overflow.
MIN_SQUARE_SUM = 1e-30
MAX_SQUARE_SUM = 1e30
GATHER_GROUP_SIZE = 8  # Rows that `gather_rows` reads before it sums them, while they are in the L1 cache.
SHORT_ROW_CHUNK_SIZE = 2**13  # Values that `sum_short_rows` reads at a time; two such chunks fit in the L2 cache.
MAX_SHORT_ROW_SLICES = 128  # Maximum slice count of `sum_short_rows`. With more, a chunk has too few rows per slice.
MAX_DEFERRED_SCALE = 1e100  # A column whose scale is within this factor of 1 can be squared before it is scaled.
MAX_CANCELLED_FRACTION = 0.999  # Maximum fraction of a sum of squares that centering may cancel.


class SliceMoments(NamedTuple):
    """Row counts, weights, means and covariances of the scaled rows in each slice."""

    scaler: ColumnScaler
    row_counts: Vector
    weights: Vector
    weight_norms: Vector  # Square root of the sum of squared weights.
    means: Matrix
    covariances: MatrixStack  # One matrix per slice, or a single pooled within-slice matrix.

    @property
    def sizes(self) -> IntArray:
        """The number of rows in each slice, as integers."""
        return self.row_counts.astype(np.int64)

    @property
    def effective_n(self) -> float:
        """Kish's effective sample size of all slices together."""
        return compute_effective_n(self.weights, self.weight_norms)

    @property
    def is_pooled(self) -> bool:
        """Whether `covariances` holds the pooled covariance instead of one matrix per slice."""
        return len(self.covariances) < len(self.row_counts)

    def select_columns(self, column_indices: list[int]) -> SliceMoments:
        """Return the moments of the columns `column_indices`, in that order."""
        return self._replace(
            scaler=ColumnScaler(self.scaler.shift[column_indices], self.scaler.scale[column_indices]),
            means=self.means.take(column_indices, 1),
            covariances=self.covariances.take(column_indices, 1).take(column_indices, 2),
        )


class RawSums(NamedTuple):
    """Uncentered sums for each slice. Columns are padded to whole SIMD vectors."""

    row_counts: MutableVector
    weights: MutableVector
    squared_weights: MutableVector
    sums: MutableMatrix
    grams: MutableMatrixStack  # One matrix per slice, one for all slices, or none.


class PassPlan(NamedTuple):
    """The cut points, slice range and scaler of one pass over the rows."""

    cuts: Vector
    slice_range: tuple[int, int]  # Half-open range of the slices that the pass accumulates.
    scaler: ColumnScaler


# `stream_rows`, `gather_rows` or `sum_short_rows`. Like the Gram kernel it is an argument, so that only kernels in use
# are compiled.
type TraversalKernel = Annotated[
    Callable[..., None], make_kernel_type([RowRangeView, Vector, Vector, PassPlan, GramKernel, RawSums], None)
]


class TotalMoments(NamedTuple):
    """Slice proportions, and the mean and covariance of all slices together."""

    proportions: Vector
    mean: Vector
    covariance: Matrix


@jitable
def allocate_sums(h: int, width: int, gram_count: int) -> RawSums:
    """Return zeroed sums for `h` slices of `width` columns, with `gram_count` Gram matrices.

    When called from Python, NumPy allocates the arrays: it requests huge pages, and defers the zeroing to the thread
    that first writes to them.
    """
    return RawSums(zeros(h), zeros(h), zeros(h), zeros((h, width)), zeros((gram_count, width, width)))


@internal_kernel
def bucket_rows(
    slice_indices: UInt32Vector,
    slice_range: tuple[int, int],
    discard_index: int,
    destinations: UInt32Vector,
    slice_offsets: MutableIndexVector,
) -> None:
    """Write to `destinations` the index of each row after a counting sort by `slice_indices`.

    The rows of slice s get the indices from `slice_offsets[s]` to `slice_offsets[s + 1]`, which are also written. Rows
    of slices outside `slice_range` get `discard_index`.
    """
    for s in range(len(slice_offsets)):
        slice_offsets[s] = 0
    for i in range(len(slice_indices)):
        destinations[i] = slice_offsets[slice_indices[i] + 1]
        slice_offsets[slice_indices[i] + 1] += 1
    slice_offsets[slice_range[0]] = 0
    for s in range(slice_range[0], slice_range[1]):
        slice_offsets[s + 1] += slice_offsets[s]
    for i in range(len(slice_indices)):
        destinations[i] = select(
            slice_range[0] <= slice_indices[i] < slice_range[1],
            destinations[i] + slice_offsets[slice_indices[i]],
            discard_index,
        )


@internal_kernel
def _add_rows(
    tile: MutableMatrix, tile_indices: UInt32Vector, slice_indices: UInt32Vector, weights: Vector, raw_sums: RawSums
) -> None:
    """Add the rows `tile[tile_indices]` to the counts and sums of their slices in `raw_sums`.

    Each row is also multiplied in place by the square root of its weight, as the Gram kernel requires.
    """
    row_counts, total_weights, squared_weights, sums, _ = raw_sums
    width = sums.shape[1]
    tile_stride = tile.shape[1]
    if len(weights):
        for i in range(len(weights)):
            s = slice_indices[i]
            weight = weights[i]
            row_counts[s] += weight > 0
            total_weights[s] += weight
            squared_weights[s] += weight * weight
            sqrt_weight = splat(np.sqrt(weight))
            for j in range(0, width, LANES):
                x = load(tile, tile_indices[i] * tile_stride + j) * sqrt_weight
                store(tile, tile_indices[i] * tile_stride + j, x)
                add_to(sums, s * width + j, x * sqrt_weight)
    elif len(sums) == 1:
        row_counts[0] += len(tile_indices)
        for j in range(0, width, LANES):
            total = splat(0.0)
            for i in range(len(tile_indices)):
                total = total + load(tile, tile_indices[i] * tile_stride + j)
            add_to(sums, j, total)
    elif width > MAX_UNPACKED_WIDTH:
        for i in range(len(tile_indices)):
            row_counts[slice_indices[i]] += 1
            for j in range(0, width, LANES):
                add_to(sums, slice_indices[i] * width + j, load(tile, tile_indices[i] * tile_stride + j))
    else:
        for i in range(len(tile_indices)):
            row_counts[slice_indices[i]] += 1
        for j in range(0, width, LANES):
            for i in range(len(tile_indices)):
                add_to(sums, slice_indices[i] * width + j, load(tile, tile_indices[i] * tile_stride + j))


@internal_kernel
def stream_rows(
    X: RowRangeView, y: Vector, weights: Vector, plan: PassPlan, add_gram: GramKernel, raw_sums: RawSums
) -> None:
    """Add the rows of `X` to `raw_sums`, reading them sequentially."""
    h, width = raw_sums.sums.shape
    cuts, slice_range, scaler = plan
    has_slice_grams = len(raw_sums.grams) > 1
    chunk_size = BLOCK_DEPTH if width > MIN_LONG_ROW_WIDTH else 2 * BLOCK_DEPTH
    if has_slice_grams:  # The tile is sorted by slice, and each slice needs enough rows to fill register blocks.
        chunk_size = min(max(1024, h * min(BLOCK_DEPTH, width + 24)), max(BLOCK_DEPTH, 2**22 // width))
    chunk_size = min(chunk_size, X.n)
    rows_per_read = get_rows_per_read(X)
    tile = zeros((chunk_size + 1, compute_tile_stride(width)))
    panels = allocate_panels(width)
    slice_indices = zeros(chunk_size, np.uint32)
    tile_indices = make_index_range(chunk_size)
    slice_offsets = zeros(h + 1, np.int64)
    for start in range(0, X.n, chunk_size):
        row_count = min(chunk_size, X.n - start)
        if h > 1:
            write_slice_indices(y[start : start + row_count], cuts, slice_indices)
        if has_slice_grams:
            bucket_rows(slice_indices[:row_count], slice_range, chunk_size, tile_indices, slice_offsets)
        for read_start in range(0, row_count, rows_per_read):
            read_stop = min(read_start + rows_per_read, row_count)
            read_rows(X, start + read_start, tile_indices[read_start:read_stop], scaler, tile)
            _add_rows(
                tile,
                tile_indices[read_start:read_stop],
                slice_indices[read_start:read_stop],
                weights[start + read_start : start + read_stop],
                raw_sums,
            )
        prefetch_range = (
            get_prefetch_range(X, start + row_count, tile)
            if slice_range[1] - slice_range[0] == h
            else make_null_prefetch(tile)
        )
        if has_slice_grams:
            for s in range(slice_range[0], slice_range[1]):
                add_gram(tile, slice_offsets[s], slice_offsets[s + 1], 1.0, panels, raw_sums.grams[s], prefetch_range)
        elif len(raw_sums.grams):
            add_gram(tile, 0, row_count, 1.0, panels, raw_sums.grams[0], prefetch_range)


@internal_kernel
def gather_rows(
    X: RowRangeView, y: Vector, weights: Vector, plan: PassPlan, add_gram: GramKernel, raw_sums: RawSums
) -> None:
    """Add the rows of `X` to `raw_sums` slice by slice, which suits long rows.

    This order keeps the tile and the slice's Gram matrix in the cache.
    """
    h, width = raw_sums.sums.shape
    cuts, slice_range, scaler = plan
    tile = zeros((BLOCK_DEPTH, compute_tile_stride(width)))
    panels = allocate_panels(width)
    tile_indices = make_index_range(BLOCK_DEPTH)
    slice_indices = empty(X.n, np.uint32)
    destinations = empty(X.n, np.uint32)
    slice_offsets = zeros(h + 1, np.int64)
    write_slice_indices(y, cuts, slice_indices)
    bucket_rows(slice_indices, slice_range, X.n, destinations, slice_offsets)
    sorted_rows = zeros(X.n + BLOCK_DEPTH, np.uint32)  # The prefetch reads one tile past the last row.
    group_weights = empty(GATHER_GROUP_SIZE if len(weights) else 0)
    first_slice_indices = zeros(GATHER_GROUP_SIZE, np.uint32)
    for i in range(X.n):
        sorted_rows[destinations[i]] = i
    for s in range(slice_range[0], slice_range[1]):
        slice_sums = RawSums(
            raw_sums.row_counts[s : s + 1],
            raw_sums.weights[s : s + 1],
            raw_sums.squared_weights[s : s + 1],
            raw_sums.sums[s : s + 1],
            raw_sums.grams,
        )
        for tile_start in range(slice_offsets[s], slice_offsets[s + 1], BLOCK_DEPTH):
            row_count = min(BLOCK_DEPTH, slice_offsets[s + 1] - tile_start)
            for group_start in range(0, row_count, GATHER_GROUP_SIZE):
                group = tile_indices[group_start : min(group_start + GATHER_GROUP_SIZE, row_count)]
                for k in range(len(group)):
                    row = sorted_rows[tile_start + group_start + k]
                    read_rows(X, row, group[k : k + 1], scaler, tile)
                    if len(weights):
                        group_weights[k] = weights[row]
                _add_rows(tile, group, first_slice_indices, group_weights[: len(group)], slice_sums)
            next_rows_address = np.int64(sorted_rows.ctypes.data) + 4 * (tile_start + row_count)
            prefetch_range = get_row_address(X, 0, 0), X.blocks[0]["row_stride"], next_rows_address
            add_gram(tile, 0, row_count, 1.0, panels, raw_sums.grams[s], prefetch_range)


@jitable
def can_sum_short_rows(p: int, h: int, gram_count: int, is_weighted: bool) -> bool:
    """Return whether `sum_short_rows` supports a pass over `p` columns with `h` slices and `gram_count` matrices."""
    return p <= MAX_ROW_PRODUCT_WIDTH and h <= MAX_SHORT_ROW_SLICES and gram_count > 0 and not is_weighted


@jitable
def _unpack_row_products(p: int, sums: Matrix, products: MatrixStack, scale: Vector, raw_sums: RawSums) -> None:
    """Multiply the outputs `sums` and `products` of `add_row_products` by the column `scale`, and add to `raw_sums`."""
    last_vector_start = sums.shape[1] - LANES
    overlap = sums.shape[1] - max(p, LANES)
    for i in range(p):
        row = i if i < last_vector_start else i + overlap
        for s in range(len(sums)):
            raw_sums.sums[s, i] += sums[s, row] * scale[i]
        for j in range(i, p):
            column = j if j < last_vector_start else j + overlap
            rotation, lane = (column - row) % LANES, row % LANES
            if row // LANES == column // LANES and 2 * rotation > LANES:
                rotation, lane = LANES - rotation, column % LANES
            for g in range(len(products)):
                product = products[g, row - row % LANES + rotation, column - column % LANES + lane]
                raw_sums.grams[g, i, j] += product * scale[i] * scale[j]


@internal_kernel
def sum_short_rows(
    X: RowRangeView, y: Vector, weights: Vector, plan: PassPlan, add_gram: GramKernel, raw_sums: RawSums
) -> None:
    """Add the rows of `X` to all slices of `raw_sums`, with each slice's sums and products in registers.

    This requires `can_sum_short_rows`, and does not use `weights` or `add_gram`. Sorting short rows by slice costs
    more than their arithmetic, so the rows of each slice are linked in a list instead.
    """
    h, width = raw_sums.sums.shape
    chunk_size = min(SHORT_ROW_CHUNK_SIZE // width, X.n)
    is_in_place = has_adjacent_float64_rows(X)
    for column_scale in plan.scaler.scale:
        is_in_place &= 1 / MAX_DEFERRED_SCALE < column_scale < MAX_DEFERRED_SCALE
    # Rows in a tile are already scaled. Otherwise the sums are scaled last, which is exact for a power of two.
    shift, scale = plan.scaler if is_in_place else make_identity_scaler(width)
    tile = zeros((0 if is_in_place else chunk_size, width))
    tile_indices = make_index_range(len(tile))
    rows_per_read = get_rows_per_read(X)
    sums = zeros((h, width))
    products = zeros(raw_sums.grams.shape)
    slice_indices = zeros(chunk_size, np.uint32)
    first_rows = empty(h, np.uint32)
    next_rows = empty(chunk_size, np.uint32)
    for start in range(0, X.n, chunk_size):
        row_count = min(chunk_size, X.n - start)
        if h > 1:
            write_slice_indices(y[start : start + row_count], plan.cuts, slice_indices)
        for s in range(h):
            first_rows[s] = END_OF_LIST
        for rows_after in range(row_count):
            row = np.uint64(row_count - 1 - rows_after)
            slice_index = slice_indices[row]
            next_rows[row] = first_rows[slice_index]
            first_rows[slice_index] = row
        if is_in_place:
            address, stride = get_row_address(X, 0, start), X.blocks[0]["row_stride"]
        else:
            address, stride = int(np.int64(tile.ctypes.data)), 8 * width
            for read_start in range(0, row_count, rows_per_read):
                read_indices = tile_indices[read_start : min(read_start + rows_per_read, row_count)]
                read_rows(X, start + read_start, read_indices, plan.scaler, tile)
        prefetch_address, prefetch_stride, _ = get_prefetch_range(X, start + row_count, tile)
        for s in range(h):
            slice_size = add_row_products(
                max(X.p, LANES),
                (address, stride, next_rows, first_rows[s]),
                shift,
                (sums, s * width),
                (products, s * width * width if len(products) > 1 else 0),
                (prefetch_address, prefetch_stride),
            )
            raw_sums.row_counts[s] += slice_size
            prefetch_address += slice_size * prefetch_stride
    _unpack_row_products(X.p, sums, products, scale, raw_sums)


@kernel
def accumulate_slices(
    traverse_rows: TraversalKernel,
    X: RowRangeView,
    y: Vector,
    weights: Vector,
    plan: PassPlan,
    add_gram: GramKernel,
    raw_sums: RawSums,
) -> None:
    """Add the rows of `X` to `raw_sums` with the kernel `traverse_rows`. If `plan.cuts` is empty, `y` is not read."""
    h, width = raw_sums.sums.shape
    slice_range = plan.slice_range
    # Thread-local counts and sums, because other threads write to the same arrays of `raw_sums`.
    local_sums = RawSums(zeros(h), zeros(h), zeros(h), zeros((h, width)), raw_sums.grams)
    traverse_rows(X, y, weights, plan, add_gram, local_sums)
    for s in range(slice_range[0], slice_range[1]):
        raw_sums.row_counts[s] += local_sums.row_counts[s]
        raw_sums.weights[s] += local_sums.weights[s] if len(weights) else local_sums.row_counts[s]
        raw_sums.squared_weights[s] += local_sums.squared_weights[s] if len(weights) else local_sums.row_counts[s]
        for j in range(width):
            raw_sums.sums[s, j] += local_sums.sums[s, j]


@kernel
def is_scaling_stable(raw_sums: RawSums) -> bool:
    """Return whether the scaler that produced `raw_sums` was adequate for every column that is not all zero.

    Each sum of squares must lie between MIN_SQUARE_SUM and MAX_SQUARE_SUM, and centering must cancel less than
    MAX_CANCELLED_FRACTION of it.
    """
    if len(raw_sums.grams) == 0:
        return True
    for j in range(raw_sums.sums.shape[1]):
        total_weight = column_sum = square_sum = 0.0
        is_all_zero = True
        for s in range(len(raw_sums.sums)):
            total_weight += raw_sums.weights[s]
            column_sum += raw_sums.sums[s, j]
            is_all_zero = is_all_zero and raw_sums.sums[s, j] == 0
        for g in range(len(raw_sums.grams)):
            square_sum += raw_sums.grams[g, j, j]
        if is_all_zero and square_sum == 0:
            continue
        if not (
            MIN_SQUARE_SUM < square_sum < MAX_SQUARE_SUM
            and column_sum * column_sum < MAX_CANCELLED_FRACTION * total_weight * square_sum
        ):
            return False
    return True


@kernel
def center_sums(raw_sums: RawSums, scaler: ColumnScaler) -> SliceMoments:
    """Return the means and covariances of `raw_sums`, whose arrays are overwritten and may be reused in the result."""
    h = len(raw_sums.row_counts)
    p = len(scaler.shift)
    grams = raw_sums.grams
    weight_norms = empty(h)
    means = empty((h, p))
    covariances = grams if grams.shape[1] == p else empty((len(grams), p, p))
    for s in range(h):
        weight_norms[s] = np.sqrt(raw_sums.squared_weights[s])
        inverse_weight = 1 / raw_sums.weights[s] if raw_sums.weights[s] else 0.0
        for j in range(p):
            means[s, j] = raw_sums.sums[s, j] * inverse_weight
    for g in range(len(grams)):
        first_slice, stop_slice = (g, g + 1) if len(grams) > 1 else (0, h)
        weight = 0.0
        for s in range(first_slice, stop_slice):
            weight += raw_sums.weights[s]
        inverse_weight = 1 / weight if weight else 0.0
        for i in range(np.uint64(p)):
            for s in range(first_slice, stop_slice):
                column_sum = raw_sums.sums[s, i]
                for j in range(i, np.uint64(p)):
                    grams[g, i, j] -= column_sum * means[s, j]
            for j in range(i, np.uint64(p)):
                covariances[g, i, j] = grams[g, i, j] * inverse_weight
        mirror_upper_triangle(covariances[g])
    return SliceMoments(scaler, raw_sums.row_counts, raw_sums.weights, weight_norms, means, covariances)


@kernel
def compute_view_moments(
    X: RowRangeView, y: Vector, weights: Vector, cuts: Vector, gram_count: int, scaler: ColumnScaler
) -> tuple[bool, SliceMoments]:
    """Return whether `scaler` was stable, and the slice moments of `X`, computed on the calling thread."""
    h = len(cuts) + 1
    raw_sums = allocate_sums(h, pad_width(X.p), gram_count)
    plan = PassPlan(cuts, (0, h), scaler)
    if can_sum_short_rows(X.p, h, gram_count, len(weights) > 0):
        accumulate_slices(sum_short_rows, X, y, weights, plan, add_gram, raw_sums)
    else:
        accumulate_slices(stream_rows, X, y, weights, plan, add_gram, raw_sums)
    return is_scaling_stable(raw_sums), center_sums(raw_sums, scaler)


@kernel
def normalize_to_unit_sum(weights: Vector) -> FloatArray:
    """Return `weights / sum(weights)`."""
    total = 0.0
    proportions = empty(len(weights))
    for s in range(len(weights)):
        total += weights[s]
    for s in range(len(weights)):
        proportions[s] = weights[s] / total
    return proportions


@kernel
def compute_total_moments(moments: SliceMoments) -> TotalMoments:
    """Return the slice proportions, and the mean and covariance of all slices of `moments` together."""
    h, p = moments.means.shape
    means = moments.means
    covariances = moments.covariances
    proportions = normalize_to_unit_sum(moments.weights)
    mean = zeros(p)
    covariance = zeros((p, p))
    for s in range(h):
        for j in range(p):
            mean[j] += proportions[s] * means[s, j]
    for g in range(len(covariances)):
        proportion = proportions[g] if len(covariances) > 1 else 1.0
        for i in range(p):
            for j in range(p):
                covariance[i, j] += proportion * covariances[g, i, j]
    for i in range(p):
        for s in range(h):
            weighted_deviation = proportions[s] * (means[s, i] - mean[i])
            for j in range(p):
                covariance[i, j] += weighted_deviation * (means[s, j] - mean[j])
    return TotalMoments(proportions, mean, covariance)
