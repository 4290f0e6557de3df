"""Emit the LLVM IR fragments that several instructions share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from ..numba_internals import cgutils
from ..target import LANES

DOUBLE = ir.DoubleType()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
VECTOR = ir.VectorType(DOUBLE, LANES)


def call_intrinsic(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emit a call of the LLVM intrinsic `name` on `arguments`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_broadcast(builder: ir.IRBuilder, value: ir.Value, lane_count: int = LANES) -> ir.Value:
    """Emit a vector with the scalar `value` in each of `lane_count` lanes."""
    vector = builder.insert_element(ir.VectorType(value.type, lane_count)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, lane_count)([0] * lane_count))


def emit_offset(builder: ir.IRBuilder, start: ir.Value, index: ir.Value | int, stride: ir.Value) -> ir.Value:
    """Emit `start + index * stride`."""
    return builder.add(start, builder.mul(INT64(index) if isinstance(index, int) else index, stride))


def emit_multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    """Emit `left * right + addend` on vectors, fused if the CPU supports that."""
    name = f"llvm.fmuladd.v{left.type.count}f{64 if left.type.element == DOUBLE else 32}"
    return call_intrinsic(builder, name, left.type, left, right, addend)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Emit a prefetch of the integer `address`: for reading (0), with locality 2, into the data cache (1)."""
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(2), INT32(1))


def emit_load(builder: ir.IRBuilder, address: ir.Value, dtype: np.dtype[Any], is_vector: bool) -> ir.Value:
    """Emit a load of one value of `dtype` at `address`, or of LANES values if `is_vector`, converted to float64."""
    item_type = {"f8": DOUBLE, "f4": ir.FloatType()}.get(dtype.str[1:]) or ir.IntType(8 * dtype.itemsize)
    source_type = ir.VectorType(item_type, LANES) if is_vector else item_type
    value = builder.load(builder.inttoptr(address, source_type.as_pointer()), align=1)
    if dtype.kind == "b":
        value = builder.icmp_unsigned("!=", value, source_type(None))
    convert = {"f": builder.fpext, "i": builder.sitofp}.get(dtype.kind, builder.uitofp)
    return convert(value, VECTOR if is_vector else DOUBLE)


def emit_switch(builder: ir.IRBuilder, selector: ir.Value, cases: dict[int, Callable[[], None]]) -> None:
    """Emit a switch on `selector`. `cases` maps each value to the function that emits its branch."""
    exit_block = builder.append_basic_block()
    switch = builder.switch(selector, exit_block)
    for value, emit_case in cases.items():
        case_block = builder.append_basic_block()
        switch.add_case(INT64(value), case_block)
        builder.position_at_end(case_block)
        emit_case()
        builder.branch(exit_block)
    builder.position_at_end(exit_block)
