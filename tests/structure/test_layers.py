"""The shape of the package, as docs/architecture.md describes it."""

import ast
import graphlib
import pkgutil

import pytest
from sources import TREES, imported_names, is_private, nodes

import adamite

# From the bottom up.
LAYERS = ["_torch", "maths", "kernels", "engine", "state", "optimizers", "compat", "tools", "functional"]
LAYERS += ["optim", "integrations", "__main__"]
MODULES = [module for module in TREES if module != "adamite"]


def imports(module):
    ours = [name for name in imported_names(module) if name.startswith("adamite")]
    return {name if name in TREES else name.rpartition(".")[0] for name in ours}


def imports_for_annotations(module):
    blocks = [node for node in nodes(module, ast.If) if ast.unparse(node.test) == "TYPE_CHECKING"]
    return {node.module for block in blocks for node in block.body if isinstance(node, ast.ImportFrom)}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_imports_point_down():
    assert [(a, b) for a in MODULES for b in imports(a) if b == "adamite" or layer(b) > layer(a)] == []


def test_there_is_no_import_cycle():
    """Modules that hold parts of `Optimizer` import its name for annotations, which does not count."""
    graph = {module: imports(module) - imports_for_annotations(module) for module in TREES}
    order = graphlib.TopologicalSorter(graph).static_order()
    assert set(order) == set(TREES)


def test_the_engine_and_all_below_it_know_no_optimizer():
    below = [module for module in MODULES if LAYERS.index("maths") <= layer(module) < LAYERS.index("state")]
    attributes = {node.attr for module in below for node in nodes(module, ast.Attribute)}
    assert not attributes & {"Optimizer", "optim", "param_groups"}
    assert not [name for module in below for name in imported_names(module) if name.startswith("torch.optim")]


def test_no_module_imports_a_private_name_of_another():
    ours = [
        (module, name) for module in TREES for name in imported_names(module) if name.startswith("adamite")
    ]
    assert [
        (module, name)
        for module, name in ours
        if is_private(name.rpartition(".")[2]) and name != "adamite._torch"
    ] == []


@pytest.mark.parametrize("name", ["adam", "adamw", "nadam", "radam", "sparse_adam"])
def test_a_function_stands_beside_its_class(name):
    (kind,) = (getattr(adamite, x) for x in adamite.__all__ if x.lower() == name.replace("_", ""))
    assert getattr(adamite.functional, name).__module__ == kind.__module__


@pytest.mark.parametrize(
    "name",
    [
        # Pickles name these.
        "adamite.optimizers.adam:Adam",
        "adamite.optimizers.adam:AdamW",
        "adamite.optimizers.nadam:NAdam",
        "adamite.optimizers.radam:RAdam",
        "adamite.optimizers.sparse_adam:SparseAdam",
        "adamite.compat.caffe2.optimizer:AdamOptimizer",
        "adamite.compat.timm:Nadam",
        "adamite.integrations.subclasses:blank",
        "adamite.maths.rule:_Kept",
        "adamite.maths.rule:rule_of",
        # The manual names these.
        "adamite.optimizers.arguments:OwnOptions",
        "adamite.optimizers.backward:BackwardHandle",
        "adamite.maths.coefficients:Algorithm",
        "adamite.maths.coefficients:Clock",
        "adamite.maths.coefficients:Hyperparameters",
        "adamite.maths.coefficients:StepSize",
        "adamite.maths.coefficients:select",
    ],
)
def test_a_released_name_stays_where_it_is(name):
    found = pkgutil.resolve_name(name)
    assert f"{found.__module__}:{found.__name__}" == name
