"""Checkpoints and pickles: round trips, files of earlier releases, and file handling."""

import copy
import io
import json
import os
import pickle
import pickletools
import stat
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastsdr
from fastsdr import Moments
from fastsdr.sklearn import SIR, AutoSDR, SDRClassifier, SDRRegressor

from .checkpoints.generate import compute_outputs, load_file, make_data, make_mixed_frame
from .helpers import ALL_METHODS, assert_close, assert_same_fit, copy_through_checkpoint, make_problem, run_python

STORED_DIRECTORY = Path(__file__).parent / "checkpoints"
FORMAT_1, FORMAT_2 = STORED_DIRECTORY / "format_1", STORED_DIRECTORY / "format_2"


def list_files_with_expected_outputs():
    """Return the stored files whose outputs the release that wrote them recorded."""
    paths = []
    for directory in (FORMAT_1, FORMAT_2):
        with np.load(directory / "expected.npz") as expected:
            paths += sorted({directory / key.split("/")[0] for key in expected})
    return paths


def copy_through_pickle(original):
    return pickle.loads(pickle.dumps(original))


def list_pickled_names(original):
    """Return the import paths in this package that a pickle of `original` names. Protocol 3 spells out each one."""
    operations = pickletools.genops(pickle.dumps(original, protocol=3))
    names = {argument.replace(" ", ".") for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    return {name for name in names if name.startswith("fastsdr")}


def write_header(path, **entries):
    np.savez(path, header=json.dumps({"format": "fastsdr", "arrays": [], "fields": {}} | entries))


@pytest.fixture(scope="module")
def sir_fit():
    return fastsdr.fit(*make_problem(), "sir")


@pytest.mark.parametrize("method", ALL_METHODS)
def test_fit_round_trips_through_a_file(method, tmp_path):
    X, y, labels = make_data()
    fit = fastsdr.fit(X, y if "phd" in method else labels, method)
    fit.save(tmp_path / "fit")
    loaded = fastsdr.load(tmp_path / "fit")
    assert_same_fit(loaded, fit, 0)
    assert (str(loaded), loaded.feature_names) == (str(fit), fit.feature_names)
    assert set(vars(loaded)) >= {field.name for field in fields(fit)}
    assert not loaded.directions.flags.writeable


@pytest.mark.parametrize("make_copy", [copy_through_checkpoint, copy_through_pickle, copy.deepcopy])
@pytest.mark.parametrize(
    ("slices", "make_response"),
    [(None, np.exp), (7, np.exp), ([0, 1], np.array), (None, lambda y: np.where(y > 1, "a", "b"))],
)
@pytest.mark.parametrize(("batch_size", "tolerance"), [(2100, 0), (300, 1e-12)])  # Buffering changes the rounding.
def test_restored_moments_accept_more_rows(make_copy, slices, make_response, batch_size, tolerance):
    X, y = make_problem(2 * batch_size)
    first, second = zip(np.split(X, 2), np.split(make_response(y), 2))
    moments = make_copy(Moments(slices))
    resumed = make_copy(moments.update(*first)).update(*second)
    assert_same_fit(resumed.fit("sir"), moments.update(*second).fit("sir"), tolerance)
    assert resumed.n == 2 * batch_size


@pytest.mark.parametrize("make_copy", [copy_through_checkpoint, copy_through_pickle])
@pytest.mark.parametrize(
    "make_response",
    [
        np.exp,
        lambda y: np.where(y > 1, "a", "b"),
        lambda y: np.datetime64("2020-01-01") + (30 * y).astype("m8[D]"),
        lambda y: pd.DataFrame({"amount": y, "label": np.where(y > 1, "a", "b")}),
        np.random.default_rng(0).permutation,
    ],
)
def test_restored_fit_predicts_identically(make_copy, make_response):
    X, y = make_problem()
    X[7, 1] = -99999
    fit = fastsdr.fit(X, make_response(y))
    loaded = make_copy(fit)
    assert np.array_equal(loaded.predict(X), fit.predict(X))
    assert np.array_equal(loaded.scores, fit.scores)
    assert loaded.notes == fit.notes


def test_header_records_the_versions_and_the_predictor_type():
    file = io.BytesIO()
    fastsdr.load(FORMAT_2 / "network.npz").save(file)
    file.seek(0)
    header = json.loads(np.load(file)["header"].item())
    assert (header["version"], header["library_version"], header["type"]) == (3, fastsdr.__version__, "fit")
    assert (header["fields"]["predictor.type"], header["fields"]["predictor.link.type"]) == ("link", "network")


def test_pickles_name_only_public_import_paths():
    X, y, labels = make_data()
    groups = np.r_[np.zeros(199, int), 1]  # Group 1 fails with an exception of a private class.
    originals = [
        fastsdr.fit(make_mixed_frame(), y, missing="impute"),
        fastsdr.dimension_test(X, y, "sir"),
        fastsdr.coordinate_test(X, y, "sir", drop=["b"]),
        fastsdr.drop_one(X, y, "sir"),
        fastsdr.backward_select(X, y, "sir"),
        fastsdr.bootstrap(X, y, "sir", dimension=1, resamples=3, rng=0),
        fastsdr.fit_many(X, y, "sir", groups=groups, on_error="mask"),
        Moments().update(make_mixed_frame(has_missing=False), y),
        SIR().fit(X, y),
        SDRRegressor().fit(X, y),
        SDRClassifier().fit(X, labels),
    ]
    public_names = {f"{module.__name__}.{name}" for module in (fastsdr, fastsdr.sklearn) for name in module.__all__}
    for original in originals:
        names = list_pickled_names(original)
        assert names and names <= public_names
        restored = copy_through_pickle(original)
        assert repr(restored) == repr(original)
        assert set(vars(restored)) >= set(vars(original)) - {"_schema", "_projection"}  # These two are caches.


@pytest.mark.parametrize("path", list_files_with_expected_outputs(), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_file_reproduces_the_outputs_of_its_release(path):
    with np.load(path.parent / "expected.npz") as archive:
        expected = {key: archive[key] for key in archive if key.startswith(f"{path.name}/")}
    loaded = load_file(path)
    assert repr(loaded)
    if "elliptical" not in type(loaded).__module__:  # Its named tuples have no versioned state.
        assert not any("._" in name for name in list_pickled_names(loaded))
    for stored in (copy_through_pickle(loaded), loaded):
        actual = compute_outputs(path.name, stored)
        assert actual.keys() == expected.keys()
        for key, values in expected.items():
            if values.dtype.kind == "f":
                # A network computes in float32, whose rounding depends on the CPU.
                np.testing.assert_allclose(actual[key], values, rtol=1e-5, atol=1e-6, err_msg=key)
            else:
                assert np.array_equal(actual[key], values), key


def test_format_1_checkpoints_match_a_new_fit():
    X, y, labels = make_data()
    loaded, expected = fastsdr.load(FORMAT_1 / "sir.npz"), fastsdr.fit(X, y, "sir", slices=[0, 0.5, 1])
    assert_same_fit(loaded, expected)
    assert_close(loaded.test.p_value, expected.test.p_value, 1e-6)  # The tail probability is a numerical integral.
    assert (loaded.feature_names, loaded.title) == (("a", "b", "é"), expected.title)
    assert "is linear" in loaded.assumes
    for name, slices, response in [
        ("cut_points", [0, 0.5, 1], y),
        ("classes", None, labels),
        ("histogram", None, y.round()),
    ]:
        moments = fastsdr.load(FORMAT_1 / f"moments_{name}.npz").update(X[150:], response[150:])
        assert_same_fit(moments.fit("save", dimension=2), fastsdr.fit(X, response, "save", dimension=2, slices=slices))


@pytest.mark.parametrize("make_copy", [lambda fit: fit, copy_through_checkpoint])
def test_format_1_automatic_fit_reports_what_is_not_stored(make_copy):
    X = make_data()[0]
    fit = make_copy(fastsdr.load(FORMAT_1 / "auto.npz"))
    assert fastsdr.subspace_distance(fit, np.eye(3)[:, :2]) < 0.02  # y depends on the first two columns, without noise.
    assert_close(np.cov(fit.transform(X).T, bias=True), np.eye(2))
    assert (fit.scores, fit.selected) == (None, ("a", "b", "é"))
    assert "Direction 1 was found by" in str(fit)
    with pytest.raises(ValueError, match="link are not stored in this checkpoint; fit again"):
        fit.predict(X)
    with pytest.raises(ValueError, match=r"standard deviations.*not stored in this checkpoint; fit again"):
        _ = fit.loadings
    assert "Loadings and correlations are not stored" in str(fit)
    assert fit.to_frame().shape == (3, 2)


def test_format_2_strings_become_identifiers():
    for name, expected in [("network_numeric", "network"), ("linear", "linear"), ("polynomial", "polynomial")]:
        assert set(fastsdr.load(FORMAT_2 / f"{name}.npz").found_by) == {expected}
    assert set(load_file(FORMAT_2 / "polynomial_imputed.pickle").found_by) == {"polynomial"}
    assert load_file(FORMAT_2 / "drop_one_auto.pickle").null == "cross-validation"


def test_estimator_of_release_0_1_gets_default_parameters():
    estimator = load_file(FORMAT_1 / "auto.joblib")
    assert estimator.get_params() == AutoSDR().get_params()
    assert estimator.fit(*make_data()[:2]).dimension_ == 2


@pytest.mark.parametrize("lazy_imports", ["normal", "all"])
def test_removed_modules_are_created_only_when_a_pickle_needs_them(lazy_imports):
    code = f"""
        import pickle, sys
        import fastsdr
        assert fastsdr.__version__  # Resolves a lazy import.
        print("fastsdr.results" in sys.modules)
        with open({str(FORMAT_2 / "sir.pickle")!r}, "rb") as file:
            print(type(pickle.load(file)) is fastsdr.Fit, "fastsdr.links" in sys.modules)
    """
    assert run_python(code, PYTHON_LAZY_IMPORTS=lazy_imports).split() == ["False", "True", "False"]


def test_damaged_and_foreign_files_are_rejected(tmp_path):
    valid, path = (FORMAT_1 / "sir.npz").read_bytes(), tmp_path / "invalid.npz"
    for content in (b"", b"text", valid[:100], valid[:-5], valid[:300] + b"\xff" * 9 + valid[309:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"invalid\.npz is not a fastsdr checkpoint, or is truncated"):
            fastsdr.load(path)
    for arrays in ({"x": np.ones(3)}, {"header": np.array([{}], object)}, {"header": np.array("[1]")}):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match="not a fastsdr checkpoint"):
            fastsdr.load(path)


def test_newer_formats_and_types_are_rejected(sir_fit, tmp_path):
    path = tmp_path / "newer.npz"
    write_header(path, version=4, library_version="9.0")
    with pytest.raises(ValueError, match=r"version 4, newer than 3 \(written by fastsdr 9\.0\)"):
        fastsdr.load(path)
    write_header(path, version=3, type="other")
    with pytest.raises(ValueError, match="unknown checkpoint type 'other'"):
        fastsdr.load(path)
    write_header(path, version=3, type="fit", fields={"predictor.type": "other"})
    with pytest.raises(ValueError, match="unknown predictor type 'other'"):
        fastsdr.load(path)
    with pytest.raises(ValueError, match="the pickle has format version 4"):
        object.__new__(fastsdr.Fit).__setstate__(sir_fit.__getstate__() | {"version": 4})


def test_failed_save_keeps_the_existing_file(sir_fit, tmp_path, monkeypatch):
    path = tmp_path / "fit.npz"
    sir_fit.save(path)

    def fail_after_partial_write(file, **arrays):
        file.write(b"partial")
        raise OSError("disk full")

    monkeypatch.setattr(np, "savez", fail_after_partial_write)
    with pytest.raises(OSError, match="disk full"):
        sir_fit.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same_fit(fastsdr.load(path), sir_fit, 0)


@pytest.mark.parametrize(
    ("name", "error_type"),
    [("absent/fit.npz", FileNotFoundError), ("file/fit.npz", NotADirectoryError), ("directory", IsADirectoryError)],
)
def test_failed_save_names_the_requested_path(sir_fit, name, error_type, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    Path("directory").mkdir()
    with pytest.raises(error_type) as raised:
        sir_fit.save(name)
    assert (raised.value.filename, raised.value.filename2) == (name, None)
    assert sorted(os.listdir()) == ["directory", "file"]


@pytest.mark.parametrize(("existing_mode", "expected_mode"), [(0o600, 0o600), (0o664, 0o664), (None, 0o644)])
def test_save_never_widens_permissions(sir_fit, existing_mode, expected_mode, tmp_path, monkeypatch):
    path, creation_modes, original_open = tmp_path / "fit.npz", [], os.open
    if existing_mode is not None:
        path.touch()
        path.chmod(existing_mode)

    def open_and_record_mode(*arguments):
        descriptor = original_open(*arguments)
        creation_modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    monkeypatch.setattr(os, "open", open_and_record_mode)
    previous_umask = os.umask(0o022)
    try:
        sir_fit.save(path)
    finally:
        os.umask(previous_umask)
        monkeypatch.undo()
    assert creation_modes == [expected_mode & ~0o022]
    assert stat.S_IMODE(path.stat().st_mode) == expected_mode


def test_save_and_load_accept_unseekable_file_objects(sir_fit):
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb") as reader:
        with open(write_descriptor, "wb") as writer:
            sir_fit.save(writer)  # The checkpoint is smaller than the buffer of the pipe.
            assert not writer.closed
        assert_same_fit(fastsdr.load(reader), sir_fit, 0)
        assert not reader.closed


@pytest.mark.parametrize("file", [io.StringIO(), None])
def test_save_and_load_reject_other_objects(sir_fit, file):
    for function in (sir_fit.save, fastsdr.load):
        with pytest.raises(TypeError, match="path must be a str, a path-like or a binary file object"):
            function(file)
