"""Compute and merge each slice's count, mean and covariance: the one interface between the data and the methods.

In-memory data, streams and distributed batches all produce these moments.
"""

from collections.abc import Sequence
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._data import EMPTY, Dataset, Table, check_memory
from .._data.options import get_memory_limit
from .._jit.simd import MAX_ROW_PRODUCT_WIDTH
from .._kernels import moments as kernels
from .._kernels import sparse
from .._kernels.gram import add_gram, add_gram_float32, pad_width, pad_width_for_precision
from .._kernels.merging import RunningMoments, SliceTransfers, add_moments, combine_scalers
from .._kernels.moments import PassPlan, RawSums, SliceMoments
from .._kernels.rows import ColumnScaler, compute_binary_scale, estimate_scaler, has_long_rows
from .._parallel import MIN_BLOCK_CYCLES, get_default_thread_count, map_parallel, split_into_blocks
from .._typing import FloatArray
from .map_reduce import estimate_gram_cycles, merge_results, split_gram_blocks
from .precision import PILOT_ROWS_PER_COLUMN, is_float32_accurate, is_float32_faster
from .slicing import assign_slices

PEAK_COVARIANCE_COPIES = 4  # The maximum number of copies of the slice covariances that a fit holds at once.
MIN_PEAK_MATRIX_COUNT = 7  # The measured peak memory of a fit with one covariance, in p x p matrices.
MIN_ROW_CYCLES_PER_TASK = 2500  # The work per row that makes one more sort of the rows negligible.
MAX_UNCHECKED_SIZE = 2**13  # Covariances of up to this many values skip the lookup of the memory limit.

# Maps old slices to new ones: a vector with each old slice's new index, a (new, old) matrix with the fraction of each
# old slice that goes to each new one, or None for the identity.
type SliceMapping = NDArray[Any] | None


def _estimate_peak_size(gram_count: int, p: int) -> int:
    """Return the number of values that a fit with `gram_count` covariance matrices of `p` columns holds at once."""
    return max(PEAK_COVARIANCE_COPIES * gram_count, MIN_PEAK_MATRIX_COUNT) * p * p


def fits_in_memory(gram_count: int, p: int) -> bool:
    """Return whether a fit with `gram_count` covariance matrices of `p` columns stays within the memory limit."""
    value_count = gram_count * p * p
    return value_count <= MAX_UNCHECKED_SIZE or 8 * _estimate_peak_size(gram_count, p) <= get_memory_limit()


def check_covariance_memory(gram_count: int, p: int, remedy: str | None = None) -> None:
    """Raise ValueError if `gram_count` covariance matrices of `p` columns exceed the memory limit.

    `remedy` replaces the advice in the error message if `gram_count` is greater than 1.
    """
    value_count = gram_count * p * p
    if value_count <= MAX_UNCHECKED_SIZE:
        return
    if gram_count == 1:
        description = f"the covariance matrix of {p} predictors"
        remedy = "use fewer predictors"
    else:
        description = f"{gram_count} covariance matrices of {p} predictors"
        remedy = remedy or "use fewer slices or predictors, or fit(..., 'sir') with a given dimension, which needs one"
    check_memory(_estimate_peak_size(gram_count, p), description, remedy)


def _make_slice_transfers(old_slice_count: int, mapping: SliceMapping) -> SliceTransfers:
    """Convert `mapping` to parallel arrays of new indices, old indices and fractions."""
    if mapping is not None and mapping.ndim == 2:
        new_indices, old_indices = np.divmod(np.flatnonzero(mapping != 0), old_slice_count)
        return SliceTransfers(new_indices, old_indices, mapping[new_indices, old_indices])
    old_indices = np.arange(old_slice_count)
    new_indices = old_indices if mapping is None else np.ascontiguousarray(mapping, np.int64)
    return SliceTransfers(new_indices, old_indices, np.ones(old_slice_count))


def aggregate_slices(
    h: int,
    mapped_moments: Sequence[tuple[SliceMoments, SliceMapping]],
    pooled: bool = False,
    scaler: ColumnScaler | None = None,
) -> SliceMoments:
    """Return the moments of `h` new slices, aggregated from the (moments, mapping) pairs of `mapped_moments`.

    With `pooled`, the result has one pooled covariance instead of one per slice. It is expressed under `scaler`,
    which defaults to a combination of the inputs' scalers.
    """
    p = mapped_moments[0][0].means.shape[1]
    gram_count = 1 if pooled else h
    check_covariance_memory(gram_count, p)
    if scaler is None:
        by_weight = sorted((moments for moments, _ in mapped_moments), key=lambda moments: -moments.weights.sum())
        scaler = reduce(combine_scalers, (moments.scaler for moments in by_weight))
    accumulator = RunningMoments(
        scaler, np.zeros(h), np.zeros(h), np.zeros(h), np.zeros((h, p)), np.zeros((gram_count, p, p))
    )
    for moments, mapping in mapped_moments:
        add_moments(moments, _make_slice_transfers(len(moments.row_counts), mapping), accumulator)
    return SliceMoments(*accumulator)


