"""Store each compiled kernel as one file in one of Numba's cache directories.

Every directory is read, whether or not it is writable, so that one user can warm the cache for another. The cache only
saves time, so a missing, corrupt, unreadable or unwritable file is never an error.
"""

import os
import pickle
import uuid
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numba

from .numba_internals import (
    BaseContext,
    CompileResult,
    CompileResultCacheImpl,
    InTreeCacheLocator,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
    dumps,
)


def _list_cache_directories(function: Callable[..., object]) -> list[Path]:
    """Return the cache directories of `function`, in order: NUMBA_CACHE_DIR, `__pycache__`, and the user's cache.

    If NUMBA_CACHE_LOCATOR_CLASSES is set, return only the directory that Numba selects.
    """
    if numba.config.CACHE_LOCATOR_CLASSES:
        with suppress(RuntimeError, OSError):  # Raised if no cache directory is writable.
            return [Path(CompileResultCacheImpl(function).locator.get_cache_path())]
        return []
    source_path = function.__code__.co_filename
    if source_path.startswith("<"):  # The function has no source file.
        return []
    configured, in_tree, user_wide = (
        Path(locator_class(function, source_path).get_cache_path())
        for locator_class in (UserProvidedCacheLocator, InTreeCacheLocator, UserWideCacheLocator)
    )
    directories = [configured, in_tree] if numba.config.CACHE_DIR else [in_tree]
    # For a user without a home directory, `user_wide` starts with a literal "~".
    return [*directories, user_wide] if user_wide.is_absolute() else directories


def _write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path` by `content`. The umask determines its mode, so other users can normally read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


class CacheEntry:
    """The cache files of `function`, named after `symbol`, which must change whenever the machine code would."""

    def __init__(self, function: Callable[..., object], symbol: str) -> None:
        self.symbol = symbol
        self.paths = [directory / f"{symbol}.nbc" for directory in _list_cache_directories(function)]

    def exists(self) -> bool:
        """Return whether any directory has a cache file that this process may read."""
        return any(os.access(path, os.R_OK) for path in self.paths)

    def load(self, context: BaseContext) -> CompileResult | None:
        """Load the first valid cache file into the target `context`. Return None if there is none."""
        for path in self.paths:
            with suppress(OSError, zlib.error):  # The zlib checksum detects corruption.
                payload = pickle.loads(zlib.decompress(path.read_bytes()))
                context.refresh()
                return CompileResult._rebuild(context, *payload)
        return None

    def save(self, compile_result: CompileResult) -> None:
        """Write `compile_result` to the first writable directory, if any."""
        if compile_result.library.has_dynamic_globals:
            message = f"kernel {self.symbol} cannot be cached, because it embeds an address of this process"
            warnings.warn(message, numba.NumbaWarning, stacklevel=2)
            return
        content = zlib.compress(dumps(compile_result._reduce()), level=0)
        for path in self.paths:
            with suppress(OSError):
                _write_atomically(path, content)
                return
