"""Link kernels into the Numba functions of users, whose disk cache outlives both the process and the fastsdr version.

Numba loads a cached function without typing it, and does not invalidate it when a callee changes. A kernel's own symbol
would then be undefined: it is published on compilation, and contains a digest. A caller therefore references two
symbols with fixed names, which are published on import: a variable that holds the address of the kernel, and a callback
that sets this variable on the first call. No code of the kernel is copied into the caller, so none can become stale.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, cast

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model

from .._jit import Kernel
from .._jit.linking import KernelType
from .._jit.numba_internals import BaseContext, Signature, cgutils, impl_ret_new_ref, lower_constant

_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)


class _EntryPointType(KernelType):
    """Numba type of an `EntryPoint`. It is called like a kernel, but its address is read at run time."""


register_model(_EntryPointType)(models.OpaqueModel)


class EntryPoint:
    """A reference to `kernel` for cached functions outside fastsdr.

    Those functions keep the name and the signature of `kernel` across upgrades, so neither may ever change.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.address_symbol = f"fastsdr_address_of_{kernel.function.__name__}"
        self.loader_symbol = f"fastsdr_load_{kernel.function.__name__}"
        self._address = ctypes.c_void_p()
        self._loader = ctypes.CFUNCTYPE(None)(self._load_kernel)  # The callback acquires the GIL, on any thread.
        llvm.add_symbol(self.address_symbol, ctypes.addressof(self._address))
        llvm.add_symbol(self.loader_symbol, ctypes.cast(self._loader, ctypes.c_void_p).value)

    def _load_kernel(self) -> None:
        """Compile the kernel or load it from the cache, and store its address."""
        self.kernel.compile()
        self._address.value = self.kernel.address

    @property
    def _numba_type_(self) -> _EntryPointType:
        """The type that Numba reads when it compiles a caller."""
        self._load_kernel()
        return _EntryPointType(self.kernel._numba_type_.signature)

    def __call__(self, *arguments: object) -> Any:
        """Run the kernel on `arguments`, from Python."""
        return self.kernel(*arguments)


@lower_constant(_EntryPointType)
def _lower_entry_point(
    context: BaseContext, builder: ir.IRBuilder, numba_type: _EntryPointType, entry_point: EntryPoint
) -> ir.Value:
    """Emit a read of the address of `entry_point`, preceded by a call of its loader if that address is null."""
    module, symbol = builder.module, entry_point.address_symbol
    variable = module.globals.get(symbol) or ir.GlobalVariable(module, cgutils.voidptr_t, symbol)

    def read_address() -> ir.Value:
        """Emit a load of `variable`, which another thread may set."""
        return builder.load_atomic(variable, "acquire", _POINTER_SIZE)

    with cgutils.if_unlikely(builder, cgutils.is_null(builder, read_address())):
        loader_type = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(module, loader_type, entry_point.loader_symbol), [])
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, read_address())):
            message = f"loading the fastsdr kernel {entry_point.kernel.function.__name__} failed or was interrupted"
            context.call_conv.return_user_exc(builder, RuntimeError, (message,))
    return read_address()


@lower_builtin(KernelType, _EntryPointType, types.VarArg(types.Any))
def _lower_entry_point_call(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit a call of the address `arguments[0]` on the other `arguments`, and propagate any exception as a `raise`.

    Numba prunes reference counts around a `raise`, but not around a propagated exception. The atomic operations that
    would remain cost several times as much as transforming a row.
    """
    argument_types = signature.args[1:]
    function_type = context.call_conv.get_function_type(signature.return_type, argument_types)
    function = builder.bitcast(arguments[0], function_type.as_pointer())
    status, result = context.call_conv.call_function(
        builder, function, signature.return_type, argument_types, arguments[1:]
    )
    with cgutils.if_unlikely(builder, status.is_error):
        error_block = builder.block
        context.call_conv.return_status_propagate(builder, status)
        for instruction in error_block.instructions:
            if isinstance(instruction, ir.StoreInstr):
                instruction.set_metadata("numba_exception_output", builder.module.add_metadata([cgutils.true_bit]))
    return impl_ret_new_ref(context, builder, signature.return_type, result)


def entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` a kernel that Python and the Numba functions of users can call, but other kernels cannot."""
    return cast(Function, EntryPoint(Kernel(function)))
