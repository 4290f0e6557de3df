"""Run the examples in the README and the manual, and check the architecture that the manual describes."""

import ast
import os
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import matplotlib.pyplot as plt
import pytest

from .helpers import NAMED_METHODS, ROOT

MANUAL_DIRECTORY = ROOT / "docs/manual"
EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES_WITH_EXAMPLES = [
    page
    for page in [ROOT / "README.md", *sorted(MANUAL_DIRECTORY.glob("*.md"))]
    if EXAMPLE_PATTERN.search(page.read_text())
]
MODULE_PATHS = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("fastsdr/**/*.py")}


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """The examples of a page share one namespace. DOCS_PICTURES=1 saves their figures in the manual."""
    text = page.read_text()
    monkeypatch.chdir(MANUAL_DIRECTORY if os.environ.get("DOCS_PICTURES") and "savefig" in text else tmp_path)
    exec(compile("\n".join(EXAMPLE_PATTERN.findall(text)), str(page), "exec"), {})
    plt.close("all")


def find_runtime_names(tree):
    """Return the names that `tree` uses outside annotations and `type` statements, or exports in `__all__`."""
    annotation_nodes, names = set(), set()
    for node in ast.walk(tree):  # Parents come before their children.
        if isinstance(node, ast.TypeAlias):
            annotation_nodes.update(ast.walk(node.value))
        elif annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            annotation_nodes.update(ast.walk(annotation))
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            names.update(ast.literal_eval(node.value))
        elif isinstance(node, ast.Name) and node not in annotation_nodes:
            names.add(node.id)
    return names


def find_runtime_imports(source, package):
    """Return the fastsdr modules that `source`, a module of `package`, imports.

    Omit an import that never executes: one that is lazy or under TYPE_CHECKING, and is used only in annotations.
    """
    tree = ast.parse(source)
    runtime_names = find_runtime_names(tree)
    type_checking_nodes, modules = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            type_checking_nodes.update(node.body)
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        is_deferred = node.is_lazy or node in type_checking_nodes
        for alias in node.names:
            if is_deferred and (alias.asname or alias.name.partition(".")[0]) not in runtime_names:
                continue
            target = alias.name
            if isinstance(node, ast.ImportFrom):
                target = f"{resolve_name('.' * node.level + (node.module or ''), package)}.{alias.name}"
            parent = target.rpartition(".")[0]
            if target.partition(".")[0] == "fastsdr":
                candidates = [target, f"{target}.__init__", parent, f"{parent}.__init__"]
                modules.add(next(candidate for candidate in candidates if candidate in MODULE_PATHS))
    return modules


def get_component(module):
    """Return the top-level module or subpackage of fastsdr that contains `module`."""
    return module.split(".")[1]


def read_layer_indices():
    """Return the row index of each component in the layer table of the manual. Row 0 is the public layer."""
    section = (MANUAL_DIRECTORY / "internals.md").read_text().split("\n## Layers\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {component: index for index, row in enumerate(rows) for component in re.findall(r"`(\w+)", row)}


@pytest.fixture(scope="module")
def import_graph():
    return {
        module: find_runtime_imports(path.read_text(), module.rpartition(".")[0])
        for module, path in MODULE_PATHS.items()
    }


@pytest.mark.parametrize(
    ("source", "is_counted"),
    [
        ("from .._api import fit", True),
        ("import fastsdr._api", True),
        ("lazy from .._api import fit\nfit()", True),
        ("lazy from .. import _api as api\ndef run(x: api.T): api.fit(x)", True),
        ("lazy from .._api import fit\n__all__ = ['fit']", True),
        ("def run():\n    from .._api import fit", True),
        ("from .._api import T\ndef run(x: T): ...", True),
        ("lazy from .._api import T\ndef run(x: list[T]) -> T: ...", False),
        ("lazy from .._api import T\ntype Alias = T | None", False),
        ("if TYPE_CHECKING:\n    from .._api import T\nx: T", False),
    ],
)
def test_import_is_counted_unless_deferred_and_annotation_only(source, is_counted):
    assert find_runtime_imports(source, "fastsdr._data") == ({"fastsdr._api"} if is_counted else set())


def test_layer_table_lists_the_existing_components():
    """A public module belongs to the top layer, whether or not the table lists it."""
    components = {get_component(module) for module in MODULE_PATHS}
    private_components = {component for component in components if component.startswith("_")}
    assert private_components <= set(read_layer_indices()) <= components


def test_no_module_imports_from_a_higher_layer(import_graph):
    layer_indices = read_layer_indices()
    upward_imports = [
        f"{module} imports {dependency}"
        for module, dependencies in import_graph.items()
        for dependency in dependencies
        if layer_indices.get(get_component(dependency), 0) < layer_indices.get(get_component(module), 0)
    ]
    assert not upward_imports


def test_imports_have_no_cycle_between_modules_or_components(import_graph):
    """`TopologicalSorter.prepare` raises CycleError, which lists the cycle."""
    TopologicalSorter(import_graph).prepare()
    component_sorter = TopologicalSorter()
    for module, dependencies in import_graph.items():
        component = get_component(module)
        component_sorter.add(component, *set(map(get_component, dependencies)) - {component})
    component_sorter.prepare()


def test_method_names_appear_only_in_estimators_and_entry_points():
    """Code that branches on a method needs its name as a string literal. Migrations must describe stored methods."""
    exempt_modules = {"fastsdr._api", "fastsdr.sklearn", "fastsdr.__main__", "fastsdr._results.migrations"}
    for module, path in MODULE_PATHS.items():
        if get_component(module) != "_estimators" and module not in exempt_modules:
            constants = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
            assert not constants & set(NAMED_METHODS), module
