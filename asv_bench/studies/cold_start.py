"""Seconds from interpreter start to the end of a script: with an empty kernel cache, then with the cache it wrote.

python -m asv_bench.studies.cold_start
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .common import print_environment, print_table

REPOSITORY_ROOT = Path(__file__).parents[2]


def _make_script(n, p, *statements):
    """Return source code that simulates X of shape (n, p) and y, then runs `statements`."""
    setup = [
        "import numpy, fastsdr",
        "rng = numpy.random.default_rng(0)",
        f"X = rng.normal(size=({n}, {p}))",
        "y = X[:, 0] + (X[:, 1] + X[:, 2]) ** 2 + 0.2 * rng.normal(size=len(X))",
    ]
    return "\n".join([*setup, *statements])


SCRIPTS = {
    "SAVE with its tests, 400 x 5": _make_script(400, 5, "fastsdr.fit(X, y, 'save')"),
    "`python -m fastsdr`": "import runpy; runpy.run_module('fastsdr', run_name='__main__')",
    "`auto`, then SAVE and its tests, 1000 x 10": _make_script(
        1000,
        10,
        "fit = fastsdr.fit(X, y); fit.transform(X); fit.predict(X)",
        "print(fastsdr.fit(X, y, 'save', dimension=2), fastsdr.dimension_test(X, y, 'save'))",
    ),
    "SAVE with its tests, 1e6 x 10": _make_script(10**6, 10, "fastsdr.fit(X, y, 'save')"),
    "`auto`, 1e6 x 10": _make_script(10**6, 10, "fastsdr.fit(X, y)"),
    "`warm_up`": "import fastsdr; fastsdr.warm_up()",
}


def _measure_row(name, script):
    """Run `script` twice with one new cache directory, and return the table row with both run times."""
    row, command = [name], [sys.executable, "-c", script]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {
            "NUMBA_CACHE_DIR": cache_directory,
            "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",  # ignores the other cache locations
            "PYTHONPATH": str(REPOSITORY_ROOT),
        }
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, stdout=subprocess.DEVNULL, check=True)
            row.append(f"{time.perf_counter() - start:.1f}")
    return row


if __name__ == "__main__":
    print_environment()
    print_table(["script", "empty cache", "second run"], (_measure_row(*item) for item in SCRIPTS.items()))
