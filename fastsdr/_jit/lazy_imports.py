"""Replace lazy imports by their values, because Numba reads a function's globals without resolving them."""

import sys
from types import LazyImportType
from typing import Any


def resolve_global(namespace: dict[str, Any], name: str) -> object:
    """Return `namespace[name]`, or None if it is absent. If it is a lazy import, first replace it by its value."""
    if isinstance(namespace.get(name), LazyImportType):
        namespace[name] = namespace[name].resolve()
    return namespace.get(name)


def resolve_numba_imports() -> None:
    """Under `-X lazy_imports=all`, resolve every lazy import in Numba's loaded modules, transitively.

    Numba registers typing rules, such as attribute access on named tuples, as a side effect of imports whose names it
    never uses. It also compiles functions of its own that reference imported names.
    """
    if sys.get_lazy_imports() != "all":
        return
    resolved_modules: set[str] = set()
    while pending_modules := [
        name for name in list(sys.modules) if name.partition(".")[0] == "numba" and name not in resolved_modules
    ]:
        for module_name in pending_modules:
            namespace = vars(sys.modules[module_name])
            for name in list(namespace):
                resolve_global(namespace, name)
        resolved_modules.update(pending_modules)
