"""Configure Hypothesis, Matplotlib and kernel compilation for all tests, and define shared fixtures."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from fastsdr._jit import disable_interpreter_fallback

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["MPLBACKEND"] = "Agg"
disable_interpreter_fallback()  # test_compiling.py tests the interpreted kernels in subprocesses.


@pytest.fixture(scope="session")
def reference_data():
    """Return the directory of public data sets and R's results on them, which is outside the repository."""
    shared_directory = Path(__file__).parents[2] / "shared"
    if not (shared_directory / "data").is_dir():
        if os.environ.get("CI") == "true" and shared_directory.exists():
            pytest.fail("../shared exists but has no data directory")
        pytest.skip("the reference data sets are not in ../shared/data")
    return shared_directory / "data"