def change_scaler(moments: SliceMoments, scaler: ColumnScaler) -> SliceMoments:
    """Return `moments` expressed under `scaler`."""
    if np.array_equal(moments.scaler, scaler):
        return moments
    return aggregate_slices(len(moments.row_counts), [(moments, None)], moments.is_pooled, scaler)


@merge_results.register
def merge_moments(first: SliceMoments, second: SliceMoments) -> SliceMoments:
    """Return the moments of the rows of `first` and `second` together. Both must have the same slices."""
    return aggregate_slices(len(first.row_counts), [(first, None), (second, None)], first.is_pooled)


def _accumulate_sparse(
    scaler: ColumnScaler, data: Dataset, keys: FloatArray, cuts: FloatArray, gram_count: int, row_cycles: float
) -> RawSums:
    """Return the uncentered slice sums of `data.X`, visiting only the stored entries of its sparse columns."""
    X = data.X

    def accumulate_block(row_range: tuple[int, int]) -> RawSums:
        block_sums = kernels.allocate_sums(len(cuts) + 1, pad_width(X.p), gram_count)
        for view, rows in X.iterate_views(*row_range, row_cycles):
            sparse.accumulate_sparse_slices(view, keys[rows], data.weights[rows], cuts, scaler, block_sums)
        return block_sums

    # Each block allocates its own Gram matrices, so it needs enough rows to amortize their cost.
    min_block_size = int(16 * gram_count * X.p**2 / row_cycles) + 1
    row_ranges = split_into_blocks(X.n, row_cycles, min_block_size)
    sums = _add_raw_sums(map_parallel(accumulate_block, row_ranges, data.threads))
    for gram in sums.grams:
        sparse.add_lower_to_upper(gram)
    return sums


def _add_raw_sums(block_sums: list[RawSums]) -> RawSums:
    """Return the fieldwise sum of `block_sums`, accumulated in place in its first element."""
    with np.errstate(all="ignore"):  # `is_scaling_stable` detects overflow.
        return RawSums(*(reduce(iadd, field_values) for field_values in zip(*block_sums)))


