"""Validate the arguments that are not data, and enforce the memory limit."""

import os
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import MAX_EXACT_INTEGER
from .response import read_response

MEMORY_VARIABLE = "FASTSDR_MEMORY_GIB"  # The environment variable that sets the limit on working memory.
DEFAULT_MEMORY_GIB = 8  # The limit on working memory if that variable is not set.


def check_count(value: object, name: str, minimum: int) -> None:
    """Raise an error unless `value`, the argument `name`, is None or an integer of at least `minimum`."""
    if value is None or (type(value) is int and value >= minimum):
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


def check_boolean(value: object, name: str) -> None:
    """Raise TypeError unless `value`, the argument `name`, is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    """Raise ValueError unless `value`, the argument `name`, is one of `choices`."""
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")


def get_memory_limit() -> float:
    """Return the limit on working memory, in bytes."""
    value = os.environ.get(MEMORY_VARIABLE) or DEFAULT_MEMORY_GIB
    try:
        return float(value) * 2**30
    except ValueError:
        raise ValueError(f"{MEMORY_VARIABLE} must be a number of GiB, not {value!r}") from None


def check_memory(float_count: float, description: str, advice: str) -> None:
    """Raise ValueError, with `description` and `advice`, if `float_count` float64 values exceed the memory limit."""
    if 8 * float_count > (limit := get_memory_limit()):
        raise ValueError(
            f"{description} would need {8 * float_count / 2**30:,.2f} GiB of working memory, and the limit is"
            f" {limit / 2**30:g} GiB; {advice}, or raise the limit with the environment variable {MEMORY_VARIABLE}"
        )


class SliceSpec(NamedTuple):
    """Hold the validated `slices` argument. At most one field is set."""

    slice_count: int | None = None
    cuts: NDArray[Any] | None = None
    response_type: Literal["classes", "numbers"] | None = None

    @property
    def argument(self) -> Any:
        """The equivalent value of the `slices` argument: None, a count, a response type or an array of cut points."""
        return self.slice_count or self.response_type or self.cuts


DEFAULT_SLICES = SliceSpec()
CLASS_SLICES = SliceSpec(response_type="classes")


def validate_slices(slices: object) -> SliceSpec:
    """Validate `slices`, which must be None, a count, increasing cut points, "classes" or "numbers"."""
    if slices is None:
        return DEFAULT_SLICES
    if isinstance(slices, str) and slices in ("classes", "numbers"):
        return CLASS_SLICES if slices == "classes" else SliceSpec(response_type="numbers")
    if type(slices) is int or isinstance(slices, Integral):
        check_count(slices, "slices", 2)
        return SliceSpec(slice_count=min(int(slices), 2**40))
    cuts = np.array(slices)
    if cuts.dtype == object and cuts.ndim == 1:
        cuts = read_response(cuts, "slices").to_original()
    if cuts.ndim != 1 or len(cuts) == 0 or cuts.dtype.kind not in "fiumM":
        raise ValueError(
            f"slices must be None, a count, a sequence of cut points, 'classes' or 'numbers', not {slices!r}"
        )
    if not (np.isfinite(cuts).all() and (cuts[1:] > cuts[:-1]).all()):
        raise ValueError(f"the cut points in slices must be finite and strictly increasing, not {cuts}")
    is_exact_as_float = cuts.dtype.kind == "f" or (cuts.dtype.kind in "iu" and abs(cuts).max() <= MAX_EXACT_INTEGER)
    return SliceSpec(cuts=cuts.astype(np.float64) if is_exact_as_float else cuts)


class Options(NamedTuple):
    """Hold the validated options of a fit."""

    dimension: int | None = None
    slices: SliceSpec = DEFAULT_SLICES
    shrinkage: float | Literal["auto"] | None = None
    alpha: float = 0.01
    select: bool | None = None
    progress: bool = False
    keep_moments: bool = False  # whether the caller will add more rows to the moments
    required_test_count: int = 0  # the number of dimension tests that the caller needs, whatever their outcomes


def validate_options(
    *,
    dimension: int | None = None,
    slices: object = None,
    shrinkage: float | str | None = None,
    alpha: float = 0.01,
    threads: int | None = None,
    select: bool | None = None,
    progress: bool = False,
) -> Options:
    """Validate the options of a fit, and return them as `Options`. `threads` is checked but stored in `Dataset`."""
    if not (select is None or isinstance(select, bool | np.bool_)):
        raise ValueError(f"select must be None, True or False, not {select!r}")
    check_count(dimension, "dimension", 0)
    check_count(threads, "threads", 1)
    if not (type(alpha) is float or isinstance(alpha, Real)) or not 0 < float(alpha) < 1:
        raise ValueError(f"alpha must lie strictly between 0 and 1, not {alpha!r}")
    validated_shrinkage = _validate_shrinkage(shrinkage)
    return Options(
        dimension=None if dimension is None else int(dimension),
        slices=validate_slices(slices),
        shrinkage=validated_shrinkage,
        alpha=float(alpha),
        select=None if select is None else bool(select),
        progress=progress,
    )


def _validate_shrinkage(shrinkage: object) -> float | Literal["auto"] | None:
    """Return `shrinkage` as None, "auto" or a float from 0 to 1, or raise ValueError."""
    if shrinkage is None:
        return None
    if isinstance(shrinkage, str) and shrinkage == "auto":
        return "auto"
    if isinstance(shrinkage, bool) or not (isinstance(shrinkage, Real) and 0 <= float(shrinkage) <= 1):
        raise ValueError(f"shrinkage must be None, 'auto' or a number from 0 to 1, not {shrinkage!r}")
    return float(shrinkage)
