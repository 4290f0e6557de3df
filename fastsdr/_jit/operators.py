"""Type and lower the operators and built-in functions of kernels with less work than Numba does by default.

Numba tries dozens of templates for each use of an operator, in each round of type inference and again when lowering. It
compiles `min`, `max` and `int` as functions, for each combination of argument types. For each access to an array
element, it creates a class and copies the array's fields to the stack. The replacements here compute the same values,
and apply only to kernels.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numba
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model

from .numba_internals import BaseContext, ConfigStack, Signature, TypingContext, cgutils, do_minmax

type _Lowering = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]

_SCALAR_TYPES = (types.Integer, types.Float, types.Boolean)


def get_array_field(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, array: ir.Value, name: str
) -> ir.Value:
    """Emit a read of the field `name` of `array`, such as "data" or "shape"."""
    return context.data_model_manager[array_type].get(builder, array, name)


def _register_lowering(lowering: _Lowering) -> _Lowering:
    """Register `lowering` with itself as the key, so that it applies only where `FunctionType` selects it."""
    lower_builtin(lowering, types.VarArg(types.Any))(lowering)
    return lowering


def _emit_element_pointer(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit a pointer to the element of the array `arguments[0]` at the integer or integers `arguments[1]`."""
    array_type, index_type = signature.args[:2]
    get_field = partial(get_array_field, context, builder, array_type, arguments[0])
    if isinstance(index_type, types.BaseTuple):
        typed_indices = list(zip(cgutils.unpack_tuple(builder, arguments[1]), index_type))
    else:
        typed_indices = [(arguments[1], index_type)]
    shape = cgutils.unpack_tuple(builder, get_field("shape"))
    strides = cgutils.unpack_tuple(builder, get_field("strides")) if array_type.layout == "A" else None
    indices = []
    for (index, numba_type), length in zip(typed_indices, shape):
        index = context.cast(builder, index, numba_type, types.intp if numba_type.signed else types.uintp)
        if numba_type.signed:  # A negative index counts from the end.
            index = builder.select(builder.icmp_signed("<", index, index.type(0)), builder.add(index, length), index)
        indices.append(index)
    data, layout = get_field("data"), array_type.layout
    return cgutils.get_item_pointer2(context, builder, data, shape, strides, layout, indices)


@_register_lowering
def _lower_element_load(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit `array[index]`."""
    pointer = _emit_element_pointer(context, builder, signature, arguments)
    return context.unpack_value(builder, signature.return_type, pointer)


@_register_lowering
def _lower_element_store(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit `array[index] = value`."""
    dtype = signature.args[0].dtype
    value = context.cast(builder, arguments[2], signature.args[2], dtype)
    context.pack_value(builder, dtype, value, _emit_element_pointer(context, builder, signature, arguments))
    return context.get_dummy_value()


@_register_lowering
def _lower_length(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit `len(array)`."""
    return builder.extract_value(get_array_field(context, builder, signature.args[0], arguments[0], "shape"), 0)


@_register_lowering
def _lower_min(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit `min(*arguments)`."""
    return do_minmax(context, builder, signature.args, arguments, operator.lt)


@_register_lowering
def _lower_max(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit `max(*arguments)`."""
    return do_minmax(context, builder, signature.args, arguments, operator.gt)


@_register_lowering
def _lower_cast(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the conversion of `arguments[0]` to the return type."""
    return context.cast(builder, arguments[0], signature.args[0], signature.return_type)


def _is_element_access(array_type: types.Type, index_type: types.Type) -> bool:
    """Return whether indexing `array_type` by `index_type` selects one aligned scalar, and needs no bounds check."""
    index_types = index_type if isinstance(index_type, types.BaseTuple) else [index_type]
    return (
        type(array_type) is types.Array
        and array_type.aligned
        and isinstance(array_type.dtype, _SCALAR_TYPES)
        and array_type.ndim == len(index_types)
        and all(isinstance(numba_type, types.Integer) for numba_type in index_types)
        and not numba.config.BOUNDSCHECK
    )


class FunctionType(types.Function):
    """Numba type of an operator or library function inside a kernel. Each call signature is resolved only once."""

    def __init__(self, templates: Sequence[type]) -> None:
        super().__init__(templates)
        self._resolved_calls: dict[object, tuple[Signature, object]] = {}

    def _resolve_call(self, context: TypingContext, arguments: Sequence[types.Type]) -> tuple[Signature, object]:
        """Return the signature of a call on `arguments`, and the key of its lowering."""
        function = self.typing_key
        if function in (min, max, int) and all(isinstance(argument, _SCALAR_TYPES) for argument in arguments):
            scalar_types = [types.unliteral(argument) for argument in arguments]
            if function is int and len(arguments) == 1:
                result_type = scalar_types[0] if isinstance(scalar_types[0], types.Integer) else types.intp
                return result_type(*scalar_types), _lower_cast
            if function is not int and len(arguments) > 1:
                return context.unify_types(*scalar_types)(*scalar_types), _lower_min if function is min else _lower_max
        signature = super().get_call_type(context, arguments, {})
        if function in (operator.getitem, operator.setitem) and _is_element_access(*signature.args[:2]):
            return signature, _lower_element_load if function is operator.getitem else _lower_element_store
        if function is len and type(arguments[0]) is types.Array:
            return signature, _lower_length
        return signature, self.get_impl_key(signature)

    def get_call_type(
        self, context: TypingContext, arguments: Sequence[types.Type], keywords: Mapping[str, types.Type]
    ) -> Signature:
        """Return the signature of a call on `arguments` and `keywords`, and select its lowering."""
        if keywords:
            return super().get_call_type(context, arguments, keywords)
        flags = ConfigStack().top()
        key = (*arguments, flags.nrt, flags.error_model)  # An overload is compiled with these flags of its caller.
        if key not in self._resolved_calls:
            self._resolved_calls[key] = self._resolve_call(context, arguments)
        signature, self._impl_keys[signature.args] = self._resolved_calls[key]
        return signature


register_model(FunctionType)(models.OpaqueModel)


@cache
def get_function_type(numba_type: types.Function) -> FunctionType:
    """Return the type that replaces `numba_type` inside kernels."""
    return FunctionType(numba_type.templates)