def _compute_with_scaler(
    scaler: ColumnScaler, data: Dataset, keys: FloatArray, cuts: FloatArray, gram_count: int, use_float32: bool = False
) -> tuple[bool, SliceMoments]:
    """Return whether accumulation under `scaler` was numerically stable, and the slice moments of `data.X`."""
    X = data.X
    h = len(cuts) + 1
    width = pad_width_for_precision(X.p, use_float32)
    row_cycles = estimate_gram_cycles(width)
    if X.is_kernel_readable and X.n * row_cycles < MIN_BLOCK_CYCLES:
        return kernels.compute_view_moments(X.view_all_rows(), keys, data.weights, cuts, gram_count, scaler)
    if X.has_sparse:
        entry_count = X.mean_entry_count + np.count_nonzero(scaler.shift[X.is_sparse_column])
        if (sparse_row_cycles := 30 + entry_count * (12 + entry_count)) < row_cycles:
            sums = _accumulate_sparse(scaler, data, keys, cuts, gram_count, sparse_row_cycles)
            return kernels.is_scaling_stable(sums), kernels.center_sums(sums, scaler)

    # With gathering, a task reads only the rows of its own slices.
    use_gather = gram_count > 1 and X.is_kernel_readable and has_long_rows(X.view_all_rows())
    row_ranges = split_gram_blocks(X.n, width, 8 * gram_count if use_gather else max(gram_count, h // width))
    block_sums = [kernels.allocate_sums(h, width, gram_count) for _ in row_ranges]
    traversal_kernel = kernels.gather_rows if use_gather else kernels.stream_rows
    if kernels.can_sum_short_rows(X.p, h, gram_count, len(data.weights) > 0):
        traversal_kernel = kernels.sum_short_rows
    gram_kernel = add_gram_float32 if use_float32 else add_gram

    def run_task(task: tuple[int, tuple[int, int]]) -> None:
        block_index, slice_range = task
        plan = PassPlan(cuts, slice_range, scaler)
        for view, rows in X.iterate_views(*row_ranges[block_index], row_cycles):
            kernels.accumulate_slices(
                traversal_kernel, view, keys[rows], data.weights[rows], plan, gram_kernel, block_sums[block_index]
            )

    # Threads in excess of the block count split each block by slice, which changes no slice's order of summation.
    group_count = 1
    if gram_count > 1 and X.n * row_cycles > 2 * MIN_BLOCK_CYCLES and width > MAX_ROW_PRODUCT_WIDTH:
        threads_per_block = -(-(data.threads or get_default_thread_count()) // len(row_ranges))
        # More tasks balance the load, but each gathering task sorts all of the block's rows.
        tasks_per_thread = min(int(row_cycles // MIN_ROW_CYCLES_PER_TASK) + 1, 8) if use_gather else 1
        group_count = min(threads_per_block * tasks_per_thread, h)
    slice_ranges = [(i * h // group_count, (i + 1) * h // group_count) for i in range(group_count)]
    tasks = [(block_index, slice_range) for block_index in range(len(row_ranges)) for slice_range in slice_ranges]
    map_parallel(run_task, tasks, data.threads)
    sums = _add_raw_sums(block_sums)
    return kernels.is_scaling_stable(sums), kernels.center_sums(sums, scaler)


def estimate_dataset_scaler(data: Dataset) -> ColumnScaler:
    """Return a scaler for `data.X`, estimated from a few of its rows."""
    if data.X.is_kernel_readable:
        return estimate_scaler(data.X.view_all_rows(), data.weights)
    row_indices = np.arange(0, data.X.n, data.X.n // 64 + 1)
    sample = data.X.to_kernel_readable(row_indices)
    return estimate_scaler(sample.view_all_rows(), data.weights[row_indices] if len(data.weights) else EMPTY)


def _compute_exact_scaler(X: Table, weights: FloatArray) -> ColumnScaler:
    """Return a scaler computed from all rows of `X`, for the rare data where the nine-row estimate is unstable."""
    X.check_finite()
    shifts, scales = [], []
    for chunk in X.iterate_column_chunks():
        chunk, positive_weights = (chunk[weights > 0], weights[weights > 0]) if len(weights) else (chunk, None)
        prescale = np.array([compute_binary_scale(magnitude) for magnitude in abs(chunk).max(axis=0)])
        chunk *= prescale
        mean = chunk[0] + np.average(chunk - chunk[0], axis=0, weights=positive_weights)
        shifts.append(mean / prescale)
        scales += [compute_binary_scale(deviation or 1.0) for deviation in abs(chunk - mean).max(axis=0) / prescale]
    return ColumnScaler(np.concatenate(shifts), np.array(scales))


def _try_float32(
    scaler: ColumnScaler, data: Dataset, keys: FloatArray, cuts: FloatArray, gram_count: int
) -> SliceMoments | None:
    """Return the slice moments from float32 products, or None if a pilot sample or the result is ill-conditioned."""

    def is_accurate(is_stable: bool, moments: SliceMoments) -> bool:
        _, mean, covariance = kernels.compute_total_moments(moments)
        return is_stable and is_float32_accurate(covariance, covariance.diagonal() + mean**2, data.effective_n)

    pilot = data.X.to_kernel_readable(np.arange(0, data.X.n, data.X.n // (PILOT_ROWS_PER_COLUMN * data.X.p)))
    if not is_accurate(*_compute_with_scaler(scaler, Dataset(pilot, (), threads=data.threads), EMPTY, EMPTY, 1)):
        return None
    is_stable, moments = _compute_with_scaler(scaler, data, keys, cuts, gram_count, use_float32=True)
    return moments if is_accurate(is_stable, moments) else None


def _count_observations(moments: SliceMoments, data: Dataset, keys: FloatArray, cuts: FloatArray) -> SliceMoments:
    """Return `moments` with the row counts and weight norms of the observations that `data.frequencies` represents."""
    h = len(cuts) + 1
    slice_indices = assign_slices(keys, cuts) if h > 1 else np.zeros(data.X.n, np.uint32)
    return moments._replace(
        row_counts=np.bincount(slice_indices, data.row_counts, h).astype(float),
        weight_norms=np.sqrt(np.bincount(slice_indices, data.weight_norms**2, h)),
    )


def compute_slice_moments(
    data: Dataset, keys: FloatArray = EMPTY, cuts: FloatArray = EMPTY, per_slice_covariances: bool = False
) -> SliceMoments:
    """Return the moments of `data.X` in the slices `cuts[s - 1] < keys <= cuts[s]`, normally in one pass.

    With `per_slice_covariances`, the result has one covariance per slice, instead of the pooled one. Raises
    ValueError if X has a non-finite value.
    """
    gram_count = len(cuts) + 1 if per_slice_covariances else 1
    check_covariance_memory(gram_count, data.X.p)
    scaler = estimate_dataset_scaler(data)
    moments = _try_float32(scaler, data, keys, cuts, gram_count) if is_float32_faster(data.X) else None
    if moments is None:
        is_stable, moments = _compute_with_scaler(scaler, data, keys, cuts, gram_count)
        if not is_stable:
            _, moments = _compute_with_scaler(_compute_exact_scaler(data.X, data.weights), data, keys, cuts, gram_count)
            if not np.isfinite(moments.covariances).all():
                raise ValueError("X has values too far apart to be subtracted in float64; rescale it")
    if data.has_frequencies:
        moments = _count_observations(moments, data, keys, cuts)
    if data.weight_scale == 1:
        return moments
    return moments._replace(
        weights=moments.weights * data.weight_scale, weight_norms=moments.weight_norms * data.weight_scale
    )
