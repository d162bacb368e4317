"""Sharing a model's parameters out between Muon and AdamW."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from adamite.optimizers.arguments import Group
from adamite.optimizers.muon import USE_MUON
from adamite.optimizers.tools.holdings import reshard

Head: TypeAlias = str | nn.Module | Tensor

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
# What the last layer of a model is called, if it is the head.
_HEAD_NAMES = {"head", "heads", "lm_head", "classifier", "fc", "score", "output", "qa_outputs"}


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
            by a weight that is tied to an embedding, or by a last layer that ends a `Sequential` or has a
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
    reshard(model)
    named = dict(model.named_parameters())
    if lazy := [name for name, param in named.items() if is_lazy(param)]:
        raise ValueError(f"parameter {lazy[0]!r} has no shape yet; run the model once first")
    heads = _head_of(model) or _tied_heads(model) if head is None else head
    if head is None and not heads:
        raise ValueError(
            f"muon_groups() cannot tell the output head of this {type(model).__name__}: name it, as in "
            "head='decoder', or pass head=[] if it has none"
        )
    listed = [heads] if isinstance(heads, str | nn.Module | Tensor) else heads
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
    """A table that is a bare parameter, as for positions or in PEFT's adapters, shows only by its name."""
    for prefix, module in model.named_modules():
        owner = prefix.rpartition(".")[2] if isinstance(module, nn.ParameterDict | nn.ParameterList) else ""
        for name, param in module.named_parameters(recurse=False):
            if isinstance(module, _EMBEDDINGS) or any(x in f"{owner} {name}" for x in ("emb", "pos", "bias")):
                yield param


def _head_of(module: nn.Module) -> list[nn.Module]:
    for getter in ("get_output_embeddings", "get_classifier"):  # Transformers' and timm's.
        if isinstance(found := getattr(module, getter, lambda: None)(), nn.Module):
            return [found]
    if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return [module]
    layers = [x for x in module.named_children() if any(param.dim() > 1 for param in x[1].parameters())]
    if not layers:
        return []
    name, last = layers[-1]
    if name in _HEAD_NAMES:
        return _head_of(last) or [last]
    is_wrapper = len(layers) == 1 and all(param.dim() < 2 for param in module.parameters(recurse=False))
    return _head_of(last) if is_wrapper or isinstance(module, nn.Sequential) else []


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
