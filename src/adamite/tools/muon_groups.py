"""Sharing a model's parameters out between Muon and AdamW."""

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
# What a head is called, and what it is also called if it is the last layer.
_HEAD, _LAST_LAYER = re.compile(r"(.*_)?heads?|classifier|score|qa_outputs"), ("fc", "output")
# A bare parameter that is a table, and no linear map, shows only by a word in its name.
_TABLE = re.compile(r"(?<![a-z])(emb|pos|bias|log\b)")


def muon_groups(
    model: nn.Module, head: Head | Iterable[Head] | None = None, adamw: Mapping[str, Any] | None = None
) -> list[Group]:
    """Two groups for [`Muon`][adamite.Muon]: the hidden matrices, and the rest for AdamW.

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
    named = dict(model.named_parameters())
    if lazy := [name for name, param in named.items() if is_lazy(param)]:
        raise ValueError(f"parameter {lazy[0]!r} has no shape yet; run the model once first")
    head = _all_heads(model) if head is None else head
    listed = [head] if isinstance(head, str | nn.Module | Tensor) else head
    outer = {*_embeddings(model), *(param for each in listed for param in _parameters_of(each, model))}

    hidden = {name: param for name, param in named.items() if _is_matrix(param) and param not in outer}
    if not hidden:
        raise ValueError(f"this {type(model).__name__} has no hidden matrix, so Muon would train nothing")
    rest = {name: param for name, param in named.items() if name not in hidden}
    return [
        {"params": [*hidden.values()], "param_names": [*hidden], USE_MUON: True},
        {**(adamw or {}), "params": [*rest.values()], "param_names": [*rest], USE_MUON: False},
    ]


def _is_matrix(param: Tensor) -> bool:
    return param.dim() == 2 and min(param.shape) > 1 and not param.is_complex()


def _embeddings(model: nn.Module) -> Iterator[Tensor]:
    for prefix, module in model.named_modules():
        if isinstance(module, _EMBEDDINGS):
            yield from module.parameters()
        owner = prefix.rpartition(".")[2] if isinstance(module, nn.ParameterDict | nn.ParameterList) else ""
        yield from (
            x for name, x in module.named_parameters(recurse=False) if _TABLE.search(f"{owner} {name}")
        )


def _all_heads(model: nn.Module) -> list[nn.Module]:
    if not (heads := _heads_of(model) + _tied_heads(model)):
        raise ValueError(
            f"muon_groups() cannot tell the output head of this {type(model).__name__}: name it, as in "
            "head='decoder', or pass head=[] if it has none"
        )
    # A model inside this one may give an output too.
    return heads + [head for module in model.modules() for head in _declared_heads(module)]


def _heads_of(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return [module]
    layers = {name: x for name, x in module.named_children() if any(p.dim() > 1 for p in x.parameters())}
    found = _declared_heads(module)
    found += [head for name, x in layers.items() if _HEAD.fullmatch(name) for head in _heads_of(x) or [x]]
    if found or not layers:
        return found
    name, last = layers.popitem()
    if name in _LAST_LAYER:
        return _heads_of(last) or [last]
    is_wrapper = not layers and all(param.dim() < 2 for param in module.parameters(recurse=False))
    return _heads_of(last) if is_wrapper or isinstance(module, nn.Sequential) else []


def _declared_heads(module: nn.Module) -> list[nn.Module]:
    """Those that Transformers or timm know of."""
    getters = (getattr(module, name, lambda: None) for name in ("get_output_embeddings", "get_classifier"))
    found = [x for get in getters if isinstance(x := get(), nn.Module)]
    if hasattr(type(module), "base_model_prefix") and module.base_model is not module:
        found += [x for x in module.children() if x is not module.base_model and [*x.parameters()]]
    return found


def _tied_heads(model: nn.Module) -> list[nn.Module]:
    tables = {module.weight for module in model.modules() if isinstance(module, _EMBEDDINGS)}
    return [x for x in model.modules() if isinstance(x, nn.Linear) and x.weight in tables]


def _parameters_of(head: Any, model: nn.Module) -> list[Tensor]:
    parts: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    parts |= model.named_parameters(remove_duplicate=False)
    found = parts.get(head) if isinstance(head, str) else next((x for x in parts.values() if x is head), None)
    params = [found] if isinstance(found, Tensor) else [] if found is None else [*found.parameters()]
    if not params:
        given = repr(head) if isinstance(head, str) else f"a {type(head).__name__}"
        raise ValueError(
            f"head is {given}, which is neither a parameter of the model nor a module that has one"
        )
    return params
