"""The stand-in that `step_in_backward` leaves in `.grad` until `step()`.

Code that clips or logs gradients passes over a `None`, and would then silently do nothing.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import sparse

_HOW_TO_CLIP = (
    "To clip during backward, give the optimizer clipping_threshold=1.0, which needs no other tensor"
)
_FOR_EACH: dict[str, Callable[..., Tensor]] = {
    "_foreach_norm": torch.linalg.vector_norm,
    "_foreach_mul_": Tensor.mul_,
    "_foreach_zero_": Tensor.zero_,
}


class FreedGradient(Tensor):
    """Stands for a gradient that has been applied and freed. It knows only its 2-norm.

    Attributes:
        name_of: Gives the parameter's name, for errors.
        factors: What it has been multiplied by. Reading those at once would make the host wait for each.
    """

    two_norm: Tensor
    name_of: Callable[[], str]
    factors: list[Any]

    @classmethod
    def create(
        cls,
        shape: torch.Size,
        dtype: torch.dtype,
        norm: Tensor,
        name_of: Callable[[], str],
        factors: list[Any],
    ) -> "FreedGradient":
        freed = _without_memory(shape, dtype, norm.device).as_subclass(cls)
        freed.two_norm, freed.name_of, freed.factors = norm, name_of, factors
        return freed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FreedGradient(norm={self.two_norm})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        (first, *rest), keywords = args, kwargs or {}
        name = op.overloadpacket.__name__
        if name in _FOR_EACH:
            results = [_FOR_EACH[name](tensor, *rest, **keywords) for tensor in first]
            return None if name.endswith("_") else results
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return None  # `step()` is about to refuse GradScaler, with advice of its own.
        if isinstance(first, cls):
            if name == "linalg_vector_norm" and _asks_for_two_norm(first, *rest):
                return first.two_norm.to(keywords.get("dtype") or first.dtype.to_real(), copy=True)
            if name in ("detach", "alias", "view"):
                shape = torch.empty(first.shape, device="meta").view(*rest).shape if rest else first.shape
                return cls.create(shape, first.dtype, first.two_norm, first.name_of, first.factors)
            if name == "_to_copy":
                norm = first.two_norm.to(keywords.get("device"))
                return cls.create(first.shape, keywords.get("dtype") or first.dtype, norm, first.name_of, [])
            if name in ("mul_", "zero_"):
                first.factors.extend(rest or [0])
                return first
        raise RuntimeError(_refusal(name, args))


@functools.lru_cache(maxsize=256)
def _without_memory(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make the tensor behind a stand-in. No operator reads or writes it, so those of one kind share it."""
    with torch.inference_mode(False):
        return torch.empty((), dtype=dtype, device=device).expand(shape)


def replace_gradients(params: Sequence[Any], names: Sequence[Callable[[], str]]) -> list[FreedGradient]:
    """Give each parameter a stand-in for its gradient. Return those, or this rank's part of each."""
    grads = [*map(_finished_gradient, params)]
    parts = [*map(shards.local, grads)]
    # torch's operator finds the norms, so that a trainer logs the same bits as in an ordinary loop.
    norms: list[Tensor] = []
    for dtype, run in groupby(parts, attrgetter("dtype")):
        values = [sparse.coalesce_wide(part).values() if part.is_sparse else part for part in run]
        norms += _torch.foreach.norm(values, 2, dtype=torch.float32 if dtype == torch.float16 else None)
    all_freed = []
    for param, grad, part, norm, name_of in zip(params, grads, parts, norms, names):
        freed = stand_in = FreedGradient.create(part.shape, part.dtype, norm, name_of, [])
        if part is not grad:
            layout = {"shape": grad.shape, "stride": grad.stride()}
            stand_in = type(grad).from_local(freed, grad.device_mesh, grad.placements, **layout)
        param.grad = stand_in
        all_freed.append(freed)
    return all_freed


def _finished_gradient(param: Any) -> Any:
    grad = param.grad
    grad = grad.detach() if grad.requires_grad else grad
    # The norm of a partial sum would say nothing.
    return grad.redistribute(placements=param.placements) if shards.is_distributed(grad) else grad


def is_stand_in(grad: Tensor | None) -> bool:
    return type(grad) is FreedGradient or (
        type(grad) is not Tensor and type(shards.local(grad)) is FreedGradient
    )


def refuse_scaling(gradients: Iterable[FreedGradient]) -> None:
    """Raise if one has been multiplied by anything but 1. Clipping gives them all the same factor."""
    distinct = {id(factor): (factor, freed) for freed in gradients for factor in freed.factors}
    for factor, freed in distinct.values():
        if torch.as_tensor(factor).ne(1).any():
            raise RuntimeError(
                f"the gradient of {freed.name_of()} was clipped or scaled after step_in_backward had applied "
                "it, so this step was not clipped. Either turn clipping off (max_grad_norm=0 in Hugging "
                "Face's Trainer, gradient_clip_val=None in Lightning), or remove() the handle. "
                f"{_HOW_TO_CLIP}"
            )


def _asks_for_two_norm(freed: Tensor, order: float = 2, dims: Any = None, keeps_dims: bool = False) -> bool:
    return order == 2 and not keeps_dims and (not dims or len(dims) == freed.dim())


def _refusal(op: str, args: Any) -> str:
    operands = [x for arg in args for x in (arg if isinstance(arg, list) else [arg])]
    name = next((x.name_of() for x in operands if isinstance(x, FreedGradient)), "a parameter")
    if op in ("add", "add_"):
        return second_gradient(name)
    return (
        f"{name} was updated in backward and its gradient freed, so `{op}` cannot use it: only its 2-norm is "
        "kept. To read, change or clip gradients, remove() the handle of step_in_backward"
    )


def needs_all_gradients(key: str) -> str:
    advice = f". {_HOW_TO_CLIP}" if key == "max_grad_norm" else ""
    return f"step_in_backward cannot be combined with {key}, which needs all gradients first{advice}"


def second_gradient(name: str) -> str:
    return (
        f"{name} got a second gradient before step(), but the first has been applied. To accumulate, run all "
        "but the last backward in `with handle.accumulating():`"
    )
