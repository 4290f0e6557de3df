"""Run time of the automatic method on a frame of factors and numbers, for asv. BENCHMARK_SMOKE=1 reduces the size."""

import os

import numpy as np
import pandas as pd

import fastsdr

ROW_COUNT = 500 if os.environ.get("BENCHMARK_SMOKE") else 10_000


class FactorFrame:
    """A frame whose 10 text columns expand to 200 indicators, so that reading, preprocessing and selection matter."""

    def setup(self):
        rng = np.random.default_rng(0)
        codes, numbers = rng.integers(20, size=(10, ROW_COUNT)), rng.lognormal(size=(15, ROW_COUNT))
        levels = np.array([f"level {letter}" for letter in "abcdefghijklmnopqrst"], object)
        factors = {f"factor {j}": pd.Series(levels[column], dtype=object) for j, column in enumerate(codes)}
        self.X = pd.DataFrame(factors | {f"number {j}": column for j, column in enumerate(numbers)})
        self.y = rng.normal(size=20)[codes[:4]].sum(axis=0) + np.log(numbers[0]) + rng.normal(size=ROW_COUNT)
        self.time_fit()

    def time_fit(self):
        fastsdr.fit(self.X, self.y)
