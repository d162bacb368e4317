"""The emitters of `spans`, and a few raw accesses, as functions that numba code can call.

A `variant` is a string that names `Formats` and `Terms`. numba passes it on as a compile-time constant.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from adamite.kernels.cpu import spans
from adamite.kernels.cpu.jobs import Terms
from adamite.kernels.cpu.lanes import INDEX
from adamite.maths.storage import Formats

IS_X86 = spans.TARGET.triple.startswith("x86_64")

_FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO = 0x8040


_variants: dict[str, tuple[Formats, Terms | None]] = {}


def variant_of(formats: Formats, terms: Terms | None) -> str:
    name = repr((formats, terms))
    _variants[name] = formats, terms
    return name


def _emitter(result: Any, emit: Callable[..., Any]) -> Any:
    """`emit(builder, formats, terms, *words)` as a numba function of a variant and a tuple of int64."""

    def typed(typing_context: Any, variant: Any, words: Any) -> Any:
        if not isinstance(variant, types.StringLiteral):
            return None

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(
                builder, *_variants[variant.literal_value], *cgutils.unpack_tuple(builder, arguments[1])
            )
            return context.get_dummy_value() if value is None else value

        return result(variant, types.UniTuple(types.int64, len(words))), generate

    return intrinsic(prefer_literal=True)(typed)


def _update_elements(builder: Any, formats: Formats, terms: Terms | None, *words: Any) -> None:
    addresses, coefficients, grad, start, stop = words
    spans.Update(builder, formats, terms, addresses, coefficients, grad).elements(start, stop)


def _update_row(builder: Any, formats: Formats, terms: Terms | None, *words: Any) -> None:
    addresses, coefficients, sums, number, width = words
    # Shifted so that an element has the same index in the sums as in the table.
    offset = builder.mul(builder.mul(number, width), width.type(formats.compute.itemsize))
    summed = formats._replace(grad=formats.compute)
    spans.Update(builder, summed, terms, addresses, coefficients, builder.sub(sums, offset)).one_row(
        number, width
    )


def _prefetch_row(builder: Any, formats: Formats, terms: Terms | None, *words: Any) -> None:
    addresses, coefficients, number, width = words
    spans.Update(builder, formats, terms, addresses, coefficients, None).prefetch_row(number, width)


def _without_terms(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda builder, formats, terms, *words: emit(builder, formats, *words)


update_elements = _emitter(types.void, _update_elements)
update_row = _emitter(types.void, _update_row)
prefetch_row = _emitter(types.void, _prefetch_row)
prefetch_span = _emitter(types.void, lambda builder, _, __, *words: spans.prefetch_span(builder, *words))
sum_of_squares = _emitter(types.float64, _without_terms(spans.sum_of_squares))
accumulate = _emitter(types.void, _without_terms(spans.accumulate))
average = _emitter(types.void, _without_terms(spans.average))


def _pointer_to(element: Any) -> Any:
    def typed(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return intrinsic(typed)


words_at = _pointer_to(types.int64)
doubles_at = _pointer_to(types.float64)


def _take_ticket(typing_context: Any, address: Any) -> Any:
    """Add one to the int64 at `address`, and return what it was. No two threads get the same number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw(
            "add", builder.inttoptr(arguments[0], INDEX.as_pointer()), INDEX(1), "monotonic"
        )

    return types.int64(types.int64), generate


take_ticket = intrinsic(_take_ticket)


def _access_mxcsr(builder: Any, instruction: str, slot: Any) -> None:
    byte = ir.IntType(8).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [byte])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.sse.{instruction}")
    builder.call(function, [builder.bitcast(slot, byte)])


def _flush_denormals(typing_context: Any, wanted: Any) -> Any:
    """Set this thread's mode if `wanted`, and return the old one. Only x86 is slowed by denormals."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        if not IS_X86:
            return word(0)
        slot = cgutils.alloca_once(builder, word)
        _access_mxcsr(builder, "stmxcsr", slot)
        mode = builder.load(slot)
        flushing = builder.or_(mode, word(_FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO))
        builder.store(builder.select(arguments[0], flushing, mode), slot)
        _access_mxcsr(builder, "ldmxcsr", slot)
        return mode

    return types.int32(types.boolean), generate


def _restore_mode(typing_context: Any, mode: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if IS_X86:
            _access_mxcsr(builder, "ldmxcsr", cgutils.alloca_once_value(builder, arguments[0]))
        return context.get_dummy_value()

    return types.void(types.int32), generate


flush_denormals = intrinsic(_flush_denormals)
restore_mode = intrinsic(_restore_mode)
