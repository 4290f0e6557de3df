"""Compare results with those of the R package `dr` 3.0.11, and with other reduction methods on real data."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, RepeatedKFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastsdr

from .helpers import assert_close, assert_same_up_to_sign, make_slice_options

DATASET_NAMES = ["ais", "mussels", "concrete", "ozone"]
CASES = [(name, method) for name in DATASET_NAMES for method in ("sir", "save", "phd_y", "phd_residual")]
DR_TOLERANCE = 1e-8  # Rounding error: `dr` evaluates the same formulas with different factorizations.


def load_dataset(data_directory, name):
    """Return X and y from a CSV file whose last column is y."""
    table = np.loadtxt(data_directory / f"{name}.csv", delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1]


@pytest.mark.parametrize(("name", "method"), [*CASES, ("banknote", "sir"), ("banknote", "save")])
def test_fit_and_tests_match_dr(reference_data, name, method):
    X, y = load_dataset(reference_data, name)
    stored = json.loads((reference_data / "r_dr_reference.json").read_text())[name]
    expected, options = stored[method], make_slice_options(method, stored["cut_points"])
    fit = fastsdr.fit(X, y, method, dimension=len(expected["directions"]), **options)
    assert_close(fit.eigenvalues, expected["eigenvalues"], DR_TOLERANCE)
    assert_same_up_to_sign(fit.unit_directions, np.array(expected["directions"]).T, DR_TOLERANCE)
    test = fastsdr.dimension_test(X, y, method, null="normal", max_dimension=len(expected["df"]) - 1, **options)
    assert_allclose(test.statistic, expected["statistic"], rtol=DR_TOLERANCE)
    # The absolute tolerances in this test apply to values that are zero up to rounding.
    assert_allclose(test.p_value, expected["p_normal"], rtol=DR_TOLERANCE, atol=1e-12)
    assert test.df.tolist() == expected["df"]
    if options:
        assert fit.slice_sizes.tolist() == stored["slice_sizes"]
        assert_allclose(
            fastsdr.drop_one(X, y, method, **options).statistic,
            expected["drop_one_statistic"],
            rtol=DR_TOLERANCE,
            atol=1e-10,
        )


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_phd_quadratic_matches_dr(reference_data, name):
    expected = json.loads((reference_data / "r_dr_more.json").read_text())["phd_quadratic"][name]
    fit = fastsdr.fit(*load_dataset(reference_data, name), "phd_quadratic", dimension=len(expected["directions"]))
    assert_close(fit.eigenvalues, expected["eigenvalues"], DR_TOLERANCE)
    assert_same_up_to_sign(fit.unit_directions, np.array(expected["directions"]).T, DR_TOLERANCE)


def test_partial_save_matches_dr(reference_data):
    (X, y), stored = load_dataset(reference_data, "ais"), json.loads((reference_data / "r_dr_more.json").read_text())
    sex, expected = np.array(stored["ais_sex"]), stored["partial_save_ais"]
    slices = np.where(
        sex, np.searchsorted(expected["cut_points"]["1"], y), np.searchsorted(expected["cut_points"]["0"], y)
    )
    fit = fastsdr.fit(X, slices, "save", given=sex, dimension=len(expected["directions"]), slices="classes")
    assert_close(fit.eigenvalues, expected["eigenvalues"], DR_TOLERANCE)
    assert_same_up_to_sign(fit.unit_directions, np.array(expected["directions"]).T, DR_TOLERANCE)
    test = fastsdr.dimension_test(X, slices, "save", given=sex, null="normal", max_dimension=2, slices="classes")
    assert_allclose(test.statistic, expected["statistic"], rtol=DR_TOLERANCE)
    assert test.df.tolist() == expected["df"]


def fit_reductions(X, y):
    """Return a fitted reduction for each method, all with the dimension that "auto" selects."""
    auto = fastsdr.fit(X, y)
    dimension = auto.dimension
    return {
        "auto": auto,
        "SIR": fastsdr.fit(X, y, "sir", dimension=dimension),
        "SAVE": fastsdr.fit(X, y, "save", dimension=dimension),
        "PLS": PLSRegression(dimension).fit(X, y),
        "PCA": make_pipeline(StandardScaler(), PCA(dimension)).fit(X),
    }


def cross_validate_reductions(X, y, seed=0):
    """Return each method's mean held-out R^2 over five folds, and the dimension that "auto" selects in each fold."""
    fold_scores, dimensions = {}, []
    for train, test in KFold(5, shuffle=True, random_state=seed).split(X):
        # These folds treat the rows as independent, so the fit must not see the dependence in the file's row order.
        train = np.random.default_rng(seed).permutation(train)
        reductions = fit_reductions(X[train], y[train])
        dimensions.append(reductions["auto"].dimension)
        for name, reduction in reductions.items():
            model = make_pipeline(StandardScaler(), KNeighborsRegressor(10)).fit(
                reduction.transform(X[train]), y[train]
            )
            fold_scores.setdefault(name, []).append(r2_score(y[test], model.predict(reduction.transform(X[test]))))
    return {name: np.mean(values) for name, values in fold_scores.items()}, dimensions


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_auto_scores_close_to_best_method(reference_data, name):
    # The random assignment of folds changes a score by up to 0.02, which the margin of 0.03 covers.
    repetitions = [
        cross_validate_reductions(*load_dataset(reference_data, name), seed)[0]
        for seed in range(8 if name == "concrete" else 1)
    ]
    mean_scores = {method: np.mean([scores[method] for scores in repetitions]) for method in repetitions[0]}
    assert mean_scores["auto"] >= max(mean_scores.values()) - 0.03


def test_auto_keeps_its_absolute_scores_on_concrete(reference_data):
    # Nearest neighbors lose accuracy with each further direction, even a real one, so they get at most three.
    X, y = load_dataset(reference_data, "concrete")
    scores = []
    for train, test in RepeatedKFold(n_splits=5, n_repeats=3, random_state=0).split(X):
        train = np.random.default_rng(0).permutation(train)
        fit = fastsdr.fit(X[train], y[train])
        reduced = fit.transform(X)[:, :3]
        neighbors = KNeighborsRegressor(10).fit(reduced[train], y[train])
        scores.append((neighbors.score(reduced[test], y[test]), r2_score(y[test], fit.predict(X[test]))))
    neighbor_score, prediction_score = np.mean(scores, axis=0)
    assert neighbor_score >= 0.79
    assert prediction_score >= 0.87
