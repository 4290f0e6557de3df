"""Compile kernels with Numba: signatures, the disk cache, and SIMD instructions."""

from .allocation import empty, view_as, view_flat, zeros
from .annotations import make_kernel_type
from .compiler import inline_jitable, jitable
from .decorators import Kernel, expensive_kernel, internal_kernel, kernel
from .interpreter_fallback import disable_interpreter_fallback, is_interpreter_fallback_active, record_public_call

__all__ = [
    "Kernel",
    "disable_interpreter_fallback",
    "empty",
    "expensive_kernel",
    "inline_jitable",
    "internal_kernel",
    "is_interpreter_fallback_active",
    "jitable",
    "kernel",
    "make_kernel_type",
    "record_public_call",
    "view_as",
    "view_flat",
    "zeros",
]
