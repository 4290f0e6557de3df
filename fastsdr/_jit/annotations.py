"""Convert a kernel's annotations to its Numba signature. A read-only array type also accepts writable arrays."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAliasType, get_args, get_origin

from llvmlite import ir
from numba import types
from numba.extending import box, lower_cast, models, register_model

from .linking import KernelType
from .numba_internals import BaseContext, BoxContext, Conversion, TypingContext, box_tuple, cgutils

type TupleRestorer = Callable[[tuple[Any, ...]], tuple[Any, ...]]

_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}


class _FieldwiseConversion:
    """Mixin that converts a named tuple field by field. Numba's own named tuple types require exact field types."""

    instance_class: type
    types: tuple[Any, ...]

    def can_convert_from(self, context: TypingContext, other: Any) -> Conversion | None:
        """Return the costliest conversion among the fields of the Numba type `other`, or None if one is impossible."""
        if getattr(other, "instance_class", None) is not self.instance_class:
            return None
        conversions = [context.can_convert(source, target) for source, target in zip(other.types, self.types)]
        return None if None in conversions else max(*conversions, Conversion.safe)


class _Record(_FieldwiseConversion, types.NamedTuple):
    """Numba type of a named tuple whose fields have different types."""


class _UniformRecord(_FieldwiseConversion, types.NamedUniTuple):
    """Numba type of a named tuple whose fields all have one type."""


register_model(_Record)(models.TupleModel)
register_model(_UniformRecord)(models.UniTupleModel)


@lower_cast(types.BaseNamedTuple, _Record)
@lower_cast(types.BaseNamedTuple, _UniformRecord)
def _convert_record(
    context: BaseContext, builder: ir.IRBuilder, source_type: types.Type, target_type: types.Type, value: ir.Value
) -> ir.Value:
    """Emit the cast of each field of the named tuple `value` from `source_type` to `target_type`."""
    fields = zip(cgutils.unpack_tuple(builder, value, len(source_type)), source_type.types, target_type.types)
    return context.make_tuple(builder, target_type, [context.cast(builder, *field) for field in fields])


@box(_Record)
@box(_UniformRecord)
def _box_as_plain_tuple(numba_type: types.Type, value: ir.Value, box_context: BoxContext) -> ir.Value:
    """Emit the conversion of the named tuple `value` to a plain Python tuple.

    Numba runs Python code to box a named tuple, and crashes if that code raises KeyboardInterrupt.
    `make_named_tuple_restorer` restores the class after the kernel has returned.
    """
    return box_tuple(numba_type, value, box_context)


def make_named_tuple_restorer(numba_type: types.Type) -> TupleRestorer | None:
    """Return a function that restores the named tuples in a result of `numba_type`, or None if it contains none."""
    if not isinstance(numba_type, types.BaseTuple):
        return None
    field_restorers = [make_named_tuple_restorer(field_type) for field_type in numba_type]
    tuple_class = getattr(numba_type, "instance_class", None)
    make_tuple = partial(tuple.__new__, tuple_class or tuple)
    if not any(field_restorers):
        return make_tuple if tuple_class else None
    return lambda values: make_tuple(
        [restore(value) if restore else value for restore, value in zip(field_restorers, values)]
    )


@cache
def _make_record_type(tuple_class: type) -> types.Type:
    """Return the Numba type of the named tuple class `tuple_class`, from the annotations of its fields."""
    field_types = [to_numba_type(annotation) for annotation in tuple_class.__annotations__.values()]
    if len(set(field_types)) == 1:
        return _UniformRecord(field_types[0], len(field_types), tuple_class)
    return _Record(field_types, tuple_class)


def to_numba_type(annotation: Any) -> types.Type | None:
    """Return the Numba type that `annotation` specifies, or None if Numba has to infer the type."""
    if isinstance(annotation, TypeAliasType):
        return to_numba_type(annotation.__value__)
    if hasattr(annotation, "_fields"):
        return _make_record_type(annotation)
    if hasattr(annotation, "__metadata__"):
        return annotation.__metadata__[0]
    if get_origin(annotation) is tuple:
        field_types = [to_numba_type(argument) for argument in get_args(annotation)]
        return None if None in field_types else types.Tuple(field_types)
    return _SCALAR_TYPES.get(annotation)


def make_kernel_type(parameter_annotations: list[object], return_annotation: object) -> KernelType:
    """Return the Numba type of a kernel with these annotations, to annotate a parameter that takes such a kernel."""
    return_type = to_numba_type(return_annotation) or types.none
    return KernelType(return_type(*map(to_numba_type, parameter_annotations)))
