"""Define the flat float64 buffers that hold a model or moments, and the array types of the entry points.

Only kernels know the layout of a buffer, so it can change without changing the signature of an entry point. A single
array is also cheap to pass, and `prange` loops accept it.
"""

from typing import Annotated

from numba import types

from .._jit import jitable
from .._typing import FloatArray, Vector

type StridedVector = Annotated[FloatArray, types.Array(types.float64, 1, "A", readonly=True)]
type MutableStridedVector = Annotated[FloatArray, types.float64[:]]

# Every buffer starts with these fields. Its format tag must change whenever its layout does.
FORMAT_TAG, BUFFER_SIZE, COLUMN_COUNT = range(3)
COMMON_FIELD_COUNT = 3


@jitable
def check_buffer(buffer: Vector, format_tag: float) -> None:
    """Raise ValueError unless `buffer` is complete and has `format_tag`, so that its offsets are within bounds."""
    if len(buffer) < COMMON_FIELD_COUNT or buffer[FORMAT_TAG] != format_tag or buffer[BUFFER_SIZE] != len(buffer):
        raise ValueError("model or state was not created by export_model or create_moments of this version of fastsdr")


@jitable
def check_row(buffer: Vector, format_tag: float, row: StridedVector) -> None:
    """Raise ValueError unless `buffer` passes `check_buffer` and `row` has one value for each of its columns."""
    check_buffer(buffer, format_tag)
    if row.ndim != 1 or len(row) != buffer[COLUMN_COUNT]:
        raise ValueError("row must be 1-D, and its length must equal the column count of the model or state")
