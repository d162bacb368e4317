"""The shape of the package, as docs/architecture.md describes it."""

import ast
import graphlib
import pkgutil

import pytest
from sources import TREES, imported_names, is_private, nodes

# From the bottom up.
LAYERS = ["_torch", "maths", "kernels", "engine", "functional", "optimizers", "compat", "optim"]
LAYERS += ["integrations", "__main__"]
MODULES = [module for module in TREES if module != "adamite"]
NAMED_TUPLE_INTERFACE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


def imports(module):
    ours = [name for name in imported_names(module) if name.startswith("adamite")]
    return {name if name in TREES else name.rpartition(".")[0] for name in ours}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_imports_point_down():
    assert [(a, b) for a in MODULES for b in imports(a) if b == "adamite" or layer(b) > layer(a)] == []


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({module: imports(module) for module in TREES}).static_order()
    assert set(order) == set(TREES)


def test_nothing_below_the_optimizers_knows_one():
    below = [
        module for module in MODULES if LAYERS.index("maths") <= layer(module) < LAYERS.index("optimizers")
    ]
    attributes = {node.attr for module in below for node in nodes(module, ast.Attribute)}
    assert not attributes & {"Optimizer", "optim", "param_groups"}
    assert not [name for module in below for name in imported_names(module) if name.startswith("torch.optim")]


def test_no_module_reads_what_is_private_to_another():
    strays = []
    for module in set(TREES) - {"adamite._torch"}:
        attributes = nodes(module, ast.Attribute)
        own = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")}
        own |= {node.id for node in nodes(module, ast.Name) if isinstance(node.ctx, ast.Store)}
        used = {node.attr for node in attributes} - own - NAMED_TUPLE_INTERFACE
        used |= {part for name in imported_names(module) for part in name.split(".")} - {"_torch"}
        strays += [(module, name) for name in used if is_private(name)]
    assert strays == []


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
