"""Define the `kernel` decorators: each function has one signature, is compiled on first use and is cached on disk."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, update_wrapper
from typing import Any, ClassVar, cast

import numba
import numpy as np

from .annotations import make_named_tuple_restorer, to_numba_type
from .cache import CacheEntry
from .compiler import KernelCompiler
from .dependencies import KernelDependencies, find_dependencies
from .interpreter_fallback import fallback_state
from .lazy_imports import resolve_numba_imports
from .linking import KernelType, publish_symbol
from .numba_internals import Dispatcher, global_compiler_lock

# Array elements that a kernel may receive while interpreted. CPython processes this many in about one compilation time.
DEFAULT_INTERPRETER_BUDGET = 2**17
_NJIT_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}

# A fork waits for any compilation to finish. Otherwise the child would inherit a lock that no thread releases.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _ThreadState(threading.local):
    """Whether the current thread is inside an interpreted kernel."""

    is_interpreting = False


_thread_state = _ThreadState()


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector in the block. Collection takes an eighth of compilation time and frees little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _count_elements(value: object) -> int:
    """Return the total `size` of the arrays in `value`, which may be a nested tuple."""
    if hasattr(value, "size"):
        return int(value.size)
    return sum(map(_count_elements, value)) if isinstance(value, tuple) else 0


class Kernel:
    """A function that is compiled when Python or another kernel first needs its machine code.

    Parameters
    ----------
    function : callable
        The Python implementation. Its annotations are its Numba signature.
    interpreter_budget : int, default DEFAULT_INTERPRETER_BUDGET
        Total number of array elements that the interpreter fallback may pass to `function` before it is compiled.
    is_python_callable : bool, default True
        Whether to compile the wrapper that Python needs to call the machine code.
    """

    instances: ClassVar[list[Kernel]] = []  # The kernels of all modules imported so far.

    def __init__(
        self,
        function: Callable[..., Any],
        interpreter_budget: int = DEFAULT_INTERPRETER_BUDGET,
        is_python_callable: bool = True,
    ) -> None:
        update_wrapper(self, function)
        self.function = function
        self.interpreter_budget = interpreter_budget
        self.is_python_callable = is_python_callable
        self._dispatcher: Dispatcher = None
        self._is_compiled = False  # Whether all further calls from Python run the machine code.
        self.instances.append(self)

    @cached_property
    def _dependencies(self) -> KernelDependencies[Kernel]:
        """The digest and callees of the function."""
        return find_dependencies(self.function, self.is_python_callable, Kernel)

    @cached_property
    def symbol(self) -> str:
        """The linker symbol and cache key: module, function name and digest."""
        return f"{self.function.__module__}.{self.function.__name__}.{self._dependencies.digest}"

    def __repr__(self) -> str:
        return f"<kernel {self.symbol}>"

    def __reduce__(self) -> str:
        """Pickle the kernel by its qualified name, like a function."""
        return self.function.__qualname__

    @cached_property
    def _cache_entry(self) -> CacheEntry:
        """The kernel's file in the disk cache."""
        return CacheEntry(self.function, self.symbol)

    @property
    def callees(self) -> list[Kernel]:
        """The kernels that this one references, directly or through helpers."""
        return self._dependencies.callees

    def is_cached(self) -> bool:
        """Return whether the disk cache has the machine code."""
        return self._cache_entry.exists()

    @property
    def _may_return_arrays(self) -> bool:
        """Whether the return annotation is anything other than None or a scalar."""
        return self.function.__annotations__["return"] not in (None, bool, int, float)

    @property
    def _needs_reference_counting(self) -> bool:
        """Whether the kernel may own an array. Omitting reference counts saves compilation time and run time."""
        annotations = self.function.__annotations__.values()
        takes_kernels = any(isinstance(to_numba_type(annotation), KernelType) for annotation in annotations)
        receives_arrays = takes_kernels or any(callee._may_return_arrays for callee in self.callees)
        return self._dependencies.allocates or self._may_return_arrays or receives_arrays

    def _build_dispatcher(self) -> None:
        """Load the machine code from the cache, or compile and cache it, after doing the same for each callee."""
        for callee in self.callees:
            callee.compile()
        dispatcher = numba.njit(
            pipeline_class=KernelCompiler,
            no_cpython_wrapper=not self.is_python_callable,
            _nrt=self._needs_reference_counting,
            **_NJIT_OPTIONS,
        )(self.function)
        dispatcher.targetctx.refresh()  # Imports Numba's remaining modules.
        resolve_numba_imports()
        compile_result = self._cache_entry.load(dispatcher.targetctx)
        if compile_result:
            dispatcher.add_overload(compile_result)
        else:
            *argument_types, return_type = map(to_numba_type, self.function.__annotations__.values())
            with _pause_garbage_collection():
                dispatcher.compile(return_type(*argument_types) if return_type is not None else tuple(argument_types))
            (compile_result,) = dispatcher.overloads.values()
            self._cache_entry.save(compile_result)
        dispatcher.disable_compile()
        self.address = publish_symbol(self.symbol, compile_result)
        self._numba_type_ = KernelType(compile_result.signature.replace(pysig=None))
        self._restore_named_tuples = make_named_tuple_restorer(compile_result.signature.return_type)
        self._dispatcher = dispatcher  # Assigned last, because other threads test it without the lock.

    def compile(self) -> None:
        """Compile the kernel or load it from the cache, once per process."""
        if self._dispatcher is None:
            with global_compiler_lock:
                if self._dispatcher is None:
                    self._build_dispatcher()

    def __getattr__(self, name: str) -> KernelType:
        """Compile the kernel when Numba reads `_numba_type_`, as it does if the kernel is passed to another."""
        if name != "_numba_type_":
            raise AttributeError(name)
        self.compile()
        return self._numba_type_

    def _try_charge_budget(self, arguments: tuple[object, ...]) -> bool:
        """Deduct the size of `arguments` from `interpreter_budget`, and return whether to interpret this call."""
        if fallback_state.is_disabled or self._dispatcher or self.is_cached():
            return False
        fallback_state.had_cache_miss = True
        self.interpreter_budget -= _count_elements(arguments)
        return self.interpreter_budget >= 0

    def _interpret(self, arguments: tuple[object, ...]) -> Any:
        """Run the function on `arguments` in CPython, together with every kernel that it calls."""
        try:
            _thread_state.is_interpreting = True
            with np.errstate(all="ignore"):
                return self.function(*arguments)
        finally:
            _thread_state.is_interpreting = False

    def __call__(self, *arguments: object) -> Any:
        """Run the kernel on `arguments`: in CPython while the interpreter fallback applies, and otherwise compiled."""
        if _thread_state.is_interpreting:
            return self.function(*arguments)
        if not self._is_compiled:
            if numba.config.DISABLE_JIT or self._try_charge_budget(arguments):
                return self._interpret(arguments)
            if not self.is_python_callable:
                raise TypeError(f"{self.function.__name__} is an internal kernel and cannot be called from Python")
            self.compile()
            self._is_compiled = True
        result = self._dispatcher(*arguments)
        return self._restore_named_tuples(result) if self._restore_named_tuples else result


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` a kernel that both Python and other kernels can call."""
    return cast(Function, Kernel(function))


def internal_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` a kernel that only other kernels can call, which about halves its compilation time."""
    return cast(Function, Kernel(function, is_python_callable=False))


def expensive_kernel[Function: Callable[..., Any]](interpreter_budget: int = 0) -> Callable[[Function], Function]:
    """Return a `kernel` decorator with a lower `interpreter_budget`, for a function that does much work per element."""

    def make_kernel(function: Function) -> Function:
        """Make `function` a kernel with `interpreter_budget`."""
        return cast(Function, Kernel(function, interpreter_budget))

    return make_kernel
