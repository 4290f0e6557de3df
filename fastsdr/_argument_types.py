"""Type aliases for the options that several public functions share."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

type SlicesLike = int | Literal["classes", "numbers"] | ArrayLike | None  # An array holds cut points.
type SeedLike = int | np.random.SeedSequence | np.random.Generator | None
