"""Describe the CPU that kernels are compiled for."""

import os

import llvmlite.binding as llvm
import numba

from .numba_internals import get_host_cpu_features

CPU_NAME: str = numba.config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = numba.config.CPU_FEATURES if numba.config.CPU_FEATURES is not None else get_host_cpu_features()

# The number of float64 values in a SIMD vector. Tests set FASTSDR_LANES to cover both widths on one machine, which
# works because LLVM splits vectors that are wider than the CPU's registers.
LANES = {"4": 4, "8": 8}[os.environ.get("FASTSDR_LANES") or ("8" if "+avx512f" in CPU_FEATURES else "4")]
