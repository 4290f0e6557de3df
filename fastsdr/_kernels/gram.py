"""The Gram kernel. Every moment is computed by filling a tile of rows and adding its Gram matrix."""

from collections.abc import Callable
from typing import Annotated

import numpy as np

from .._jit import internal_kernel, jitable, make_kernel_type, view_as, zeros
from .._jit.simd import DTYPES, LANES, PANEL_WIDTH, add_block_product, load, load_address, store
from .._typing import FloatArray, MutableMatrix

BLOCK_DEPTH = 128  # Maximum rows per register block; two panels of this depth fit in the L1 cache.
MAX_UNPACKED_WIDTH = 56  # Maximum width of a tile that is read in place; a wider one is packed into panels.
UINT32 = DTYPES.index(np.dtype(np.uint32))  # A dtype code.

# The rows that are read next: their address, their byte stride, and the address of their uint32 row indices, or 0 if
# they are consecutive.
type PrefetchRange = tuple[int, int, int]
type GramKernel = Annotated[
    Callable[..., None],
    make_kernel_type([MutableMatrix, int, int, float, MutableMatrix, MutableMatrix, PrefetchRange], None),
]


@jitable
def pad_width(width: int) -> int:
    """Return `width` rounded up to a multiple of LANES, the number of float64 values in a SIMD vector."""
    return (width + LANES - 1) // LANES * LANES


@jitable
def compute_tile_stride(width: int) -> int:
    """Return a row stride of at least `width` that is not a multiple of 64.

    A stride that is a large power of two would map each column to few cache sets.
    """
    return width + LANES if width % 64 == 0 else width


@jitable
def pad_width_for_precision(width: int, use_float32: bool) -> int:
    """Return `width` rounded up to whole SIMD vectors, which hold `2 * LANES` values if `use_float32`."""
    return 2 * pad_width((width + 1) // 2) if use_float32 else pad_width(width)


@internal_kernel
def allocate_panels(width: int) -> MutableMatrix:
    """Return the scratch buffer that `add_gram` needs for a Gram matrix with `width` columns."""
    return zeros((BLOCK_DEPTH if width > MAX_UNPACKED_WIDTH else 0, width + 2 * PANEL_WIDTH))


@jitable
def make_null_prefetch(tile: FloatArray) -> PrefetchRange:
    """Return a prefetch range that loads nothing new: the address of `tile`, with stride 0."""
    return int(np.int64(tile.ctypes.data)), 0, 0


def _make_gram_kernel(dtype: type[np.floating]) -> GramKernel:
    """Return a Gram kernel that multiplies and accumulates up to BLOCK_DEPTH rows at a time in `dtype`."""
    lane_count = LANES * 8 // np.dtype(dtype).itemsize
    panel_width = 3 * lane_count

    @internal_kernel
    def pack_panels(tile: MutableMatrix, first_row: int, row_count: int, width: int, panels: MutableMatrix) -> None:
        """Copy `row_count` rows of `tile`, from `first_row`, into `panels` as consecutive strips of columns."""
        out = view_as(panels, dtype)
        tile_stride = tile.shape[1]
        full_panel_stop = width // panel_width * panel_width
        for group_start in range(0, row_count, 8):
            group_stop = min(group_start + 8, row_count)
            for j in range(0, full_panel_stop, panel_width):
                for k in range(group_start, group_stop):
                    for v in range(0, panel_width, LANES):
                        store(
                            out, j * row_count + k * panel_width + v, load(tile, (first_row + k) * tile_stride + j + v)
                        )
            for k in range(group_start, group_stop):
                for v in range(0, width - full_panel_stop, LANES):
                    store(
                        out,
                        full_panel_stop * row_count + k * panel_width + v,
                        load(tile, (first_row + k) * tile_stride + full_panel_stop + v),
                    )

    @internal_kernel
    def add_gram(
        tile: MutableMatrix,
        start: int,
        stop: int,
        sign: float,
        panels: MutableMatrix,
        gram: MutableMatrix,
        prefetch_range: PrefetchRange,
    ) -> None:
        """Add `sign * rows.T @ rows`, for `rows = tile[start:stop]`, to the upper triangle of `gram`.

        If `gram` has fewer rows than columns, only the leading rows are computed. Both of its dimensions are multiples
        of the SIMD vector length. Rows `start` to `stop` of `prefetch_range` are prefetched.
        """
        height, width = gram.shape
        tile_stride = tile.shape[1]
        vector_count = width // LANES
        is_unpacked = width <= MAX_UNPACKED_WIDTH
        source = view_as(tile if is_unpacked else panels, dtype)
        depth = BLOCK_DEPTH // 2 if is_unpacked and width > 32 else BLOCK_DEPTH
        # Distribute the prefetching of each row's bytes over the register blocks.
        prefetch_stride = prefetch_range[1] * 6 * (lane_count // LANES) // (vector_count * (vector_count + 3))
        if prefetch_range[1] > 0:
            prefetch_stride += 1
        # Indexed rows are not adjacent, so each is divided among its own register blocks.
        blocks_per_row = max(vector_count * (vector_count + 3) // (6 * (lane_count // LANES) * depth), 1)
        bytes_per_block = min(abs(prefetch_range[1]), 8 * width) // blocks_per_row
        stride, strip_width = (tile_stride, width) if is_unpacked else (panel_width, panel_width)
        for first_row in range(start, stop, depth):
            row_count = min(depth, stop - first_row)
            prefetch_address = prefetch_range[0] + first_row * prefetch_range[1]
            prefetch_row = first_row
            prefetch_part = 0
            if prefetch_range[2]:
                prefetch_stride = bytes_per_block // row_count + 1
            if not is_unpacked:
                pack_panels(tile, first_row, row_count, width, panels)
            for strip_row in range(0, height, strip_width):
                for strip_column in range(strip_row, width, strip_width):
                    column_stop = min(strip_column + strip_width, width)
                    a_offset, b_offset = (
                        (first_row * tile_stride, first_row * tile_stride)
                        if is_unpacked
                        else (strip_row * row_count - strip_row, strip_column * row_count - strip_column)
                    )
                    for i in range(strip_row, min(strip_row + strip_width, height), LANES):
                        j = max(i // lane_count * lane_count, strip_column)
                        while j < column_stop:
                            remaining_vectors = (column_stop - j) // lane_count
                            # Split 4 vectors as 2 + 2, because a block of 1 vector cannot hide its latency.
                            block_vectors = 2 if remaining_vectors == 4 else min(remaining_vectors, 3)
                            a_operand = (source, a_offset + i, 1, stride)
                            b_operand = (source, b_offset + j, stride)
                            target = (gram, i * width + j, width)
                            if prefetch_range[2]:
                                row = int(load_address(prefetch_range[2] + 4 * prefetch_row, UINT32))
                                prefetch_address = prefetch_range[0] + row * prefetch_range[1]
                                prefetch_address += prefetch_part * bytes_per_block
                                prefetch_part += 1
                                if prefetch_part == blocks_per_row:
                                    prefetch_row, prefetch_part = min(prefetch_row + 1, stop - 1), 0
                            add_block_product(
                                block_vectors,
                                row_count,
                                sign,
                                a_operand,
                                b_operand,
                                target,
                                (prefetch_address, prefetch_stride),
                            )
                            j += block_vectors * lane_count
                            prefetch_address += row_count * prefetch_stride

    return add_gram


add_gram = _make_gram_kernel(np.float64)
add_gram_float32 = _make_gram_kernel(np.float32)  # Requires a width above MAX_UNPACKED_WIDTH.
