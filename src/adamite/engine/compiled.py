"""A step under `torch.compile`, where tensors have no addresses to check or to remember.

Where Adamite has a fused kernel, the graph calls the eager step as one operator. A compiler has nothing
to add to that kernel: its own loops take the tensors one by one, and work out each one's scalars
again. Elsewhere the compiler is given Adam's rule itself. A user's rule always goes through the operator,
since Dynamo may not be able to trace it.
"""

from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from adamite.engine import programs
from adamite.engine.safeguards import count_if_nonfinite
from adamite.kernels import unfused
from adamite.kernels.batch import Batch, Options, Safeguards, Verdict
from adamite.kernels.memory import PLAIN_TYPES
from adamite.maths.adam import MU_PRODUCT
from adamite.maths.coefficients import as_scalar, widest_float
from adamite.maths.formats.slots import STEP, unflatten
from adamite.maths.rule import Rule

OPERATOR = "adamite::step"
# These mark a setting that is a tensor in an outline, where no other value is of their type.
_A_FLOAT32, _A_FLOAT64 = b"float32", b"float64"

torch.library.define(
    OPERATOR,
    "(Tensor(a!)[] params, Tensor(b!)[] state, Tensor[] grads, Tensor numbers, int outline, "
    "float? max_grad_norm, bool skip_nonfinite, Tensor? grad_scale, Tensor? found_inf) -> Tensor",
    # The step keeps tables on the device between calls, which the compiler's own CUDA graphs do not allow.
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.register_fake(OPERATOR, lambda params, state, grads, numbers, *_: numbers.new_empty(()))


def with_tensor_numbers(batch: Batch) -> Batch:
    """Turn each group's numbers into tensors, so that a new value needs no new graph.

    They are multiplied by a tensor of 1, because most other conversions make Dynamo compile again for each
    value.
    """
    settings = {}
    for param, number in zip(batch.params, batch.groups):
        if number not in settings:
            one = torch.ones((), dtype=widest_float(param.device), device=param.device)
            settings[number] = {key: _as_tensors(one, key, x) for key, x in batch.settings[number].items()}
    options = {number: batch.options[number] for number in settings}
    return Batch(batch.params, batch.grads, batch.states, batch.positions, batch.groups, options, settings)


def _as_tensors(one: Tensor, name: str, value: Any) -> Any:
    if value is None or isinstance(value, (bool, str, Enum, torch.dtype)):  # Dynamo cannot trace a union.
        return value
    if isinstance(value, (tuple, list)) or (isinstance(value, Tensor) and value.numel() > 1):
        return tuple([_as_tensors(one, name, item) for item in value])
    number = as_scalar(name, value)
    return one * (number.reshape(()) if isinstance(number, Tensor) else number)


def can_be_one_operator(params: list[Tensor]) -> bool:
    # Inductor cannot hand complex tensors to an operator that writes them.
    return all([type(p) in PLAIN_TYPES and not p.is_complex() for p in params])  # noqa: C419


def is_one_operator(batch: Batch) -> bool:
    from adamite.engine import outlines  # Imported here because it imports Dynamo, which takes over a second.

    if len(batch.params) == 0 or not can_be_one_operator([*batch.params]):
        return False
    rules = [batch.options[number].rule for number in dict.fromkeys(batch.groups)]
    if not all([rule.traits.dynamo_can_trace for rule in rules]):  # noqa: C419
        return True
    options = tuple([_without_rule(batch.options[number]) for number in dict.fromkeys(batch.groups)])
    return bool(outlines.have_fused_kernels(tuple({p.device: None for p in batch.params}), options))


def _without_rule(options: Options) -> tuple[Any, ...]:
    """A rule is no constant to Dynamo."""
    return tuple([*options][1:])


def call_operator(batch: Batch, safeguards: Safeguards) -> Tensor | None:
    from adamite.engine import outlines

    written, batch = batch.settings, with_tensor_numbers(batch)
    numbers: list[Tensor] = []
    groups, device = [], batch.params[0].device
    for number in dict.fromkeys(batch.groups):
        options, group = batch.options[number], batch.settings[number]
        # Floats are quicker to read, but a user's rule may call a method of a setting that is a tensor.
        given = {} if options.rule.traits.dynamo_can_trace else written[number]
        entries = tuple([(key, _outlined(x, given.get(key), numbers)) for key, x in group.items()])
        groups.append((number, options.rule.token, _without_rule(options), entries))
    numbers = [x.to(device) for x in numbers] or [torch.zeros((), dtype=widest_float(device), device=device)]
    keys = tuple([tuple(state.keys()) for state in batch.states])
    norm: Tensor = torch.ops.adamite.step(
        list(batch.params),
        [tensor for state in batch.states for tensor in state.values()],
        list(batch.grads),
        torch.stack(numbers),
        outlines.file(tuple(batch.positions), tuple(batch.groups), keys, tuple(groups)),
        safeguards.max_grad_norm,
        safeguards.skip_nonfinite,
        safeguards.grad_scale,
        safeguards.found_inf if isinstance(safeguards.found_inf, Tensor) else None,
    )
    if safeguards.skip_nonfinite:
        count_if_nonfinite(norm, safeguards)
    return norm if safeguards.need_norm() else None


def _outlined(value: Any, given: Any, numbers: list[Tensor]) -> Any:
    """`given` is the value before its numbers became tensors, or None if they may all come back as floats."""
    if isinstance(value, Tensor):
        numbers.append(value)
        if not isinstance(given, Tensor):
            return ...
        return _A_FLOAT32 if given.dtype == torch.float32 else _A_FLOAT64
    if not isinstance(value, tuple):
        return value
    return tuple([_outlined(x, None if given is None else given[i], numbers) for i, x in enumerate(value)])


def _filled(outline: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(outline, tuple):
        return tuple([_filled(item, numbers) for item in outline])
    if outline is ...:
        return next(numbers)
    if type(outline) is not bytes:
        return outline
    number, dtype = next(numbers), torch.float32 if outline == _A_FLOAT32 else torch.float64
    return number.to(dtype) if isinstance(number, Tensor) else torch.tensor(number, dtype=dtype, device="cpu")


def unpack(
    params: list[Tensor], state: list[Tensor], grads: list[Tensor], numbers: Tensor, number: int, *rest: Any
) -> tuple[Batch, Safeguards]:
    """What `call_operator` was given, from the operator's arguments."""
    from adamite.engine import outlines

    outline, options, settings = outlines.FILED[number], {}, {}
    # Reading the settings from a GPU would make the host wait. The kernel reads them itself.
    values = iter(numbers.tolist() if numbers.is_cpu else numbers.unbind())
    for group, token, fields, entries in outline.settings:
        # Dynamo reports every group as capturable, which would only slow the counters down here.
        options[group] = Options(Rule.by_token[token], *fields)._replace(capturable=False)
        settings[group] = {key: _filled(value, values) for key, value in entries}
    batch = Batch(
        params, grads, unflatten(outline.keys, state), outline.positions, outline.groups, options, settings
    )
    return batch, Safeguards(*rest)


def trace_rule(batch: Batch, verdict: Verdict) -> None:
    """Call Adam's rule on every parameter, with nothing read back."""
    for index, state in enumerate(batch.states):
        extras = [key for key in state if key == MU_PRODUCT.key]
        entry = batch.entry(index, [key for key in state if key not in (STEP.key, MU_PRODUCT.key)])
        options = batch.settings_of(index).options
        formats = programs.formats_for(entry, options.rule.known.values(), options)
        unfused.update(batch, index, formats, extras, verdict)
