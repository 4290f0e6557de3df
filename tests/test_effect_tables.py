"""Marginal effects in `Fit.to_frame` and in the printed summary."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastsdr
from fastsdr._results.summaries import LINE_WIDTH

from .helpers import assert_close

LEVEL_EFFECTS = {"north": -300.0, "south": 0.0, "west": 500.0}


def make_frame(row_count=600):
    rng = np.random.default_rng(0)
    region = rng.choice(list(LEVEL_EFFECTS), row_count, p=[0.5, 0.3, 0.2])
    X = pd.DataFrame({"age": 10 * rng.normal(size=row_count), "region": region, "area": rng.normal(size=row_count)})
    return X, -20 * X.age + X.region.map(LEVEL_EFFECTS) + 400 * X.area + 50 * rng.normal(size=row_count)


def find_rows(fit, first_cell):
    return [line.split() for line in str(fit).splitlines() if line.startswith(f"{first_cell} ")]


def test_numeric_response_has_effects_in_its_units():
    X, y = make_frame()
    fit = fastsdr.fit(X, y, dimension=1)
    table = fit.to_frame()
    assert table.columns.tolist() == ["loading 1", "correlation 1", "effect"]
    expected = [-20 * X.age.std(), X.region.map(LEVEL_EFFECTS).std(), 400 * X.area.std()]
    assert_close(table.effect[X.columns].to_numpy(), np.array(expected), 0.05)
    effects = pd.Series(fit.marginal_effects, fit.feature_names)
    assert table.effect["age"] == effects["age"]
    assert table.effect["region"] == pytest.approx(effects["region=" + X.region].std(ddof=0))
    assert find_rows(fit, "age")[0][-1] == f"{effects['age']:.0f}"
    lowest, highest = (f"{effects[name]:.0f}" for name in ("region=north", "region=west"))
    assert find_rows(fit, "region")[1] == ["region", "3", "north", lowest, "west", highest]
    assert "change in the predicted y per standard deviation" in str(fit)


def test_two_classes_have_the_effect_on_the_second_in_class_order():
    X, y = make_frame()
    fit = fastsdr.fit(X, pd.Categorical(np.where(y > 0, "high", "low"), ["low", "high"], ordered=True), dimension=1)
    assert fit.to_frame().effect["area"] == fit.marginal_effects[-1, 1] > 0.1
    assert "the probability of high" in str(fit)


def test_several_responses_have_one_column_each():
    X, y = make_frame()
    fit = fastsdr.fit(X, pd.DataFrame({"price": y, "is_old": np.where(X.age > 0, "yes", "no"), "negative": -y}))
    effects = fit.to_frame().filter(like="effect")
    assert effects.columns.tolist() == ["effect on y0", "effect on y1=yes", "effect on y2"]
    assert_close(effects.loc["age"].to_numpy(), fit.marginal_effects[0, [0, 2, 3]])
    assert np.sign(effects.loc["age"]).tolist() == [-1, 1, 1]


@pytest.mark.parametrize("class_count", [2, 9])
def test_summary_with_long_names_is_within_the_line_width(class_count):
    X, y = make_frame()
    X = X.assign(region=X.region * 12).add_suffix("_" * 50)
    labels = pd.qcut(y, class_count, [f"{k}{'-' * 50}" for k in range(class_count)])
    fit = fastsdr.fit(X, labels, slices="classes", dimension=3)
    assert fit.to_frame().shape == (3, 6 + (1 if class_count == 2 else class_count))
    tables = str(fit).partition("Loadings are")[2]
    assert max(map(len, tables.splitlines())) <= LINE_WIDTH
    assert ("8 more effects" in tables) == (class_count == 9)


def test_fit_without_effects_has_no_effect_column():
    X, y = make_frame()
    stored = fastsdr.load(Path(__file__).parent / "checkpoints/format_2/network_numeric.npz")
    for fit in (fastsdr.fit(X, y, "sir"), stored, replace(fastsdr.fit(X, y), _marginal_effects=None)):
        assert fit.to_frame().shape[1] == 2 * fit.dimension
        assert "An effect" not in str(fit)
