"""Integer arithmetic, addressing and control flow for the CPU loops, emitted as LLVM instructions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

INDEX, DOUBLE = ir.IntType(64), ir.DoubleType()


def _operator(instruction: str, *predicate: str) -> Callable[["Word", Any], "Word"]:
    return lambda x, y: Word(x.builder, getattr(x.builder, instruction)(*predicate, x.value, x.like(y).value))


class Word:
    """An int64, an address or a comparison's flag in the generated code. Its operators emit instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    equals = _operator("icmp_signed", "==")

    def like(self, x: "Word | int") -> "Word":
        """Return `x` as a Word of the same function as this one."""
        return x if isinstance(x, Word) else Word(self.builder, INDEX(x))

    def select(self, if_true: "Word | int", if_false: "Word | int") -> "Word":
        return Word(
            self.builder, self.builder.select(self.value, self.like(if_true).value, self.like(if_false).value)
        )

    def at_most(self, limit: "Word | int") -> "Word":
        return (self < limit).select(self, limit)

    def at_least(self, limit: "Word | int") -> "Word":
        return (self < limit).select(limit, self)

    def pointer(self, index: "Word | int", element: Any) -> Any:
        """Return an LLVM pointer into the array at this address, whose elements have the given LLVM type."""
        first = self.builder.inttoptr(self.value, element.as_pointer())
        return self.builder.gep(first, [self.like(index).value], source_etype=element)

    def __getitem__(self, index: "Word | int") -> "Word":
        """Load an element of the int64 array at this address."""
        return Word(self.builder, self.builder.load(self.pointer(index, INDEX), typ=INDEX))

    def load_double(self, index: "Word | int") -> Any:
        """Load an element of the float64 array at this address, as an LLVM value."""
        return self.builder.load(self.pointer(index, DOUBLE), typ=DOUBLE)

    def atomic_increment(self, index: "Word") -> "Word":
        """Add one to an element of the int64 array at this address, and return its old value."""
        return Word(
            self.builder, self.builder.atomic_rmw("add", self.pointer(index, INDEX), INDEX(1), "monotonic")
        )

    def if_true(self) -> AbstractContextManager[Any]:
        block: AbstractContextManager[Any] = self.builder.if_then(self.value)
        return block


class Variable:
    """A mutable variable in the generated code. It is a stack slot, which LLVM promotes to a register."""

    def __init__(self, builder: Any, initial: Any) -> None:
        self._builder, self._type = builder, initial.type
        with builder.goto_entry_block():
            self.pointer = builder.alloca(initial.type)
        self.set(initial)

    def set(self, value: Any) -> None:
        self._builder.store(value, self.pointer)

    def get(self) -> Any:
        return self._builder.load(self.pointer, typ=self._type)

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


def intrinsic(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Emit a call of an LLVM intrinsic, and declare it if this is its first use."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments
    )
