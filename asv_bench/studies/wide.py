"""The held-out correlation of the first reduced predictor with the true index, in a factor model with p > n.

python -m asv_bench.studies.wide
"""

import numpy as np
from sklearn.cross_decomposition import PLSRegression

import fastsdr

from .common import print_table

RUN_COUNT = 20
TEST_ROW_COUNT = 1000


def draw_factor_model(rng, n=100, p=500):
    """Return training X and y from a five-factor model, a test X, and the true index of the test rows."""
    row_count = n + TEST_ROW_COUNT
    factors, coefficients = rng.normal(size=(row_count, 5)), rng.normal(size=5)
    X = factors @ rng.normal(size=(5, p)) + rng.normal(size=(row_count, p))
    u = factors @ coefficients / np.linalg.norm(coefficients)
    return X[:n], np.exp((u[:n] + 0.5 * rng.normal(size=n)) / 2), X[n:], u[n:]


def main():
    """Print the correlations for "auto", SIR and partial least squares."""
    rng = np.random.default_rng(0)
    datasets, rows = [draw_factor_model(rng) for _ in range(RUN_COUNT)], []
    for method in ("auto", "sir", "PLS"):
        correlations, dimensions = [], []
        for X, y, test_X, test_index in datasets:
            fit = PLSRegression(1).fit(X, y) if method == "PLS" else fastsdr.fit(X, y, method, shrinkage="auto")
            reduced = fit.transform(test_X)
            correlations.append(abs(np.corrcoef(reduced[:, 0], test_index)[0, 1]) if reduced.size else 0)
            dimensions.append(reduced.shape[1])
        correct_count = "fixed" if method == "PLS" else dimensions.count(1)
        rows.append([method, f"{np.median(correlations):.3f}", f"{min(correlations):.3f}", correct_count])
    print_table(["method", "median correlation", "minimum", f"runs of {RUN_COUNT} with dimension 1"], rows)


if __name__ == "__main__":
    main()
