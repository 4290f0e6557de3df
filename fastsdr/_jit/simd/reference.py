"""Define the SIMD instructions in Python, for interpreted kernels.

Array operands are C-contiguous and are addressed by flat index. Strides are in elements.
"""

import ctypes
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..target import LANES

type Lanes = NDArray[np.float64] | float  # LANES floats. A scalar represents LANES equal values.
type MatrixOperand = tuple[NDArray[Any], int, int]  # Array, index of the first element, row stride.
type StridedOperand = tuple[NDArray[Any], int, int, int]  # The same, followed by the column stride.

# The dtypes that `load_address` reads. A `dtype_code` is an index into this tuple.
DTYPES = tuple(np.dtype(code) for code in ("f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "?"))
COUNT_BLOCK_SIZE = 4 * LANES  # The number of values that `count_below` keeps in registers.
MAX_ROW_PRODUCT_WIDTH = 16  # The maximum column count of `add_row_products`.
END_OF_LIST = 2**32 - 1  # Terminates a linked list of uint32 row indices.
HASH_MULTIPLIER = 0x1E3779B97F4A7C15  # An odd constant derived from the golden ratio.

_CTYPES = [np.ctypeslib.as_ctypes_type(dtype) for dtype in DTYPES]
_FLOAT64_FORMAT = struct.Struct("d")
_INT64_FORMAT = struct.Struct("q")
_UINT64_MASK = 2**64 - 1


def splat(value: float) -> Lanes:
    """Return a vector with `value` in every lane."""
    return value  # NumPy broadcasts the scalar.


def load(array: NDArray[Any], index: int) -> Lanes:
    """Return the LANES elements of `array` that start at `index`."""
    return array.ravel()[index : index + LANES].copy()


def store(array: NDArray[Any], index: int, value: Lanes) -> None:
    """Write `value` to the LANES elements of `array` that start at `index`."""
    array.ravel()[index : index + LANES] = value


def add_to(array: NDArray[Any], index: int, value: Lanes) -> None:
    """Add `value` to the LANES elements of `array` that start at `index`."""
    array.ravel()[index : index + LANES] += value


def sqrt(value: Lanes) -> Lanes:
    """Return the square root of each lane of `value`."""
    return np.sqrt(value)


def sum_lanes(value: Lanes) -> float:
    """Return the sum of the lanes of `value`."""
    return value.sum() if isinstance(value, np.ndarray) else LANES * value


def _view_block(array: NDArray[Any], start: int, shape: tuple[int, int], strides: tuple[int, int]) -> NDArray[Any]:
    """Return a matrix view of `array` with `shape` and `strides`, whose first element has the index `start`."""
    size = array.itemsize
    return np.ndarray(shape, array.dtype, array, int(start) * size, (strides[0] * size, strides[1] * size))


def transpose(
    a: NDArray[Any], a_start: int, a_stride: int, factor: Lanes, b: NDArray[Any], b_start: int, b_stride: int
) -> None:
    """Multiply each row of a LANES x LANES block of `a` by `factor`, and write the transposed block to `b`."""
    shape = (LANES, LANES)
    _view_block(b, b_start, shape, (1, b_stride))[:] = _view_block(a, a_start, shape, (a_stride, 1)) * factor


def to_bits(value: float) -> int:
    """Reinterpret the float64 `value` as an int64."""
    return int(_INT64_FORMAT.unpack(_FLOAT64_FORMAT.pack(value))[0])


def from_bits(value: int) -> float:
    """Reinterpret the int64 `value` as a float64."""
    return np.float64(_FLOAT64_FORMAT.unpack(_INT64_FORMAT.pack(value))[0])


def mix_bits(value: int) -> int:
    """Return a 64-bit hash of `value`.

    This is an instruction because it needs a wrapping product. Numba lets LLVM assume that signed products do not wrap.
    """
    word = int(value) & _UINT64_MASK
    product = (word ^ word >> 32) * HASH_MULTIPLIER & _UINT64_MASK
    return product - (product >> 63 << 64)


def select(condition: bool, if_true: int, if_false: int) -> int:
    """Return `if_true` if `condition`, or else `if_false`. The compiled form has no branch to mispredict."""
    return if_true if condition else if_false


def prefetch(address: int) -> None:
    """Hint that the memory at `address` will be read soon. An invalid address is safe."""


def load_address(address: int, dtype_code: int) -> float:
    """Read one value of `DTYPES[dtype_code]` at the memory `address`, and convert it to float64."""
    return np.float64(_CTYPES[dtype_code].from_address(int(address)).value)


def load_address_lanes(address: int, dtype_code: int) -> Lanes:
    """Read LANES adjacent values of `DTYPES[dtype_code]` at the memory `address`, and convert them to float64."""
    dtype = DTYPES[dtype_code]
    return np.frombuffer(ctypes.string_at(int(address), LANES * dtype.itemsize), dtype).astype(float)


def add_block_product(
    vector_count: int,
    depth: int,
    factor: float,
    a: StridedOperand,
    b: MatrixOperand,
    c: MatrixOperand,
    prefetch_range: tuple[int, int],
) -> None:
    """Compute `c += factor * a @ b` on one register block. This is the microkernel of every matrix product.

    `a` has LANES rows and `depth` columns. `b` is `vector_count` SIMD vectors wide, from 1 to 3. All operands are
    float64, or `a` and `b` are float32. The compiled form also prefetches `depth` addresses, of which `prefetch_range`
    gives the first and the stride in bytes.
    """
    width = vector_count * LANES * 8 // b[0].itemsize
    product = _view_block(a[0], a[1], (LANES, depth), a[2:]) @ _view_block(b[0], b[1], (depth, width), (b[2], 1))
    _view_block(c[0], c[1], (LANES, width), (c[2], 1))[:] += factor * product


def count_below(values: NDArray[Any], value_count: int, cuts: NDArray[Any], out: NDArray[Any]) -> None:
    """Set the uint32 `out[i]` to the number of `cuts` below `values[i]`, for each i below `value_count`.

    `value_count` must be a multiple of COUNT_BLOCK_SIZE.
    """
    out[:value_count] = (values[:value_count, None] > cuts).sum(axis=1)


def add_row_products(
    column_count: int,
    rows: tuple[int, int, NDArray[Any], int],
    shift: NDArray[Any],
    sums: tuple[NDArray[Any], int],
    products: tuple[NDArray[Any], int],
    prefetch_range: tuple[int, int],
) -> int:
    """Add the sums and pairwise products of short float64 rows to `sums` and `products`, and return the row count.

    `rows` is (address, byte stride, next_rows, first row): an ascending linked list, in which `next_rows[i]` follows
    row i and END_OF_LIST follows the last. A row has `column_count` values, from LANES to MAX_ROW_PRODUCT_WIDTH. After
    `shift` is subtracted it is split into vectors v, of which the last may overlap the one before it.

    `sums` and `products` are (array, start index). `sums` gets the vectors. `products` is a square matrix as wide as
    all vectors: vector b of its row `a * LANES + r` gets `v[a] * np.roll(v[b], -r)`, for each (a, r) in
    `list_lane_products(b)`. Those include every product of two columns, and need no broadcasts.

    The compiled form also prefetches as many rows as it reads, of which `prefetch_range` gives the address and stride.
    """
    address, stride, next_rows, row = rows
    row_bytes = []
    while row != END_OF_LIST:
        row_bytes.append(ctypes.string_at(int(address) + int(row) * int(stride), 8 * int(column_count)))
        row = next_rows[row]
    x = np.frombuffer(b"".join(row_bytes)).reshape(-1, column_count) - shift[:column_count]
    vectors = [x[:, min(j, column_count - LANES) :][:, :LANES] for j in range(0, column_count, LANES)]
    width = len(vectors) * LANES
    for b, vector in enumerate(vectors):
        add_to(sums[0], sums[1] + b * LANES, vector.sum(axis=0))
        for a, r in list_lane_products(b):
            total = (vectors[a] * np.roll(vector, -r, axis=1)).sum(axis=0)
            add_to(products[0], products[1] + (a * LANES + r) * width + b * LANES, total)
    return len(x)


def list_lane_products(b: int) -> list[tuple[int, int]]:
    """Return the pairs (a, r) for which `add_row_products` multiplies vector a by vector `b` rotated by r lanes."""
    return [(a, r) for r in range(LANES) for a in range(b + 1) if a < b or 2 * r <= LANES]


def multiply_float32_block(
    depth: int, a: StridedOperand, b: MatrixOperand, c: MatrixOperand, accumulates: bool
) -> None:
    """Set a block of `c`, of 4 rows by two float32 vectors, to `a @ b`; or add that product if `accumulates`.

    Unlike `add_block_product`, this suits matrices that are small enough to stay in the L1 cache.
    """
    width = 4 * LANES
    product = _view_block(a[0], a[1], (4, depth), a[2:]) @ _view_block(b[0], b[1], (depth, width), (b[2], 1))
    block = _view_block(c[0], c[1], (4, width), (c[2], 1))
    block[:] = block + product if accumulates else product


def set_float32_dot_products(a: MatrixOperand, b: MatrixOperand, c: MatrixOperand) -> None:
    """Set a 2 x 4 block of `c` to the dot products of 2 rows of `a` with 4 rows of `b`.

    The length of a row is its stride, which is the same multiple of the float32 vector width in `a` and `b`.
    """
    left, right = _view_block(a[0], a[1], (2, a[2]), (a[2], 1)), _view_block(b[0], b[1], (4, b[2]), (b[2], 1))
    _view_block(c[0], c[1], (2, 4), (c[2], 1))[:] = left @ right.T
