"""At every entry point, text and categorical columns give the result of their one-hot encoding or a clear error."""

import io
import pickle

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastsdr
import fastsdr.dask
from fastsdr import plot
from fastsdr.sklearn import SIR, SDRRegressor

from .factor_frames import MIN_HELD_OUT_R2, REGION_EFFECTS, make_factor_problem, to_categorical
from .helpers import NAMED_METHODS, assert_close, assert_same_fit, assert_same_up_to_sign

# Factors and dense dummies are summed in different orders, and the eigenvectors amplify the rounding error.
ONE_HOT_TOLERANCE = 1e-8


def make_problem_with_rare_levels():
    frame, y = make_factor_problem()
    frame.loc[:5, "region"] = ["moon", "moon", "mars", "mars", "venus", "pluto"]
    frame.loc[6, "color"] = "mauve"
    return frame, y


def split_into_chunks(table):
    return pa.concat_tables([table.slice(0, 77), table.slice(77)])


FRAME_CONVERTERS = {
    "pandas_text": lambda frame: frame,
    "pandas_object": lambda frame: frame.astype({"region": object, "color": "string"}),
    "pandas_categorical": to_categorical,
    "unused_level": lambda frame: frame.assign(color=pd.Categorical(frame.color, ["pink", *set(frame.color)])),
    "trailing_whitespace": lambda frame: frame.assign(region=frame.region + np.where(frame.z > 0, " ", "")),
    "pandas_arrow": lambda frame: to_categorical(frame).pipe(pa.table).to_pandas(types_mapper=pd.ArrowDtype),
    "polars_text": pl.from_pandas,
    "polars_categorical": lambda frame: pl.from_pandas(to_categorical(frame)),
    "polars_enum": lambda frame: pl.from_pandas(frame).cast({"region": pl.Enum(sorted(set(frame.region)))}),
    "arrow_text": lambda frame: split_into_chunks(pa.table(frame)),
    "arrow_dictionary": lambda frame: split_into_chunks(pa.table(to_categorical(frame))),
    "arrow_record_batch": pa.RecordBatch.from_pandas,
}


@pytest.mark.parametrize("container", FRAME_CONVERTERS)
def test_fit_is_invariant_to_factor_representation(container):
    frame, y = make_problem_with_rare_levels()
    converted, expected = FRAME_CONVERTERS[container](frame), fastsdr.fit(frame, y, "sir", dimension=2)
    fit = fastsdr.fit(converted, y, "sir", dimension=2)
    assert_same_fit(fit, expected)
    assert fit.feature_names == expected.feature_names
    assert_close(expected.transform(converted), expected.transform(frame))


@settings(max_examples=80)
@given(
    seed=st.integers(0, 999),
    method=st.sampled_from(NAMED_METHODS),
    level_counts=st.lists(st.integers(2, 5), min_size=1, max_size=2),
    is_weighted=st.booleans(),
)
def test_factors_match_one_hot_encoding(seed, method, level_counts, is_weighted):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({f"f{j}": rng.choice(list("abcde")[:count], 400) for j, count in enumerate(level_counts)})
    frame.insert(seed % 2, "x", 1e3 + rng.normal(size=400))
    dummies, weights = pd.get_dummies(frame), rng.uniform(0.5, 2, 400) if is_weighted else None
    y = (frame.x - 1e3) ** 2 + (frame.x - 1e3) * (frame.f0 == "a") + (frame.f0 == "b") + rng.normal(size=400)
    fit, expected = (fastsdr.fit(X, y, method, dimension=1, weights=weights) for X in (frame, dummies))
    assert fit.rank == expected.rank
    assert_close(fit.importance, expected.importance, ONE_HOT_TOLERANCE)
    assert_same_up_to_sign(fit.transform(frame), expected.transform(dummies), ONE_HOT_TOLERANCE)


