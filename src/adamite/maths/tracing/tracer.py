"""The stand-ins for a rule's tensors, and the torch function mode that records their operations in a graph.

An "array" here is a value with the parameter's shape, or with that of its rows or columns, as opposed to a
scalar.
"""

import math
from functools import cache, cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adamite.maths.coefficients import Symbol
from adamite.maths.tracing import torch_ops
from adamite.maths.tracing.branches import Branches
from adamite.maths.tracing.graph import Axes, Graph, Level, Node, Unfusable
from adamite.maths.tracing.matrices import Dims, Matrices

# The tensor underneath every stand-in. It is 0-d, so that torch also accepts it wherever it takes a number.
_NO_VALUE = torch.full((), math.nan, device="cpu")
# The `Tracer._*_of` methods that can take the values of rows or columns.
_TAKE_ANY_DIMS = {
    *("sum", "mean", "norm", "linalg_vector_norm", "unsqueeze", "squeeze"),
    *("to", "type_as", "detach", "data", "contiguous", "dtype", "device"),
}


class Traced(Tensor, Symbol):
    """A stand-in for a tensor or a number inside a rule that is being traced.

    Attributes:
        node: Its current value. An in-place method replaces this, so every alias sees the change.
        kind: The dtype that it has in an unfused call, or `float` for a Python number.
        is_broadcast: Whether it has the parameter's shape although `node` is a scalar, as `zeros_like` gives.
        is_rowwise: Whether it is an array that has one value for each row.
        dims: Its last dimensions if it has values for rows or columns, and None for any other shape.
        has_views: Whether another stand-in would share its memory.
    """

    tracer: "Tracer"
    node: Node
    kind: Any
    is_broadcast: bool
    is_rowwise = False
    dims: Dims | None = None
    has_views = False

    def __hash__(self) -> int:
        raise Unfusable("looks a value up in a set or a dict")

    def choose(self, if_true: Any, if_false: Any) -> Any:
        return self.tracer.elementwise("where", (self, if_true, if_false), {})

    def mean_like(self, like: Any) -> Any:
        tracer = self.tracer
        return tracer.traced(tracer.graph("row_mean", self.node)) if like.is_rowwise else self


