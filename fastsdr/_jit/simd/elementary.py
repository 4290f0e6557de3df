"""Emit the instructions on single vectors and scalars: arithmetic, loads, stores, comparisons and bit operations."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from ..numba_internals import BaseContext, Signature, cgutils
from ..target import LANES
from .definition import ArrayOperand, LanesType, define_instruction, float_type, int_type, lanes_type
from .emitters import (
    DOUBLE,
    INT32,
    INT64,
    VECTOR,
    call_intrinsic,
    emit_broadcast,
    emit_load,
    emit_prefetch,
    emit_switch,
)
from .reference import COUNT_BLOCK_SIZE, DTYPES, HASH_MULTIPLIER


def _define_operator(python_operator: Callable[..., object], opcode: str) -> None:
    """Register the LLVM instruction `opcode` as the binary `python_operator` on two vectors."""
    type_callable(python_operator)(
        lambda context: lambda left, right: lanes_type if left == right == lanes_type else None
    )

    @lower_builtin(python_operator, LanesType, LanesType)
    def lower_operator(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        """Emit `opcode` on `arguments`, allowing contraction to a fused multiply-add."""
        return getattr(builder, opcode)(*arguments, flags=["contract"])


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@define_instruction(lanes_type, float_type)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit a vector with `value` in every lane."""
    return emit_broadcast(builder, value)


@define_instruction(lanes_type, ArrayOperand, int_type)
def load(builder: ir.IRBuilder, array: ArrayOperand, index: ir.Value) -> ir.Value:
    """Emit a load of the vector at `index` of `array`."""
    return array.load(index)


@define_instruction(types.void, ArrayOperand, int_type, lanes_type)
def store(builder: ir.IRBuilder, array: ArrayOperand, index: ir.Value, value: ir.Value) -> None:
    """Emit a store of the vector `value` at `index` of `array`, rounded if `array` is float32."""
    if array.bit_width == 32:
        value = builder.fptrunc(value, ir.VectorType(array.item_type, LANES))
    array.store(index, value)


@define_instruction(types.void, ArrayOperand, int_type, lanes_type)
def add_to(builder: ir.IRBuilder, array: ArrayOperand, index: ir.Value, value: ir.Value) -> None:
    """Emit the in-place addition of `value` to the vector at `index` of `array`."""
    array.store(index, builder.fadd(array.load(index), value, flags=["contract"]))


@define_instruction(lanes_type, lanes_type)
def sqrt(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit the square root of each lane of `value`."""
    return call_intrinsic(builder, f"llvm.sqrt.v{LANES}f64", VECTOR, value)


@define_instruction(float_type, lanes_type)
def sum_lanes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit the pairwise sum of the lanes of `value`."""
    partial_sums = [builder.extract_element(value, INT32(lane)) for lane in range(LANES)]
    while len(partial_sums) > 1:
        partial_sums = [builder.fadd(left, right) for left, right in zip(partial_sums[::2], partial_sums[1::2])]
    return partial_sums[0]


@define_instruction(int_type, float_type)
def to_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit a bitcast of the float64 `value` to int64."""
    return builder.bitcast(value, INT64)


@define_instruction(float_type, int_type)
def from_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit a bitcast of the int64 `value` to float64."""
    return builder.bitcast(value, DOUBLE)


@define_instruction(int_type, int_type)
def mix_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit a 64-bit hash of `value`: an xorshift followed by a wrapping multiplication."""
    return builder.mul(builder.xor(value, builder.lshr(value, INT64(32))), INT64(HASH_MULTIPLIER))


@define_instruction(int_type, types.boolean, int_type, int_type)
def select(builder: ir.IRBuilder, condition: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
    """Emit a branchless choice between `if_true` and `if_false`."""
    return builder.select(condition, if_true, if_false)


@define_instruction(types.void, int_type)
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Emit a prefetch of `address`."""
    emit_prefetch(builder, address)


def _emit_typed_load(builder: ir.IRBuilder, address: ir.Value, dtype_code: ir.Value, is_vector: bool) -> ir.Value:
    """Emit `emit_load` for the dtype that `dtype_code` selects at run time."""
    result = cgutils.alloca_once(builder, VECTOR if is_vector else DOUBLE)

    def emit_case(dtype: np.dtype[Any]) -> None:
        """Emit the branch that loads a `dtype` into `result`."""
        builder.store(emit_load(builder, address, dtype, is_vector), result)

    emit_switch(builder, dtype_code, {code: partial(emit_case, dtype) for code, dtype in enumerate(DTYPES)})
    return builder.load(result)


@define_instruction(float_type, int_type, int_type)
def load_address(builder: ir.IRBuilder, address: ir.Value, dtype_code: ir.Value) -> ir.Value:
    """Emit a load of one value of `DTYPES[dtype_code]` at `address`, converted to float64."""
    return _emit_typed_load(builder, address, dtype_code, is_vector=False)


@define_instruction(lanes_type, int_type, int_type)
def load_address_lanes(builder: ir.IRBuilder, address: ir.Value, dtype_code: ir.Value) -> ir.Value:
    """Emit a load of LANES values of `DTYPES[dtype_code]` at `address`, converted to float64."""
    return _emit_typed_load(builder, address, dtype_code, is_vector=True)


@define_instruction(types.void, ArrayOperand, int_type, ArrayOperand, ArrayOperand)
def count_below(
    builder: ir.IRBuilder, values: ArrayOperand, value_count: ir.Value, cuts: ArrayOperand, out: ArrayOperand
) -> None:
    """Emit the comparison of each block of `values` with all `cuts`, with the block and its counts in registers."""
    count_type = ir.VectorType(INT64, COUNT_BLOCK_SIZE)
    with cgutils.for_range_slice(builder, INT64(0), value_count, INT64(COUNT_BLOCK_SIZE)) as (start, _):
        block = values.load(start, ir.VectorType(DOUBLE, COUNT_BLOCK_SIZE))
        counts = cgutils.alloca_once_value(builder, count_type(None))
        with cgutils.for_range(builder, cuts.size) as loop:
            cut = emit_broadcast(builder, cuts.load(loop.index, DOUBLE), COUNT_BLOCK_SIZE)
            mask = builder.sext(builder.fcmp_ordered(">", block, cut), count_type)
            builder.store(builder.sub(builder.load(counts), mask), counts)
        out.store(start, builder.trunc(builder.load(counts), ir.VectorType(INT32, COUNT_BLOCK_SIZE)))
