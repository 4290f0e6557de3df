"""Method lists, synthetic data, assertions and subprocess helpers shared by the tests."""

import io
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
from numpy.testing import assert_allclose

import fastsdr
from fastsdr import _estimators

NAMED_METHODS = list(_estimators.NAMED_METHODS)
SLICED_METHODS = [name for name, method in _estimators.NAMED_METHODS.items() if method.accepts_argument("slices")]
METHODS_WITH_TEST = [name for name, method in _estimators.NAMED_METHODS.items() if method.test]
ALL_METHODS = ["auto", *NAMED_METHODS]
ROOT = Path(__file__).parents[1]
DEFAULT_TOLERANCE = 1e-9  # Float64 rounding error, amplified by whitening and by small gaps between eigenvalues.
SUBPROCESS_TIMEOUT_SECONDS = 240  # Long enough to compile every kernel on a busy machine.


def make_problem(n=600, p=4, seed=0, noise=0.3):
    """Return correlated X, and a y that is linear in one direction and quadratic in another."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n, p))
    y = Z[:, 0] + Z[:, min(1, p - 1)] ** 2 + noise * rng.normal(size=n)
    return Z @ (np.eye(p) + np.triu(rng.normal(size=(p, p)), 1) / p), y


def compute_true_directions(X_seed=0, p=4, n=600):
    """Return the two true directions of `make_problem(n, p, X_seed)`."""
    X, _ = make_problem(n, p, X_seed)
    return np.linalg.lstsq(X, np.random.default_rng(X_seed).normal(size=(n, p))[:, :2], rcond=None)[0]


def make_slice_options(method, slices):
    """Return the `slices` keyword argument if `method` accepts it, and no arguments otherwise."""
    return {"slices": slices} if method in SLICED_METHODS else {}


def assert_close(actual, expected, tolerance=DEFAULT_TOLERANCE):
    """Assert equal shapes, and errors of at most `tolerance` times the largest magnitude in `expected`."""
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.max(np.abs(expected), initial=0), equal_nan=False)


def assert_same_up_to_sign(actual, expected, tolerance=DEFAULT_TOLERANCE):
    """Assert that each column of `actual` is close to the same column of `expected` or to its negative."""
    assert_close(actual * np.sign((actual * expected).sum(axis=0)), expected, tolerance)


def assert_same_fit(actual, expected, tolerance=DEFAULT_TOLERANCE):
    """Assert that two fits have equal metadata and slices, and estimates that agree within `tolerance`."""
    assert (actual.method, actual.n, actual.rank, actual.found_by) == (
        expected.method,
        expected.n,
        expected.rank,
        expected.found_by,
    )
    for name in ("directions", "mean", "importance", "eigenvalues"):
        if getattr(expected, name) is not None:
            assert_close(getattr(actual, name), getattr(expected, name), tolerance)
    if actual.sd is not None:  # Checkpoints of format 1 store neither `sd` nor `correlations`.
        assert_close(actual.correlations, expected.correlations, tolerance)
        assert_close(actual.sd, expected.sd, tolerance)
    for name in ("cut_points", "classes", "slice_sizes"):
        assert np.array_equal(getattr(actual, name), getattr(expected, name)), name


def copy_through_checkpoint(original):
    """Return the result of saving `original` to an in-memory file and loading it."""
    file = io.BytesIO()
    original.save(file)
    file.seek(0)
    return fastsdr.load(file)


def start_python(code, cwd=ROOT, **environment):
    """Start `code` in a new interpreter. A value of None in `environment` unsets that variable."""
    variables = {name: value for name, value in {**os.environ, **environment}.items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", dedent(code)], cwd=cwd, env=variables, **pipes)


def wait_for_output(process):
    """Wait until `process` exits, assert that it succeeded, and return its stdout and stderr."""
    try:
        output = process.communicate(timeout=SUBPROCESS_TIMEOUT_SECONDS)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()


def run_python(code, cwd=ROOT, **environment):
    """Run `code` in a new interpreter and return its output."""
    return wait_for_output(start_python(code, cwd, **environment))
