"""The `split` of `muon_groups`, which cuts fused weights into parts along their outputs."""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from torch import Tensor, nn

from adamite.maths.layouts import Layout
from adamite.tools.muon_groups.tree import WRAPPED_NAMES, Node, size_of
from adamite.tools.muon_groups.weights import Fields

# The factor of a low-rank adapter whose outputs are its rank.
_INNER_FACTOR_NAME = re.compile(r"lora_?([Aa]|down)|A")
# Users leave these components out of a name, because their model did not have them before it was wrapped.
_WRAPPER_NAMES = {*WRAPPED_NAMES, "parametrizations"}


def resolve_split(split: Any, root: Node, layouts: dict[Tensor, Fields]) -> dict[Tensor, list[int]]:
    """Return the sizes of the parts of each weight in `layouts` that a key of `split` names."""
    if not isinstance(split, Mapping):
        raise TypeError(f"split must be a dict such as {{'qkv': 3}}, not {split!r}")
    requests = {key: _checked(key, value) for key, value in split.items()}
    parts: dict[Tensor, list[int]] = {}
    first_keys: dict[Tensor, str] = {}
    used = set()
    for name, param, runs in _matchable_names(root, layouts):
        outputs = param.shape[Layout.from_fields(layouts[param]).output_dim(param.shape)]
        for key, request in requests.items():
            if key in runs:
                sizes = _sizes(key, request, name, outputs)
                if parts.setdefault(param, sizes) != sizes:
                    raise ValueError(
                        f"split[{first_keys[param]!r}] and split[{key!r}] disagree about {name!r}: "
                        f"one gives the parts {parts[param]}, and the other {sizes}"
                    )
                first_keys.setdefault(param, key)
                used.add(key)
    if unused := [key for key in requests if key not in used]:
        raise ValueError(
            f"split[{unused[0]!r}] matches no parameter of Muon's group; a key is one or more whole "
            "components of a parameter's name, such as 'qkv' or 'attn.qkv' for 'blocks.0.attn.qkv.weight'"
        )
    return parts


def _checked(key: Any, value: Any) -> int | list[int]:
    """Return an entry's value as a count or a list of sizes, in Python's ints."""
    if not isinstance(key, str):
        raise TypeError(f"the keys of split must be names of modules or parameters, not {key!r}")
    # Arrays, tensors and NumPy's scalars all have this method.
    plain = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(plain, Iterable) and not isinstance(plain, str | bytes | Set | Mapping)
    numbers = [x.tolist() if hasattr(x, "tolist") else x for x in plain] if is_list else [plain]
    if not all(isinstance(x, int | float) and not isinstance(x, bool) for x in numbers):
        raise TypeError(f"split[{key!r}] must be a number of parts or a list of their sizes, not {value!r}")
    if not numbers or not all(x >= 1 and x % 1 == 0 for x in numbers):
        raise ValueError(f"split[{key!r}] must be one or more positive whole numbers, not {value!r}")
    return [*map(int, numbers)] if is_list else int(numbers[0])


def _sizes(key: str, request: int | list[int], name: str, outputs: int) -> list[int]:
    if isinstance(request, int):
        if outputs % request:
            raise ValueError(
                f"split[{key!r}] is {request}, which does not divide the {outputs} outputs of {name!r}"
            )
        return [outputs // request] * request
    if sum(request) != outputs:
        raise ValueError(f"split[{key!r}] adds up to {sum(request)}, but {name!r} has {outputs} outputs")
    return [*request]


def _matchable_names(root: Node, layouts: dict[Tensor, Fields]) -> Iterator[tuple[str, Tensor, set[str]]]:
    """Yield each weight's name, the weight, and the keys that match it.

    A key that names an adapted layer matches only the adapter's tensors that have the layer's outputs.
    """
    modules = dict(root.outer.named_modules(remove_duplicate=False))
    adapters: dict[Tensor, tuple[Node, str]] = {
        param: (node, adapter.name)
        for node in root.walk()
        for adapter in node.adapters
        if adapter.name != "modules_to_save"
        for param in adapter.outer.parameters()
    }
    for name, param in _full_names(modules):
        if param not in layouts:
            continue
        path = name.split(".")
        # A key has to reach this component or a later one.
        first_end = next((i for i, part in enumerate(path) if _INNER_FACTOR_NAME.fullmatch(part)), 0)
        paths = [path]
        if param in adapters and adapters[param][1] in path:
            node, adapter_name = adapters[param]
            start = path.index(adapter_name)
            wrapper = modules[".".join(path[:start])]
            if param.shape[0] != (size_of(wrapper, "out_features") or node.outputs):
                first_end = start
            # An adapter of a single parameter, such as stacked experts, wraps that parameter's module.
            if not first_end:
                paths.append([*path[:start], vars(wrapper).get("parameter_name", "weight")])
        yield name, param, {run for each in paths for run in _runs(each, first_end)}


def _full_names(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Yield every name of every parameter, with the components that some wrappers hide."""
    for prefix, module in modules.items():
        yield from nn.Module.named_parameters(module, prefix, recurse=False)


def _runs(path: list[str], first_end: int) -> Iterator[str]:
    """Yield the runs of a name's components that end at `first_end` or later, with and without wrappers."""
    for end in range(first_end + 1, len(path) + 1):
        for head in (path[:end], [part for part in path[:end] if part not in _WRAPPER_NAMES]):
            yield from (".".join(head[start:]) for start in range(len(head)))
