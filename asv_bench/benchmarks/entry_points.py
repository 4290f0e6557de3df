"""Run time and peak memory of each entry point, for asv. BENCHMARK_SMOKE=1 runs only the first case of each."""

import io
import os
import tempfile

import numpy as np

import fastsdr
from fastsdr._estimators import METHODS, NAMED_METHODS
from fastsdr._jit import disable_interpreter_fallback

SLICED_METHODS = [name for name, method in NAMED_METHODS.items() if method.accepts_argument("slices")]
SHAPES = [(400, 5), (10_000, 10), (10**6, 10), (10**6, 50), (200_000, 200)]


def parametrize(**grid):
    """Return a class decorator that sets the asv parameter names and values from `grid`."""

    def set_parameters(cls):
        """Set `param_names` and `params` on `cls`."""
        cls.param_names = list(grid)
        cls.params = [values[:1] if os.environ.get("BENCHMARK_SMOKE") else values for values in grid.values()]
        return cls

    return set_parameters


def make_data(n, p):
    """Return a reproducible normal X, and a y with one linear and one quadratic term."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X[:, 0] + X[:, 1] ** 2 + 0.5 * rng.normal(size=n)


def skip_if_unsupported(call):
    """Return `call`, or skip the benchmark if it raises ValueError."""
    try:
        call()
    except ValueError as error:
        raise NotImplementedError from error  # asv skips a benchmark whose setup raises this
    return call


class _CallBenchmark:
    """Base class that measures the function returned by a subclass's `make_call`."""

    def setup(self, *parameters):
        """Create the call and run it once, so that loading kernels is not timed."""
        disable_interpreter_fallback()
        self.call = self.make_call(*parameters)
        self.call()

    def time_call(self, *parameters):
        """Measure the run time."""
        self.call()

    def peakmem_call(self, *parameters):
        """Measure the peak memory."""
        self.call()


@parametrize(method=SLICED_METHODS, shape=SHAPES, slices=[5, 50])
class SlicedFit(_CallBenchmark):
    def make_call(self, method, shape, slices):
        """Return a call that fits a sliced method at a fixed dimension."""
        X, y = make_data(*shape)
        return lambda: fastsdr.fit(X, y, method, dimension=2, slices=slices)


@parametrize(method=[name for name in NAMED_METHODS if name not in SLICED_METHODS], shape=SHAPES)
class HessianFit(_CallBenchmark):
    def make_call(self, method, shape):
        """Return a call that fits a Hessian method at a fixed dimension."""
        X, y = make_data(*shape)
        return skip_if_unsupported(lambda: fastsdr.fit(X, y, method, dimension=2))


@parametrize(method=list(METHODS), shape=[(1000, 10), (100_000, 20), (50_000, 100)])
class DimensionSelection(_CallBenchmark):
    def make_call(self, method, shape):
        """Return a call that fits and selects the dimension."""
        X, y = make_data(*shape)
        return skip_if_unsupported(lambda: fastsdr.fit(X, y, method))


@parametrize(
    method=[name for name, method in NAMED_METHODS.items() if method.partial_method],
    dimension=[2, None],
    shape=SHAPES[1:4],
)
class PartialFit(_CallBenchmark):
    def make_call(self, method, dimension, shape):
        """Return a call that fits conditionally on a factor with five levels."""
        X, y = make_data(*shape)
        levels = np.arange(len(y)) % 5
        return lambda: fastsdr.fit(X, y, method, dimension=dimension, given=levels)


