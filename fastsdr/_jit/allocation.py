"""Allocate and flatten arrays in kernels.

Numba compiles `np.empty` and `np.zeros` again for each rank and dtype, and into each caller. These replacements emit
LLVM IR directly. Their Python bodies run when a kernel is interpreted.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable
from numpy.typing import DTypeLike, NDArray

from .numba_internals import (
    BaseContext,
    Signature,
    cgutils,
    impl_ret_borrowed,
    impl_ret_new_ref,
    parse_dtype,
    parse_shape,
)

ALIGNMENT = 64  # Bytes. Arrays start on a cache line, so that no aligned vector spans two lines.


def empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Allocate an uninitialized C-contiguous array of `shape` and `dtype`."""
    return np.empty(shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Allocate a zero-filled C-contiguous array of `shape` and `dtype`."""
    return np.zeros(shape, dtype)


def _get_array_type(shape: types.Type, dtype: types.Type | None = None) -> types.Array:
    """Return the Numba type of the array that is allocated for the argument types `shape` and `dtype`."""
    return types.Array(types.float64 if dtype is None else parse_dtype(dtype), parse_shape(shape), "C")


def _register_allocator(function: Callable[..., object], zero_fill: bool) -> None:
    """Register the typing and lowering of the allocator `function`, which clears the memory if `zero_fill`."""

    def lower_allocation(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        """Emit the allocation of an array whose shape is `arguments[0]`."""
        array_type, shape_type = signature.return_type, signature.args[0]
        if array_type.ndim > 1:
            lengths = list(zip(cgutils.unpack_tuple(builder, arguments[0]), shape_type))
        else:
            lengths = [(arguments[0], shape_type)]
        shape = [context.cast(builder, length, length_type, types.intp) for length, length_type in lengths]
        item_type = context.get_data_type(array_type.dtype)
        item_size = context.get_constant(types.intp, context.get_abi_sizeof(item_type))
        strides, byte_count = [], item_size
        for length in reversed(shape):
            strides.append(byte_count)
            byte_count = builder.mul(byte_count, length)
        meminfo = context.nrt.meminfo_alloc_aligned(builder, byte_count, ALIGNMENT)
        data = context.nrt.meminfo_data(builder, meminfo)
        if zero_fill:
            cgutils.memset(builder, data, byte_count, 0)
        array = context.make_array(array_type)(context, builder)
        data = builder.bitcast(data, item_type.as_pointer())
        context.populate_array(
            array, data=data, shape=shape, strides=strides[::-1], itemsize=item_size, meminfo=meminfo
        )
        return impl_ret_new_ref(context, builder, array_type, array._getvalue())

    type_callable(function)(lambda context: _get_array_type)
    lower_builtin(function, types.VarArg(types.Any))(lower_allocation)


_register_allocator(empty, zero_fill=False)
_register_allocator(zeros, zero_fill=True)


def view_flat(array: NDArray[Any]) -> NDArray[Any]:
    """Return a one-dimensional view of the C-contiguous `array`. Unlike `ravel`, this never allocates."""
    return array.reshape(-1)


def view_as(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Return a one-dimensional view of the C-contiguous `array`, with its memory reinterpreted as `dtype`."""
    return array.reshape(-1).view(dtype)


type_callable(view_flat)(lambda context: lambda array: array.copy(ndim=1))
type_callable(view_as)(lambda context: lambda array, dtype: array.copy(ndim=1, dtype=parse_dtype(dtype)))


@lower_builtin(view_flat, types.Array)
@lower_builtin(view_as, types.Array, types.Any)
def _lower_flat_view(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit a one-dimensional view of the array `arguments[0]`, with the dtype of `signature.return_type`."""
    view_type = signature.return_type
    item_type = context.get_data_type(view_type.dtype)
    source = context.make_array(signature.args[0])(context, builder, arguments[0])
    item_size = context.get_constant(types.intp, context.get_abi_sizeof(item_type))
    item_count = builder.udiv(builder.mul(source.nitems, source.itemsize), item_size)
    view = context.make_array(view_type)(context, builder)
    data = builder.bitcast(source.data, item_type.as_pointer())
    context.populate_array(
        view, data=data, shape=[item_count], strides=[item_size], itemsize=item_size, meminfo=source.meminfo
    )
    return impl_ret_borrowed(context, builder, view_type, view._getvalue())
