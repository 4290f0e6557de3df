"""The nonlinear learner: a polynomial link where that accounts for y, and a network otherwise.

With few directions and many rows per column, the polynomial is faster, and more reliable on weak signals. The network
is regularized, and handles many directions and outputs.
"""

from ..._prediction.polynomial import PolynomialLink
from ..models import Learner, Model, TrainingSet
from . import network, polynomial


def _fit_path(training: TrainingSet, dimension: int | None) -> list[Model]:
    """Return the polynomial's models if its search completes, or else the network's."""
    return polynomial.try_fit_path(training, dimension) or network.fit_path(training, dimension)


def _refit_model(training: TrainingSet, model: Model) -> Model:
    """Refit `model` on `training`, with the same type of link."""
    return (polynomial if isinstance(model.link, PolynomialLink) else network).refit_model(training, model)


NONLINEAR = Learner(lambda training, dimension: True, _fit_path, _refit_model)
