"""Output and multiprocessing helpers. Importing this module makes every kernel run compiled from its first call."""

import os
import platform
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path

import numba
import numpy as np
from threadpoolctl import threadpool_info

from fastsdr._jit import disable_interpreter_fallback
from fastsdr._jit.target import LANES
from fastsdr._parallel import get_default_thread_count

disable_interpreter_fallback()


def print_table(header, rows):
    """Print a Markdown table, flushing after each row."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def map_in_processes(function, tasks):
    """Return the list of `function(task)` for `tasks`, computed in one single-threaded process per core."""
    worker_count = get_default_thread_count()
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        with ProcessPoolExecutor(worker_count) as pool:
            return list(pool.map(function, tasks))
    finally:
        os.environ["OMP_NUM_THREADS"] = str(worker_count)


def _read_cpu_model():
    """Return the CPU model name, or the architecture if the system does not report one."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())


def print_environment():
    """Print the CPU model, thread count, vector width and numerical libraries."""
    blas_names = {
        f"{library['internal_api']} ({library.get('architecture')} code)"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }
    print(
        f"{_read_cpu_model()}, {get_default_thread_count()} threads, {64 * LANES}-bit vectors; "
        f"NumPy {np.__version__}, Numba {numba.__version__}, {', '.join(sorted(blas_names))}\n"
    )


def compute_r2(actual, predicted):
    """Return R^2. For class indicators and predicted probabilities, this is the Brier skill score."""
    residuals = actual - predicted.reshape(actual.shape)
    return 1 - (residuals**2).sum() / ((actual - actual.mean(axis=0)) ** 2).sum()


def score_fit(fit, X, y):
    """Return the R^2 of the predictions of `fit` on X and y, or the Brier skill score if y is categorical."""
    if fit.classes is None:
        return compute_r2(y, fit.predict(X))
    return compute_r2(np.equal.outer(y, fit.classes), fit.predict_proba(X))