@pytest.mark.parametrize("method", ["sir", "save", "phd_residual"])
def test_factors_in_sparse_kernels_match_one_hot_encoding(method):
    """Three factors of 30 levels on 20,000 rows select the sparse kernels."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"f{j}": pd.Categorical(rng.integers(30, size=20_000)) for j in range(3)})
    frame = frame.assign(x=1e6 + rng.normal(size=20_000), imbalanced=np.where(rng.random(20_000) < 5e-4, "no", "yes"))
    y, dummies = np.sin(frame.f0.astype(int)) + (frame.x - 1e6) ** 2, pd.get_dummies(frame)
    fit, expected = (fastsdr.fit(X, y, method, dimension=2) for X in (frame, dummies))
    assert_same_up_to_sign(fit.transform(frame), expected.transform(dummies), ONE_HOT_TOLERANCE)


@pytest.mark.parametrize("method", ["auto", "sir"])
@pytest.mark.parametrize("is_classification", [False, True])
def test_fit_is_invariant_to_level_names_and_row_order(method, is_classification):
    frame, y = make_factor_problem()
    frame["color"] = np.tile(["red", "green", "blue"], 200)  # The levels tie in row count.
    y = y > 0 if is_classification else y
    new_names = {"north": "z", "south": "y", "east": "b", "west": "a", "red": "é", "green": "<b>", "blue": "Q"}
    renamed, permutation = frame.replace(new_names), np.random.default_rng(0).permutation(len(y))
    renamed["region"] = pd.Categorical(renamed.region, list("bzay"))
    expected, fit = fastsdr.fit(frame, y, method), fastsdr.fit(renamed.iloc[permutation], y[permutation], method)
    # The row order changes rounding, which the iterations of "auto" amplify.
    assert_close(fit.transform(renamed), expected.transform(frame), 1e-6)


@pytest.mark.filterwarnings("ignore:.*levels that the fit has not seen")
def test_rare_levels_are_pooled_and_unseen_levels_get_mean_effect():
    frame, y = make_problem_with_rare_levels()
    fit = fastsdr.fit(frame, y, "sir", dimension=1)
    assert fit.feature_names[1:6] == tuple(f"region={level}" for level in (*REGION_EFFECTS, "(rare)"))
    assert set(fit.levels["region"]) == {*REGION_EFFECTS, "moon", "mars", "venus", "pluto"}
    assert set(fit.levels["color"]) == {"red", "green", "blue"}
    known_rows = frame[frame.color != "mauve"]
    for unseen_level in ("mauve", "aaa", "zzz"):  # These sort between, before and after the known levels.
        assert_close(fit.transform(known_rows.assign(color=unseen_level)).mean(), fit.transform(known_rows).mean())
    assert_close(fit.transform(frame.assign(region="moon")), fit.transform(frame.assign(region="pluto")))


def test_small_levels_of_balanced_design_are_not_pooled():
    frame = pd.DataFrame({"variety": np.repeat(list("abcd"), 3), "x": np.sin(np.arange(12))})
    assert len(fastsdr.fit(frame, np.arange(12.0), "sir", dimension=1).levels["variety"]) == 4


def test_transform_accepts_numeric_level_codes_and_rejects_other_type_changes():
    frame, y = make_factor_problem()
    frame["region"] = frame.region.map({level: code for code, level in enumerate(REGION_EFFECTS)})
    fit = fastsdr.fit(to_categorical(frame), y, "sir", dimension=1)
    assert_close(fit.transform(frame.astype({"region": float})), fit.transform(to_categorical(frame)))
    with pytest.raises(TypeError, match=r"column 'color' of X held labels.*now holds 3"):
        fit.transform(frame.assign(color=3))
    with pytest.raises(TypeError, match="column 'x' of X held numbers before, but now holds 'many'"):
        fit.transform(frame.assign(x="many"))
    with pytest.raises(TypeError, match="must be a frame"):
        fit.transform(np.ones((2, 4)))


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        pytest.param(["3,5", "4,25", "1,0"], r"numbers as text, such as '\d,\d+'", id="decimal_comma"),
        pytest.param(["1.5", "2.5", "n/a"], "numbers as text.*'n/a'", id="missing_marker_in_text"),
        pytest.param([1.5, 2.5, "?"], r"numbers as text.*'\?'", id="missing_marker_in_floats"),
        pytest.param(["$1,200", "$35", "-$7"], r"numbers as text.*\$", id="currency_prefix"),
        pytest.param(["12 €", "1 300 €", "(5)"], "numbers as text", id="currency_suffix"),
        pytest.param(["5%", "10%", "12.5%"], "numbers as text.*%", id="percentage"),
        pytest.param([f"{k}.5 kg" for k in range(30)], "numbers as text.* kg", id="unit_suffix"),
        pytest.param(["2024-01-31", "2024-02-01T10:00"], "dates.*2024", id="iso_date"),
        pytest.param(["31/01/2024", "1.2.24"], "dates", id="day_first_date"),
        pytest.param(["Jan 3, 2024", "3 March 2024"], "dates", id="month_name"),
        pytest.param(["10:30", "11:45:00"], "dates or times", id="time"),
        pytest.param([f"id-{k}" for k in range(600)], r"600 different values.*'id-\d+'.*identifier", id="unique_id"),
        pytest.param([f"customer {k}" for k in range(200)], "identifier or free text", id="repeated_id"),
    ],
)
@pytest.mark.parametrize("entry_point", ["fit", "fit_batches"])
def test_numbers_dates_and_identifiers_as_text_are_rejected(values, pattern, entry_point):
    frame, y = make_factor_problem()
    frame["invalid"] = pd.Series(values * (600 // len(values)), dtype=object)
    with pytest.raises(ValueError, match=f"column 'invalid' of X .*{pattern}"):
        if entry_point == "fit":
            fastsdr.fit(frame, y, "sir")
        else:
            fastsdr.fit_batches(lambda: [(frame[:300], y[:300]), (frame[300:], y[300:])], "sir")


@pytest.mark.parametrize(
    "levels",
    [
        ["18-24", "25-34", "65+"],
        ["1Story", "2Story", "1.5Fin"],
        ["May", "June"],
        ["Market 1", "Decile 2"],
        ["A1", "B2", "3", "C"],
    ],
    ids=["ranges", "digit_prefix", "month_names", "month_abbreviation_prefix", "alphanumeric_codes"],
)
def test_labels_resembling_numbers_or_dates_are_factor_levels(levels):
    frame, y = make_factor_problem()
    fit = fastsdr.fit(frame.assign(label=levels * (600 // len(levels))), y, "sir")
    assert set(fit.levels["label"]) == set(levels)


@pytest.mark.parametrize(
    ("read_csv", "separator_option"),
    [(pd.read_csv, {"sep": ";"}), (pl.read_csv, {"separator": ";"})],
    ids=["pandas", "polars"],
)
def test_csv_round_trip_preserves_fit_and_decimal_commas_are_rejected(read_csv, separator_option):
    frame, y = make_factor_problem()
    expected = fastsdr.fit(frame, y, "sir")
    assert_same_fit(fastsdr.fit(read_csv(io.StringIO(frame.to_csv(index=False))), y, "sir"), expected)
    with pytest.raises(ValueError, match="column 'x' of X holds numbers as text"):
        fastsdr.fit(
            read_csv(io.StringIO(frame.to_csv(index=False, sep=";", decimal=",")), **separator_option), y, "sir"
        )


@pytest.mark.parametrize("method", ["auto", "sir", "save"])
def test_hypothesis_tests_treat_factor_as_one_predictor(method):
    frame, y = make_factor_problem(2000)
    result = fastsdr.drop_one(frame, y, method)
    assert result.predictors == tuple(frame.columns)
    assert (result.p_value < 0.01).tolist() == [True, True, False, False]
    if method != "auto":
        tolerance = 1e-6  # The p-values are numerical tail integrals, computed from two different encodings.
        dummies = pd.get_dummies(frame)
        joint_test = fastsdr.coordinate_test(dummies, y, method, drop=[name for name in dummies if "color" in name])
        assert_close(result.p_value[3], joint_test.p_value, tolerance)
        assert_close(fastsdr.coordinate_test(frame, y, method, drop="color").p_value, joint_test.p_value, tolerance)
        assert fastsdr.backward_select(frame, y, method).kept == ("x", "region")


def test_factor_in_span_of_another_factor_is_aliased():
    frame, y = make_factor_problem()
    frame["side"] = frame.region.isin(["north", "east"]).map({True: "left", False: "right"})
    for method in ("auto", "sir"):
        assert fastsdr.drop_one(frame, y, method).aliased.tolist() == [False, False, False, False, True]


def test_selection_includes_all_levels_of_factor_or_none():
    (frame, y), rng = make_factor_problem(), np.random.default_rng(1)
    frame["noise"] = pd.Categorical(rng.integers(30, size=600))
    shop_codes = rng.integers(25, size=600)  # Each level alone has only a small effect.
    fit = fastsdr.fit(frame.assign(shop=pd.Categorical(shop_codes)), y + 0.3 * (-1) ** shop_codes, select=True)
    assert fit.selected == ("x", "region", "shop")
    assert np.count_nonzero(fit.directions[:, 0]) == 1 + 4 + 25


@pytest.mark.filterwarnings("ignore:.*levels that the fit has not seen")
def test_summaries_and_plots_show_factor_as_one_variable():
    frame, y = make_factor_problem()
    bootstrap = fastsdr.bootstrap(frame, y, "sir", dimension=1, resamples=50, rng=0)
    fit, summary = bootstrap.fit, bootstrap.fit.to_frame()
    assert summary.index[:2].tolist() == ["region", "x"]
    reduced = fit.transform(frame)[:, 0]
    region_effect = reduced - fit.transform(frame.assign(region="unseen"))[:, 0]
    assert_close(summary.loc["region"].to_numpy(), [region_effect.std(), np.corrcoef(region_effect, reduced)[0, 1]])
    assert ["region", "4", "1", "north", "west"] in [line.split() for line in str(fit).splitlines()]
    intervals = bootstrap.to_frame()
    assert intervals.loc["color", "low 1"] == 0 < intervals.loc["region", "low 1"]
    assert [label.get_text() for label in plot.loadings(bootstrap).get_yticklabels()] == summary.index.tolist()
    for draw_plot in (plot.reduced, plot.slices, plot.residuals):
        assert draw_plot(fit, frame, y).has_data()
    plt.close("all")


def test_checkpoint_and_pickle_preserve_encoding(tmp_path):
    frame, y = make_problem_with_rare_levels()
    frame.loc[10:30, ["x", "color"]] = None
    fit, new_frame = fastsdr.fit(frame, y, missing="impute"), frame.assign(z=np.nan).replace({"west": "unseen"})
    fit.save(tmp_path / "checkpoint")
    for loaded in (fastsdr.load(tmp_path / "checkpoint"), pickle.loads(pickle.dumps(fit))):
        assert np.array_equal(loaded.predict(new_frame[new_frame.columns[::-1]]), fit.predict(new_frame))
        assert (str(loaded), loaded.levels) == (str(fit), fit.levels)


@pytest.mark.filterwarnings("ignore:.*levels that the fit has not seen")
def test_each_entry_point_matches_in_memory_fit(tmp_path):
    frame, y = make_problem_with_rare_levels()
    cut_points = [-1, 0, 1]
    options = {"dimension": 2, "slices": cut_points}
    expected, categorical = fastsdr.fit(frame, y, "sir", **options), to_categorical(frame)
    row_ranges = [slice(0, 3), slice(3, 300), slice(300, None)]
    first_half = fastsdr.Moments(cut_points).update(categorical[:3], y[:3]).update(categorical[3:300], y[3:300])
    first_half.save(tmp_path / "first_half")
    second_half = fastsdr.Moments(cut_points).update(categorical[300:][categorical.columns[::-1]], y[300:])
    dask_frame, estimator = dd.from_pandas(frame.assign(y=y), 3), SIR(2, slices=cut_points)
    for rows in row_ranges:
        estimator.partial_fit(categorical[rows], y[rows])
    unseen_frame = frame.assign(region="unseen")
    for fit in (
        fastsdr.fit_batches(lambda: [(frame[rows], y[rows]) for rows in row_ranges], "sir", **options),
        fastsdr.load(tmp_path / "first_half").merge(second_half).fit("sir", dimension=2),
        fastsdr.dask.fit(dask_frame[list(frame)], dask_frame.y, "sir", **options),
        fastsdr.fit_many(frame, y, "sir", groups=np.zeros(600), **options)[0],
        fastsdr.fit_many(frame, y[None], "sir", **options)[0],
        estimator.fit_,
    ):
        assert_same_fit(fit, expected)
        assert_close(fit.transform(unseen_frame), expected.transform(unseen_frame))
    assert SDRRegressor().fit(frame, y).score(*make_factor_problem(seed=1)) > MIN_HELD_OUT_R2


@pytest.mark.filterwarnings("ignore:.*levels that the fit has not seen")
def test_fit_many_treats_level_absent_from_group_as_unseen():
    frame, y = make_factor_problem()
    fit = fastsdr.fit_many(frame, y, "sir", dimension=1, groups=(frame.region == "west") | (frame.z > 1))[0]
    assert_close(fit.transform(frame.assign(region="west")), fit.transform(frame.assign(region="unseen")))


def test_moments_require_declared_levels():
    frame, y = make_factor_problem()
    with pytest.raises(TypeError, match=r"column 'region' of X holds text.*categorical"):
        fastsdr.Moments().update(frame, y)
    moments = fastsdr.Moments().update(to_categorical(frame), y)
    expected = moments.fit("sir")
    with pytest.raises(ValueError, match="column 'region' of X holds the level 'unseen', which was not declared"):
        moments.update(frame.assign(region="unseen"), y)
    assert_same_fit(moments.fit("sir"), expected, 0)  # A failed update must leave the state unchanged.


@pytest.mark.parametrize("is_numeric_text", [True, False])
def test_column_that_changes_type_between_batches_is_rejected(is_numeric_text):
    frame, y = make_factor_problem()
    text = np.where(frame.z > 1, "n/a", frame.x.astype(str)) if is_numeric_text else "many"
    pattern = "as text" if is_numeric_text else "in some batches"
    numeric = frame[["x", "z"]]
    with pytest.raises((TypeError, ValueError), match=f"column 'x' of X holds numbers {pattern}"):
        fastsdr.fit_batches(lambda: [(numeric, y), (numeric.assign(x=text), y)], "sir")


def test_levels_match_after_numeric_parsing_and_unicode_normalization():
    frame, y = make_factor_problem()
    frame["region"] = pd.Categorical(frame.region.map(dict(zip(REGION_EFFECTS, ["01", "02", "2.50", "10"]))))
    frame["color"] = frame.color.replace({"red": "Z\u00fcrich", "green": "New York"})
    fit, parsed = fastsdr.fit(frame, y, "sir", dimension=2), pd.read_csv(io.StringIO(frame.to_csv(index=False)))
    parsed["color"] = parsed.color.replace({"Z\u00fcrich": "Zu\u0308rich", "New York": "New\u00a0York"})
    assert_close(fit.transform(parsed), fit.transform(frame))


def test_numeric_text_in_y_is_rejected_unless_categorical():
    frame, y = make_factor_problem()
    text = pd.Series(y.round(1)).astype(str).str.replace(".", ",")
    with pytest.raises(ValueError, match=r"y holds numbers as text, such as '-?\d,\d'"):
        fastsdr.fit(frame, text)
    assert len(fastsdr.fit(frame, text.astype("category"), "sir", dimension=1).classes) == text.nunique()


@pytest.mark.parametrize("make_proxy", [lambda a: pd.cut(a, [-9, -1, 0, 1, 9]), np.square], ids=["binned", "squared"])
def test_drop_one_finds_nonlinear_proxy_of_another_column_irrelevant(make_proxy):
    for rng in map(np.random.default_rng, range(4)):
        a, b, proxy_noise, response_noise = rng.normal(size=(4, 600))
        frame = pd.DataFrame({"a": a, "b": b, "proxy": make_proxy(a + 0.3 * proxy_noise)})
        result = fastsdr.drop_one(frame, np.sin(2 * a) + b**2 + 0.3 * response_noise)
        # y is independent of the proxy given a, so its population statistic is 0. The margin covers sampling error.
        assert result.statistic[2] < 0.01 < result.statistic[0]
        assert result.p_value[0] < 1e-4 < 0.01 < result.p_value[2]


def test_subspace_distance_aligns_fits_with_different_level_order():
    frame, y = make_factor_problem()
    first, second = (fastsdr.fit(frame[rows], y[rows], "sir", dimension=1) for rows in (slice(300), slice(300, None)))
    assert first.feature_names != second.feature_names
    assert fastsdr.subspace_distance(first, second) < 0.2  # The sampling error of two fits of 300 rows.
    correlation = np.corrcoef(first.transform(frame)[:, 0], second.transform(frame)[:, 0])[0, 1]
    assert_close(fastsdr.subspace_distance(first, second, frame), np.sqrt(1 - correlation**2))


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_summary_names_labels_that_differ_only_in_letter_case(method):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"genotype": rng.choice(["AA", "Aa"], 200), "x": rng.normal(size=200)})
    fit = fastsdr.fit(X, np.where(X.x > 0, "Yes", "yes"), method)
    summary = " ".join(str(fit).split())
    assert "'AA' and 'Aa'" in summary
    assert "'Yes' and 'yes'" in summary
