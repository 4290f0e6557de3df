"""Define array type aliases.

Each `Annotated` alias also carries the Numba type for a kernel signature. All but `StridedMatrix` are C-contiguous.
A read-only type also accepts writable arrays; a kernel can write only to the `Mutable` types and to `UInt32Vector`.
"""

from typing import Annotated, Any

import numpy as np
from numba import types
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]  # Always float64; NumPy's stubs often infer only `floating`.
type Float32Array = NDArray[np.float32]
type IntArray = NDArray[np.int64]

type Vector = Annotated[FloatArray, types.Array(types.float64, 1, "C", readonly=True)]
type Matrix = Annotated[FloatArray, types.Array(types.float64, 2, "C", readonly=True)]
type StridedMatrix = Annotated[FloatArray, types.Array(types.float64, 2, "A", readonly=True)]
type MatrixStack = Annotated[FloatArray, types.Array(types.float64, 3, "C", readonly=True)]
type MutableVector = Annotated[FloatArray, types.float64[::1]]
type MutableMatrix = Annotated[FloatArray, types.float64[:, ::1]]
type MutableMatrixStack = Annotated[FloatArray, types.float64[:, :, ::1]]
type MutableFloat32Vector = Annotated[Float32Array, types.float32[::1]]
type Float32Matrix = Annotated[Float32Array, types.Array(types.float32, 2, "C", readonly=True)]
type MutableFloat32Matrix = Annotated[Float32Array, types.float32[:, ::1]]
type IndexVector = Annotated[IntArray, types.Array(types.int64, 1, "C", readonly=True)]
type MutableIndexVector = Annotated[IntArray, types.int64[::1]]
type IndexMatrix = Annotated[IntArray, types.Array(types.int64, 2, "C", readonly=True)]
type MutableIndexMatrix = Annotated[IntArray, types.int64[:, ::1]]
type ByteMatrix = Annotated[NDArray[np.uint8], types.Array(types.uint8, 2, "C", readonly=True)]
type UInt32Vector = Annotated[NDArray[np.uint32], types.uint32[::1]]
