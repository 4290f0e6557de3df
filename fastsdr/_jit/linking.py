"""Link calls between kernels by address. By default, Numba copies a callee into each caller and optimizes it again."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox

from .numba_internals import (
    BaseContext,
    CompileResult,
    Signature,
    TypingContext,
    UnboxContext,
    cgutils,
    impl_ret_new_ref,
    lower_constant,
)


class _HasSymbol(Protocol):
    """A kernel, as the linker sees it."""

    symbol: str


class KernelType(types.Callable):
    """Numba type of a kernel that compiled code references as a global or receives as an argument."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        super().__init__(f"kernel[{signature}]")

    @property
    def key(self) -> tuple[types.Type, tuple[types.Type, ...]]:
        """The return type and parameter types, by which Numba compares and hashes this type."""
        return self.signature.return_type, self.signature.args

    def get_call_type(
        self, context: TypingContext, arguments: Sequence[types.Type], keywords: Mapping[str, types.Type]
    ) -> Signature | None:
        """Return the kernel's signature if `arguments` convert to it and there are no `keywords`, or else None."""
        expected = self.signature.args
        if keywords or len(arguments) != len(expected) or None in map(context.can_convert, arguments, expected):
            return None
        return self.signature.replace(recvr=self)

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        """Return the kernel's only signature, and False because it is not parametric."""
        return [self.signature], False

    def get_impl_key(self, signature: Signature) -> type:
        """Return the key under which `_lower_kernel_call` is registered, for any `signature`."""
        return KernelType


register_model(KernelType)(models.OpaqueModel)


def publish_symbol(symbol: str, compile_result: CompileResult) -> int:
    """Register the address of `compile_result` as `symbol`, for new and cached callers, and return the address."""
    address = compile_result.library.get_pointer_to_function(compile_result.fndesc.llvm_func_name)
    llvm.add_symbol(symbol, address)
    return int(address)


def _get_function_type(context: BaseContext, kernel_type: KernelType) -> ir.FunctionType:
    """Return the LLVM function type of `kernel_type` in Numba's calling convention."""
    return context.call_conv.get_function_type(kernel_type.signature.return_type, kernel_type.signature.args)


@lower_constant(KernelType)
def _lower_kernel_constant(
    context: BaseContext, builder: ir.IRBuilder, kernel_type: KernelType, kernel: _HasSymbol
) -> ir.Value:
    """Emit a pointer to the global `kernel`, as an external symbol that is resolved at link time."""
    function = cgutils.get_or_insert_function(builder.module, _get_function_type(context, kernel_type), kernel.symbol)
    return builder.bitcast(function, cgutils.voidptr_t)


@unbox(KernelType)
def _unbox_kernel(kernel_type: KernelType, kernel: ir.Value, unbox_context: UnboxContext) -> NativeValue:
    """Emit code that reads the function pointer from the `address` attribute of the Python object `kernel`."""
    address_object = unbox_context.pyapi.object_getattr_string(kernel, "address")
    address = unbox_context.pyapi.long_as_voidptr(address_object)
    unbox_context.pyapi.decref(address_object)
    return NativeValue(address)


@lower_builtin(KernelType, KernelType, types.VarArg(types.Any))
def _lower_kernel_call(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit a call of the function pointer `arguments[0]` on the other `arguments`, and propagate any exception."""
    kernel_type, *argument_types = signature.args
    function = builder.bitcast(arguments[0], _get_function_type(context, kernel_type).as_pointer())
    status, result = context.call_conv.call_function(
        builder, function, signature.return_type, argument_types, arguments[1:]
    )
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return impl_ret_new_ref(context, builder, signature.return_type, result)
