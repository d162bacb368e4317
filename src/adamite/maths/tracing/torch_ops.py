"""What tracing knows about torch's functions: their names, and how to express them in the graph.

Most of it is tables for `tracer`. To let rules fuse another elementwise function, add it to `composites`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adamite.maths.tracing.graph import Graph, Node, Operand

# Between the commas: the name of an operation, and then torch's other names for it.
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
# The keywords by which torch takes the last operand of those.
OPERAND_KEYWORDS = {"other", "weight", "exponent"}
SCALAR_ONLY = "exp", "log", "floor", "floor_divide", "remainder"
# Python's operators that also have reflected and in-place forms, such as `__radd__` and `__iadd__`.
OPERATORS = {"add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor"}
CASTS = {"float": torch.float32, "double": torch.float64, "bool": torch.bool}
# When all operands are masks, these give a mask, and are the same as a logical operation.
ON_MASKS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_COMPARISONS = "gt", "ge", "lt", "le", "eq", "ne"
# These take masks as they are. Any operation in neither table is refused if all its operands are masks.
TAKE_MASKS = {*_COMPARISONS, "and", "or", "xor", "not", "where", "masked_fill", "clone"}
# The last bit of an operand can change the result of these by a lot. So they round a float32 scalar as the
# unfused rule does, although the graph computes scalars in float64.
DISCONTINUOUS = {*_COMPARISONS, "floor", "floor_divide", "remainder"}
# On Python's numbers these raise, where tensors would give infinity or NaN.
MAY_RAISE = {"div", "pow", "floor_divide", "remainder", "sqrt", "log", "exp"}
# The graph cannot hold these, but they only make a tensor, so the sandbox lets `first_state` call them.
FACTORIES = {"zeros", "ones", "full", "empty", "empty_like", "eye", "arange"}


def composites(graph: Graph) -> dict[str, Callable[..., Node]]:
    """Return builders for the operations that the graph lacks. They take torch's keyword arguments."""

    def clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
        x = x if min is None else graph("maximum", x, min)
        return x if max is None else graph("minimum", x, max)

    def add_product(op: str, x: Node, *operands: Node, value: Operand = 1.0) -> Node:
        # In torch's older signature the value comes first.
        factor, first, second = operands if len(operands) == 3 else (value, *operands)
        return graph("add", x, graph(op, graph("mul", factor, first), second))

    def masked_fill(x: Node, mask: Node, value: Node) -> Node:
        return graph("where", mask, graph.truth(value) if x.is_bool else value, x)

    return {
        "add": lambda x, other, alpha=1.0: graph("add", x, graph("mul", alpha, other)),
        "sub": lambda x, other, alpha=1.0: graph("sub", x, graph("mul", alpha, other)),
        "addcmul": partial(add_product, "mul"),
        "addcdiv": partial(add_product, "div"),
        "lt": lambda x, other: graph("gt", other, x),
        "le": lambda x, other: graph("ge", other, x),
        "square": lambda x: graph("mul", x, x),
        "rsqrt": lambda x: graph("pow", x, -0.5),
        "reciprocal": lambda x: graph("div", 1.0, x),
        "clamp": clamp,
        "masked_fill": masked_fill,
        "isnan": lambda x: graph("ne", x, x),
        "isfinite": lambda x: graph("gt", math.inf, graph("abs", x)),
        "clone": lambda x: x,
    }


def name_of(func: Any) -> str:
    """Return the name of a torch function, or of the attribute that it reads or writes."""
    return str(func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__)


_SHAPE_QUERIES: dict[str, Any] = {
    "shape": lambda shape: shape,
    "size": lambda shape, dim=None: shape if dim is None else shape[dim],
    "dim": len,
    "ndim": len,
    "__len__": lambda shape: shape[0],
}


class FakeMetadata(TorchFunctionMode):
    """Lets small or meta tensors stand in for a real weight, without misleading the code that inspects them.

    Within this mode, tensors are made on the `actual` device but report `device`. If a `shape` is given,
    every tensor that is not 0-d reports that shape too.
    """

    def __init__(self, actual: str, device: torch.device, shape: tuple[int, ...] | None = None) -> None:
        super().__init__()
        self._actual, self._device, self._shape = torch.device(actual), device, shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name == "device":
            return self._device
        if name in _SHAPE_QUERIES and self._shape is not None and Tensor.dim(args[0]):
            return _SHAPE_QUERIES[name](torch.Size(self._shape), *args[1:], **kwargs)
        args = [self._actual if isinstance(x, torch.device) else x for x in args]
        return func(*args, **kwargs | ({"device": self._actual} if "device" in kwargs else {}))
