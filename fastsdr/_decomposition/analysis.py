"""The base classes of the sliced and Hessian estimators, through which fits and tests use either family."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self, cast

from .._data import Dataset, Options, Response, SliceSpec
from .._kernels.slicing import SliceRule
from .._moments.slice_statistics import SliceStatistics
from .._moments.source import Source
from .._typing import FloatArray
from .compiled_solver import DimensionChoice, Directions, Solver, Spectrum
from .whitening import Whitening


class Estimator(ABC):
    """A method that computes a candidate matrix in the whitened coordinates z, and decomposes it.

    `analyze` calls the kernels from Python, and `solve` calls the same kernels in compiled code.
    """

    solve: Solver  # fits one view of rows, without dimension tests
    uses_slices: bool

    def check_options(self, options: Options) -> None:  # noqa: B027
        """Raise ValueError if the estimator does not support `options`."""

    @abstractmethod
    def make_solver(self, choose_dimension: Callable[..., DimensionChoice]) -> Solver:
        """Return a solver like `solve` that calls the kernel `choose_dimension` on the problem and its fitted state."""

    def get_gram_width(self, p: int) -> int:
        """Return the width of the Gram matrix whose cost per row equals this estimator's on `p` columns."""
        return p

    @abstractmethod
    def analyze(
        self, source: Source, options: Options, needs_test: bool = False, whitening: Whitening | None = None
    ) -> Analysis:
        """Fit the rows of `source`, and return the decomposition.

        With `needs_test`, also compute everything that a general test needs. `whitening` is that of X, if known.
        """

    @abstractmethod
    def make_slice_rule(self, y: Response, p: int, options: Options) -> SliceRule | None:
        """Return the slice rule to pass to `solve`, or None if only `analyze` supports `y`."""


@dataclass
class Analysis(ABC):
    """The result of `Estimator.analyze`, with everything that the estimator's tests need."""

    estimator: Estimator
    source: Source
    options: Options
    whitening: Whitening
    spectrum: Spectrum
    total_weight: float  # the sum of the weights, in units of `source.weight_scale`
    slice_statistics: SliceStatistics | None
    trend: FloatArray  # defined in the module `trend`
    duplication_factor: float = field(default=1.0, kw_only=True)  # effective n before deduplication / effective n after

    @property
    @abstractmethod
    def max_dimension(self) -> int:
        """The maximum number of directions that the method can estimate."""

    @property
    @abstractmethod
    def contrast_count(self) -> int:
        """The number of linearly independent functions of y from which the candidate matrix is built."""

    @abstractmethod
    def get_directions(self) -> Directions:
        """Return the estimated directions in z, with their importance and the eigenvalues."""

    @abstractmethod
    def compute_statistics(self) -> FloatArray:
        """Return the test statistics of the null dimensions m = 0, 1, and so on."""

    def compute_general_statistics(self) -> FloatArray:
        """Return the statistics that the general test reports, by default those of the normal-theory test."""
        return self.compute_statistics()

    @abstractmethod
    def compute_eigenvalue_magnitudes(self) -> FloatArray:
        """Return the absolute eigenvalues, on a scale that does not depend on the units of y."""

    @abstractmethod
    def get_solver_inputs(self, data: Dataset) -> tuple[FloatArray, SliceRule]:
        """Return the y and slice rule with which `solve` fits a permutation of `data` as this analysis was fitted."""

    @abstractmethod
    def draw_balanced_sample(self, size: int) -> tuple[Dataset, SliceSpec]:
        """Return about `size` rows in which rare values of y are oversampled, and the `slices` to use for them."""

    def compute_trend_z_scores(self, directions: FloatArray) -> FloatArray:
        """Return the argument of `choose_signs` for `directions` in the units of X that give variance 1."""
        return self.trend / self.whitening.scaler.scale @ directions * math.sqrt(self.whitening.effective_n)

    def explain_max_dimension(self) -> str:
        """Return the reason for the value of `max_dimension`, for an error message."""
        if self.max_dimension < self.whitening.rank:
            return f"the slices' means give at most slices - 1 = {self.max_dimension} directions"
        return f"X has rank {self.max_dimension}"

    def deduplicate(self, needs_test: bool) -> Self:
        """Return the analysis in which duplicate rows count as one observation; `self` if there are no duplicates."""
        source = self.source.deduplicate()
        if source is None:
            return self
        try:
            analysis = self.estimator.analyze(source, self.options, needs_test)
        except ValueError as error:
            raise type(error)(
                f"some rows are duplicates, which a test counts once; after deduplication, {error}"
            ) from error
        analysis.duplication_factor = self.whitening.effective_n / analysis.whitening.effective_n
        return cast(Self, analysis)
