"""Create locks that `os.fork` waits for.

Otherwise a child process could inherit a lock that no thread releases, and partially updated state.
"""

import os
import threading
from importlib import import_module
from weakref import WeakSet

_registry_lock = threading.RLock()
_locks: WeakSet[threading.RLock] = WeakSet()
_acquired_locks: list[threading.RLock] = []


def create_fork_safe_lock() -> threading.RLock:
    """Return a reentrant lock that `os.fork` acquires first. A thread that holds one must not create another."""
    lock = threading.RLock()
    with _registry_lock:
        _locks.add(lock)
    return lock


def _acquire_all_locks() -> None:
    """Acquire the registry lock and every fork-safe lock, before a fork."""
    _registry_lock.acquire()
    for lock in _locks:
        lock.acquire()
        _acquired_locks.append(lock)


def _release_all_locks() -> None:
    """Release the locks that `_acquire_all_locks` acquired, after a fork."""
    while _acquired_locks:
        _acquired_locks.pop().release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    # The holder of a fork-safe lock may still need the locks of the compiler and the thread pool, so a fork must
    # acquire those later. `before` handlers run in reverse order of registration, so theirs are registered first.
    # Unlike an import statement, `import_module` is never lazy.
    import_module("concurrent.futures.thread")
    import_module(".._jit.decorators", __package__)
    os.register_at_fork(
        before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
    )
