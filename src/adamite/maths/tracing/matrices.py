"""The shapes of a rule's values for rows and columns, such as the factored second moment of Adafactor.

A parameter is taken for a stack of matrices. Every array in a trace has the stack's own dimensions, followed
by at most two more. Its `Dims` say which axis of the matrices each of those runs along.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import zip_longest
from operator import or_
from typing import TypeAlias

from adamite.maths.tracing.graph import Axes, Unfusable

# `Axes.NONE` stands for a dimension of size 1.
Dims: TypeAlias = tuple[Axes, ...]


class Matrices:
    """The shape of a parameter that has two or more dimensions.

    Attributes:
        dims: The last two dimensions of the parameter itself.
        short_axes: The axes of length 1. Every array is said to have them, so a mean over one is no work.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        *self.stack_shape, rows, columns = shape
        self._sizes = {Axes.NONE: 1, Axes.ROWS: rows, Axes.COLUMNS: columns}
        self.dims = tuple(Axes.NONE if self._sizes[x] == 1 else x for x in (Axes.ROWS, Axes.COLUMNS))
        # On Python 3.10, `~` alone also sets every bit that is not an axis.
        self.short_axes = Axes.BOTH & ~reduce(or_, self.dims)

    def axes_of(self, dims: Dims) -> Axes:
        return reduce(or_, dims, self.short_axes)

    def shape_of(self, dims: Dims) -> tuple[int, ...]:
        return (*self.stack_shape, *map(self._sizes.__getitem__, dims))

    def readings_of(self, shape: Sequence[int]) -> list[Dims]:
        """List the dims that have this shape. For a square matrix, a vector may be of rows or of columns."""
        (rows, columns), none = self.dims, Axes.NONE
        possible = (
            (rows, columns),
            (rows, none),
            (none, columns),
            (none, none),
            (rows,),
            (columns,),
            (none,),
            (),
        )
        return [dims for dims in dict.fromkeys(possible) if self.shape_of(dims) == (*shape,)]

    def broadcast(self, operands: Iterable[Dims]) -> Dims:
        """Return the dims of an elementwise result, or raise if it would pair one axis with another."""
        distinct = set(operands)
        if self.stack_shape and len({*map(len, distinct)}) > 1:
            raise Unfusable("broadcasts a stack of matrices against its own rows or columns")
        from_the_end = zip_longest(*map(reversed, distinct), fillvalue=Axes.NONE)
        return self.checked(tuple(reduce(or_, axes) for axes in from_the_end)[::-1])

    def checked(self, dims: Dims) -> Dims:
        """Refuse dims that are not those of the parameter, or of some of its axes in their order."""
        if (
            Axes.BOTH in dims
            or len(dims) > 2
            or (len(dims) == 2 and any(x & ~y for x, y in zip(dims, self.dims)))
        ):
            raise Unfusable("puts the values of rows in the place of columns, or the other way round")
        return dims

    def place_of(self, dim: int, count: int) -> int:
        """Turn torch's `dim` into an index among an array's last `count` dimensions."""
        if type(dim) is not int:
            raise TypeError
        if not 0 <= (place := dim + count if dim < 0 else dim - len(self.stack_shape)) < count:
            raise Unfusable("works along a dimension that is not one of the last two")
        return place
