"""Re-export every private Numba name that the package uses.

No other module imports from `numba.core`. These names can change in any minor release of Numba, so pyproject.toml pins
the minor release. Check them, and the subclasses and calls that use them, before raising that bound.
"""

from numba.core import cgutils, typed_passes, untyped_passes
from numba.core import ir as numba_ir
from numba.core.base import BaseContext
from numba.core.boxing import box_tuple
from numba.core.caching import (
    CompileResultCacheImpl,
    InTreeCacheLocator,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
)
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import CompilerBase, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.dispatcher import Dispatcher
from numba.core.imputils import impl_ret_borrowed, impl_ret_new_ref, lower_constant
from numba.core.lowering import Lower
from numba.core.pythonapi import PythonAPI
from numba.core.pythonapi import _BoxContext as BoxContext
from numba.core.pythonapi import _UnboxContext as UnboxContext
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.core.targetconfig import ConfigStack
from numba.core.typeconv import Conversion
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.core.typing.npydecl import parse_dtype, parse_shape
from numba.cpython.builtins import do_minmax

__all__ = [
    "BaseContext",
    "BoxContext",
    "CompileResult",
    "CompileResultCacheImpl",
    "CompilerBase",
    "ConfigStack",
    "Conversion",
    "Dispatcher",
    "InTreeCacheLocator",
    "JITCodeLibrary",
    "Lower",
    "PassManager",
    "PythonAPI",
    "Signature",
    "TypingContext",
    "UnboxContext",
    "UserProvidedCacheLocator",
    "UserWideCacheLocator",
    "box_tuple",
    "cgutils",
    "cpu_target",
    "do_minmax",
    "dumps",
    "get_host_cpu_features",
    "global_compiler_lock",
    "impl_ret_borrowed",
    "impl_ret_new_ref",
    "lower_constant",
    "numba_ir",
    "parse_dtype",
    "parse_shape",
    "register_pass",
    "typed_passes",
    "untyped_passes",
]
