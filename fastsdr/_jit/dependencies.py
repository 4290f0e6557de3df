"""Find and hash everything that a kernel's machine code depends on.

Numba's own cache checks only the modification time of the function's file, so it misses edits to callees and constants.
"""

import hashlib
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from opcode import opmap
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAliasType, get_args

import llvmlite
import numba
import numpy as np

from .lazy_imports import resolve_global
from .target import CPU_FEATURES, CPU_NAME, LANES

_JIT_PACKAGE = __name__.rpartition(".")[0]
_ROOT_PACKAGE = __name__.partition(".")[0]
_LOAD_CONST, _LOAD_GLOBAL, _LOAD_ATTR, _EXTENDED_ARG = (
    opmap[name] for name in ("LOAD_CONST", "LOAD_GLOBAL", "LOAD_ATTR", "EXTENDED_ARG")
)
_DOCSTRING_PATTERN = re.compile(rb'^ *""".*?"""\r?\n', re.DOTALL | re.MULTILINE)


@cache
def _compute_compiler_digest() -> str:
    """Hash the dependencies common to all kernels: the CPU, the library versions, and the source of this package."""
    target = (CPU_NAME, CPU_FEATURES, LANES, numba.config.BOUNDSCHECK, str(numba.config.OPT))
    versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
    directories = files(_JIT_PACKAGE), files(_JIT_PACKAGE) / "simd"
    paths = [path for directory in directories for path in directory.iterdir() if path.name.endswith(".py")]
    sources = sorted(_DOCSTRING_PATTERN.sub(b"", path.read_bytes()) for path in paths)
    return hashlib.sha256(repr((target, versions)).encode() + b"".join(sources)).hexdigest()


def _iterate_loads(bytecode: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the offset, opcode and argument of each load of a constant, global or attribute. `dis` is much slower."""
    high_bits = 0
    for index, opcode in enumerate(bytecode[::2]):
        if opcode in (_LOAD_CONST, _LOAD_GLOBAL, _LOAD_ATTR):
            yield 2 * index, opcode, high_bits | bytecode[2 * index + 1]
        high_bits = (high_bits | bytecode[2 * index + 1]) << 8 if opcode == _EXTENDED_ARG else 0


def _iterate_code_dependencies(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    """Yield the bytecode and constants of `code`, and the values that it reads from `namespace` or fastsdr's modules.

    Line numbers and the docstring are excluded. The docstring occupies an entry of `co_consts` and shifts the others,
    so constants are yielded in the order of their use, and their indices are erased from the bytecode.
    """
    bytecode = bytearray(code.co_code)
    module = None
    for offset, opcode, argument in _iterate_loads(code.co_code):
        value: object
        if opcode == _LOAD_CONST:
            bytecode[offset + 1] = 0
            value = code.co_consts[argument]
        elif opcode == _LOAD_GLOBAL:
            value = resolve_global(namespace, code.co_names[argument >> 1])  # The lowest bit is a flag.
        elif module:
            value = getattr(module, code.co_names[argument >> 1])
        else:
            continue
        module = value if isinstance(value, ModuleType) and value.__name__.startswith(_ROOT_PACKAGE) else None
        if isinstance(value, CodeType):
            yield from _iterate_code_dependencies(value, namespace)
        elif not isinstance(value, ModuleType):
            yield value
    yield bytes(bytecode), code.co_names


@cache
def _list_function_dependencies(function: FunctionType) -> list[object]:
    """Return the flattened dependencies of the defaults, annotations, code and closure of `function`."""
    direct_dependencies = (
        function.__defaults__,
        *function.__annotations__.values(),
        *_iterate_code_dependencies(function.__code__, function.__globals__),
        *(cell.cell_contents for cell in function.__closure__ or ()),
    )
    return [leaf for dependency in direct_dependencies for leaf in _iterate_dependencies(dependency)]


@cache
def _describe_named_tuple(tuple_class: Any) -> str:
    """Return the name, field names and field types of the named tuple class `tuple_class` as text."""
    field_types = [list(_iterate_dependencies(annotation)) for annotation in tuple_class.__annotations__.values()]
    return repr((tuple_class.__module__, tuple_class.__name__, tuple_class._fields, field_types))


def _iterate_dependencies(value: object) -> Iterator[object]:
    """Flatten `value` recursively, and yield the constants and kernels that define it."""
    if isinstance(value, FunctionType):
        yield value.__qualname__
        if not value.__module__.startswith(_JIT_PACKAGE):  # The compiler digest covers this package.
            yield from _list_function_dependencies(value)
    elif isinstance(value, TypeAliasType):
        yield from _iterate_dependencies(value.__value__)
    elif isinstance(value, type) and hasattr(value, "_fields"):
        yield _describe_named_tuple(value)
    elif arguments := get_args(value):
        for argument in arguments:
            yield from _iterate_dependencies(argument)
    else:
        yield value


class KernelDependencies[Callee](NamedTuple):
    """What a kernel's machine code depends on."""

    digest: str  # Changes whenever the machine code would.
    callees: list[Callee]  # The kernels that it references.
    allocates: bool  # Whether it calls `empty` or `zeros` other than through a callee.


def find_dependencies[Callee](
    function: object, is_python_callable: bool, kernel_class: type[Callee]
) -> KernelDependencies[Callee]:
    """Return the digest of `function` and its callees, which are instances of `kernel_class`.

    As a side effect, resolve every lazy import that `function` references, so that Numba can compile it.
    """
    dependencies = list(_iterate_dependencies(function))
    # The repr of a callee contains its own digest.
    description = repr([_compute_compiler_digest(), is_python_callable, *dependencies])
    return KernelDependencies(
        digest=hashlib.sha256(description.encode()).hexdigest()[:16],
        callees=[value for value in dependencies if isinstance(value, kernel_class)],
        allocates=any(value in ("empty", "zeros") for value in dependencies if isinstance(value, str)),
    )
