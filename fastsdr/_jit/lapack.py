"""Call SciPy's BLAS and LAPACK routines from kernels."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Literal

import llvmlite.binding as llvm
import numpy as np
import scipy
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, lower_builtin, type_callable

from .numba_internals import BaseContext, Signature, cgutils


def _to_pointer(value: Any) -> Any:
    """Return a ctypes pointer to the data of the array `value`, or to a copy of the float or int `value`."""
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    return ctypes.pointer(ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int(value))


def _check_integer_width() -> None:
    """Raise ImportError if SciPy's Cython BLAS and LAPACK take 64-bit integers, because kernels pass 32-bit ones."""
    blas_configuration = scipy.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    if blas_configuration.get("cython blas ilp64"):
        raise ImportError(
            "fastsdr requires 32-bit integers (LP64) in scipy.linalg.cython_blas and cython_lapack, but this build of"
            f" SciPy {scipy.__version__} uses 64-bit integers (ILP64); install an LP64 build, such as the PyPI wheel"
        )


def load_routine(library: Literal["blas", "lapack"], name: str) -> Callable[[tuple[object, ...]], int]:
    """Return a function that calls the Fortran routine `name` of `library`, from a compiled or interpreted kernel.

    The function takes the routine's arguments as one tuple. It returns the value of the last argument after the call,
    which for LAPACK is `info`.
    """
    _check_integer_width()
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    symbol = f"fastsdr_{name}"  # Cached code needs a symbol, because the address differs between processes.
    llvm.add_symbol(symbol, address)
    foreign_function = ctypes.CFUNCTYPE(None)(address)

    def call_routine(arguments: tuple[object, ...]) -> int:
        """Call the routine through ctypes, passing `arguments` by reference."""
        pointers = list(map(_to_pointer, arguments))
        foreign_function(*pointers)
        return int(pointers[-1][0])

    def lower_call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        """Emit a call of the routine, passing the elements of the tuple `arguments[0]` by reference."""
        pointers = []
        for numba_type, value in zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0])):
            if isinstance(numba_type, types.Array):
                pointers.append(context.make_array(numba_type)(context, builder, value).data)
            else:
                scalar = builder.trunc(value, ir.IntType(32)) if isinstance(numba_type, types.Integer) else value
                pointers.append(cgutils.alloca_once_value(builder, scalar))
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t) for pointer in pointers])
        return builder.load(pointers[-1])

    call_routine.__qualname__ = name  # Distinguishes the routines in the digests of their callers.
    type_callable(call_routine)(lambda context: lambda arguments: types.int32)
    lower_builtin(call_routine, types.BaseTuple)(lower_call)
    return call_routine
