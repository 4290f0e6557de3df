"""Convert the checkpoints and pickles of earlier releases to the current format when they are loaded.

No other module refers to an earlier format. Release 0.1.0 wrote format 1, and release 0.2.0 wrote format 2. Their
pickles have no version: they hold the attributes of each object, and name classes in modules that no longer exist.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

import numpy as np

from .._data import TooFewRowsError
from .state import State, add_prefix, select_prefix

# Checkpoints of formats 1 and 2

_TYPE_TAGS = {"Fit": "fit", "Moments": "moments"}
_DIRECTION_SOURCES = {"a small network": "network", "a straight line": "linear", "a polynomial surface": "polynomial"}
_NULLS = {"left-out rows": "cross-validation"}

_LINEARITY = "E[X | reduced predictors] is linear, as for elliptical X"
_CONSTANT_VARIANCE = "X is close to normal: E[X | reduced predictors] is linear and its variance is constant"
# The title and the assumptions of each method of format 1, which stored neither.
_METHOD_DESCRIPTIONS = {
    "auto": ("Automatic reduction", "y depends smoothly on a few directions"),
    "sir": ("Sliced inverse regression", _LINEARITY),
    "save": ("Sliced average variance estimation", _CONSTANT_VARIANCE),
    "doc": ("Difference of covariances", _CONSTANT_VARIANCE),
    "directional": ("Directional regression", _CONSTANT_VARIANCE),
    "phd_y": ("Principal Hessian directions of y", f"{_CONSTANT_VARIANCE}; y has no linear trend"),
    "phd_residual": ("Principal Hessian directions of residuals", _CONSTANT_VARIANCE),
    "ols_phd": ("Least squares with pHd", _CONSTANT_VARIANCE),
}
# The values of the keys that format 1 lacks.
_FIT_DEFAULTS: State = {"scores": None, "notes": (), "sd": None, "correlations": None, "encoding": None, "dropped": 0}
_MOMENTS_DEFAULTS: State = {"order": None, "missing": "raise", "dropped": 0, "encoding": None, "survey": None}

# Each table maps keys of format 2 to keys of format 3. A key that is not listed is unchanged.
_FIT_KEYS = {
    "n": "row_count",
    "found_by": "direction_sources",
    "scores": "validation_scores",
    "assumes": "assumptions",
    "dropped": "dropped_row_count",
}
_TEST_KEYS = {
    "approximate": "is_approximate",
    "dropped": "dropped_columns",
    "kept": "kept_columns",
    "predictors": "columns",
}
_ENCODING_KEYS = {
    "p": "column_count",
    "names": "column_names",
    "fills": "imputed_values",
    "flagged": "missing_indicator_columns",
}
_MOMENTS_KEYS = {
    "p": "column_count",
    "names": "column_names",
    "order": "class_order",
    "dropped": "dropped_row_count",
    "extents": "histogram.bins",
    "origin": "histogram.origin",
    "edges": "slicing.edges",
    "classes": "slicing.classes",
}
_FITS_KEYS = {"dimension": "dimensions", "ok": "is_fitted", "_singles": "fallback_results"}
_ESTIMATOR_KEYS = {
    "_moments": "private.moments",
    "_not_yet": "private.pending_error",
    "_weighted": "private.has_sample_weight",
    "_chosen": "private.selected_fit",
    "_flat": "private.is_target_1d",
}
_COMPONENT_KEYS = {
    "first": "first_layer",
    "second": "second_layer",
    "last": "output_layer",
    "linear": "linear_layer",
    "softmaxes": "softmax_ranges",
    "width": "output_count",
    "terms": "basis_terms",
    "positions": "output_indices",
}
# For each class name of a predictor's component: its type tag in format 3, and its fields in format 2.
_COMPONENTS = {
    "Fences": ("outlier_bounds", ("low", "median", "high")),
    "Network": ("network", ("first", "second", "last", "linear", "softmaxes", "width", "low", "high")),
    "Polynomial": ("polynomial", ("terms", "coefficients", "precision", "low", "high")),
    "Labels": ("class_decoder", ("classes", "positions")),
    "Scale": ("numeric_decoder", ("origin", "mean", "sd", "low", "high")),
}


def _rename_keys(state: State, new_keys: dict[str, str]) -> State:
    """Return a copy of `state` whose keys are replaced according to `new_keys`."""
    return {new_keys.get(key, key): value for key, value in state.items()}


def _migrate_test(state: State) -> State:
    """Convert the `state` of any hypothesis test to format 3."""
    return _rename_keys(state, _TEST_KEYS) | {"null": _NULLS.get(state["null"], state["null"])}


def _migrate_encoding(encoding: State | None) -> State:
    """Return the format 3 entries for the nested dictionary `encoding`."""
    return add_prefix("encoding", _rename_keys(encoding or {}, _ENCODING_KEYS))


def _migrate_predictor(state: State) -> State:
    """Convert the `state` of a predictor to format 3."""
    migrated = {"type": "link", "matrix": state["matrix"], "offset": state["offset"], "output_starts": state["starts"]}
    prefixes = {"fences": "outlier_bounds", "link": "link"}
    prefixes |= {f"reading{i}": f"decoder{i}" for i in range(len(state["starts"]))}
    for old_prefix, new_prefix in prefixes.items():
        if class_name := state[old_prefix]:
            component = _rename_keys(select_prefix(old_prefix, state), _COMPONENT_KEYS)
            migrated |= add_prefix(new_prefix, {"type": _COMPONENTS[class_name][0]} | component)
    return migrated


def _migrate_fit(state: State) -> State:
    """Convert the `state` of a `Fit` from format 1 or 2 to format 3."""
    fields = _FIT_DEFAULTS | {key: value for key, value in state.items() if "." not in key}
    if "title" not in fields:
        fields["title"], fields["assumes"] = _METHOD_DESCRIPTIONS[fields["method"]]
    if fields["found_by"]:
        fields["found_by"] = tuple(_DIRECTION_SOURCES.get(source, source) for source in fields["found_by"])
    migrated = _migrate_encoding(fields.pop("encoding")) | _rename_keys(fields, _FIT_KEYS)
    migrated["marginal_effects"] = migrated["event_count"] = None
    migrated["drops_incomplete_rows"] = fields["dropped"] > 0  # The option `missing` was not stored.
    if test := select_prefix("test", state):
        migrated |= add_prefix("test", _migrate_test(test))
    if predictor := select_prefix("predictor", state):
        migrated |= add_prefix("predictor", _migrate_predictor(predictor))
    return migrated


def _migrate_moments(state: State) -> State:
    """Convert the `state` of a `Moments` from format 1 or 2 to format 3."""
    migrated = _rename_keys(_MOMENTS_DEFAULTS | state, _MOMENTS_KEYS)
    if not migrated["column_count"]:
        return {key: migrated[key] for key in ("slices", "threads", "missing", "dropped_row_count", "class_order")}
    response_type = migrated.pop("kind")  # For example "numbers" or "classes (text)".
    migrated["response.value_type"] = response_type.removeprefix("classes (").removesuffix(")")
    migrated["response.is_categorical"] = response_type.startswith("classes")
    migrated["scaler.shift"], migrated["scaler.scale"] = migrated.pop("gauge")
    migrated["row_counts"], migrated["weights"], migrated["weight_norms"] = migrated.pop("totals").T.copy()
    if level_statistics := migrated.pop("survey"):
        migrated["levels.row_count"] = level_statistics["rows"]
        migrated["levels.counts"] = level_statistics["levels"]
    return _migrate_encoding(migrated.pop("encoding")) | migrated


def get_type_tag(header: State) -> str:
    """Return the current type tag of the object in a checkpoint with this `header`."""
    return _TYPE_TAGS[header["kind"]] if header["version"] < 3 else header["type"]


def migrate_state(type_tag: str, version: int, state: State) -> State:
    """Convert the `state` of an object with `type_tag` from format `version` to the current format."""
    if version < 3:
        state = {"fit": _migrate_fit, "moments": _migrate_moments}[type_tag](state)
    return state


# Pickles of releases 0.1.0 and 0.2.0

# The fields of `many.loops.Stacks` in release 0.2.0, by their keys in format 3.
_SOLUTION_KEYS = (
    "row_counts",
    "ranks",
    "non_eigenvector_counts",
    "slice_counts",
    "dimensions",
    "test_counts",
    "tests",
    "reductions",
    "importance",
    "eigenvalues",
    "statistics",
    "edges",
    "slice_sizes",
)


class _LegacyRecord(tuple[Any, ...]):
    """Placeholder for a private named tuple in a pickle. Each subclass has the name of the original class."""

    def __new__(cls, *values: Any) -> Self:
        return super().__new__(cls, values)


class _LegacyEncoding:
    """Placeholder that receives the attributes of an `Encoding` in a pickle."""


def _flatten_encoding(encoding: _LegacyEncoding | None) -> State | None:
    """Return the pickled `encoding` as format 2 stores it."""
    if encoding is None:
        return None
    return {key: getattr(encoding, key) for key in ("p", "names", "factors", "fills", "flagged")}


def _flatten_predictor(predictor: _LegacyRecord) -> State:
    """Return the pickled `predictor` as format 2 stores it."""
    outlier_bounds, matrix, offset, link, decoders, output_starts = predictor
    state = {"matrix": matrix, "offset": offset, "starts": output_starts}
    components = {"fences": outlier_bounds, "link": link} | {f"reading{i}": item for i, item in enumerate(decoders)}
    for prefix, component in components.items():
        state[prefix] = component and type(component).__name__
        if component:
            state |= add_prefix(prefix, dict(zip(_COMPONENTS[state[prefix]][1], component, strict=True)))
    return state


def _migrate_pickled_fit(attributes: State) -> State:
    """Convert the pickled `attributes` of a `Fit` to format 3."""
    state = _rename_keys(attributes, {"_correlations": "correlations"})
    state["encoding"] = _flatten_encoding(state.get("encoding"))
    if predictor := state.pop("predictor", None):
        state |= add_prefix("predictor", _flatten_predictor(predictor))
    test = state.pop("test")  # Pickle has already restored it as a current object.
    return _migrate_fit(state) | add_prefix("test", test.__getstate__()["fields"] if test else {})


def _extract_fit(attributes: State, index: int) -> object:
    """Return the `Fit` of problem `index`, given the pickled `attributes` of a `Fits` of release 0.1.0."""
    row_count, rank, slice_count, trend_count = map(int, attributes["_counts"][index, :4])
    directions, eigenvalues, edges = attributes["directions"][index], attributes["eigenvalues"], attributes["_edges"]
    has_classes, dimension = attributes["_classes"], directions.shape[1]
    sources = (("least squares",) * trend_count + ("the residuals' Hessian",) * dimension)[:dimension]
    fit = object.__new__(_resolve_public_name("Fit"))
    fit.__setstate__(
        {
            "method": attributes["method"],
            "n": row_count,
            "rank": rank,
            "mean": attributes["mean"][index].copy(),
            "directions": directions.copy(),
            "importance": attributes["importance"][index].copy(),
            "eigenvalues": None if eigenvalues is None else eigenvalues[index, :rank].copy(),
            "feature_names": attributes["feature_names"],
            "cut_points": edges[index, : slice_count - 1].copy() if slice_count and not has_classes else None,
            "classes": edges[index, :slice_count].copy() if slice_count and has_classes else None,
            "slice_sizes": attributes["_sizes"][index, :slice_count].copy() if slice_count else None,
            "test": None,
            "found_by": sources if attributes["method"] == "ols_phd" else None,
            "shrinkage": 0.0,
        }
    )
    return fit


def _migrate_pickled_fits(attributes: State) -> State:
    """Convert the pickled `attributes` of a `Fits` to format 3."""
    state = _rename_keys(attributes, _FITS_KEYS)
    if "_solved" in state:
        arrays, cut_points, are_classes = state.pop("_solved")
        (p, names, encoding), class_order, dropped_count = state.pop("_description")
        solutions = dict(zip(_SOLUTION_KEYS, arrays, strict=True))
        state |= add_prefix("solutions", solutions | {"cut_points": cut_points, "are_classes": are_classes})
        state |= _migrate_encoding(_flatten_encoding(encoding))
    else:  # Release 0.1.0 computed neither standard deviations nor correlations.
        p, names, class_order, dropped_count = state["mean"].shape[1], state["feature_names"], None, 0
        state["sd"] = np.full(state["mean"].shape, np.nan)
        state["correlations"] = np.full(state["directions"].shape, np.nan)
        fallback_results = attributes["_singles"]
        state["fallback_results"] = {
            i: fallback_results[i] if i in fallback_results else _extract_fit(attributes, i)
            for i in range(len(state["mean"]))
        }
    metadata = {"column_count": p, "column_names": names, "class_order": class_order}
    return state | metadata | {"dropped_row_count": dropped_count, "drops_incomplete_rows": dropped_count > 0}


def migrate_unversioned_pickle(type_tag: str, attributes: State) -> State:
    """Convert the `attributes` that release 0.1.0 or 0.2.0 pickled for an object with `type_tag`."""
    match type_tag:
        case "fit":
            state = _migrate_pickled_fit(attributes)
        case "fits":
            state = _migrate_pickled_fits(attributes)
        case "moments":
            state = _migrate_moments(attributes)
        case "estimator":
            state = _rename_keys(attributes, _ESTIMATOR_KEYS)
        case "bootstrap":
            state = attributes
        case _:
            state = _migrate_test(attributes)
    return migrate_state(type_tag, 3, state)


# The module paths in those pickles

_TEST_CLASSES = ("CoordinateTest", "DimensionTest", "DropOne", "Selection")
# The classes that a pickle can name in each removed module.
_LEGACY_MODULES = {
    "fastsdr.elliptical.distribution": ("Elliptical", "Shape"),
    "fastsdr.elliptical.symmetry": ("SymmetryTest",),
    "fastsdr.inputs": (),
    "fastsdr.inputs.encoding": ("Encoding",),
    "fastsdr.inputs.errors": ("TooFewRows",),
    "fastsdr.inputs.factors": ("Factor",),
    "fastsdr.inputs.table": ("Description", "Header"),
    "fastsdr.links": (),
    "fastsdr.links.fences": ("Fences",),
    "fastsdr.links.network": ("Network",),
    "fastsdr.links.polynomial": ("Polynomial",),
    "fastsdr.links.predictor": ("Predictor",),
    "fastsdr.links.readings": ("Labels", "Scale"),
    "fastsdr.many": (),
    "fastsdr.many.fits": ("Fits",),
    "fastsdr.many.loops": ("Stacks",),
    "fastsdr.many.stacks": ("Solved",),
    "fastsdr.results": ("Fit", *_TEST_CLASSES),
    "fastsdr.results.bootstrap": ("Bootstrap",),
    "fastsdr.results.fit": ("Fit",),
    "fastsdr.results.tests": _TEST_CLASSES,
    "fastsdr.spectra": (),
    "fastsdr.spectra.problems": ("Reductions",),
    "fastsdr.streams": (),
    "fastsdr.streams.accumulator": ("Moments",),
}
_PRIVATE_CLASSES: dict[str, type] = {"Encoding": _LegacyEncoding, "TooFewRows": TooFewRowsError}


def _resolve_public_name(name: str, package: str = "fastsdr") -> Any:
    """Return the attribute `name` of the public `package`, or None. This module is below those packages."""
    return getattr(import_module(package), name, None)


class _LegacyFinder:
    """Import finder and loader that creates a module of `_LEGACY_MODULES` in memory when pickle imports it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the specification of the removed module `name`, or None for any other module."""
        if name not in _LEGACY_MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which requests a default module object."""

    def exec_module(self, module: ModuleType) -> None:
        """Bind each class name of `module` to the current class, or to a placeholder for a private named tuple."""
        package = "fastsdr.elliptical" if module.__name__.startswith("fastsdr.elliptical.") else "fastsdr"
        for name in _LEGACY_MODULES[module.__name__]:
            cls = _PRIVATE_CLASSES.get(name) or _resolve_public_name(name, package) or type(name, (_LegacyRecord,), {})
            setattr(module, name, cls)


_LEGACY_FINDER = _LegacyFinder()


def install_legacy_finder() -> None:
    """Make the removed module paths importable for pickle, at the cost of one dictionary lookup per import.

    The finder comes first, because a leftover `__pycache__` directory would make a removed package importable as an
    empty namespace package.
    """
    if _LEGACY_FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _LEGACY_FINDER)
