"""Print example fits to scikit-learn's diabetes data (Efron and others 2004). Run it as `python -m fastsdr`."""

from dataclasses import replace

from . import fit
from ._optional import import_optional

if __name__ == "__main__":
    diabetes = import_optional("sklearn.datasets", "sklearn").load_diabetes()
    print("Progression of diabetes after a year, from ten baseline measurements.")
    for method in ("auto", "sir"):
        result = fit(diabetes.data, diabetes.target, method)
        print(f"\n{replace(result, feature_names=tuple(diabetes.feature_names))}")
