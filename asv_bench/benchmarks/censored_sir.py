"""Run time and peak memory of SIR for censored times, for asv."""

import numpy as np

import fastsdr

from .entry_points import _CallBenchmark, make_data, parametrize


@parametrize(shape=[(500, 8), (10**6, 20), (50_000, 200)], has_weights=[False, True])
class CensoredSIR(_CallBenchmark):
    def make_call(self, shape, has_weights):
        """Return a call that fits SIR and chooses its dimension, with censoring that depends on X."""
        X, _ = make_data(*shape)
        rng = np.random.default_rng(1)
        event_times, censoring_times = rng.exponential(np.exp(X[:, :2].T))
        times, events = np.minimum(event_times, censoring_times), event_times <= censoring_times
        weights = rng.uniform(1, 2, len(X)) if has_weights else None
        return lambda: fastsdr.fit(X, times, "sir", events=events, weights=weights)
