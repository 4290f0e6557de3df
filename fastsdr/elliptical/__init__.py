"""Model, test and reweight elliptically contoured distributions, which satisfy the assumption of SIR about X."""

from ._distribution import Elliptical, Shape
from ._symmetry import SymmetryTest, symmetry_test, weights

__all__ = ["Elliptical", "Shape", "SymmetryTest", "symmetry_test", "weights"]

# A pickle names a class by its `__module__`, so the public path keeps it valid when a private module moves.
for _public_class in (Elliptical, Shape, SymmetryTest):
    _public_class.__module__ = __name__
