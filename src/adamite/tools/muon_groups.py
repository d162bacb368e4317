"""`muon_groups`, which divides a model's parameters between Muon and AdamW."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from adamite.engine import shards
from adamite.maths.tracing.groups import Group
from adamite.optimizers.muon import USE_MUON

Head: TypeAlias = str | nn.Module | Tensor

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
_HEAD_NAME = re.compile(r"(.*_)?heads?|classifier|score|qa_outputs")
# These names mean an output head only on a module's last layer.
_LAST_LAYER_NAMES = "fc", "output"
# Only its name tells that a bare parameter is a lookup table and not a linear map.
_TABLE_NAME = re.compile(r"(?<![a-z])(emb|pos|bias|log\b)")


def muon_groups(
    model: nn.Module, head: Head | Iterable[Head] | None = None, adamw: Mapping[str, Any] | None = None
) -> list[Group]:
    """Return two groups for [`Muon`][adamite.Muon]: the hidden matrices, and the rest for AdamW.

    The rest is the embeddings, the output head, and everything that is not a matrix. Both groups have their
    parameters' names.

    Args:
        model: The module that is trained.
        head: The module or parameter that gives the output, or its name, or a list of them, which may be
            empty. It is needed unless the model shows it: by `get_output_embeddings()` or `get_classifier()`,
            by a weight that is tied to an embedding, by a last layer that ends a `Sequential`, or by a
            name such as `lm_head` or `classifier`.
        adamw: Settings for the second group, such as `{"lr": 3e-4}`.

    Raises:
        ValueError: If the head is not given and cannot be told, or if no matrix is left for Muon.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10))
        >>> [group["param_names"] for group in muon_groups(model)]
        [['1.weight'], ['0.weight', '1.bias', '2.weight', '2.bias']]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    shards.reshard(model)
    params = dict(model.named_parameters())
    if lazy_names := [name for name, param in params.items() if is_lazy(param)]:
        raise ValueError(f"parameter {lazy_names[0]!r} has no shape yet; run the model once first")
    head = _all_heads(model) if head is None else head
    heads = [head] if isinstance(head, str | nn.Module | Tensor) else head
    not_hidden = {
        *_embeddings(model),
        *(param for module in heads for param in _parameters_of(module, model)),
    }

    hidden = {name: param for name, param in params.items() if _is_matrix(param) and param not in not_hidden}
    if not hidden:
        raise ValueError(f"this {type(model).__name__} has no hidden matrix, so Muon would train nothing")
    rest = {name: param for name, param in params.items() if name not in hidden}
    return [
        {"params": [*hidden.values()], "param_names": [*hidden], USE_MUON: True},
        {**(adamw or {}), "params": [*rest.values()], "param_names": [*rest], USE_MUON: False},
    ]


def _is_matrix(param: Tensor) -> bool:
    return param.dim() == 2 and min(param.shape) > 1 and not param.is_complex()


def _embeddings(model: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters of embedding modules, and the bare parameters that are named like tables."""
    for prefix, module in model.named_modules():
        if isinstance(module, _EMBEDDINGS):
            yield from module.parameters()
        container_name = (
            prefix.rpartition(".")[2] if isinstance(module, nn.ParameterDict | nn.ParameterList) else ""
        )
        yield from (
            param
            for name, param in module.named_parameters(recurse=False)
            if _TABLE_NAME.search(f"{container_name} {name}")
        )


def _all_heads(model: nn.Module) -> list[nn.Module]:
    """Find the output heads of a model whose caller has named none, or raise ValueError."""
    if not (heads := _heads_of(model) + _tied_heads(model)):
        raise ValueError(
            f"muon_groups() cannot tell the output head of this {type(model).__name__}: name it, as in "
            "head='decoder', or pass head=[] if it has none"
        )
    # A model inside this one may give an output too.
    return heads + [head for module in model.modules() for head in _declared_heads(module)]


def _heads_of(module: nn.Module) -> list[nn.Module]:
    """Find a module's output layers by its declarations, its children's names, or their order."""
    if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return [module]
    layers = {
        name: child
        for name, child in module.named_children()
        if any(param.dim() > 1 for param in child.parameters())
    }
    heads = _declared_heads(module)
    heads += [
        head
        for name, child in layers.items()
        if _HEAD_NAME.fullmatch(name)
        for head in _heads_of(child) or [child]
    ]
    if heads or not layers:
        return heads
    name, last = layers.popitem()
    if name in _LAST_LAYER_NAMES:
        return _heads_of(last) or [last]
    is_wrapper = not layers and all(param.dim() < 2 for param in module.parameters(recurse=False))
    return _heads_of(last) if is_wrapper or isinstance(module, nn.Sequential) else []


def _declared_heads(module: nn.Module) -> list[nn.Module]:
    """Return the heads that a model of Transformers or timm declares."""
    getters = (getattr(module, name, lambda: None) for name in ("get_output_embeddings", "get_classifier"))
    heads = [head for get in getters if isinstance(head := get(), nn.Module)]
    if hasattr(type(module), "base_model_prefix") and module.base_model is not module:
        heads += [
            child for child in module.children() if child is not module.base_model and [*child.parameters()]
        ]
    return heads


def _tied_heads(model: nn.Module) -> list[nn.Module]:
    """Return the linear layers whose weight is tied to an embedding."""
    tables = {module.weight for module in model.modules() if isinstance(module, _EMBEDDINGS)}
    return [module for module in model.modules() if isinstance(module, nn.Linear) and module.weight in tables]


def _parameters_of(head: Any, model: nn.Module) -> list[Tensor]:
    """Return the parameters of a head that is given as a name, a module or a parameter."""
    parts: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    parts |= model.named_parameters(remove_duplicate=False)
    part = (
        parts.get(head)
        if isinstance(head, str)
        else next((candidate for candidate in parts.values() if candidate is head), None)
    )
    params = [part] if isinstance(part, Tensor) else [] if part is None else [*part.parameters()]
    if not params:
        description = repr(head) if isinstance(head, str) else f"a {type(head).__name__}"
        raise ValueError(
            f"head is {description}, which is neither a parameter of the model nor a module that has one"
        )
    return params
