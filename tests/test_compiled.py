"""`fastsdr.compiled` against the Python API, inside Numba functions, and across processes."""

from dataclasses import replace
from functools import cache
from textwrap import dedent

import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastsdr
from fastsdr import compiled
from fastsdr._compiled_api.entry_points import EntryPoint

from .helpers import ROOT, run_python

CUT_POINTS = np.array([-0.5, 0.5, 1.0, 2.0])


def make_data(p=5, n=600):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X[:, 0] + X[:, 1] ** 2 + 0.3 * rng.normal(size=n)


@cache
def fit_scenario(scenario):
    """Return a fit by "auto", and rows to apply it to."""
    X, y = make_data()
    if scenario == "sentinels":
        X[:40, 0], X[40:80, 2], X[80, 1] = -999, 999, 1e6
        y[:80] += np.repeat([3, -3], 40)
    elif scenario == "classes":
        y = np.array([30, -4, 7])[np.digitize(y, [0, 1.5])]
    elif scenario == "ordered_classes":
        y = pd.Series(pd.Categorical(np.digitize(y, [0, 1.5]), [2, 0, 1], ordered=True))
    elif scenario == "large_integers":
        y = 2**55 + (1000 * y).astype(np.int64)
    elif scenario == "independent":
        y = np.random.default_rng(1).normal(size=len(X))
    return fastsdr.fit(X, y, slices="classes" if scenario == "classes" else None), X


@numba.njit(nogil=True)
def apply_model(model, X, dimension):
    reduced, predictions = np.empty((len(X), dimension)), np.empty(len(X))
    for i in range(len(X)):
        compiled.transform_row(model, X[i], reduced[i])
        predictions[i] = compiled.predict_row(model, X[i])
    return reduced, predictions


@numba.njit(nogil=True)
def accumulate_rows(X, y, cut_points):
    state = compiled.create_moments(X.shape[1], cut_points)
    for i in range(len(X)):
        compiled.update_moments(state, X[i], y[i])
    return state


@pytest.mark.parametrize(
    "scenario", ["numeric", "sentinels", "classes", "ordered_classes", "large_integers", "independent"]
)
def test_model_matches_fit(scenario):
    fit, X = fit_scenario(scenario)
    assert (fit.dimension == 0) == (scenario == "independent")
    assert len(fit._predictor.sentinels) == (2 if scenario == "sentinels" else 0)
    reduced, predictions = apply_model(compiled.export_model(fit), X, fit.dimension)
    assert_allclose(reduced, fit.transform(X), atol=1e-13)
    # The network computes in float32.
    assert_allclose(predictions, fit.predict(X).astype(float), rtol=1e-15, atol=1e-5)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_named_method_transforms_but_does_not_predict(dimension):
    X, y = make_data(p=19)
    fit = fastsdr.fit(X, y, "sir", dimension=dimension)
    model = compiled.export_model(fit)
    assert_allclose(compiled.transform_row(model, X[7]), fit.transform(X)[7], atol=1e-13)
    with pytest.raises(ValueError, match="method='auto'"):
        compiled.predict_row(model, X[7])


def test_row_types_and_global_model():
    fit, X = fit_scenario("numeric")
    model, X = compiled.export_model(fit), X[:3].round()

    @numba.njit(fastmath=True)
    def transform_variants(X_fortran, row_float32):
        return (
            compiled.transform_row(model, X_fortran[0]),
            compiled.transform_row(model, row_float32),
            compiled.transform_row(model, (1, 2, 0, 0, -1)),
            compiled.transform_row(model, (1.0, np.nan, 0.0, 0.0, 0.0)),
        )

    *reduced, missing = transform_variants(np.asfortranarray(X), X[1].astype(np.float32))
    assert_allclose(reduced, fit.transform(np.array([X[0], X[1], [1, 2, 0, 0, -1]])), atol=1e-13)
    assert np.isnan(missing).all()


