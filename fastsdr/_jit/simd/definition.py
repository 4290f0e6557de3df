"""Define the Numba types of vectors and operands, and register an emitter as the compiled form of an instruction."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from ..numba_internals import BaseContext, Signature, cgutils
from ..operators import get_array_field
from ..target import LANES
from . import reference
from .emitters import (
    INT64,
    VECTOR,
)

# The declared type of an operand: a Numba type, `ArrayOperand` for any array, or a list of these for a tuple.
type _OperandType = types.Type | type[ArrayOperand] | list[_OperandType]


class LanesType(types.Type):
    """Numba type of a SIMD vector of LANES float64 values."""


lanes_type = LanesType(f"fastsdr_lanes{LANES}")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    """Data model that represents `LanesType` as an LLVM vector."""

    def __init__(self, manager: object, numba_type: LanesType) -> None:
        super().__init__(manager, numba_type, VECTOR)


class ArrayOperand:
    """A C-contiguous array in generated code, addressed by flat index."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, value: ir.Value) -> None:
        self.context = context
        self.builder = builder
        self.data = get_array_field(context, builder, array_type, value, "data")
        self.size = get_array_field(context, builder, array_type, value, "nitems")
        self.bit_width = array_type.dtype.bitwidth
        self.item_type = context.get_data_type(array_type.dtype)
        # A register holds twice as many float32 values as float64 values.
        self.vector_type = ir.VectorType(self.item_type, LANES * 64 // self.bit_width)

    def _emit_pointer(self, index: ir.Value, value_type: ir.Type) -> ir.Value:
        """Emit a pointer to a `value_type` at `index`. If bounds checks are on, check its first and last elements."""
        if self.context.enable_boundscheck:
            last_index = self.builder.add(index, INT64(getattr(value_type, "count", 1) - 1))
            for checked_index in (index, last_index):
                cgutils.do_boundscheck(self.context, self.builder, checked_index, self.size)
        return self.builder.bitcast(self.builder.gep(self.data, [index]), value_type.as_pointer())

    def load(self, index: ir.Value, value_type: ir.Type | None = None) -> ir.Value:
        """Emit an unaligned load of a `value_type`, by default a full vector, at `index`."""
        return self.builder.load(self._emit_pointer(index, value_type or self.vector_type), align=self.bit_width // 8)

    def store(self, index: ir.Value, value: ir.Value) -> None:
        """Emit an unaligned store of `value` at `index`."""
        self.builder.store(value, self._emit_pointer(index, value.type), align=self.bit_width // 8)


def _resolve_type(declared_type: _OperandType, actual_type: types.Type) -> types.Type:
    """Return the Numba type to which an argument of `actual_type` is cast for an operand of `declared_type`."""
    if isinstance(declared_type, list):
        return types.Tuple([_resolve_type(*pair) for pair in zip(declared_type, actual_type, strict=True)])
    return actual_type if declared_type is ArrayOperand else declared_type


def _unpack_operand(
    context: BaseContext, builder: ir.IRBuilder, declared_type: _OperandType, actual_type: types.Type, value: ir.Value
) -> object:
    """Return `value` with each tuple unpacked to a list and each array wrapped in an `ArrayOperand`."""
    if isinstance(declared_type, list):
        fields = zip(declared_type, actual_type, cgutils.unpack_tuple(builder, value))
        return [_unpack_operand(context, builder, *field) for field in fields]
    return ArrayOperand(context, builder, actual_type, value) if declared_type is ArrayOperand else value


def define_instruction(return_type: types.Type, *operand_types: _OperandType) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit(builder, *operands)` the compiled form of its `reference` namesake."""

    def register_emitter(emit: Callable[..., ir.Value]) -> Callable[..., Any]:
        """Register `emit` as the lowering of the reference function, and return that function."""
        function = getattr(reference, emit.__name__)

        def lower_instruction(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
        ) -> ir.Value:
            """Unpack `arguments` and pass them to `emit`."""
            operands = zip(operand_types, signature.args, arguments)
            result = emit(builder, *(_unpack_operand(context, builder, *operand) for operand in operands))
            return context.get_dummy_value() if return_type == types.void else result

        def infer_signature(*actual_types: types.Type) -> Signature:
            """Return the instruction's signature for arguments of `actual_types`."""
            return return_type(*(_resolve_type(*pair) for pair in zip(operand_types, actual_types, strict=True)))

        infer_signature.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        type_callable(function)(lambda context: infer_signature)
        lower_builtin(function, types.VarArg(types.Any))(lower_instruction)
        return function

    return register_emitter


int_type = types.int64
float_type = types.float64
MATRIX_OPERAND: list[_OperandType] = [ArrayOperand, int_type, int_type]  # Array, start index, row stride.
