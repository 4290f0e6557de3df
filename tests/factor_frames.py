"""Data frames with text columns, shared by the tests of factors, missing values and sparse input."""

import numpy as np
import pandas as pd

REGION_EFFECTS = {"north": -1.5, "south": 0.0, "east": 0.5, "west": 2.0}
# The population R^2 of make_factor_problem is 0.90. The margin covers estimation and sampling error on 600 rows.
MIN_HELD_OUT_R2 = 0.85


def make_factor_problem(n=600, seed=0):
    """Return a frame and a response that depends on the columns x and region, and not on z or color."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "region": rng.choice(list(REGION_EFFECTS), n, p=[0.4, 0.3, 0.2, 0.1]),
            "z": rng.normal(size=n),
            "color": rng.choice(["red", "green", "blue"], n),
        }
    )
    return frame, (frame.x + frame.region.map(REGION_EFFECTS) + 0.5 * rng.normal(size=n)).to_numpy()


def to_categorical(frame):
    """Convert the text columns of a frame from `make_factor_problem` to the categorical dtype."""
    return frame.astype({"region": "category", "color": "category"})
