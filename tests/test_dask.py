"""Test `fastsdr.dask`: agreement with `fit`, row alignment, lazy evaluation and recovery from a worker failure."""

import os
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import fastsdr
import fastsdr.dask

from .helpers import ALL_METHODS, assert_close, assert_same_fit, make_problem, make_slice_options

CUT_POINTS = [-0.3, 0.5, 1.2, 2.5]
PARTITION_ROW_COUNT = 50_000


def make_partition(seed, crash_marker_path=None):
    """Return the columns of X and y for `seed`.

    If `crash_marker_path` is given and does not exist, create it and terminate the process instead.
    """
    if crash_marker_path and not Path(crash_marker_path).exists():
        Path(crash_marker_path).touch()
        os._exit(1)
    return np.column_stack(make_problem(PARTITION_ROW_COUNT, 4, seed))


def make_dask_problem(crash_marker_path=None):
    """Return X and y as Dask arrays of 12 partitions; partition 6 receives `crash_marker_path`."""
    tasks = [dask.delayed(make_partition)(seed, crash_marker_path if seed == 6 else None) for seed in range(12)]
    table = da.concatenate([da.from_delayed(task, (PARTITION_ROW_COUNT, 5), float) for task in tasks])
    return table[:, :4], table[:, 4]


@pytest.mark.parametrize("method", ALL_METHODS)
def test_arrays_and_frames_match_in_memory_fit(method):
    X, y = make_problem(2000)
    weights = np.linspace(1, 2, 2000)
    expected = fastsdr.fit(X, y, method, weights=weights)
    array_fit = fastsdr.dask.fit(
        da.from_array(X, (170, 3)), da.from_array(y, 999), method, weights=da.from_array(weights)
    )
    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcd")).assign(y=y, weight=weights), 3)
    frame_fit = fastsdr.dask.fit(frame[list("abcd")], frame.y, method, weights=frame.weight)
    tolerance = 1e-7  # Partitions change the order of summation, and the optimizer of "auto" amplifies the error.
    assert_same_fit(array_fit, expected, tolerance)
    assert_same_fit(frame_fit, expected, tolerance)
    assert frame_fit.feature_names == tuple("abcd")


def test_invalid_inputs_raise():
    X, y = make_problem()
    X[250, 1] = np.nan
    with pytest.raises(ValueError, match=r"partition 2: X has a missing.* row 50, column 1"):
        fastsdr.dask.fit(da.from_array(X, (100, 4)), da.from_array(y), "sir")
    with pytest.raises(ValueError, match=r"y has shape \(599,\)"):
        fastsdr.dask.fit(da.from_array(X), da.from_array(y[1:]))
    with pytest.raises(TypeError, match="y must be a Dask"):
        fastsdr.dask.fit(da.from_array(X), y)


def test_cluster_transfers_no_partitions_and_recovers_from_worker_crash(tmp_path):
    table = np.concatenate([make_partition(seed) for seed in range(12)])
    marker_path = tmp_path / "crashed"
    cluster_options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "local_directory": tmp_path,
    }
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),  # Stealing may transfer any task's input.
        LocalCluster(**cluster_options) as cluster,
        Client(cluster) as client,
    ):
        for method, crash_marker_path in [("save", None), ("phd_residual", None), ("sir", str(marker_path))]:
            options = make_slice_options(method, CUT_POINTS)
            fit = fastsdr.dask.fit(*make_dask_problem(crash_marker_path), method, **options)
            assert_same_fit(fit, fastsdr.fit(table[:, :4], table[:, 4], method, **options))
            if crash_marker_path is None:
                logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
                transferred_bytes = sum(transfer["total"] for log in logs.values() for transfer in log)
                assert 0 < transferred_bytes < PARTITION_ROW_COUNT * 8  # less than one column of one partition
    assert marker_path.exists()


def test_arrays_from_separate_shuffles_raise_unless_frame_is_persisted():
    X, y = make_problem()
    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcd")).assign(y=y, key=np.arange(600) % 50), 4).shuffle("key")
    with pytest.raises(ValueError, match="own copy of a merge or shuffle"):
        fastsdr.dask.fit(frame[list("abcd")].to_dask_array(), frame.y.to_dask_array(), "sir")
    expected = fastsdr.fit(X, y, "sir")
    assert_same_fit(fastsdr.dask.fit(frame[list("abcd")], frame.y, "sir"), expected)
    persisted = frame.persist()
    fit = fastsdr.dask.fit(persisted[list("abcd")].to_dask_array(), persisted.y.to_dask_array(), "sir")
    assert_same_fit(fit, expected)


def test_partitions_with_different_column_order_raise():
    X, y = make_problem()
    frame = pd.DataFrame(X, columns=list("abcd"))
    partitions = [frame[:300], frame[300:][list("dcba")]]
    dask_frame = dd.from_map(pd.DataFrame, partitions, meta=frame[:0], enforce_metadata=False)
    with pytest.raises(ValueError, match="columns differ"):
        fastsdr.dask.fit(dask_frame, dd.from_pandas(pd.Series(y), 2), "sir", slices=CUT_POINTS)


def test_transform_is_lazy_and_matches_in_memory_transform():
    X, y = make_problem()
    fit = fastsdr.fit(X, y, "save", dimension=2)
    failing_task = dask.delayed(pytest.fail)("transform computed its input")
    fastsdr.dask.transform(fit, da.from_delayed(failing_task, (600, 4), float))
    assert_close(fastsdr.dask.transform(fit, da.from_array(X, (170, 3))).compute(), fit.transform(X))

    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(600) * 2).assign(e=np.where(y > 1, "high", "low"))
    frame_fit = fastsdr.fit(frame, y, "save", dimension=2)
    reduced = fastsdr.dask.transform(frame_fit, dd.from_pandas(frame, 3)[list("edcba")]).compute()
    assert (reduced.columns.tolist(), reduced.index.tolist()) == (["reduced_1", "reduced_2"], frame.index.tolist())
    assert_close(reduced.to_numpy(), frame_fit.transform(frame))

    with pytest.raises(ValueError, match="3 columns, but 4"):
        fastsdr.dask.transform(fit, da.from_array(X[:, :3]))
    for collection in (da.from_array(X), dd.from_pandas(frame, 3)):
        with pytest.raises(TypeError, match=r"fastsdr\.dask\.transform"):
            fit.transform(collection)


def test_only_selected_columns_are_read():
    X, y = make_problem()
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y)
    requested_columns = set()

    def read_partition(row_slice, columns=None):
        requested_columns.add(tuple(sorted(columns or frame.columns)))
        return frame[row_slice][columns or frame.columns]

    dask_frame = dd.from_map(read_partition, [slice(300), slice(300, None)], meta=frame[:0])
    fit = fastsdr.dask.fit(dask_frame[["b", "a"]], dask_frame.y, "sir")
    assert_same_fit(fit, fastsdr.fit(frame[["b", "a"]], y, "sir"))
    assert requested_columns == {("a", "b", "y")}


def test_rows_stay_aligned_after_merge_and_filter():
    X, y = make_problem()
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y, key=np.arange(600))
    left, right = dd.from_pandas(frame[["key", "a", "b", "c"]], 4), dd.from_pandas(frame[["key", "y", "d"]], 3)
    merged = left.merge(right, on="key")
    filtered, expected_rows = merged[merged.d > -1], frame[frame.d > -1]
    fit = fastsdr.dask.fit(filtered[["a", "b"]], filtered.y, "sir")
    assert_same_fit(fit, fastsdr.fit(expected_rows[["a", "b"]], expected_rows.y, "sir"))
