"""Test that the memory limit is checked before allocating, in a subprocess whose address space is limited."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import resource
import numpy as np, pandas as pd, pytest
import fastsdr
from fastsdr._estimators import METHODS

n = 100_000
frame = pd.DataFrame(np.random.default_rng(0).normal(size=(n, 3)), columns=list("abc"))
y = frame["a"].to_numpy()
cases = [(frame, pd.Categorical(np.arange(n) % 4000), "auto")]
for level_count in (5000, 10_000):
    X = frame.assign(factor=pd.Categorical(np.arange(n) % level_count))
    # "cume" needs one covariance matrix, so 5,000 levels are within the limit.
    cases += [(X, y, method) for method in METHODS if (method, level_count) != ("cume", 5000)]

fastsdr.fit(frame[:500], y[:500], "sir")  # Load Numba and BLAS before measuring the address space.
with open("/proc/self/statm") as file:
    limit = int(file.read().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for X, y, method in cases:
    with pytest.raises(ValueError, match="the limit is 2 GiB"):
        fastsdr.fit(X, y, method, threads=1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_AS")
def test_memory_limit_is_checked_before_allocating():
    environment = os.environ | {"FASTSDR_MEMORY_GIB": "2", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
