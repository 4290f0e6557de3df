"""Test labels that are spelled in several ways, unseen levels, and numbers that are stored as text."""

import io
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastsdr
from fastsdr._data import describe_case_variants, validate_dataset, validate_table

N = 300
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 2))
CODES = np.digitize(X[:, 0] + 0.5 * rng.normal(size=N), [-0.5, 0.5])
Y = X[:, 1] + CODES + 0.3 * rng.normal(size=N)


def make_frame(levels, codes=CODES):
    return pd.DataFrame({"x": X[:, 1], "g": np.array(levels, object)[codes]})


def split_rows(X, y):
    return [(X[: N // 2], y[: N // 2]), (X[N // 2 :], y[N // 2 :])]


def update_moments(X, y):
    moments = fastsdr.Moments()
    for batch in split_rows(X, y):
        moments = moments.merge(fastsdr.Moments().update(*batch))
    return moments.fit("sir", dimension=1)


ENTRY_POINTS = {
    "fit": lambda X, y: fastsdr.fit(X, y, "sir", dimension=1),
    "Moments": update_moments,
    "fit_batches": lambda X, y: fastsdr.fit_batches(lambda: split_rows(X, y), "sir"),
    "fit_many": lambda X, y: fastsdr.fit_many(X, y, "sir", groups=np.zeros(N), dimension=1)[0],
}
READERS = {"pandas": lambda text: pd.read_csv(text, keep_default_na=False), "polars": pl.read_csv}


def read_with_cell(reader, values, cell):
    cells = [*map(str, values[:17]), cell, *map(str, values[18:])]
    rows = [f"{x},{value}" for x, value in zip(X[:, 0], cells)]
    return READERS[reader](io.StringIO("\n".join(["x,v", *rows])))


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("cell", ["-", "NA", "#DIV/0!"])
@pytest.mark.parametrize("values", [(100 * Y).astype(int), Y.round(2), CODES], ids=["integer", "decimal", "rating"])
def test_numeric_text_error_names_the_first_unparsable_cell(entry_point, reader, cell, values):
    frame = read_with_cell(reader, values, cell)
    message = f"holds numbers as text.* does not parse is '{cell}' at row 17"
    with pytest.raises(ValueError, match=f"y {message}"):
        ENTRY_POINTS[entry_point](X, frame["v"])
    with pytest.raises(ValueError, match=f"column 'v' of X {message}"):
        ENTRY_POINTS[entry_point](frame, Y)


def test_unparsable_row_counts_dropped_rows():
    frame = read_with_cell("pandas", (100 * Y).astype(int), "-")
    frame.loc[:4, "x"] = np.nan
    for arguments in [(frame, Y), (frame[["x"]], frame["v"])]:
        with pytest.raises(ValueError, match="'-' at row 17"):
            fastsdr.fit(*arguments, "sir", missing="drop")


def test_transform_names_the_unparsable_cell():
    fit = fastsdr.fit(pd.DataFrame({"x": X[:, 0], "v": X[:, 1]}), Y, "sir", dimension=1)
    with pytest.raises(ValueError, match="'#DIV/0!' at row 17"):
        fit.transform(read_with_cell("pandas", X[:, 1], "#DIV/0!"))


@pytest.mark.parametrize("labels", [list(map(str, range(30))), ["1", "2", "3+"], ["1", "2", "other"], ["1.0", "2.0"]])
def test_integer_like_labels_are_classes(labels):
    assert fastsdr.fit(X, labels * (N // len(labels)), "sir", dimension=1).classes.tolist() == sorted(labels)


def test_declared_classes_may_include_a_missing_marker():
    y = pd.Categorical.from_codes(CODES, ["1", "2", "NA"])
    fits = fastsdr.fit_many(X, y, "sir", groups=np.zeros(N), dimension=1, shrinkage=0.1)
    assert fits[0].classes.tolist() == ["1", "2", "NA"]


@pytest.mark.parametrize(
    "bands", [["<=20", "20-50", ">50"], ["<20", "20-40", "40+"], ["0", "1", "2+"], ["<$5", "$5-$9", ">$9"]]
)
def test_bands_are_levels(bands):
    assert set(fastsdr.fit(make_frame(bands), Y, "sir", dimension=1).levels["g"]) == set(bands)


def test_detection_limit_among_decimals_is_numeric_text():
    with pytest.raises(ValueError, match=r"does not parse is '<0\.5'"):
        fastsdr.fit(make_frame(["<0.5", "0.75", "1.25"]), Y, "sir")


SPELLINGS = [
    (["a", "b", "c"], ["a ", " b", "  c "]),
    (["1", "10", "2"], ["1.0", "10.0", "2.0"]),
    (["(0, 18]", "(18, 30]", "(30, inf]"], ["(0.0, 18.0]", "(18.0, 30.0]", "(30.0, inf]"]),
]


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(("labels", "variants"), SPELLINGS)
def test_spellings_of_a_class_are_one_class(entry_point, labels, variants):
    y = np.array(labels + variants)[CODES + 3 * (np.arange(N) >= N // 2)]
    fit, expected = ENTRY_POINTS[entry_point](X, y), fastsdr.fit(X, np.array(labels)[CODES], "sir", dimension=1)
    assert fit.classes.tolist() == labels
    assert fit.slice_sizes.tolist() == np.bincount(CODES).tolist()
    assert_allclose(fit.directions[:, 0], expected.directions[:, 0])


def test_classes_keep_their_only_spelling():
    assert fastsdr.fit(X, np.array([" a", " b", " c"])[CODES], "sir").classes.tolist() == [" a", " b", " c"]


def test_number_and_text_are_one_class():
    assert fastsdr.fit(X, [1, "1.0", "2"] * 100, "sir", dimension=1).slice_sizes.tolist() == [200, 100]


@pytest.mark.parametrize(("labels", "variants"), SPELLINGS)
def test_spellings_of_a_level_are_one_level(labels, variants):
    frame = make_frame(labels + variants, CODES + 3 * (np.arange(N) % 2)).astype({"g": "category"})
    fit = fastsdr.fit(frame, Y, "sir", dimension=1)
    assert set(fit.levels["g"]) == set(labels)
    assert_allclose(fit.transform(make_frame(variants)), fit.transform(make_frame(labels)))


def get_indicators(schema, labels):
    return validate_table(pd.DataFrame({"x": 0.0, "g": labels}), schema).take(slice(None))[:, 1:]


def test_case_variants_are_distinct_at_fit_and_matched_later():
    schema = validate_dataset(make_frame(["AA", "Aa", "other"]), Y).X.schema
    (note,) = schema.encoding.describe_case_variants()
    assert note.startswith("column 'g' of X") and note.endswith("'AA' and 'Aa'")
    upper, mixed, other, other_variant, ambiguous = get_indicators(schema, ["AA", "Aa", "other", "OTHER", "aa"])
    assert (upper + mixed + other).tolist() == [1, 1, 1]
    assert other_variant.tolist() == other.tolist()
    assert ambiguous.tolist() == list(schema.encoding.factors[0].proportions)


def test_rare_case_variant_stays_distinct():
    frame = make_frame(["a", "b", "c"])
    frame.loc[0, "g"] = "A"
    schema = validate_dataset(frame, Y).X.schema
    assert schema.encoding.describe_case_variants()[0].endswith("'A' and 'a'")
    assert get_indicators(schema, ["A"])[0].tolist() == list(schema.encoding.factors[0].proportions)


def test_case_variants_of_classes_are_described():
    assert describe_case_variants(np.array(["Yes", "no", "yes"]))[0].endswith("'Yes' and 'yes'")
    assert describe_case_variants(np.array(["no", "yes"])) == describe_case_variants(np.arange(3)) == []


def test_mostly_unseen_levels_cause_one_warning():
    frame = make_frame(["a", "b", "c"]).assign(h=["u", "v"] * (N // 2))
    fit = fastsdr.fit(frame, Y, "sir", dimension=1)
    unseen = frame.assign(g="new", h="w")
    with pytest.warns(UserWarning, match="'g' of X .*'new', in 21 of 21 rows; column 'h'") as records:
        fit.transform(unseen[:21])
    assert [record.filename for record in records] == [__file__]
    fit.transform(unseen[:20])
    fit.transform(pd.concat([unseen, frame]))


@pytest.mark.parametrize("dtype", [float, object, "str"])
def test_label_in_an_unobserved_column_is_neutral(dtype, tmp_path):
    frame = pd.DataFrame({"x": X[:, 1], "g": pd.Series([None] * N, dtype=dtype)})
    fastsdr.fit(frame, Y, "sir", dimension=1, missing="impute").save(tmp_path / "fit.npz")
    fit = fastsdr.load(tmp_path / "fit.npz")
    for value in ("new", 3.5):
        assert_allclose(fit.transform(frame[:20].assign(g=value)), fit.transform(frame[:20]))
    with pytest.warns(UserWarning, match="'new', in 300 of 300 rows"):
        fit.transform(frame.assign(g="new"))


@pytest.mark.parametrize("container", [list, pd.Series, pl.Series, pa.array, pd.Categorical])
def test_long_cell_allocates_no_fixed_width_array(container):
    comments = ["x" * 10_000, *(f"comment {index}" for index in range(9_999))]
    numbers = np.arange(10_000.0)
    y = container(comments)
    frame = pd.DataFrame({"x": numbers, "comment": comments})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="free text"):
            validate_dataset(frame, numbers, missing="impute")
        with pytest.raises(ValueError, match=r"10,000 characters.*free text"):
            validate_dataset(numbers[:, None], y)
        assert tracemalloc.get_traced_memory()[1] < 100e6  # A fixed-width array takes 400e6 bytes.
    finally:
        tracemalloc.stop()