@pytest.mark.parametrize("scenario", ["numeric", "sentinels", "classes", "independent"])
def test_nonfinite_row_gives_nan(scenario):
    fit, _ = fit_scenario(scenario)
    X = np.concatenate([np.diag(np.full(5, value)) for value in (np.nan, np.inf, -np.inf)])
    reduced, predictions = apply_model(compiled.export_model(fit), X, fit.dimension)
    assert np.isnan(reduced).all()
    assert np.isnan(predictions).all()


@pytest.mark.parametrize("length", [0, 4, 6])
def test_wrong_length_raises(length):
    fit, X = fit_scenario("numeric")
    model, state = compiled.export_model(fit), compiled.create_moments(5, CUT_POINTS)
    with pytest.raises(ValueError, match="row must be 1-D, and its length"):
        apply_model(model, np.zeros((1, length)), fit.dimension)
    with pytest.raises(ValueError, match="row must be 1-D, and its length"):
        compiled.predict_row(model, np.zeros(length))
    with pytest.raises(ValueError, match="row must be 1-D, and its length"):
        compiled.update_moments(state, np.zeros(length), 0.0)
    with pytest.raises(ValueError, match="length of out"):
        apply_model(model, X, length)


def test_invalid_buffer_raises():
    fit, X = fit_scenario("numeric")
    parameters = compiled.export_model(fit).parameters
    for buffer in (parameters[:0], parameters[:-1], compiled.create_moments(5, CUT_POINTS).statistics):
        with pytest.raises(ValueError, match="not created by export_model"):
            compiled.predict_row(compiled.Model(buffer), X[0])


