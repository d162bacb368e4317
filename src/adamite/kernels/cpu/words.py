"""The int64 arithmetic and the control flow of the outer loops, as LLVM instructions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

INDEX, DOUBLE = ir.IntType(64), ir.DoubleType()


def _operator(instruction: str, *first: str) -> Callable[["Word", Any], "Word"]:
    return lambda x, y: Word(x.builder, getattr(x.builder, instruction)(*first, x.value, x.like(y).value))


class Word:
    """A number, an address, or the flag that a comparison gives."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    equals = _operator("icmp_signed", "==")

    def like(self, x: "Word | int") -> "Word":
        return x if isinstance(x, Word) else Word(self.builder, INDEX(x))

    def choose(self, if_true: "Word | int", if_false: "Word | int") -> "Word":
        return Word(
            self.builder, self.builder.select(self.value, self.like(if_true).value, self.like(if_false).value)
        )

    def at_most(self, limit: "Word | int") -> "Word":
        return (self < limit).choose(self, limit)

    def at_least(self, limit: "Word | int") -> "Word":
        return (self < limit).choose(limit, self)

    def pointer(self, index: "Word | int", element: Any) -> Any:
        first = self.builder.inttoptr(self.value, element.as_pointer())
        return self.builder.gep(first, [self.like(index).value], source_etype=element)

    def __getitem__(self, index: "Word | int") -> "Word":
        """Of the int64 array at this address."""
        return Word(self.builder, self.builder.load(self.pointer(index, INDEX), typ=INDEX))

    def double(self, index: "Word | int") -> Any:
        """Of the float64 array at this address, as an LLVM value."""
        return self.builder.load(self.pointer(index, DOUBLE), typ=DOUBLE)

    def take_ticket(self, index: "Word") -> "Word":
        """Add one to an int64 of this array, and give what it was. No two threads get the same number."""
        return Word(
            self.builder, self.builder.atomic_rmw("add", self.pointer(index, INDEX), INDEX(1), "monotonic")
        )

    def if_true(self) -> AbstractContextManager[Any]:
        block: AbstractContextManager[Any] = self.builder.if_then(self.value)
        return block


class Variable:
    """An LLVM value that a loop can change."""

    def __init__(self, builder: Any, first: Any) -> None:
        self._builder, self._type = builder, first.type
        with builder.goto_entry_block():
            self.place = builder.alloca(first.type)
        self.set(first)

    def set(self, value: Any) -> None:
        self._builder.store(value, self.place)

    def get(self) -> Any:
        return self._builder.load(self.place, typ=self._type)

    def word(self) -> Word:
        return Word(self._builder, self.get())


@contextmanager
def while_(builder: Any, condition: Callable[[], Word]) -> Iterator[None]:
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().value, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(end)


@contextmanager
def for_(start: Word, stop: Word | int, step: int = 1) -> Iterator[Word]:
    index = Variable(start.builder, start.value)
    with while_(start.builder, lambda: index.word() < stop):
        yield (current := index.word())
        index.set((current + step).value)


def intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments
    )
