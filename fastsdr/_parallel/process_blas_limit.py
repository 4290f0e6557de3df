"""Limit the BLAS libraries whose thread count is process-wide, without changing the setting that the host sees.

A `threadpool_limits` block saves the thread count on entry and restores it on exit. If it started during a large call
and ended after it, it would restore that call's count of 1 permanently, and threadpoolctl has no hook to prevent that.
The getter and setter of its controller classes are therefore wrapped. While the limit is held, they read and write the
host's count, which is applied when the limit ends. At other times they call the original methods.
"""

import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import NamedTuple

lazy from threadpoolctl import LibController

# Aliases are evaluated lazily. The annotations of a named tuple are not, and would import threadpoolctl.
type _CountGetter = Callable[[LibController], int | None]
type _CountSetter = Callable[[LibController, int], object]


class _Accessors(NamedTuple):
    """The original methods of a controller class, which read and write the library's real thread count."""

    get_count: _CountGetter
    set_count: _CountSetter


class ProcessBlasLimit:
    """A limit of one thread that lasts from the entry of the first holder to the exit of the last.

    `get_libraries` returns the controllers of the libraries to limit. It is first called when a holder is added.
    """

    def __init__(self, get_libraries: Callable[[], Sequence[LibController]]) -> None:
        self._get_libraries = get_libraries
        self._lock = threading.RLock()
        self._holder_ids: set[int] = set()
        self._host_counts: dict[str, int] = {}  # The count to restore for each limited library, by file path.
        self._accessors: dict[type, _Accessors] = {}

    def is_holder(self) -> bool:
        """Return whether the current thread holds the limit."""
        return threading.get_ident() in self._holder_ids

    def set_holder(self, is_holder: bool) -> None:
        """Add or remove the current thread as a holder. The libraries are limited while there is any holder."""
        with self._lock:
            if is_holder:
                self._holder_ids.add(threading.get_ident())
                self._apply_limit()
            else:
                self._holder_ids.discard(threading.get_ident())
                self._restore_if_unheld()

    def reset_after_fork(self) -> None:
        """Discard the parent's holders in a forked child.

        A call into OpenBLAS could deadlock here, so an inherited limit lasts until the child next uses threadpoolctl
        or completes a large call.
        """
        self._lock = threading.RLock()
        self._holder_ids.clear()

    def _apply_limit(self) -> None:
        """Record the host's count of each library that is not yet limited, and set its real count to 1."""
        for library in self._get_libraries():
            if library.filepath not in self._host_counts:
                if type(library) not in self._accessors:
                    self._wrap_accessors(type(library))
                accessors = self._accessors[type(library)]
                if count := accessors.get_count(library):
                    self._host_counts[library.filepath] = count
                    if count > 1:
                        accessors.set_count(library, 1)

    def _restore_if_unheld(self) -> None:
        """Apply the host's counts, unless a thread holds the limit."""
        if self._holder_ids or not self._host_counts:
            return
        for library in self._get_libraries():
            if (count := self._host_counts.get(library.filepath, 1)) != 1:
                accessors = self._accessors[type(library)]
                if accessors.get_count(library) == 1:  # Any other count was set through the library's own API.
                    accessors.set_count(library, count)
        self._host_counts.clear()

    def _wrap_accessors(self, controller_class: type[LibController]) -> None:
        """Redirect the getter and setter of `controller_class` to `_host_counts` for libraries that are limited."""
        # OpenBLAS's public setter ignores all threads but one, the owner. Wrapping the method that it delegates to
        # keeps that rule for the host, and lets any thread be the last holder.
        has_owner = hasattr(controller_class, "_real_set_num_threads")
        setter_name = "_real_set_num_threads" if has_owner else "set_num_threads"
        accessors = _Accessors(controller_class.get_num_threads, getattr(controller_class, setter_name))
        self._accessors[controller_class] = accessors

        @wraps(accessors.get_count)
        def get_host_count(library: LibController) -> int | None:
            """Return the thread count that the host has set for `library`."""
            with self._lock:
                self._restore_if_unheld()
                return self._host_counts.get(library.filepath) or accessors.get_count(library)

        @wraps(accessors.set_count)
        def set_host_count(library: LibController, num_threads: int) -> object:
            """Set the thread count of `library` to `num_threads`, immediately or when the limit ends."""
            with self._lock:
                self._restore_if_unheld()
                if library.filepath not in self._host_counts:
                    return accessors.set_count(library, num_threads)
                self._host_counts[library.filepath] = num_threads
                return None

        controller_class.get_num_threads = get_host_count
        setattr(controller_class, setter_name, set_host_count)
