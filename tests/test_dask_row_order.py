"""`fastsdr.dask.fit` pairs rows correctly, or reports that it cannot, after a merge or shuffle."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import fastsdr
import fastsdr.dask

from .helpers import assert_same_fit, make_problem

X, Y = make_problem(800)
COLUMNS = list("abcd")
FRAME = pd.DataFrame(X, columns=COLUMNS).assign(y=Y, w=1.0, key=np.arange(800), group=np.arange(800) % 7)
REMEDY = r"call persist\(\) once, on the whole DataFrame"


def make_merged():
    left = dd.from_pandas(FRAME[["key", "group", *COLUMNS]], 4)
    return left.merge(dd.from_pandas(FRAME[["key", "y", "w"]].sample(frac=1, ignore_index=True), 4), on="key")


def assert_correct_fit(X_collection, y_collection):
    fit = fastsdr.dask.fit(X_collection, y_collection, "sir")
    assert fit.eigenvalues == pytest.approx(fastsdr.fit(X, Y, "sir").eigenvalues)


SEPARATE_RUNS = {
    "X": lambda frame: (frame[COLUMNS].persist(), frame.y, None),
    "y": lambda frame: (frame[COLUMNS], frame.y.persist(), None),
    "weights": lambda frame: (frame[COLUMNS], frame.y, frame.w.persist()),
    "frame": lambda frame: (frame.persist()[COLUMNS], frame.y, None),
    "array": lambda frame: (frame[COLUMNS].to_dask_array().persist(), frame.y.to_dask_array(), None),
    "both": lambda frame: (frame[COLUMNS].persist(), frame.y.persist(), None),
}


@pytest.mark.parametrize("persisted", SEPARATE_RUNS)
def test_separate_runs_of_a_merge_are_rejected(persisted):
    X_collection, y_collection, weights = SEPARATE_RUNS[persisted](make_merged())
    with pytest.raises(ValueError, match=REMEDY):
        fastsdr.dask.fit(X_collection, y_collection, "sir", weights=weights)


def test_persisted_columns_of_unknown_origin_give_a_warning():
    merged = make_merged()
    for columns in [
        ((merged[COLUMNS] * 2 + 1).persist(), merged.y.persist()),
        (merged[COLUMNS].to_dask_array().persist(), merged.y.to_dask_array().persist()),
    ]:
        with pytest.warns(UserWarning, match=REMEDY) as records:
            fastsdr.dask.fit(*columns, "sir")
        assert records[0].filename == __file__


def test_the_index_decides_after_sorting():
    unique = make_merged().set_index("key", divisions=[0, 200, 500, 799])
    tied = make_merged().set_index("group", divisions=[0, 2, 4, 6])
    assert_correct_fit(unique[COLUMNS].persist(), unique.y)
    assert_correct_fit(unique[COLUMNS].persist(), unique.y.persist())
    with pytest.raises(ValueError, match=REMEDY):
        fastsdr.dask.fit(tied[COLUMNS].persist(), tied.y, "sir")


def test_different_indexes_are_rejected():
    with pytest.raises(ValueError, match=f"indexes of X and y differ.*{REMEDY}"):
        fastsdr.dask.fit(dd.from_pandas(FRAME[COLUMNS], 1), dd.from_pandas(FRAME.y[::-1], 1, sort=False), "sir")


def test_correct_pipelines_are_accepted(tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    rows, persisted = dd.read_csv(tmp_path / "rows.csv", blocksize=20_000), make_merged().persist()
    joined = rows.merge(rows[["group"]].drop_duplicates().repartition(npartitions=1), on="group", how="left")
    assert_correct_fit(persisted[COLUMNS], persisted.y)
    assert_correct_fit(rows[COLUMNS].persist(), rows.y)
    assert_correct_fit(rows[COLUMNS].persist(), rows.y.persist())
    assert_correct_fit(rows[COLUMNS] - make_merged().a.mean(), rows.y)
    assert_correct_fit(joined[COLUMNS].persist(), joined.y)
    assert_correct_fit((da.from_array(X, (100, 4)) + 1).persist(), (da.from_array(Y, 100) + 1).persist())
    frame = dd.from_pandas(FRAME, 4)
    assert_correct_fit(*dask.persist(frame[COLUMNS] + 1, frame.y + 1))


def test_standardization_after_a_merge_is_accepted():
    merged = make_merged()
    standardized = (merged[COLUMNS] - merged[COLUMNS].mean()) / merged[COLUMNS].std()
    expected = fastsdr.fit((X - X.mean(axis=0)) / X.std(axis=0, ddof=1), Y, "sir")
    for _ in range(5):
        assert fastsdr.subspace_distance(fastsdr.dask.fit(standardized, merged.y, "sir"), expected) < 1e-7


def test_changing_values_name_persist():
    frame = dd.from_pandas(FRAME, 2)
    noisy = frame[COLUMNS].map_partitions(lambda partition: partition + np.random.default_rng().normal())
    with pytest.raises(ValueError, match=f"pass 2 saw different values.*{REMEDY}"):
        fastsdr.dask.fit(noisy, frame.y, "sir")


def test_separate_runs_on_a_cluster(tmp_path):
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with Client(processes=False, n_workers=1, threads_per_worker=2, **options):
        merged = make_merged()
        with pytest.raises(ValueError, match=REMEDY):
            fastsdr.dask.fit(merged[COLUMNS].persist(), merged.y, "sir")
        with pytest.raises((ValueError, UserWarning), match=REMEDY):  # The test configuration raises warnings.
            fastsdr.dask.fit(merged[COLUMNS].persist(), merged.y.persist(), "sir")
        persisted = merged.persist()
        assert_same_fit(fastsdr.dask.fit(persisted[COLUMNS], persisted.y, "sir"), fastsdr.fit(X, Y, "sir"))
