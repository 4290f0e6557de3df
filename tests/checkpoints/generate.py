"""Write the stored test files of one release, with the outputs that this release computes from them.

Run it with a checkout of the release on the import path: commit 834114d (0.1.0) for `format_1`, and commit 2181224
(0.2.0) for `format_2`. An existing `.npz` checkpoint is kept.

    PYTHONPATH=CHECKOUT python tests/checkpoints/generate.py tests/checkpoints/format_2
"""

import pickle
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

import fastsdr
import fastsdr.sklearn
from fastsdr import elliptical

FIRST_BATCH, SECOND_BATCH = slice(150), slice(150, None)
OUTPUT_ROWS = slice(12)  # The rows whose predictions are stored.
RESULT_ATTRIBUTES = [
    "directions",
    "importance",
    "mean",
    "statistic",
    "p_value",
    "df",
    "dropped",
    "kept",
    "predictors",
    "distances",
    "ok",
]


def make_data():
    """Return a deterministic frame X of 200 rows, a numeric response and class labels."""
    X = np.sin(np.outer(np.arange(200), [1.0, 2**0.5, 5**0.5]))
    y = X[:, 0] + X[:, 1] ** 2
    return pd.DataFrame(X, columns=["a", "b", "é"]), y, np.where(y > 0.5, "high", "low")


def make_mixed_frame(has_missing=True):
    """Return the frame of `make_data` with a factor and, if `has_missing`, missing values and an outlier."""
    X = make_data()[0].assign(group=pd.Categorical(np.resize(["u", "v", "w.x"], 200)))
    if has_missing:
        X.loc[::9, "b"] = np.nan
        X.loc[7, "é"] = -99999.0
    return X


def get_input(name):
    """Return the X that the stored object `name` was fitted to."""
    if "imputed" in name or "factor" in name:
        return make_mixed_frame(has_missing="imputed" in name)
    return make_data()[0]


def compute_outputs(name, stored):
    """Return the arrays that characterize the object `stored`. One that streams is first given the second batch."""
    X, y = get_input(name), make_data()[1]
    outputs = {}
    if isinstance(stored, fastsdr.Moments):
        stored = stored.update(X[SECOND_BATCH], y[SECOND_BATCH]).fit("save", dimension=2)
    if isinstance(stored, fastsdr.Fits):
        outputs["item_directions"] = np.array([stored[i].directions for i in np.flatnonzero(stored.ok)])
        outputs["item_sizes"] = np.concatenate([stored[i].slice_sizes for i in np.flatnonzero(stored.ok)])
        outputs["error_indices"] = np.array(list(stored.errors))
    elif hasattr(stored, "transform") and "pending" not in name:
        outputs["transform"] = stored.transform(X[OUTPUT_ROWS])
    if name.startswith(("network", "polynomial", "linear", "regressor", "classifier")):
        outputs["predict"] = stored.predict(X[OUTPUT_ROWS])
    if name in ("network.npz", "classifier.joblib"):
        outputs["predict_proba"] = stored.predict_proba(X[OUTPUT_ROWS])
    if hasattr(stored, "partial_fit"):
        outputs["resumed"] = stored.partial_fit(X[SECOND_BATCH], y[SECOND_BATCH]).transform(X[OUTPUT_ROWS])
    if isinstance(stored, tuple):
        outputs |= {f"field_{i}": np.asarray(value) for i, value in enumerate(stored)}
    attributes = {attribute: getattr(stored, attribute, None) for attribute in RESULT_ATTRIBUTES}
    if isinstance(stored, fastsdr.Fit):
        del attributes["dropped"]  # Release 0.1.0 does not have it.
    outputs |= {attribute: np.asarray(value) for attribute, value in attributes.items() if value is not None}
    return {f"{name}/{key}": np.asarray(value) for key, value in outputs.items()}


