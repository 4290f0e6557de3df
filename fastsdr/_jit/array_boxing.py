"""Return arrays from kernels without running Python code.

Numba unpickles the class of each array that it returns, and does not handle a KeyboardInterrupt raised while it does.
Kernels read the address of `np.ndarray` from a linker symbol instead.
"""

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from .numba_internals import PythonAPI

_ARRAY_CLASS_SYMBOL = "fastsdr_ndarray"
llvm.add_symbol(_ARRAY_CLASS_SYMBOL, id(np.ndarray))


class ArrayBoxingAPI(PythonAPI):
    """Code generator for the CPython API that refers to `np.ndarray` by symbol instead of by pickle."""

    def serialize_object(self, value: object) -> ir.Value | type:
        """Emit the pickle of `value`, but return `np.ndarray` unchanged."""
        return value if value is np.ndarray else super().serialize_object(value)

    def unserialize(self, serialized: ir.Value | type) -> ir.Value:
        """Emit code that yields a new reference to the object that `serialized` represents."""
        if serialized is not np.ndarray:
            return super().unserialize(serialized)
        array_class = self.get_c_object(_ARRAY_CLASS_SYMBOL)
        self.incref(array_class)
        return array_class
