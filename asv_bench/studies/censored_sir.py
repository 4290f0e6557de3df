"""How often SIR for censored times chooses the true dimension, if the censoring depends on X.

python -m asv_bench.studies.censored_sir [--runs N]
"""

import argparse

import numpy as np

import fastsdr

from .common import print_table

MODELS = ("null", "proportional hazards", "crossing hazards")


def make_survival_data(model, rng, n=500, p=8, censoring_offset=1.0, period=None):
    """Return X, the observed times, the events and the true directions. Censoring depends on columns 3 and 4.

    `censoring_offset` is the log of the mean censoring time at X = 0. Times are rounded up to multiples of `period`.
    """
    X = rng.normal(size=(n, p)) @ np.linalg.cholesky(0.5 ** abs(np.subtract.outer(range(p), range(p)))).T
    directions = np.zeros((p, 2))
    directions[:6] = np.transpose([[1, 0.5, 0, 0, 0, 0], [0, 0, 1, 0, 0, -1]])
    early, late = rng.exponential(np.exp(-X @ directions).T)
    dimension = MODELS.index(model)
    times = (rng.exponential(size=n), early, np.where(early < 0.4, early, 0.4 + late))[dimension]
    censoring_times = rng.exponential(np.exp(censoring_offset - X[:, 3] - X[:, 4]))
    if period:
        times, censoring_times = np.ceil(np.array([times, censoring_times]) / period) * period
    return X, np.minimum(times, censoring_times), times <= censoring_times, directions[:, :dimension]


def measure_design(model, n, run_count):
    """Return the percentages of runs with too few and too many directions, and the mean subspace distance otherwise."""
    excess_counts, distances = [], []
    for rng in map(np.random.default_rng, range(run_count)):
        X, times, events, directions = make_survival_data(model, rng, n)
        fit = fastsdr.fit(X, times, "sir", events=events)
        excess_counts.append(fit.dimension - directions.shape[1])
        if fit.dimension == directions.shape[1] > 0:
            distances.append(fastsdr.subspace_distance(fit, directions))
    rates = (f"{np.mean(compare(excess_counts, 0)):.1%}" for compare in (np.less, np.greater))
    return *rates, f"{np.mean(distances):.3f}" if distances else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400, help="the number of runs at each n up to 30,000")
    run_count = parser.parse_args().runs
    designs = [(500, run_count), (30_000, run_count), (1_000_000, max(run_count // 20, 1))]
    rows = [[model, n, count, *measure_design(model, n, count)] for model in MODELS for n, count in designs]
    print_table(["model", "n", "runs", "too few", "too many", "distance"], rows)


if __name__ == "__main__":
    main()