@parametrize(classes=[2, 10], shape=[(1000, 10), (3500, 784), (100_000, 20)])
class AutoClasses(_CallBenchmark):
    def make_call(self, classes, shape):
        """Return a call that fits the automatic method to class labels."""
        X, y = make_data(*shape)
        labels = (np.argsort(np.argsort(y)) * classes // len(y)).astype(str)
        return lambda: fastsdr.fit(X, labels)


@parametrize(shrinkage=[None, 0.01], n=[1000, 10**6])
class Predict(_CallBenchmark):
    def make_call(self, shrinkage, n):
        """Return a call that predicts n rows. An explicit `shrinkage` selects the network link."""
        X, y = make_data(n, 20)
        fit = fastsdr.fit(X[:5000], y[:5000], shrinkage=shrinkage)
        return lambda: fit.predict(X)


@parametrize(method=["sir", "save", "doc", "phd_residual"], null=["general", "normal", "permutation"])
class DimensionTest(_CallBenchmark):
    def make_call(self, method, null):
        """Return a call that runs `dimension_test` with the `null` distribution."""
        X, y = make_data(20_000, 10)
        return lambda: fastsdr.dimension_test(X, y, method, null=null, max_dimension=2, resamples=49, rng=0)


@parametrize(method=["sir", "save"], function=["coordinate_test", "drop_one", "backward_select"])
class CoordinateTests(_CallBenchmark):
    def make_call(self, method, function):
        """Return a call that tests or selects predictors with `function`."""
        (X, y), options = make_data(100_000, 10), {"drop": [2, 3]} if function == "coordinate_test" else {}
        return lambda: getattr(fastsdr, function)(X, y, method, **options)


@parametrize(method=["auto", "sir", "save"], function=["bootstrap", "drop_one"])
class Interpretation(_CallBenchmark):
    def make_call(self, method, function):
        """Return a call that runs `bootstrap` or `drop_one` on a small data set."""
        (X, y), options = make_data(1000, 10), {"dimension": 2, "rng": 0} if function == "bootstrap" else {}
        return lambda: getattr(fastsdr, function)(X, y, method, **options)


@parametrize(call=["transform", "fit"], layout=["C", "Fortran", "float32", "pandas"])
class Layouts(_CallBenchmark):
    def make_call(self, call, layout):
        """Return a call that fits or transforms X in the memory `layout`."""
        import pandas as pd

        X, y = make_data(500_000, 20)
        X = {"C": np.asarray, "Fortran": np.asfortranarray, "float32": np.float32, "pandas": pd.DataFrame}[layout](X)
        fit = fastsdr.fit(X, y, "save", dimension=2)
        return lambda: fit.transform(X) if call == "transform" else fastsdr.fit(X, y, "save", dimension=2)


@parametrize(
    call=["sir", "auto", "predict"], variant=["text", "categorical", "drop", "impute", "sparse"], n=[2000, 200_000]
)
class Encoding(_CallBenchmark):
    def make_call(self, call, variant, n):
        """Return a call that fits or predicts with factors, missing values or sparse X."""
        import pandas as pd
        from scipy import sparse

        (X, y), missing = make_data(n, 10), variant if variant in ("drop", "impute") else "raise"
        if variant == "sparse":
            X = sparse.hstack([X[:, :2], sparse.random_array((n, 200), density=0.01, rng=0)], format="csr")
        elif variant == missing:
            X[::20, 3] = np.nan
        else:
            levels = np.char.add("level ", np.digitize(X[:, 5:], np.linspace(-2, 2, 19)).astype(str))
            factors = pd.DataFrame(levels).add_prefix("f").astype("category" if variant == "categorical" else str)
            X = pd.concat([pd.DataFrame(X[:, :5]), factors], axis=1)
        if call != "predict":
            return lambda: fastsdr.fit(X, y, call, missing=missing)
        fit = fastsdr.fit(X, y, missing=missing)
        return skip_if_unsupported(lambda: fit.predict(X))


@parametrize(method=["sir", "save", "phd_residual"], shape=[(20_000, 128), (400_000, 256)])
class Float32Fit(_CallBenchmark):
    def make_call(self, method, shape):
        """Return a call that fits a float32 X."""
        X, y = make_data(*shape)
        X = X.astype(np.float32)
        return lambda: fastsdr.fit(X, y, method, dimension=2)


@parametrize(call=["inverse_transform", "dask.transform", "predict_proba", "save and load", "print"])
class Results(_CallBenchmark):
    def make_call(self, call):
        """Return a call that uses a fitted result."""
        import dask.array as da

        from fastsdr.dask import transform

        X, y = make_data(200_000, 20)
        fit, self.directory = fastsdr.fit(X[:2000], y[:2000] > 1), tempfile.TemporaryDirectory()
        reduced, path = fit.transform(X), os.path.join(self.directory.name, "fit.npz")
        return {
            "inverse_transform": lambda: fit.inverse_transform(reduced),
            "dask.transform": transform(fit, da.from_array(X, (25_000, 20))).compute,
            "predict_proba": lambda: fit.predict_proba(X),
            "save and load": lambda: (fit.save(path), fastsdr.load(path)),
            "print": lambda: str(fit),
        }[call]


@parametrize(batch_size=[10_000, 1], slices=[None, (0, 1, 2)])
class Stream(_CallBenchmark):
    def make_call(self, batch_size, slices):
        """Return a call that updates `Moments` with `batch_size` rows at a time."""
        X, y = make_data(max(20 * batch_size, 5000), 20)
        batches = [
            (X[start : start + batch_size], y[start : start + batch_size]) for start in range(0, len(y), batch_size)
        ]

        def fit_stream():
            """Accumulate the batches, merge, and fit SAVE."""
            moments = fastsdr.Moments(slices)
            for batch in batches:
                moments.update(*batch)
            moments.merge(moments).fit("save", dimension=2)

        return fit_stream


@parametrize(method=["save", "auto", "phd_residual"], source=["batches", "dask"])
class BatchedFit(_CallBenchmark):
    def make_call(self, method, source):
        """Return a call that fits from batches or Dask arrays."""
        X, y = make_data(200_000, 10)
        if source == "batches":
            return lambda: fastsdr.fit_batches(lambda: zip(np.split(X, 8), np.split(y, 8)), method)
        import dask.array as da

        from fastsdr.dask import fit

        X, y = da.from_array(X, (25_000, 10)), da.from_array(y, 25_000)
        return lambda: fit(X, y, method)


@parametrize(method=list(NAMED_METHODS), form=["stack", "shared", "groups", "dimension_selection"])
class FitMany(_CallBenchmark):
    def make_call(self, method, form):
        """Return a call that runs `fit_many` on one `form` of input."""
        X, y = make_data(800_000, 5)
        if form == "dimension_selection":
            count = 2000 if NAMED_METHODS[method].test else 20
            return lambda: fastsdr.fit_many(X.reshape(2000, 400, 5)[:count], y.reshape(2000, 400)[:count], method)
        if form == "groups":
            return lambda: fastsdr.fit_many(X, y, method, dimension=2, groups=np.arange(len(y)) % 2000)
        X = X[:400] if form == "shared" else X.reshape(2000, 400, 5)
        return lambda: fastsdr.fit_many(X, y.reshape(2000, 400), method, dimension=2)


@parametrize(method=["sir", "auto"])
class WideFit(_CallBenchmark):
    def make_call(self, method):
        """Return a call that fits 200 rows of 20,000 columns."""
        X, y = make_data(200, 20_000)
        return lambda: fastsdr.fit(X, y, method, shrinkage="auto")


@parametrize(estimator=["SIR", "AutoSDR", "SDRRegressor", "SDRClassifier"])
class ScikitLearn(_CallBenchmark):
    def make_call(self, estimator):
        """Return a call that runs `fit_transform` of a scikit-learn estimator."""
        from fastsdr import sklearn

        X, y = make_data(200_000, 20)
        y = y > 1 if estimator == "SDRClassifier" else y
        return lambda: getattr(sklearn, estimator)(2).fit_transform(X, y)


@parametrize(function=["reduced", "slices", "residuals", "loadings", "eigenvalues", "scores"])
class Plot(_CallBenchmark):
    def make_call(self, function):
        """Return a call that draws the plot `function`."""
        from matplotlib.figure import Figure

        from fastsdr import plot

        X, y = make_data(10**6, 5)
        fit = fastsdr.fit(X, y, "auto" if function == "scores" else "save", dimension=2)

        def render_plot():
            """Draw and rasterize the plot."""
            data = () if function in ("loadings", "eigenvalues", "scores") else (X, y)
            getattr(plot, function)(fit, *data, ax=Figure().subplots()).figure.savefig(io.BytesIO(), format="raw")

        return render_plot


@parametrize(function=["symmetry_test", "weights", "sample"])
class Elliptical(_CallBenchmark):
    def make_call(self, function):
        """Return a call that runs `function` of `fastsdr.elliptical`."""
        from fastsdr import elliptical

        X, distribution = make_data(20_000, 4)[0], elliptical.Elliptical(np.zeros(4), np.eye(4), "t", df=5)
        return lambda: (
            distribution.logpdf(distribution.sample(len(X)))
            if function == "sample"
            else getattr(elliptical, function)(X)
        )


@parametrize(call=["fit(X, y, 'save')", "fit(X, y)", "warm_up()"], cache=["empty", "full"], n=[400, 10**6])
class ColdStart:
    timeout, repeat, number = 600, 1, 1

    def setup(self, call, cache, n):
        """Populate the kernel cache if `cache` is "full"."""
        if cache == "full":
            fastsdr.warm_up()

    def timeraw_import_and_first_call(self, call, cache, n):
        """Return the code that asv times in a new process, and its setup code."""
        code = f"""
            import numpy, fastsdr
            X = numpy.random.default_rng(0).normal(size=({n}, 10))
            y = X[:, 0] + X[:, 1] ** 2
            fastsdr.{call}
        """
        setup = (
            "import os, tempfile; cache = tempfile.TemporaryDirectory();"
            " os.environ.update(NUMBA_CACHE_DIR=cache.name, NUMBA_CACHE_LOCATOR_CLASSES='UserProvidedCacheLocator')"
        )
        return code, setup if cache == "empty" else ""
