"""A step under `torch.compile`, where tensors have no addresses to check or to remember.

Where Adamite has a fused kernel, the graph calls the eager step as one operator. Inductor has nothing to add
to that kernel: its own loops take the tensors one by one, and work out each one's scalars again. Elsewhere
Dynamo is given the rule itself, if the rule's traits allow that. Any other rule goes through the operator.

Dynamo traces the functions in this module, which is why they prefer lists to generators.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from adamite.engine import norms, shards
from adamite.kernels import unfused
from adamite.kernels.batch import Batch, Options, State
from adamite.kernels.memory import PLAIN_TYPES
from adamite.kernels.param import formats_for
from adamite.kernels.safeguards import Safeguards
from adamite.maths.adam import MU_PRODUCT
from adamite.maths.coefficients import as_scalar, widest_float
from adamite.maths.formats.slots import STEP
from adamite.maths.rule import Rule

OPERATOR = "adamite::step"
# In the operator's static arguments, these stand for a setting that is a float or a tensor. No setting can
# be of their types.
_A_FLOAT, _A_FLOAT32_TENSOR, _A_FLOAT64_TENSOR = ..., b"float32", b"float64"

torch.library.define(
    OPERATOR,
    "(Tensor(a!)[] params, Tensor(b!)[] state, Tensor[] grads, Tensor numbers, int static_args, "
    "float? max_grad_norm, bool skip_nonfinite, Tensor? grad_scale, Tensor? found_inf) -> Tensor",
    # The step keeps tables on the device between calls, which the compiler's own CUDA graphs do not allow.
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.register_fake(OPERATOR, lambda params, state, grads, numbers, *_: numbers.new_empty(()))


def update_in_graph(batch: Batch, safeguards: Safeguards) -> Tensor | None:
    """Put a step into the graph that Dynamo is tracing, and return the gradient norm if it is needed."""
    if _is_one_operator(batch):
        return _call_operator(batch, safeguards)
    batch = shards.localize(_with_tensor_numbers(batch))
    scale_and_skip = norms.apply_safeguards(batch, [(None, batch)], safeguards)
    for index, state in enumerate(batch.states):
        options = batch.options_of(index)
        counter_keys = [key for key in state if key == MU_PRODUCT.key]
        tensors = batch.tensors_of(index, [key for key in state if key not in (STEP.key, MU_PRODUCT.key)])
        formats = formats_for(tensors, options.rule.known_slots.values(), options)
        unfused.update(batch, index, formats, counter_keys, scale_and_skip)
    return scale_and_skip.norm


def can_be_in_graph(batch: Batch) -> bool:
    """Tell whether each rule can either be traced by Dynamo, or be called through the operator."""
    all_options = [batch.options[group_id] for group_id in dict.fromkeys(batch.group_ids)]
    if all([options.rule.traits.dynamo_can_trace for options in all_options]):  # noqa: C419
        return True
    # The operator has no derivative.
    return _can_be_one_operator(batch) and not any([options.differentiable for options in all_options])  # noqa: C419


def _can_be_one_operator(batch: Batch) -> bool:
    # Inductor cannot hand complex tensors to an operator that writes them, and Dynamo takes no sparse ones.
    pairs = zip(batch.params, batch.grads)
    return all([type(p) in PLAIN_TYPES and not (p.is_complex() or g.is_sparse) for p, g in pairs])  # noqa: C419


def from_operator_arguments(
    params: list[Tensor],
    state: list[Tensor],
    grads: list[Tensor],
    numbers: Tensor,
    index: int,
    *safeguards: Any,
) -> tuple[Batch, Safeguards]:
    """Rebuild what `update_in_graph` was given, when the compiled graph calls the operator."""
    from adamite.engine import compiled_constants

    args, options, groups = compiled_constants.STATIC_ARGS[index], {}, {}
    # Reading the settings from a GPU would make the host wait. The kernel reads them itself.
    values = iter(numbers.tolist() if numbers.is_cpu else numbers.unbind())
    for group_id, token, fields, entries in args.groups:
        # Dynamo reports every group as capturable, which would only slow the counters down here.
        options[group_id] = Options(Rule.by_token[token], *fields)._replace(capturable=False)
        groups[group_id] = {key: _fill_placeholders(value, values) for key, value in entries}
    states = unflatten(args.state_keys, state)
    return Batch(params, grads, states, args.positions, args.group_ids, options, groups), Safeguards(
        *safeguards
    )


def unflatten(keys: Sequence[Sequence[str]], tensors: Sequence[Tensor]) -> list[State]:
    """Rebuild states from the keys of each and the tensors of all, which is how they enter a graph."""
    states, start = [], 0
    for state_keys in keys:
        states.append(dict(zip(state_keys, tensors[start : start + len(state_keys)])))
        start += len(state_keys)
    return states


def _is_one_operator(batch: Batch) -> bool:
    from adamite.engine import compiled_constants

    if len(batch.params) == 0 or not _can_be_one_operator(batch):
        return False
    all_options = [batch.options[group_id] for group_id in dict.fromkeys(batch.group_ids)]
    if not all([options.rule.traits.dynamo_can_trace for options in all_options]):  # noqa: C419
        return True
    devices = tuple({param.device: None for param in batch.params})
    return bool(
        compiled_constants.have_fused_kernels(devices, tuple([_without_rule(x) for x in all_options]))
    )


def _call_operator(batch: Batch, safeguards: Safeguards) -> Tensor | None:
    from adamite.engine import compiled_constants

    live_groups, batch = batch.groups, _with_tensor_numbers(batch)
    numbers: list[Tensor] = []
    groups, device = [], batch.params[0].device
    for group_id in dict.fromkeys(batch.group_ids):
        options, group = batch.options[group_id], batch.groups[group_id]
        # Floats are quicker to read, but a user's rule may call a method of a setting that is a tensor.
        live = {} if options.rule.traits.dynamo_can_trace else live_groups[group_id]
        entries = tuple([(key, _take_numbers(x, live.get(key), numbers)) for key, x in group.items()])
        groups.append((group_id, options.rule.token, _without_rule(options), entries))
    numbers = [x.to(device) for x in numbers] or [torch.zeros((), dtype=widest_float(device), device=device)]
    state_keys = tuple([tuple(state.keys()) for state in batch.states])
    norm: Tensor = torch.ops.adamite.step(
        list(batch.params),
        [tensor for state in batch.states for tensor in state.values()],
        list(batch.grads),
        torch.stack(numbers),
        compiled_constants.register(
            tuple(batch.positions), tuple(batch.group_ids), state_keys, tuple(groups)
        ),
        safeguards.max_grad_norm,
        safeguards.skip_nonfinite,
        safeguards.grad_scale,
        safeguards.found_inf if isinstance(safeguards.found_inf, Tensor) else None,
    )
    safeguards.count_if_skipped(norm)
    return norm if safeguards.need_norm() else None


def _without_rule(options: Options) -> tuple[Any, ...]:
    """Return the other fields of the options, since Dynamo cannot take a rule for a constant."""
    return tuple([*options][1:])


def _with_tensor_numbers(batch: Batch) -> Batch:
    """Turn each group's numbers into tensors, so that a new value needs no new graph.

    They are multiplied by a tensor of 1, because most other conversions make Dynamo compile again for each
    value.
    """
    groups = {}
    for param, group_id in zip(batch.params, batch.group_ids):
        if group_id not in groups:
            one = torch.ones((), dtype=widest_float(param.device), device=param.device)
            groups[group_id] = {key: _as_tensors(one, key, x) for key, x in batch.groups[group_id].items()}
    options = {group_id: batch.options[group_id] for group_id in groups}
    return Batch(batch.params, batch.grads, batch.states, batch.positions, batch.group_ids, options, groups)


def _as_tensors(one: Tensor, name: str, value: Any) -> Any:
    if value is None or isinstance(value, (bool, str, Enum, torch.dtype)):  # Dynamo cannot trace a union.
        return value
    if isinstance(value, (tuple, list)) or (isinstance(value, Tensor) and value.numel() > 1):
        return tuple([_as_tensors(one, name, item) for item in value])
    number = as_scalar(name, value)
    return one * (number.reshape(()) if isinstance(number, Tensor) else number)


def _take_numbers(value: Any, live: Any, numbers: list[Tensor]) -> Any:
    """Move a setting's numbers to `numbers`, and return it with placeholders in their places.

    `live` is the setting as the user's group has it, or None if its numbers may all come back as floats.
    """
    if isinstance(value, Tensor):
        numbers.append(value)
        if not isinstance(live, Tensor):
            return _A_FLOAT
        return _A_FLOAT32_TENSOR if live.dtype == torch.float32 else _A_FLOAT64_TENSOR
    if not isinstance(value, tuple):
        return value
    return tuple([_take_numbers(x, None if live is None else live[i], numbers) for i, x in enumerate(value)])


def _fill_placeholders(value: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(value, tuple):
        return tuple([_fill_placeholders(item, numbers) for item in value])
    if value is _A_FLOAT:
        return next(numbers)
    if type(value) is not bytes:
        return value
    number, dtype = next(numbers), torch.float32 if value == _A_FLOAT32_TENSOR else torch.float64
    return number.to(dtype) if isinstance(number, Tensor) else torch.tensor(number, dtype=dtype, device="cpu")
