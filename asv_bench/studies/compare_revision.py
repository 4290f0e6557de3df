"""Run time of warm calls in the working tree, relative to a git revision.

python -m asv_bench.studies.compare_revision REVISION [group ...]
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import fastsdr

from .designs import make_benchmark_data
from .timing import measure_seconds

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
METHODS_WITH_TESTS = ("sir", "save", "doc", "directional", "phd_y", "phd_residual", "ols_phd")


def iterate_small_calls():
    """Yield (name, call) for fits to 400 rows."""
    for n, p in [(400, 5), (400, 20)]:
        X, y = make_benchmark_data(n, p)
        for method in ("sir", "save", "phd_residual"):
            for dimension in (2, None):
                yield (
                    f"{method}, {n} x {p}, `dimension={dimension}`",
                    partial(fastsdr.fit, X, y, method, dimension=dimension),
                )
        yield f"`transform`, {n} x {p}", partial(fastsdr.fit(X, y, "sir", dimension=2).transform, X)


def iterate_tall_calls():
    """Yield (name, call) for fits to 1e6 x 10."""
    X, y = make_benchmark_data(10**6, 10)
    for method in ("sir", "save", "phd_y", "phd_residual"):
        for dimension in (2, None):
            yield (
                f"{method}, 1e6 x 10, `dimension={dimension}`",
                partial(fastsdr.fit, X, y, method, dimension=dimension),
            )
    yield "sir, 1e6 x 10, two classes", partial(fastsdr.fit, X, y > 1, "sir")
    yield "sir, 1e6 x 10, counts", partial(fastsdr.fit, X, np.round(3 * y), "sir", dimension=2)
    yield "`drop_one`, sir, 1e6 x 10", partial(fastsdr.drop_one, X, y, "sir")
    yield "`transform`, 1e6 x 10", partial(fastsdr.fit(X, y, "sir", dimension=2).transform, X)


def iterate_stream_calls():
    """Yield (name, call) for `fit_batches` and `Moments`."""
    X, y = make_benchmark_data(10**6, 10)
    batches = list(zip(np.split(X, 20), np.split(y, 20)))
    for dimension in (2, None):
        call = partial(fastsdr.fit_batches, lambda: batches, "sir", dimension=dimension)
        yield f"`fit_batches`, sir, 20 of 5e4 x 10, `dimension={dimension}`", call

    def update_moments():
        """Add 100 batches to a new `Moments`."""
        moments = fastsdr.Moments()
        for start in range(0, 10**5, 1000):
            moments.update(X[start : start + 1000], y[start : start + 1000])

    yield "`Moments`, 100 of 1000 x 10", update_moments


def iterate_fit_many_calls():
    """Yield (name, call) for 2000 small problems at once."""
    X, y = make_benchmark_data(800_000, 5)
    for method in METHODS_WITH_TESTS:
        call = partial(fastsdr.fit_many, X.reshape(2000, 400, 5), y.reshape(2000, 400), method)
        yield f"`fit_many`, {method}, 2000 of 400 x 5, `dimension=None`", call
    yield f"`fit_many`, {method}, 2000 of 400 x 5, `dimension=2`", partial(call, dimension=2)


def iterate_float32_calls():
    """Yield (name, call) for fits to a large float32 X."""
    X, y = make_benchmark_data(400_000, 256)
    X = X.astype(np.float32)
    for method in METHODS_WITH_TESTS:
        yield f"{method}, float32 400,000 x 256", partial(fastsdr.fit, X, y, method, dimension=2)


def iterate_wide_calls():
    """Yield (name, call) for a fit to 1000 columns."""
    yield (
        "save, 50,000 x 1000, 20 slices",
        partial(fastsdr.fit, *make_benchmark_data(50_000, 1000), "save", dimension=2, slices=20),
    )


def iterate_factor_calls():
    """Yield (name, call) for fits to a frame with categorical or string columns."""
    rng, names = np.random.default_rng(0), [f"level {k}" for k in range(20)]
    numbers, codes = rng.normal(size=(10**6, 10)), rng.integers(20, size=(10, 10**6))
    columns = pd.DataFrame({f"f{j}": pd.Categorical.from_codes(column, names) for j, column in enumerate(codes)})
    y = numbers[:, 0] + np.sin(codes[0])
    for dtype, dimension in [("category", 1), ("str", 1), ("category", None)]:
        frame = pd.concat([pd.DataFrame(numbers).add_prefix("x"), columns.astype(dtype)], axis=1)
        yield (
            f"sir, 1e6 x (10 numbers, 10 factors of 20 levels as `{dtype}`), `dimension={dimension}`",
            partial(fastsdr.fit, frame, y, "sir", dimension=dimension),
        )


GROUPS = {
    "small": iterate_small_calls,
    "tall": iterate_tall_calls,
    "streams": iterate_stream_calls,
    "fit_many": iterate_fit_many_calls,
    "float32": iterate_float32_calls,
    "wide": iterate_wide_calls,
    "factors": iterate_factor_calls,
}


def print_timings(group):
    """Print the seconds for each call of `group`, as JSON. This is the entry point of a worker process."""
    fastsdr.warm_up()
    print(json.dumps({name: measure_seconds(call, min_seconds=0.4, min_runs=2) for name, call in GROUPS[group]()}))


def _run_worker(directory, group):
    """Return the timings of `group` from a process that imports the fastsdr in `directory`."""
    command = [sys.executable, "-c", f"from {__spec__.name} import print_timings; print_timings({group!r})"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(directory), str(REPOSITORY_ROOT)])}
    return json.loads(subprocess.check_output(command, cwd=directory, env=environment))


def _export_package(revision, directory):
    """Extract the fastsdr package of the git `revision` into `directory`."""
    archive = subprocess.check_output(["git", "archive", revision, "fastsdr"], cwd=REPOSITORY_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory)


def main():
    """Print the tables that the command line selects."""
    # `common` imports private modules that another revision may lack, so workers must not import it.
    from .common import print_environment, print_table

    parser = argparse.ArgumentParser()
    parser.add_argument("revision", help="a git revision of version 0.2.0 or later")
    parser.add_argument("groups", nargs="*", choices=list(GROUPS))
    arguments = parser.parse_args()
    print_environment()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        _export_package(arguments.revision, directory)
        for group in arguments.groups or GROUPS:
            current, baseline = _run_worker(REPOSITORY_ROOT, group), _run_worker(directory, group)
            rows += [[name, f"{1e3 * current[name]:.3g}", f"{baseline[name] / current[name]:.2f}"] for name in current]
    print_table(["call", "ms", f"speedup over {arguments.revision}"], rows)


if __name__ == "__main__":
    main()
