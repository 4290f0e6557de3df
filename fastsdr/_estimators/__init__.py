"""Register the methods and look them up by name. A new method needs a module here and an entry in `_ALL_METHODS`."""

from numpy.typing import ArrayLike

from .._data import Options
from . import cume, directional, doc, ols_phd, phd, phd_quadratic, save, sir
from .auto import AUTO
from .method import Estimate, Method, NamedMethod

__all__ = ["AUTO", "METHODS", "NAMED_METHODS", "Estimate", "Method", "NamedMethod", "get_method", "get_named_method"]

_ALL_METHODS = (
    AUTO,
    sir.SIR,
    save.SAVE,
    doc.DOC,
    directional.DIRECTIONAL,
    cume.CUME,
    phd.PHD_Y,
    phd.PHD_RESIDUAL,
    ols_phd.OLS_PHD,
    phd_quadratic.PHD_QUADRATIC,
)
METHODS: dict[str, Method] = {method.name: method for method in _ALL_METHODS}
NAMED_METHODS = {name: method for name, method in METHODS.items() if isinstance(method, NamedMethod)}

# By argument name: the suffix of the error message for a method that does not accept the argument.
_UNSUPPORTED_ARGUMENT_HINTS = {
    "slices": ", which does not slice y",
    "events": ", which cannot use censored times",
    "select": "; see backward_select",
    "clusters": ", whose tests need independent rows",
}


def _look_up_method[MethodT: Method](registry: dict[str, MethodT], name: str) -> MethodT:
    """Return `registry[name]`, or raise a ValueError that lists the valid names."""
    if not (isinstance(name, str) and name in registry):
        raise ValueError(f"method must be one of {list(registry)}, not {name!r}")
    return registry[name]


def _check_arguments(method: Method, options: Options, **row_arguments: ArrayLike | None) -> None:
    """Raise ValueError if `slices`, `select` or one of `row_arguments` is set and `method` does not accept it."""
    arguments = {"slices": options.slices.argument, "select": options.select, **row_arguments}
    for argument, value in arguments.items():
        if value is not None and not method.accepts_argument(argument):
            supported = ", ".join(repr(name) for name, other in METHODS.items() if other.accepts_argument(argument))
            hint = _UNSUPPORTED_ARGUMENT_HINTS.get(argument, "")
            raise ValueError(f"{argument} applies to {supported} only, not to {method.name!r}{hint}")


def get_method(
    name: str,
    options: Options,
    *,
    clusters: ArrayLike | None = None,
    given: ArrayLike | None = None,
    events: ArrayLike | None = None,
) -> Method:
    """Return the method called `name`, or its partial form if `given` is set.

    Raise ValueError if the method does not accept `options`, `clusters`, `given` or `events`.
    """
    method = _look_up_method(METHODS, name)
    _check_arguments(method, options, clusters=clusters, given=given, events=events)
    if given is not None:
        return get_named_method(name, options, given=given)
    method.check_options(options)
    return method


def get_named_method(
    name: str, options: Options, *, given: ArrayLike | None = None, events: ArrayLike | None = None
) -> NamedMethod:
    """Return the method called `name` as `get_method` does, but reject "auto"."""
    method = _look_up_method(NAMED_METHODS, name)
    _check_arguments(method, options, given=given, events=events)
    if given is not None:
        assert method.partial_method
        method = method.partial_method
    method.check_options(options)
    return method
