"""Run time and peak memory of SIR and SAVE on narrow, small, wide, categorical and class data, for asv."""

from functools import partial

import numpy as np

import fastsdr

from .entry_points import _CallBenchmark, make_data, parametrize


@parametrize(shape=[(300_000, 3), (2 * 10**6, 8), (10**6, 16)], method=["sir", "save"], order=["C", "F"])
class NarrowFit(_CallBenchmark):
    def make_call(self, shape, method, order):
        """Return a call that fits two directions to X in the memory `order`."""
        X, y = make_data(*shape)
        return partial(fastsdr.fit, np.asarray(X, order=order), y, method, dimension=2)


@parametrize(shape=[(300, 6), (400, 5)], is_frame=[False, True], operation=["fit", "transform"])
class SmallCall(_CallBenchmark):
    def make_call(self, shape, is_frame, operation):
        """Return a call of SIR's `operation` on arrays, or on a pandas frame and Series."""
        X, y = make_data(*shape)
        if is_frame:
            import pandas as pd

            X, y = pd.DataFrame(X).add_prefix("x"), pd.Series(y)
        fit = partial(fastsdr.fit, X, y, "sir", dimension=2)
        return fit if operation == "fit" else partial(fit().transform, X)


@parametrize(method=["save", "phd_residual"])
class SmallDimensionChoice(_CallBenchmark):
    def make_call(self, method):
        """Return a call that chooses the dimension of 400 x 20 rows."""
        return partial(fastsdr.fit, *make_data(400, 20), method)


@parametrize(shape=[(10_000, 100), (200_000, 200), (50_000, 1000)])
class WideSAVE(_CallBenchmark):
    def make_call(self, shape):
        """Return a call that fits two directions from 20 slices."""
        return partial(fastsdr.fit, *make_data(*shape), "save", dimension=2, slices=20)


@parametrize(n=[10**5, 10**6], level_count=[100, 1000])
class FactorSAVE(_CallBenchmark):
    def make_call(self, n, level_count):
        """Return a call that fits two directions to 10 numbers and one factor."""
        import pandas as pd

        X, y = make_data(n, 10)
        codes = np.random.default_rng(1).integers(level_count, size=n)
        factor = pd.Categorical.from_codes(codes, [f"level {code}" for code in range(level_count)])
        frame = pd.DataFrame(X).add_prefix("x").assign(factor=factor)
        return partial(fastsdr.fit, frame, y + np.sin(codes), "save", dimension=2)


@parametrize(class_count=[2, 5, 40], dimension=[1, None])
class ClassSIR(_CallBenchmark):
    def make_call(self, class_count, dimension):
        """Return a call that fits SIR to 1e6 x 10 rows with integer class codes."""
        X, y = make_data(10**6, 10)
        codes = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))
        return partial(fastsdr.fit, X, codes, "sir", dimension=dimension)
