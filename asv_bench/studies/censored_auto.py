"""The level of `drop_one` and the coverage of `bootstrap` for censored times, if the censoring depends on X.

python -m asv_bench.studies.censored_auto [--runs N] [--rows N]
"""

import argparse

import numpy as np

import fastsdr

from .censored_sir import MODELS, make_survival_data
from .common import print_table

CENSORING_COLUMNS = [3, 4]


def compute_restricted_means(X, directions, horizon):
    """Return the true mean of the smaller of `horizon` and the event time, for the model that has `directions`."""
    log_rates = X @ directions if directions.size else np.zeros((len(X), 1))
    early, late = np.exp(log_rates[:, [0, -1]].T)
    return -np.expm1(-0.4 * early) / early - np.exp(-0.4 * early) * np.expm1((0.4 - horizon) * late) / late


def measure_model(model, n, run_count):
    """Return the rejection rates at 5% of inactive columns, and the coverage of 95% intervals for the effects."""
    population = make_survival_data(model, np.random.default_rng(10**6), 20_000)[0]
    rejections, coverages = [], []
    for rng in map(np.random.default_rng, range(run_count)):
        X, times, events, directions = make_survival_data(model, rng, n)
        rejections.append(fastsdr.drop_one(X, times, events=events).p_value < 0.05)
        boot = fastsdr.bootstrap(X, times, events=events, rng=0, resamples=100)
        above, below = (
            np.array([compute_restricted_means(population + step, directions, boot.fit.horizon) for step in steps])
            for steps in (0.01 * np.eye(X.shape[1]), -0.01 * np.eye(X.shape[1]))
        )
        effects = (above - below).mean(axis=1) / 0.02
        lower, upper = boot.interval(0.95, parameter="marginal_effects")
        coverages.append((lower <= effects) & (effects <= upper))
    is_active = directions.any(axis=1)
    rejection_rates, coverage_rates = np.mean(rejections, axis=0), np.mean(coverages, axis=0)
    groups = [rejection_rates[CENSORING_COLUMNS], rejection_rates[~is_active]]
    groups += [coverage_rates[is_active], coverage_rates[~is_active]]
    return [f"{rates.mean():.1%}" if len(rates) else "" for rates in groups]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rows", type=int, default=500)
    arguments = parser.parse_args()
    header = ["model", "level, censoring", "level, all inactive", "coverage, active", "coverage, inactive"]
    print_table(header, [[model, *measure_model(model, arguments.rows, arguments.runs)] for model in MODELS])


if __name__ == "__main__":
    main()
