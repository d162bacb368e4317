"""The Newton-Schulz iteration, which brings the singular values of a matrix close to 1.

For a wide matrix X with a norm of 1, one iteration with the coefficients (a, b, c) is

    R = XXᵀ,   X ← aX + (bR + cR²)X

`orthogonalize` does that to one matrix as torch does. `orthogonalize_stack` is the quick way, for many.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar

# The (a, b, c) of one iteration.
Triple: TypeAlias = tuple[float, float, float]

# Polar Express (Amsel et al., 2025) with a safety margin of 1%, as timm has it. Iterations
# beyond these repeat the last triple.
POLAR_EXPRESS: tuple[Triple, ...] = (
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)

# The Gram form takes fewer operations once a matrix is this much wider than it is tall.
_GRAM_FORM_ASPECT = 2
# Each iteration multiplies the rounding errors of R by a². Before the product of the a's passes this limit,
# R is computed from X again. Five iterations with the default coefficients stay just below it.
_LARGEST_GAIN = 500
# The fewest rows in a band of a symmetric product. Narrower bands were slower on a Zen 3 and on an H200.
_CPU_BAND, _GPU_BAND, _MOST_BANDS = 256, 1024, 8


def triples_for(coefficients: Any, steps: int) -> tuple[Triple, ...]:
    """Return the coefficients of each iteration, given a checked `ns_coefficients` and `ns_steps`."""
    if isinstance(coefficients, str):
        return (POLAR_EXPRESS + POLAR_EXPRESS[-1:] * steps)[:steps]
    return (coefficients,) * steps if isinstance(coefficients[0], float) else (*coefficients,)


def orthogonalize(matrix: Tensor, triples: Sequence[Triple], eps: Scalar) -> Tensor:
    """Return one matrix after the iteration, in bfloat16 and with torch's bits."""
    is_tall = matrix.shape[0] > matrix.shape[1]  # Its transpose has the smaller R.
    x = (matrix.T if is_tall else matrix).bfloat16()
    x = x.div(x.norm().clamp(min=eps))
    for a, b, c in triples:
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


def orthogonalize_stack(stack: Tensor, triples: Sequence[Triple], eps: Scalar, scale: float) -> None:
    """Replace each matrix of a contiguous 3-D tensor by `scale` times its result of the iteration."""
    _, rows, columns = stack.shape
    # In bfloat16 the Gram form would be much less exact than the plain one.
    uses_gram_form = stack.dtype != torch.bfloat16 and max(rows, columns) >= _GRAM_FORM_ASPECT * min(
        rows, columns
    )
    runs = [*_runs_between_restarts(triples)] if uses_gram_form else [[triple] for triple in triples]
    # X goes back and forth between two tensors. It starts in the one from which it will end in the stack.
    x, spare = (torch.empty_like(stack), stack) if len(runs) % 2 else (stack, torch.empty_like(stack))
    norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp_(min=eps)
    torch.div(stack, norms if runs else norms / scale, out=x)
    for run in runs:
        gram = _symmetric_product(x.mT, x) if rows > columns else _symmetric_product(x, x.mT)
        if len(run) == 1:
            ((a, b, c),) = run
            factor = _symmetric_product(gram, gram, beta=b, alpha=c)
        else:
            a, factor = 0.0, _gram_form(gram, run)
        # A tall matrix takes the factor from the right, so that it need not be copied into its transpose.
        operands = (x, factor.mT) if rows > columns else (factor, x)
        alpha = scale if run is runs[-1] else 1.0
        # With a = 0 the summand is not read. Giving `out` for it then saves a copy.
        torch.baddbmm(x if a else spare, *operands, beta=a * alpha, alpha=alpha, out=spare)
        x, spare = spare, x


def _gram_form(gram: Tensor, triples: Sequence[Triple]) -> Tensor:
    """Return the Q for which QX is the result of several iterations, without any product with X itself.

    One iteration is X ← ZX with Z = a + bR + cR², and so R ← ZRZ. Q is the product of all Z. RZ and Q are
    symmetric only in exact arithmetic. Mirroring half of them makes the error up to 100 times as large.
    """
    total = factor = None
    for a, b, c in triples:
        if factor is not None:
            gram = _symmetric_product(factor, _product(gram, factor))
        factor = _symmetric_product(gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        total = factor if total is None else _product(factor, total)
    assert total is not None
    return total


def _runs_between_restarts(triples: Sequence[Triple]) -> Iterator[list[Triple]]:
    run: list[Triple] = []
    gain = 1.0
    for triple in triples:
        growth = max(abs(triple[0]), 1.0)
        if run and gain * growth > _LARGEST_GAIN:
            yield run
            run, gain = [], 1.0
        run.append(triple)
        gain *= growth
    if run:
        yield run


def _product(left: Tensor, right: Tensor) -> Tensor:
    # Autocast leaves an operator alone if it has `out`.
    return torch.bmm(left, right, out=torch.empty_like(left))


def _symmetric_product(left: Tensor, right: Tensor, beta: float = 0.0, alpha: float = 1.0) -> Tensor:
    """Return `beta * left + alpha * left @ right` for stacks whose result is known to be symmetric.

    A large result is cut into bands of rows. Each is computed from the diagonal onwards, and then mirrored.
    """
    count, size, _ = left.shape
    result = left.new_empty(count, size, size)
    summand = left if beta else result
    bands = min(size // (_CPU_BAND if left.is_cpu else _GPU_BAND), _MOST_BANDS)
    if bands < 2:
        return torch.baddbmm(summand, left, right, beta=beta, alpha=alpha, out=result)
    # The edges are multiples of 64, so that the bands stay aligned.
    for start, stop in pairwise([*(size * band // bands // 64 * 64 for band in range(bands)), size]):
        band = result[:, start:stop, start:]
        operands = summand[:, start:stop, start:], left[:, start:stop], right[:, :, start:]
        if left.is_cpu:  # In bfloat16, the batched operator would copy each of these slices.
            for out, *matrices in zip(band, *operands):
                torch.addmm(*matrices, beta=beta, alpha=alpha, out=out)
        else:
            torch.baddbmm(*operands, beta=beta, alpha=alpha, out=band)
        result[:, stop:, start:stop] = band[:, :, stop - start :].mT
    return result
