"""Import optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import and return `module_name`. If it is missing, raise an ImportError that explains how to install `extra`."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise ImportError(
            f'cannot import {module_name}, which requires the "{extra}" extra: run `pip install ".[{extra}]"` in a'
            f' clone of fastsdr, or `pip install "fastsdr[{extra}] @ git+<repository URL>"`.'
            " (The fastsdr on PyPI is an unrelated package.)"
        ) from error