def test_export_rejects_encoded_columns():
    X, y = make_data()
    frame = pd.DataFrame(X, columns=list("abcde"))
    assert compiled.export_model(fastsdr.fit(frame, y, "sir", dimension=1))
    for table, options, message in [
        (frame.assign(e=np.where(X[:, 4] > 0, "u", "v")), {}, r"\['e'\] are factors"),
        (frame, {"splines": True}, "splines=True"),
        (frame, {"missing": "impute"}, "imputes missing values"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled.export_model(fastsdr.fit(table, y, "sir", dimension=1, **options))
    with pytest.raises(TypeError, match="not ndarray"):
        compiled.export_model(X)


@pytest.mark.parametrize("message", ["class labels", "datetime64", "2 responses"])
def test_other_predictions_need_transform_only(message):
    X, y = make_data(n=200)
    responses = {
        "class labels": np.where(y > 1, "high", "low"),
        "datetime64": np.datetime64("2020-01-01") + (100 * y).astype("m8[D]"),
        "2 responses": np.c_[y, X[:, 0]],
    }
    fit = fastsdr.fit(X, responses[message])
    with pytest.raises(ValueError, match=f"{message}.*transform_only=True"):
        compiled.export_model(fit)
    model = compiled.export_model(fit, transform_only=True)
    assert_allclose(compiled.transform_row(model, X[0]), fit.transform(X)[0], atol=1e-13)


def test_format_2_checkpoint_needs_transform_only():
    fit = fastsdr.load(ROOT / "tests/checkpoints/format_2/network_numeric.npz")
    with pytest.raises(ValueError, match="no conditional model"):
        compiled.export_model(replace(fit, _encoding=None))


@pytest.mark.parametrize("method", ["sir", "save"])
@pytest.mark.parametrize("scenario", ["narrow", "wide", "large_offset", "rank_deficient", "ties", "empty_slices"])
def test_solvers_match_fit(method, scenario):
    X, y = make_data(p=19 if scenario == "wide" else 5)
    if scenario == "large_offset":
        X = (X + 1e9) * [1e-100, 1, 1, 1, 1e100]
    elif scenario == "rank_deficient":
        X[:, 3], X[:, 4] = 0.1, X[:, 0] - X[:, 1]
    elif scenario == "ties":
        y = np.round(2 * y) / 2
    state = accumulate_rows(X, y, np.r_[-99, CUT_POINTS, 99] if scenario == "empty_slices" else CUT_POINTS)
    fit = fastsdr.fit(X, y, method, dimension=2, slices=CUT_POINTS)
    assert_allclose(getattr(compiled, f"solve_{method}")(state, 2) * fit.sd[:, None], fit.loadings, atol=1e-9)


@pytest.mark.parametrize(("value", "y"), [(np.nan, 0), (np.inf, 0), (-1e200, 0), (0, np.nan), (0, np.inf)])
def test_invalid_update_leaves_state_unchanged(value, y):
    state = accumulate_rows(*make_data(), CUT_POINTS)
    expected = state.statistics.copy()
    with pytest.raises(ValueError, match="NaN"):
        compiled.update_moments(state, [1, 2, 3, 4, value], y)
    assert_array_equal(state.statistics, expected)


@pytest.mark.parametrize(
    ("p", "cut_points"), [(0, [0]), (2**40, [0]), (3, []), (3, [1, 1]), (3, [2, 1]), (3, [np.nan]), (3, [0, np.inf])]
)
def test_create_moments_validates_arguments(p, cut_points):
    with pytest.raises(ValueError, match="cut_points must" if p == 3 else "p must"):
        compiled.create_moments(p, cut_points)


def test_solvers_validate_arguments():
    X, y = make_data()
    state = accumulate_rows(X, y, CUT_POINTS)
    for solve, invalid_state, dimension, message in [
        (compiled.solve_sir, state, 0, "dimension must be from 1"),
        (compiled.solve_save, state, 6, "dimension must be from 1"),
        (compiled.solve_sir, state, 5, "number of nonempty slices"),
        (compiled.solve_sir, compiled.create_moments(5, CUT_POINTS), 1, "at least 2 slices"),
        (compiled.solve_sir, accumulate_rows(X[:5], y[:5], CUT_POINTS), 1, "must have a rank"),
        (compiled.solve_sir, accumulate_rows(X * 1e-200, y, CUT_POINTS), 1, "rescale"),
        (compiled.solve_save, accumulate_rows(X, y, np.sort(y)[:1]), 1, "has 1 row"),
    ]:
        with pytest.raises(ValueError, match=message):
            solve(invalid_state, dimension)
    with pytest.raises(TypeError, match="float"):
        compiled.solve_sir(state, 1.5)


def test_entry_point_signatures_are_stable():
    """The cached functions of users depend on these names and signatures."""
    buffer, row = (numba.types.Array(numba.float64, 1, layout, readonly=True) for layout in "CA")
    state, matrix = numba.float64[::1], numba.float64[:, ::1]
    expected = {
        "get_model_dimension": numba.int64(buffer),
        "write_reduced_row": numba.none(buffer, row, numba.float64[:]),
        "compute_row_prediction": numba.float64(buffer, row),
        "allocate_state": state(numba.int64, row),
        "add_row": numba.none(state, row, numba.float64),
        "compute_sir_directions": matrix(buffer, numba.int64),
        "compute_save_directions": matrix(buffer, numba.int64),
    }
    entry_points = [value for value in vars(compiled).values() if isinstance(value, EntryPoint)]
    actual = {entry.address_symbol: numba.typeof(entry).signature for entry in entry_points}
    assert {symbol: (signature.return_type, signature.args) for symbol, signature in actual.items()} == {
        f"fastsdr_address_of_{name}": (signature.return_type, signature.args) for name, signature in expected.items()
    }


USER_MODULE = """
    import numba
    import numpy as np
    from fastsdr import compiled

    @numba.njit(cache=True, nogil=True)
    def estimate_directions(X, y):
        state = compiled.create_moments(X.shape[1], (-0.5, 0.5, 1.0, 2.0))
        for i in range(len(X)):
            compiled.update_moments(state, X[i], y[i])
        return compiled.solve_sir(state, 1), compiled.solve_save(state, 1)

    @numba.njit(cache=True, parallel=True)
    def apply_in_parallel(model, X):
        out = np.empty((len(X), 2))
        for i in numba.prange(len(X)):
            out[i, 0] = compiled.transform_row(model, X[i])[0]
            out[i, 1] = compiled.predict_row(model, X[i])
        return out

    @numba.njit(cache=True)
    def process_rows(model, state, X, out):
        for i in range(len(X)):
            compiled.transform_row(model, X[i], out)
            compiled.update_moments(state, X[i], out[0])
"""
USER_SCRIPT = """
    import numpy as np
    import user_module
    from fastsdr import compiled
    from numba.core.runtime import rtsys

    data = dict(np.load("data.npz"))
    X, model = data["X"], compiled.Model(data["parameters"])
    np.testing.assert_allclose(user_module.apply_in_parallel(model, X), data["applied"], atol=1e-5)
    np.testing.assert_allclose(user_module.estimate_directions(X, data["y"]), data["directions"], atol=1e-9)

    state, out = compiled.create_moments(5, [0.0]), compiled.transform_row(model, X[0])
    allocation_counts = []
    for row_count in (1, 1, 500):
        previous_count = rtsys.get_allocation_stats().alloc
        user_module.process_rows(model, state, X[:row_count], out)
        allocation_counts.append(rtsys.get_allocation_stats().alloc - previous_count)
    assert allocation_counts[1] == allocation_counts[2] > 0, allocation_counts

    functions = user_module.apply_in_parallel, user_module.estimate_directions, user_module.process_rows
    print([len(function.stats.cache_hits) for function in functions])
"""
# Changing a constant changes the digest and the behavior of a kernel, as an upgrade of fastsdr would.
UPGRADE_SCRIPT = """
    import numpy as np
    import user_module
    from fastsdr._compiled_api import moments

    moments.MAX_MAGNITUDE = 1.0
    moments.add_row.kernel._cache_entry.paths.clear()
    data = np.load("data.npz")
    try:
        user_module.estimate_directions(data["X"], data["y"])
    except ValueError as error:
        print(len(user_module.estimate_directions.stats.cache_hits), error)
"""


def test_cached_callers_in_later_processes(tmp_path):
    (fit, X), y = fit_scenario("numeric"), make_data()[1]
    np.savez(
        tmp_path / "data.npz",
        X=X,
        y=y,
        parameters=compiled.export_model(fit).parameters,
        applied=np.c_[fit.transform(X)[:, 0], fit.predict(X)],
        directions=[fastsdr.fit(X, y, method, dimension=1, slices=CUT_POINTS).directions for method in ("sir", "save")],
    )
    (tmp_path / "user_module.py").write_text(dedent(USER_MODULE))
    environment = {"PYTHONPATH": str(ROOT), "NUMBA_NRT_STATS": "1", "NUMBA_NUM_THREADS": "2"}
    assert run_python(USER_SCRIPT, tmp_path, **environment) == "[0, 0, 0]"
    assert run_python(USER_SCRIPT, tmp_path, **environment) == "[1, 1, 1]"
    assert run_python(UPGRADE_SCRIPT, tmp_path, **environment).startswith("1 row contains NaN")


@pytest.mark.parametrize("disable_jit", ["0", "1"])
def test_interpreted_calls_from_python(tmp_path, disable_jit):
    """With an empty cache, the first calls from Python are interpreted."""
    fit, X = fit_scenario("sentinels")
    fit.save(tmp_path / "fit.npz")
    code = f"""
        import numpy as np
        import fastsdr
        from fastsdr import compiled

        model = compiled.export_model(fastsdr.load({str(tmp_path / "fit.npz")!r}))
        state = compiled.create_moments(2, [0.0])
        for row in np.random.default_rng(0).normal(size=(20, 2)):
            compiled.update_moments(state, row, row[1])
        assert abs(compiled.solve_sir(state, 1)).argmax() == 1
        print(compiled.predict_row(model, {X[0].tolist()}))
    """
    output = run_python(code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DISABLE_JIT=disable_jit)
    assert float(output) == pytest.approx(fit.predict(X)[0], abs=1e-4)
