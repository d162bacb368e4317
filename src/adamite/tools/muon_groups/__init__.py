"""`muon_groups`, which divides a model's parameters between Muon and AdamW.

It sees the model as a `tree`. `weights` finds those that Muon can take, `heads` finds those among them that
give the output, and `parts` cuts the fused ones. `benchmarks/training/muon_splits.py` tries the rules on the
architectures of Transformers and timm.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from adamite.engine import shards
from adamite.maths.tracing.groups import Group
from adamite.optimizers.muon_layouts import LAYOUTS, FoundLayouts
from adamite.optimizers.muon_settings import USE_MUON
from adamite.tools.muon_groups.heads import find_heads
from adamite.tools.muon_groups.parts import resolve_split
from adamite.tools.muon_groups.tree import Node, module_tree
from adamite.tools.muon_groups.weights import matrix_layouts

Head: TypeAlias = str | nn.Module | Tensor


def muon_groups(
    model: nn.Module,
    head: Head | Iterable[Head] | None = None,
    adamw: Mapping[str, Any] | None = None,
    split: Mapping[str, int | Iterable[int]] | None = None,
) -> list[Group]:
    """Return two groups for [`Muon`][adamite.Muon]: the hidden weights, and the rest for AdamW.

    Muon gets the hidden linear layers, convolutions and stacked experts. AdamW gets the embeddings, the
    output heads, routers, depthwise kernels, the input's convolution, and everything that is not a linear
    map. An adapter goes where the layer that it adapts goes.

    Both groups have their parameters' names. If a weight's shape does not show how it is stored, as for
    `Conv1d`, Muon's group says so under `"layouts"`.

    Args:
        model: The module that is trained.
        head: The module or parameter that gives the output, or its name, or a list of them, which may be
            empty. It is needed unless the model shows it: by `get_output_embeddings()` or `get_classifier()`,
            by a weight that is tied to an embedding, by a last layer that ends a `Sequential`, or by a
            name such as `lm_head` or `classifier`.
        adamw: Settings for the second group, such as `{"lr": 3e-4}`.
        split: The fused weights whose parts Muon orthogonalizes separately, such as `{"qkv": 3}`. A key is
            one or more whole components of a parameter's name. A value is a number of equal parts, or a list
            of their sizes, along the outputs. Of LoRA's two factors only the second is cut.

    Raises:
        ValueError: If the head is not given and cannot be told, if no matrix is left for Muon, or if
            an entry of `split` matches no weight of Muon's or does not fit one.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10))
        >>> [group["param_names"] for group in muon_groups(model)]
        [['1.weight'], ['0.weight', '1.bias', '2.weight', '2.bias']]
        >>> muon_groups(model, split={"1": 2})[0]["layouts"]
        {'1.weight': {'parts': [2, 2]}}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    shards.reshard(model)
    params = dict(model.named_parameters())
    if lazy_names := [name for name, param in params.items() if is_lazy(param)]:
        raise ValueError(f"parameter {lazy_names[0]!r} has no shape yet; run the model once first")
    root = module_tree(model)
    layouts = matrix_layouts(root)
    for part in find_heads(root) if head is None else _given_heads(head, model):
        for param in [part] if isinstance(part, Tensor) else part.parameters():
            layouts.pop(param, None)
    for original, copy in _saved_copies(root):
        layouts.pop(copy, None)
        if original in layouts:
            layouts[copy] = {**layouts[original]}

    hidden = {name: param for name, param in params.items() if param in layouts}
    if not hidden:
        raise ValueError(f"this {type(model).__name__} has no hidden matrix, so Muon would train nothing")
    if split is not None:
        for param, sizes in resolve_split(split, root, layouts).items():
            layouts[param].pop("parts", None)
            if len(sizes) > 1:
                layouts[param]["parts"] = sizes
    muon: Group = {"params": [*hidden.values()], "param_names": [*hidden], USE_MUON: True}
    if named_layouts := {name: layouts[param] for name, param in hidden.items() if layouts[param]}:
        muon[LAYOUTS] = FoundLayouts(named_layouts, hidden)
    rest = {name: param for name, param in params.items() if name not in hidden}
    settings = {key: value for key, value in dict(adamw or {}).items() if key != USE_MUON}
    # With `use_muon` last, `without_inherited` takes none of the settings for a copy that ZeRO has appended.
    return [muon, {**settings, "params": [*rest.values()], "param_names": [*rest], USE_MUON: False}]


def _given_heads(head: Head | Iterable[Head], model: nn.Module) -> Iterator[nn.Module | Tensor]:
    """Yield the modules and parameters that the caller has given, by name or as they are."""
    parts: dict[str, nn.Module | Tensor] = dict(model.named_modules(remove_duplicate=False))
    parts |= model.named_parameters(remove_duplicate=False)
    by_identity = {id(part): part for part in parts.values()}
    for given in [head] if isinstance(head, str | nn.Module | Tensor) else head:
        part = parts.get(given) if isinstance(given, str) else by_identity.get(id(given))
        if part is None or (isinstance(part, nn.Module) and not [*part.parameters()]):
            description = repr(given) if isinstance(given, str) else f"a {type(given).__name__}"
            raise ValueError(
                f"head is {description}, which is neither a parameter of the model nor a module that has one"
            )
        yield part


def _saved_copies(root: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair the parameters of PEFT's `modules_to_save` with the frozen ones that they replace."""
    for node in root.walk():
        for adapter in node.adapters:
            if adapter.name == "modules_to_save":
                originals = dict(node.module.named_parameters())
                for copy in adapter.module.children():
                    yield from (
                        (originals[name], x) for name, x in copy.named_parameters() if name in originals
                    )
