"""Run time of the automatic method on many columns, for asv."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array

import fastsdr
from fastsdr._jit import disable_interpreter_fallback

from .entry_points import parametrize


def make_square_data(n, active_count):
    """Return a normal X of `n` rows and columns, and a y that is linear in `active_count` of them."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, n))
    return X, X[:, :active_count].sum(axis=1) / max(active_count, 1) ** 0.5 + 0.5 * rng.normal(size=n)


def make_documents(n, p):
    """Return the counts of 80 Zipf-distributed words per row, and a class that changes the frequency of each word."""
    rng = np.random.default_rng(0)
    y = rng.random(n) < 0.5
    frequencies = np.exp(np.outer([-0.15, 0.15], rng.normal(size=p))) / np.arange(20, p + 20)
    words = np.where(y[:, None], *(rng.choice(p, (n, 80), p=each / each.sum()) for each in frequencies))
    return csr_array((np.ones(words.size), (np.arange(n).repeat(80), words.ravel())), (n, p)), y


def make_factor_data(level_count, n=20_000):
    """Return a frame of five numeric columns and a factor, and a y with an effect for each level."""
    import pandas as pd

    rng = np.random.default_rng(0)
    codes = rng.integers(level_count, size=n)
    X = pd.DataFrame(rng.normal(size=(n, 5))).add_prefix("x").assign(factor=pd.Categorical(codes))
    return X, X["x0"].to_numpy() + rng.normal(size=level_count)[codes] + 0.5 * rng.normal(size=n)


DATA_FACTORIES = {
    "factor of 100 levels": partial(make_factor_data, 100),
    "factor of 1,000 levels": partial(make_factor_data, 1000),
    "2,500 x 2,500, 5 active columns": partial(make_square_data, 2500, 5),
    "2,500 x 2,500, all active": partial(make_square_data, 2500, 2500),
    "2,500 x 2,500, noise": partial(make_square_data, 2500, 0),
    "word counts, 3,000 x 65,536": partial(make_documents, 3000, 65_536),
}


@parametrize(data=list(DATA_FACTORIES))
class AutoWide:
    def setup(self, data):
        """Create the data and fit once, so that loading kernels is not timed."""
        disable_interpreter_fallback()
        self.X, self.y = DATA_FACTORIES[data]()
        fastsdr.fit(self.X, self.y, threads=1)

    def time_fit(self, data):
        """Measure the run time."""
        fastsdr.fit(self.X, self.y, threads=1)
