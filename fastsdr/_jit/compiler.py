"""Compile kernels and their `jitable` helpers with only the Numba passes that they need.

Numba's typing and target contexts are shared with the host's own Numba functions, so only copies of them are modified.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model

from .array_boxing import ArrayBoxingAPI
from .code_library import HelperLibrary, KernelLibrary
from .lowering import KernelLoweringPass
from .numba_internals import (
    BaseContext,
    CompilerBase,
    CompileResult,
    ConfigStack,
    PassManager,
    Signature,
    TypingContext,
    cpu_target,
    impl_ret_new_ref,
    lower_constant,
    typed_passes,
    untyped_passes,
)
from .operators import get_function_type

_helper_types: dict[Callable[..., Any], _HelperType] = {}


# Kernels have no `with` blocks, closures, comprehensions or `literal_unroll`, and their array expressions are too small
# to gain from fusion.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    KernelLoweringPass,
    typed_passes.NoPythonBackend,
)


def _resolve_value_type(context: TypingContext, value: object) -> types.Type:
    """Return the Numba type of the global or constant `value` inside a kernel."""
    if callable(value) and value in _helper_types:
        return _helper_types[value]
    numba_type = context.resolve_value_type(value)
    return get_function_type(numba_type) if type(numba_type) is types.Function else numba_type


class KernelCompiler(CompilerBase):
    """The compiler of a kernel, to pass to `numba.njit` as `pipeline_class`."""

    library_class = KernelLibrary

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        state = self.state
        resolve_value_type = partial(_resolve_value_type, state.typingctx)
        state.typingctx = copy(state.typingctx)
        state.typingctx.resolve_value_type = resolve_value_type
        state.targetctx = state.targetctx.subtarget(typing_context=state.typingctx)
        state.targetctx.get_python_api = partial(ArrayBoxingAPI, state.targetctx)
        state.library = self.library_class(state.targetctx.codegen(), __name__)
        state.library.enable_object_caching()

    def define_pipelines(self) -> list[PassManager]:
        """Return the only pipeline, which runs `_PASSES`."""
        pass_manager = PassManager("nopython")
        for compiler_pass in _PASSES:
            pass_manager.add_pass(compiler_pass, compiler_pass.__name__)
        pass_manager.finalize()
        return [pass_manager]


class _HelperCompiler(KernelCompiler):
    """The compiler of a `jitable` function."""

    library_class = HelperLibrary


class _HelperType(types.Callable):
    """Numba type of the `jitable` function `function`, which is inlined regardless of its size if `force_inline`."""

    def __init__(self, function: Callable[..., Any], force_inline: bool) -> None:
        self.function = function
        self.force_inline = force_inline
        self._compile_results: dict[object, CompileResult] = {}
        super().__init__(f"jitable[{function.__module__}.{function.__qualname__}]")

    @property
    def key(self) -> Callable[..., Any]:
        """The function, by which Numba compares and hashes this type."""
        return self.function

    def compile(self, argument_types: Sequence[types.Type]) -> CompileResult:
        """Return the function compiled for `argument_types`, with the flags of the caller that is being compiled."""
        flags = ConfigStack().top()
        key = (*argument_types, flags.nrt)
        if key not in self._compile_results:
            flags = flags.copy()
            flags.no_compile = flags.no_cpython_wrapper = True
            flags.forceinline = self.force_inline
            contexts = cpu_target.typing_context, cpu_target.target_context
            compiler = _HelperCompiler(*contexts, None, tuple(argument_types), None, flags, {})
            self._compile_results[key] = compiler.compile_extra(self.function)
        return self._compile_results[key]

    def get_call_type(
        self, context: TypingContext, arguments: Sequence[types.Type], keywords: Mapping[str, types.Type]
    ) -> Signature | None:
        """Return the signature of a call on `arguments`, or None if one is missing or there are `keywords`."""
        if keywords or len(arguments) != self.function.__code__.co_argcount:
            return None
        return self.compile(list(map(types.unliteral, arguments))).signature.replace(recvr=self)

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        """Return no signatures, and True because the function is parametric."""
        return [], True

    def get_impl_key(self, signature: Signature) -> type:
        """Return the key under which `_lower_helper_call` is registered, for any `signature`."""
        return _HelperType


register_model(_HelperType)(models.OpaqueModel)


@lower_constant(_HelperType)
def _lower_helper_constant(context: BaseContext, *_: object) -> ir.Value:
    """Emit a placeholder for a helper, whose type alone identifies it."""
    return context.get_dummy_value()


@lower_builtin(_HelperType, _HelperType, types.VarArg(types.Any))
def _lower_helper_call(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit a call of the helper `arguments[0]` on the other `arguments`, and link its code into the caller."""
    helper = signature.args[0].compile(signature.args[1:])
    context.add_linking_libs([helper.library])
    result = context.call_internal(builder, helper.fndesc, helper.signature, arguments[1:])
    return impl_ret_new_ref(context, builder, signature.return_type, result)


def jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, with positional arguments. Its code is compiled into each caller."""
    _helper_types[function] = _HelperType(function, force_inline=False)
    return function


def inline_jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` a `jitable` function that LLVM inlines regardless of its size."""
    _helper_types[function] = _HelperType(function, force_inline=True)
    return function
