"""Streams in small and large batches, many responses of one X, and permutation tests of the dimension, for asv."""

import os
from functools import partial

import numpy as np

import fastsdr
from fastsdr._jit import disable_interpreter_fallback

from .entry_points import make_data, parametrize

SIZE_DIVISOR = 50 if os.environ.get("BENCHMARK_SMOKE") else 1


def make_batches(batch_size):
    """Return up to 200 batches of `batch_size` rows and 10 columns, with at most a million rows in all."""
    count = max(min(200, 1_000_000 // batch_size) // SIZE_DIVISOR, 1)
    X, y = make_data(count * batch_size, 10)
    return list(zip(np.array_split(X, count), np.array_split(y, count)))


def accumulate_moments(batches):
    """Pass `batches` to `Moments`, and fit SIR."""
    moments = fastsdr.Moments(threads=1)
    for batch in batches:
        moments.update(*batch)
    return moments.fit("sir", dimension=1)


@parametrize(batch_size=[500, 50_000], call=["fit_batches", "fit_batches_with_tests", "moments"])
class BatchSizes:
    def setup(self, batch_size, call):
        """Prepare `call` on batches of `batch_size` rows, and run it once."""
        disable_interpreter_fallback()
        batches = make_batches(batch_size)
        dimension = 2 if call == "fit_batches" else None
        self.call = partial(fastsdr.fit_batches, lambda: batches, "sir", dimension=dimension, threads=1)
        if call == "moments":
            self.call = partial(accumulate_moments, batches)
        self.call()

    def time_call(self, *parameters):
        """Time the prepared call."""
        self.call()


@parametrize(shape=[(600, 120, 3000), (6000, 30, 500)])
class SharedPredictors:
    def setup(self, shape):
        """Prepare `fit_many` for `shape`, which is (rows, columns, responses), and run it once."""
        disable_interpreter_fallback()
        n, p, count = shape
        rng = np.random.default_rng(0)
        X = rng.normal(size=(n, p))
        Y = X[:, 0] + rng.normal(size=(count // SIZE_DIVISOR, n))
        self.call = partial(fastsdr.fit_many, X, Y, "sir", dimension=1, slices=10, threads=1)
        self.call()

    def time_call(self, *parameters):
        """Time the prepared call."""
        self.call()


@parametrize(method=["cume", "phd_quadratic"], shape=[(1000, 8), (4000, 20)])
class PermutationSelection:
    def setup(self, method, shape):
        """Prepare a fit of `method` that chooses its dimension on data of `shape`, and run it once."""
        disable_interpreter_fallback()
        self.call = partial(fastsdr.fit, *make_data(*shape), method, threads=1)
        self.call()

    def time_call(self, *parameters):
        """Time the prepared call."""
        self.call()
