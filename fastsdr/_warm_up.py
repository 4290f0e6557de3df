"""Compile all kernels before their first call.

Numba compiles on one thread, so worker processes share the work and deliver their results through the disk cache. Each
uncached kernel has an empty file in a task directory, and the process that deletes the file compiles the kernel. The
caller finally compiles whatever is still missing, so a worker that fails costs only time.
"""

import os
import pkgutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numba

from ._jit import Kernel, disable_interpreter_fallback
from ._parallel import get_default_thread_count

MAX_PROCESS_COUNT = 4  # Including the caller. Each worker needs a few hundred megabytes of memory.
MIN_KERNELS_PER_PROCESS = 16  # Starting a worker takes about as long as compiling ten kernels.
WORKER_TIMEOUT_SECONDS = 60  # For a worker's last kernel, after the caller has run out of tasks.

_WORKER_SCRIPT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import run_worker; run_worker(sys.argv[1])"


def _import_private_modules() -> None:
    """Import every private module of fastsdr, so that `Kernel.instances` is complete even if imports are lazy."""
    root = import_module(__name__.partition(".")[0])
    for child in pkgutil.iter_modules(root.__path__):
        if child.name.startswith("_") and child.name != "__main__":
            module = import_module(f"{root.__name__}.{child.name}")
            for descendant in pkgutil.walk_packages(getattr(module, "__path__", []), f"{module.__name__}."):
                import_module(descendant.name)


def _compile_tasks(task_directory: Path) -> None:
    """Claim and compile kernels until none that this process defines has a file in `task_directory`."""
    pending = {kernel.symbol: kernel for kernel in Kernel.instances}
    while symbols := pending.keys() & os.listdir(task_directory):
        kernels = [kernel for symbol, kernel in pending.items() if symbol in symbols]
        # An uncached callee may be in progress in another process, and would then be compiled twice.
        kernel = next((kernel for kernel in kernels if all(map(Kernel.is_cached, kernel.callees))), kernels[0])
        del pending[kernel.symbol]
        try:
            (task_directory / kernel.symbol).unlink()
        except OSError:  # Another process has claimed it.
            continue
        kernel.compile()


def run_worker(task_directory: str) -> None:
    """Compile the unclaimed kernels of `task_directory` into the disk cache. This is a worker's main function."""
    _import_private_modules()
    _compile_tasks(Path(task_directory))
    os._exit(0)  # Skips the interpreter's finalization, for which the caller would wait.


def _start_worker(task_directory: Path) -> subprocess.Popen[bytes]:
    """Start a Python process that calls `run_worker`, with the module path and cache directory of this process."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _WORKER_SCRIPT, task_directory, *map(str, sys.path)],
        env=os.environ | {"NUMBA_CACHE_DIR": str(numba.config.CACHE_DIR)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _count_workers(kernel_count: int) -> int:
    """Return the number of worker processes to start for `kernel_count` uncached kernels."""
    # In a frozen application, or one that embeds Python, `sys.executable` would start the application again.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return 0
    return max(min(get_default_thread_count(), MAX_PROCESS_COUNT, kernel_count // MIN_KERNELS_PER_PROCESS) - 1, 0)


def _fill_cache_in_parallel() -> None:
    """Compile the uncached kernels in this process and in workers, if workers can help."""
    kernels = [kernel for kernel in Kernel.instances if not kernel.is_cached()]
    worker_count = _count_workers(len(kernels))
    if not worker_count:
        return
    kernels[0].compile()
    if not kernels[0].is_cached():  # No cache directory is writable.
        return
    with suppress(OSError, subprocess.TimeoutExpired), ExitStack() as stack:
        task_directory = Path(stack.enter_context(TemporaryDirectory(prefix="fastsdr-")))
        for kernel in kernels:
            (task_directory / kernel.symbol).touch()
        workers = []
        for _ in range(worker_count):
            workers.append(stack.enter_context(_start_worker(task_directory)))
            stack.callback(workers[-1].kill)
        _compile_tasks(task_directory)
        for worker in workers:
            worker.wait(WORKER_TIMEOUT_SECONDS)


def warm_up() -> None:
    """Compile every kernel, or load it from the disk cache, so that no later call waits for the compiler.

    Call this function while building a container image, or when a server starts and before it forks. If many
    kernels are missing from the cache, up to three temporary Python processes help to compile them, within the default
    thread count. Set NUMBA_NUM_THREADS=1 to prevent that.

    Examples
    --------
    >>> import fastsdr
    >>> fastsdr.warm_up()
    """
    disable_interpreter_fallback()
    if not numba.config.DISABLE_JIT:
        _import_private_modules()
        _fill_cache_in_parallel()
        for kernel in Kernel.instances:
            kernel.compile()
