"""torch's operations that a trace knows, and what each is in terms of the graph's."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from adamite.maths.tracing.graph import Graph, Node, Operand

# Each operation, with torch's other names for it.
_OTHER_NAMES = """
    div truediv divide true_divide, sub subtract, mul multiply, neg negative, abs absolute, sign sgn,
    clamp clip, maximum clamp_min max, minimum clamp_max min, remainder mod, floor_divide floordiv,
    gt greater, ge greater_equal, lt less, le less_equal, ne not_equal, not logical_not bitwise_not invert,
    and logical_and bitwise_and, or logical_or bitwise_or, xor logical_xor bitwise_xor
"""
ALIASES = {name: names.split()[0] for names in _OTHER_NAMES.split(",") for name in names.split()}
# Operations of the graph that torch has under the same name, and how many operands each takes.
DIRECT = {
    **dict.fromkeys(("neg", "abs", "sqrt", "sign", "not"), 1),
    **dict.fromkeys(("mul", "div", "pow", "gt", "ge", "eq", "ne", "and", "or", "xor"), 2),
    "maximum": 2,
    "minimum": 2,
    "where": 3,
    "lerp": 3,
}
ON_SCALARS = "exp", "log", "floor", "floor_divide", "remainder"
OPERATORS = {"add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor"}
CASTS = {"float": torch.float32, "double": torch.float64, "bool": torch.bool}
# The operations that keep masks bool, and the logic that they then are. The rest are refused for masks alone.
ON_MASKS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_COMPARISONS = "gt", "ge", "lt", "le", "eq", "ne"
TAKE_MASKS = {*_COMPARISONS, "and", "or", "xor", "not", "where", "masked_fill", "clone"}
# The last bit of an operand can make these jump, so they round float32 numbers as the plain call does.
JUMPS = {*_COMPARISONS, "floor", "floor_divide", "remainder"}
# On Python's numbers these raise, where tensors would give infinity or NaN.
MAY_RAISE = {"div", "pow", "floor_divide", "remainder", "sqrt", "log", "exp"}
# No trace can take these, but they are known to do no more than make a tensor.
FACTORIES = {"zeros", "ones", "full", "empty", "empty_like", "eye", "arange"}


def composites(g: Graph) -> dict[str, Callable[..., Node]]:
    """torch's other elementwise operations in terms of the graph's, with torch's names for the options."""

    def clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
        x = x if min is None else g("maximum", x, min)
        return x if max is None else g("minimum", x, max)

    def add_product(op: str, x: Node, *operands: Node, value: Operand = 1.0) -> Node:
        # In torch's older signature the value comes first.
        factor, first, second = operands if len(operands) == 3 else (value, *operands)
        return g("add", x, g(op, g("mul", factor, first), second))

    return {
        "add": lambda x, other, alpha=1.0: g("add", x, g("mul", alpha, other)),
        "sub": lambda x, other, alpha=1.0: g("sub", x, g("mul", alpha, other)),
        "addcmul": partial(add_product, "mul"),
        "addcdiv": partial(add_product, "div"),
        "lt": lambda x, other: g("gt", other, x),
        "le": lambda x, other: g("ge", other, x),
        "square": lambda x: g("mul", x, x),
        "rsqrt": lambda x: g("pow", x, -0.5),
        "reciprocal": lambda x: g("div", 1.0, x),
        "clamp": clamp,
        "masked_fill": lambda x, mask, value: g("where", mask, g.truth(value) if x.is_bool else value, x),
        "isnan": lambda x: g("ne", x, x),
        "isfinite": lambda x: g("gt", math.inf, g("abs", x)),
        "clone": lambda x: x,
    }


def name_of(func: Any) -> str:
    """The name of a torch function, or of the attribute that it reads or writes."""
    return str(func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__)
