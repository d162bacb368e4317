"""The rule as a sequence of in-place ops, which spares eager tensors most of its temporaries."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Entry, Verdict
from adamite.kernels.memory import PLAIN_TYPES
from adamite.maths.coefficients import Coefficients, Scalar
from adamite.maths.rule import Variables


def update_(ops: Any, k: Coefficients, variables: Variables, g: Any) -> None:
    """`rule.update` in place, on tensors or on lists of them as `ops` has it. `g` is only read."""
    p, m, v, v_max = variables
    if _differs(k.scale, 1):
        g = ops.mul(g, k.scale)
    if _differs(k.l2, 0):
        g = ops.add(g, p, alpha=k.l2)

    ops.lerp_(m, g, k.one_minus_beta1)
    ops.mul_(v, k.beta2)
    ops.addcmul_(v, g, g, value=k.one_minus_beta2)
    if v_max is not None:
        ops.clamp_min_(v_max, v)

    denominator = ops.sqrt(v if v_max is None else v_max)
    if _differs(k.root_scale, 1):
        ops.gated_mul_(denominator, k.root_scale)
    ops.add_(denominator, k.offset)

    if _differs(k.keep, 1):
        ops.mul_(p, k.keep)
    if _differs(k.gradient, 0):
        ops.addcdiv_(p, g, denominator, value=-k.gradient)
    ops.addcdiv_(p, m, denominator, value=-k.momentum)


def _differs(coefficient: Any, neutral: int) -> bool:
    return not isinstance(coefficient, float) or coefficient != neutral


def with_verdict(k: Coefficients, verdict: Verdict, param: Tensor, compute: torch.dtype) -> Coefficients:
    """Join the verdict's scale to coefficients on the host, without waiting for a device."""
    scale = verdict.scale
    if isinstance(scale, Tensor) and not scale.is_cpu and not param.is_cpu:
        return k._replace(scale=k.scale * scale.to(param.device, compute))
    return k._replace(scale=k.scale * float(scale))


def fold_root_scale(k: Coefficients) -> Coefficients:
    """Divide through by a host-side root scale, which saves a pass over the denominator."""
    c = k.root_scale
    if not c:
        return k
    return k._replace(momentum=k.momentum / c, gradient=k.gradient / c, offset=k.offset / c, root_scale=1.0)


def wants_tensor_scalars(entry: Entry) -> bool:
    """A CPU op would convert a float anew for each tensor, which takes longer than a small op itself."""
    tensors = entry.param, entry.grad, *entry.arrays.values()
    return entry.param.is_cpu and not entry.grad.is_sparse and PLAIN_TYPES.issuperset(map(type, tensors))


def with_tensor_scalars(k: Coefficients, dtype: torch.dtype) -> Coefficients:
    """With CPU tensors for the scalars that are an op's whole operand."""
    names = ("beta2", "offset", "keep") if _differs(k.keep, 1) else ("beta2", "offset")
    return k._replace(**{name: torch.tensor(getattr(k, name), dtype=dtype, device="cpu") for name in names})


class OneTensorOps:
    mul, mul_, add, add_, sqrt = Tensor.mul, Tensor.mul_, Tensor.add, Tensor.add_, Tensor.sqrt
    lerp_, addcmul_, addcdiv_, clamp_min_ = Tensor.lerp_, Tensor.addcmul_, Tensor.addcdiv_, Tensor.clamp_min_

    @staticmethod
    def gated_mul_(x: Tensor, factor: float) -> None:
        x.mul_(factor) if factor else x.zero_()


class ForeachOps(_torch.Foreach):
    def add_(self, xs: Sequence[Tensor], term: Scalar) -> None:
        if isinstance(term, Tensor):
            _torch.foreach.add_(xs, term, alpha=1)  # Without `alpha`, torch would make a float of it again.
        else:
            _torch.foreach.add_(xs, term)

    def gated_mul_(self, xs: Sequence[Tensor], factor: float) -> None:
        self.mul_(xs, factor) if factor else self.zero_(xs)
