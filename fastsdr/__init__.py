"""Fast sufficient dimension reduction: find the few linear combinations of X on which y depends."""

from ._api import backward_select, bootstrap, coordinate_test, dimension_test, drop_one, fit
from ._batched import Fits, fit_many
from ._checkpoints import load
from ._checkpoints import register_codecs as _register_codecs
from ._results import Bootstrap, CoordinateTest, DimensionTest, DropOne, Fit, Selection
from ._results.migrations import install_legacy_finder as _install_legacy_finder
from ._results.subspaces import subspace_distance
from ._streaming.batches import fit_batches
from ._streaming.moments import Moments
from ._warm_up import warm_up

__version__ = "0.3.0"

__all__ = [
    "Bootstrap",
    "CoordinateTest",
    "DimensionTest",
    "DropOne",
    "Fit",
    "Fits",
    "Moments",
    "Selection",
    "backward_select",
    "bootstrap",
    "coordinate_test",
    "dimension_test",
    "drop_one",
    "fit",
    "fit_batches",
    "fit_many",
    "load",
    "subspace_distance",
    "warm_up",
]

# A pickle names a class by its `__module__`, so the public path keeps it valid when a private module moves.
for _public_class in (Bootstrap, CoordinateTest, DimensionTest, DropOne, Fit, Fits, Moments, Selection):
    _public_class.__module__ = __name__

# These are explicit calls, because `-X lazy_imports=all` defers the side effects of an import.
_register_codecs()
_install_legacy_finder()