def make_common_objects():
    """Return the objects that both releases can create, by file name."""
    X, y, _ = make_data()
    stacked_X, stacked_y = X.to_numpy().reshape(4, 50, 3), y.reshape(4, 50).copy()
    stacked_y[2] = 1.0  # A constant response makes problem 2 fail.
    estimators = fastsdr.sklearn
    return {
        "sir.pickle": fastsdr.fit(X, y, "sir"),
        "dimension_test.pickle": fastsdr.dimension_test(X, y, "sir", null="normal"),
        "coordinate_test.pickle": fastsdr.coordinate_test(X, y, "sir", drop=["b"]),
        "drop_one.pickle": fastsdr.drop_one(X, y, "sir"),
        "selection.pickle": fastsdr.backward_select(X, y, "sir"),
        "moments.pickle": fastsdr.Moments().update(X[FIRST_BATCH], y[FIRST_BATCH]),
        "fits.pickle": fastsdr.fit_many(stacked_X, stacked_y, "sir", dimension=1, slices=3, on_error="mask"),
        "symmetry_test.pickle": elliptical.symmetry_test(X.to_numpy()),
        "sir.joblib": estimators.SIR(slices=[0, 0.5, 1]).fit(X[FIRST_BATCH], y[FIRST_BATCH]),
        "save_streamed.joblib": estimators.SAVE(2, slices=[0, 0.5, 1]).partial_fit(X[FIRST_BATCH], y[FIRST_BATCH]),
        "sir_pending.joblib": estimators.SIR(1, slices=[0, 0.5, 1]).partial_fit(X[:1], y[:1]),
        "phd.joblib": estimators.PHD(1).fit(X, y),
        "auto.joblib": estimators.AutoSDR().fit(X, y),
    }


def make_format_2_objects():
    """Return the objects that need release 0.2.0, by file name."""
    X, y, labels = make_data()
    mixed, factor = make_mixed_frame(), make_mixed_frame(has_missing=False)
    noise = np.sin(np.arange(200.0) ** 2)
    imputed = fastsdr.fit(mixed, y, missing="impute")
    linear = fastsdr.fit(X, X["b"] + 8 * noise, dimension=1)
    groups = np.r_[np.zeros(100, int), np.ones(99, int), 2]  # Group 2 has too few rows.
    return {
        "polynomial_imputed.npz": imputed,
        "polynomial_imputed.pickle": imputed,
        "linear.npz": linear,
        "network_numeric.npz": fastsdr.fit(X, X["a"] + noise, shrinkage=0.1),
        "moments_factor.npz": fastsdr.Moments([0, 0.5, 1]).update(factor[FIRST_BATCH], y[FIRST_BATCH]),
        "bootstrap.pickle": fastsdr.bootstrap(X, y, "sir", dimension=1, resamples=5, rng=0),
        "drop_one_auto.pickle": fastsdr.drop_one(X, y),
        "fits_grouped.pickle": fastsdr.fit_many(X, y, "sir", dimension=1, groups=groups, on_error="mask"),
        "regressor.joblib": fastsdr.sklearn.SDRRegressor().fit(X, y[:, None]),
        "regressor_constant.joblib": fastsdr.sklearn.SDRRegressor().fit(X, noise),
        "classifier.joblib": fastsdr.sklearn.SDRClassifier().fit(X, labels),
    }


def load_file(path):
    """Return the object in `path`, read by the loader for its suffix."""
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    return fastsdr.load(path) if path.suffix == ".npz" else joblib.load(path)


def write_files(output_directory):
    """Write the objects of the imported release, and `expected.npz`, to `output_directory`."""
    objects = make_common_objects() | (make_format_2_objects() if fastsdr.__version__ == "0.2.0" else {})
    for name, stored in objects.items():
        path = output_directory / name
        if path.suffix == ".pickle":
            path.write_bytes(pickle.dumps(stored))
        elif path.suffix == ".joblib":
            joblib.dump(stored, path, compress=3)
        elif not path.exists():
            stored.save(path)
    expected = {}
    for name in sorted(objects.keys() | {path.name for path in output_directory.glob("[np]*.npz")}):
        expected |= compute_outputs(name, load_file(output_directory / name))
    np.savez_compressed(output_directory / "expected.npz", allow_pickle=False, **expected)


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
