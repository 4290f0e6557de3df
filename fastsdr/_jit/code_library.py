"""Optimize the LLVM IR of kernels once.

Numba runs LLVM's full simplification pipeline on every function before it links a module, and again on the module. It
also optimizes each helper, and generates machine code for it, although only the copies in its callers ever run.
"""

import llvmlite.binding as llvm

from .numba_internals import JITCodeLibrary


class KernelLibrary(JITCodeLibrary):
    """The code of one kernel and of the helpers that it calls."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        """Simplify `module` enough to cancel its reference counts, which would prevent the vectorization of loops."""
        module.data_layout = self._codegen._data_layout
        functions = list(module.functions)
        if any(function.name == "NRT_incref" for function in functions):
            for function in functions:
                if not function.is_declaration:
                    pass_manager, pass_builder = self._codegen._function_pass_manager(opt=1)
                    pass_manager.run(function, pass_builder)

    def _optimize_final_module(self) -> None:
        """Run Numba's full optimization pipeline on the linked module."""
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class HelperLibrary(KernelLibrary):
    """The code of one helper, which is only ever linked into other libraries."""

    def _optimize_final_module(self) -> None:
        """Leave optimization to the calling kernel's library."""

    def _finalize_final_module(self) -> None:
        """Mark the library as complete, without generating machine code."""
        self._finalized = True