class Tracer(TorchFunctionMode):
    """A mode in which every torch call either adds to the graph or raises `Unfusable`.

    Attributes:
        size: The input for the parameter's number of elements.
        has_read_shape: Whether the rule has asked for the parameter's shape.
        has_matrices: Whether it has worked along rows or columns. In either case the graph holds only for
            parameters of this shape.
        has_read_values: Whether the rule has turned a number into a Python one, as `if` and `item` do.
        weight: The stand-in for the weight, which the caller sets.
        raises: A node that is true if Python's arithmetic would have raised by this point of the rule.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.graph, self._dtype, self._device, self._shape = Graph(), dtype, device, torch.Size(shape)
        self.size = self.graph.input(("size",), Level.TENSOR)  # A tuple cannot clash with a state's key.
        self.branches = Branches(self.graph)
        self.has_read_shape = self.has_matrices = self.has_read_values = False
        self.weight: Traced | None = None
        self.raises = self.graph.constant(False)
        self._composites = torch_ops.composites(self.graph)

    @cached_property
    def matrices(self) -> Matrices:
        self.has_matrices = True
        if len(self._shape) < 2:
            raise Unfusable("works along a dimension of a vector")
        return Matrices(self._shape)

    def traced(
        self, node: Node, kind: Any = None, is_broadcast: bool = False, dims: Dims | None = None
    ) -> Traced:
        """Return a new stand-in for a node."""
        stand_in = _NO_VALUE.as_subclass(Traced)
        if dims is not None and dims != self.matrices.dims:
            stand_in.dims = dims
        is_array = is_broadcast or not node.is_scalar
        if node.is_bool and kind is not float:
            kind = torch.bool
        elif is_array or kind in (None, torch.bool):
            kind = self._dtype
        stand_in.tracer, stand_in.node, stand_in.kind, stand_in.is_broadcast = (
            self,
            node,
            kind,
            is_broadcast and node.is_scalar,
        )
        return stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = torch_ops.name_of(func)
        if func is Tensor.where:  # The method takes its operands in another order than the function.
            args = args[1:2] + args[:1] + args[2:]
        if name.endswith("set_grad_enabled") or (name == "as_subclass" and args[0] is _NO_VALUE):
            return func(*args)
        if name in ("__bool__", "__float__", "__int__", "__index__"):
            return self._convert_to_python(name, args[0])
        try:
            return self._call(name, args, {**(kwargs or {})})
        except (TypeError, KeyError, ValueError):
            raise Unfusable(f"calls `{name.strip('_')}` in a way that is not elementwise") from None

    def _convert_to_python(self, name: str, x: Traced) -> bool:
        """Handle the conversion `name` to a Python value. Only one to bool can be traced."""
        if is_array(self._detach_of(x)):
            raise Unfusable("takes a whole tensor for one number, as `if` does (torch.where can be fused)")
        if name != "__bool__":
            wanted = "float, as math.cos does" if name == "__float__" else "int, as range does"
            raise Unfusable(f"needs a number as a Python {wanted}")
        self.has_read_values = True
        return self.branches.decide(self.graph.truth(x.node))

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a torch call. An in-place or `out=` form is computed out of place, and then assigned."""
        op, is_in_place = name.strip("_"), name.endswith("_") and not name.endswith("__")
        if name.startswith(("__r", "__i")) and op[1:] in torch_ops.OPERATORS:
            op, is_in_place, args = op[1:], op[0] == "i", args[::-1] if op[0] == "r" else args
        if (
            name == "__setitem__"
            and getattr(args[1], "kind", None) == torch.bool
            and not (type(args[2]) is Traced and is_array(args[2]))
        ):
            op, is_in_place = "masked_fill", True
        kwargs.pop("memory_format", None)  # No value depends on it.
        target = kwargs.pop("out", None)
        target = args[0] if is_in_place else target
        is_bitwise = op.removeprefix("bitwise_") in ("and", "or", "xor", "not", "invert")
        is_python_invert = op == "invert" and args[0].kind is float  # Python's `~True` is −2.
        if is_python_invert or (is_bitwise and not all(self._node(x).is_bool for x in args)):
            raise Unfusable("works on the bits of a number")
        if op in ("max", "min", "amax", "amin") and len(args) == 1 and not kwargs:
            raise Unfusable(f"takes the `{op}` of a whole tensor (`sum`, `mean` and `norm` can be fused)")
        op = torch_ops.ALIASES.get(op, op)
        if (handler := getattr(self, f"_{op}_of", None)) is not None:
            if op not in _TAKE_ANY_DIMS and any(map(_is_reduced, (*args, *kwargs.values()))):
                raise Unfusable(f"calls `{op}` on the values of rows or columns")
            result = handler(*args, **kwargs)
        elif op in torch_ops.CASTS:
            result = self._to_of(*args, torch_ops.CASTS[op])
        else:
            result = self.elementwise(op, args, kwargs)
        # `x *= 2` makes a new Python number, but changes a tensor.
        if target is None or (type(target) is Traced and isinstance(target.kind, type)):
            return result
        self._node(target)  # Refuses a target from outside.
        if target.has_views:
            raise Unfusable("writes into a tensor after `squeeze` or `unsqueeze`")
        if is_array(result) and not is_array(target):
            raise Unfusable("writes an array into a single number")
        if is_array(result) and self._broadcast_dims([result, target]) != target.dims:
            raise Unfusable("writes an array into the values of rows or columns")
        target.is_broadcast = is_array(target) and result.node.is_scalar
        target.node = (self.graph.truth if target.kind == torch.bool else self.graph.number)(result.node)
        return target

    def elementwise(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        """Record an elementwise operation, and return a stand-in with the dtype that torch would give."""
        graph, stand_ins = self.graph, [x for x in (*args, *kwargs.values()) if type(x) is Traced]
        is_scalar = not any(map(is_array, stand_ins))
        kinds = [x.kind for x in stand_ins if not isinstance(x.kind, type)]
        nodes, keywords = [*map(self._node, args)], {key: self._node(x) for key, x in kwargs.items()}
        if op in torch_ops.DISCONTINUOUS and is_scalar and set(kinds) == {torch.float32}:
            nodes = [graph("single", node) for node in nodes]
        operands = [node for node in (*nodes, *keywords.values()) if node is not None]
        if kinds and all(node.is_bool for node in operands) and op not in torch_ops.TAKE_MASKS:
            if op not in torch_ops.ON_MASKS:
                raise Unfusable(f"calls `{op}` on a mask")
            op = torch_ops.ON_MASKS[op]

        if op in self._composites:
            node = self._composites[op](*nodes, **keywords)
        elif torch_ops.DIRECT.get(op) == len(operands) and keywords.keys() <= torch_ops.OPERAND_KEYWORDS:
            node = graph(op, *operands)
        elif op in torch_ops.SCALAR_ONLY and is_scalar and not keywords:
            node = self._floor_divide(*nodes) if op == "floor_divide" else graph(op, *nodes)
        else:
            raise Unfusable(f"calls `{op}`")
        if op in torch_ops.MAY_RAISE and not kinds:
            self._record_possible_error(node, operands)
        kind = next((x for x in (torch.float64, torch.float32, torch.bool) if x in kinds), float)
        return self.traced(node, kind, not is_scalar, self._broadcast_dims(stand_ins))

    def _broadcast_dims(self, operands: list[Traced]) -> Dims | None:
        if not any(map(_is_reduced, operands)):
            return None
        dims = self.matrices.broadcast(self._dims(x) for x in operands if is_array(x))
        return None if dims == self.matrices.dims else dims

    def _dims(self, x: Traced) -> Dims:
        if not is_array(self._detach_of(x)):
            raise TypeError
        return self.matrices.dims if x.dims is None else x.dims

    def _reduce(self, op: str, x: Traced, dim: Any, keepdim: bool) -> Traced:
        """Record a sum or a mean along one or both of the last two dimensions."""
        matrices, dims, node = self.matrices, self._dims(x), self.graph.number(x.node)
        if dim is None:  # These are the values of rows or columns, and all of them are meant.
            dim = range(len(matrices.shape_of(dims)))
        places = {matrices.place_of(each, len(dims)) for each in ([dim] if type(dim) is int else dim)}
        if type(keepdim) is not bool or not (places or x.dims == ()):
            raise TypeError
        for axis in filter(None, map(dims.__getitem__, sorted(places, reverse=True))):
            node = self.graph.reduction(op, node, axis, matrices.short_axes)
        left = (
            Axes.NONE if i in places else axis for i, axis in enumerate(dims) if keepdim or i not in places
        )
        return self.traced(node, x.kind, True, (*left,))

    def _floor_divide(self, x: Node, y: Node) -> Node:
        """Record `x // y` as Python computes it.

        `floor(x / y)` would be wrong where the quotient is rounded up to an integer, as in `1 // 0.1`.
        """
        graph = self.graph
        quotient = graph("div", graph("sub", x, graph("remainder", x, y)), y)
        return graph("where", y, graph("floor", graph("add", quotient, 0.5)), graph("div", x, y))

    def _record_possible_error(self, result: Node, operands: list[Node]) -> None:
        """Record that Python would raise if finite operands give a result that is not finite."""
        graph, is_finite = self.graph, self._composites["isfinite"]
        raises = graph("not", is_finite(result))
        for operand in operands:
            raises = graph("and", raises, is_finite(operand))
        self.raises = graph("or", self.raises, raises)

    def _node(self, x: Any) -> Any:
        """Return the node for an argument, or None for None. Raise for any that the graph cannot hold."""
        if type(x) is Traced:
            return x.node
        if isinstance(x, Tensor):
            raise Unfusable("uses a tensor from outside")
        if x is None:
            return None
        if not isinstance(x, Real | np.bool_):
            raise TypeError
        return self.graph.constant(bool(x) if isinstance(x, bool | np.bool_) else float(x))

    # `_call` hands the torch function or attribute `name` to the method `_name_of`, if there is one below. A
    # method raises `TypeError` for arguments that cannot be traced.

    def _sum_of(self, x: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
        if dim is not None or keepdim or _is_reduced(x):
            return self._reduce("sum_over", x, dim, keepdim)
        graph, node = self.graph, self._node(x)
        if node.is_scalar:
            total = graph("mul", node, self.size) if x.is_broadcast else graph.number(node)
            return self.traced(total, x.kind)
        return self.traced(graph.sum(node))

    def _mean_of(self, x: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
        if dim is not None or keepdim or _is_reduced(x):
            return self._reduce("mean_over", x, dim, keepdim)
        return self.elementwise("div", (self._sum_of(x), self._numel_of(x)), {})

    def _norm_of(
        self, x: Traced, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: None = None
    ) -> Traced:
        if type(p) is Traced or p not in ("fro", 1, 2) or dtype:
            raise TypeError
        total = self._sum_of(self.elementwise("abs" if p == 1 else "square", (x,), {}), dim, keepdim)
        return total if p == 1 else self.elementwise("sqrt", (total,), {})

    def _linalg_vector_norm_of(
        self, x: Traced, ord: Any = 2, dim: Any = None, keepdim: bool = False
    ) -> Traced:
        return self._norm_of(x, ord, dim, keepdim)

    def _unsqueeze_of(self, x: Traced, dim: int) -> Traced:
        dims = [*self._dims(x)]
        dims.insert(self.matrices.place_of(dim, len(dims) + 1), Axes.NONE)
        return self._view(x, (*dims,))

    def _squeeze_of(self, x: Traced, dim: int) -> Traced:
        dims = [*self._dims(x)]
        return x if dims.pop(self.matrices.place_of(dim, len(dims))) else self._view(x, (*dims,))

    def _view(self, x: Traced, dims: Dims) -> Traced:
        view = self.traced(x.node, x.kind, True, self.matrices.checked(dims))
        # A stand-in's in-place methods replace its own node only, so neither could see a write to the other.
        x.has_views = view.has_views = True
        return view

    def _linalg_norm_of(self, x: Traced) -> Traced:
        """Take no `ord`, since with one this would be a matrix norm."""
        return self._norm_of(x)

    def _to_of(self, x: Traced, *args: Any, **kwargs: Any) -> Traced:
        node, dtype = self._node(x), None
        for value in (*args, *kwargs.values()):
            if type(value) is Traced or isinstance(value, torch.dtype):
                dtype = getattr(value, "kind", value)
            elif value is not None and value != self._device:
                raise TypeError
        if dtype == x.kind == torch.float32 and not is_array(x):
            x.node = self.graph("single", node)
        if dtype is None or dtype == x.kind:
            return x
        if dtype == torch.bool:
            return self.traced(self.graph.truth(node), dtype, x.is_broadcast, x.dims)
        # A mask is exact in any float.
        if dtype not in (torch.float32, torch.float64) or (is_array(x) and not node.is_bool):
            raise Unfusable(f"converts to {dtype}")
        if dtype == torch.float32 and not is_array(x):
            node = self.graph("single", node)
        return self.traced(self.graph.number(node), dtype, x.is_broadcast, x.dims)

    _type_as_of = _to_of

    def _tensor_of(self, x: Any, dtype: torch.dtype | None = None, device: Any = None) -> Traced:
        node = self._node(x)
        if type(x) is Traced and x.kind is not float:
            return self._to_of(self.traced(node, x.kind, x.is_broadcast), dtype, device)
        dtype = dtype or (None if node.is_bool else torch.get_default_dtype())
        return self._to_of(self.traced(node, torch.float64), dtype, device)

    def _as_tensor_of(self, x: Any, dtype: torch.dtype | None = None, device: Any = None) -> Traced:
        is_tensor = type(x) is Traced and not isinstance(x.kind, type)
        return self._to_of(x, dtype, device) if is_tensor else self._tensor_of(x, dtype, device)

    def _full_like_of(self, like: Traced, fill_value: Any, **options: Any) -> Traced:
        copy = self.traced(self._node(like), like.kind, like.is_broadcast)
        if self._to_of(copy, **options).kind != like.kind:
            raise TypeError
        value = self._node(fill_value)
        value = self.graph.truth(value) if like.kind == torch.bool else self.graph.number(value)
        return self.traced(value, like.kind, is_array(like))

    _fill_of = _full_like_of

    def _zeros_like_of(self, like: Traced, **options: Any) -> Traced:
        return self._full_like_of(like, 0.0, **options)

    _zero_of = _zeros_like_of

    def _ones_like_of(self, like: Traced, **options: Any) -> Traced:
        return self._full_like_of(like, 1.0, **options)

    def _copy_of(self, target: Traced, source: Traced) -> Traced:
        return self.traced(self._node(source), target.kind, is_array(target))

    def _detach_of(self, x: Traced) -> Traced:
        """Return `x`, unless it is a tensor from outside. The other methods use this as that check."""
        self._node(x)
        return x

    _data_of = _contiguous_of = _detach_of

    def _item_of(self, x: Traced) -> Traced:
        if is_array(self._detach_of(x)):
            raise TypeError
        self.has_read_values = True
        return self.traced(x.node, float)

    def _numel_of(self, x: Traced) -> Traced | int:
        return self.traced(self.size, float) if is_array(self._detach_of(x)) else 1

    def _shape_of(self, x: Traced) -> torch.Size:
        self.has_read_shape |= is_array(self._detach_of(x))
        return self._shape if is_array(x) else torch.Size()

    def _len_of(self, x: Traced) -> int:
        return self._shape_of(x)[0]

    def _size_of(self, x: Traced, dim: int | None = None) -> torch.Size | int:
        return self._shape_of(x) if dim is None else self._shape_of(x)[dim]

    def _dim_of(self, x: Traced) -> int:
        return len(self._shape_of(x))

    _ndim_of = _dim_of

    def _dtype_of(self, x: Traced) -> Any:
        return self._detach_of(x).kind

    def _device_of(self, x: Traced) -> torch.device:
        return self._device

    def _is_sparse_of(self, x: Traced) -> bool:
        """Answer no, since a rule always gets dense tensors of real numbers."""
        return False

    _is_complex_of = _is_sparse_of

    def _requires_grad_of(self, x: Traced) -> bool:
        if x is self.weight:
            raise Unfusable("asks for the attribute 'requires_grad'")
        return False


def is_array(x: Traced) -> bool:
    return x.is_broadcast or not x.node.is_scalar


def _is_reduced(x: Any) -> bool:
    """Tell whether `x` stands for values of rows, columns or matrices, and not of single elements."""
    return type(x) is Traced and x.dims is not None


def intercepts(value: Any) -> bool:
    """Tell whether `value` is a torch function that a `TorchFunctionMode` sees, and has no side effect."""
    return id(value) in _intercepted_functions()


@cache
def _intercepted_functions() -> dict[int, Any]:
    handled = (name[1:-3] for name in vars(Tracer) if name.endswith("_of"))
    names = {
        *torch_ops.ALIASES,
        *torch_ops.DIRECT,
        *torch_ops.SCALAR_ONLY,
        *torch_ops.composites(Graph()),
        *handled,
        *torch_ops.FACTORIES,
    }
    functions = [
        getattr(holder, name + end, None) for holder in (torch, Tensor) for name in names for end in ("", "_")
    ]
    functions += torch.linalg.norm, torch.linalg.vector_norm
    return {id(func): func for func in functions if callable(func) and not isinstance(func, type)}
