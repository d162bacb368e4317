"""Makes a `Program` from a rule: runs it on stand-ins in a sandbox, partitions the graph, and checks it."""

import os
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, product
from typing import Any

import torch

from adamite import _torch
from adamite.maths import bytecode
from adamite.maths.formats.slots import GRAD, PARAM, STEP
from adamite.maths.plain_call import GroupWriteError, IdentityError
from adamite.maths.tracing.captured import CapturedValues, Source, is_number, item_sources, source_key
from adamite.maths.tracing.check import compare_with_unfused
from adamite.maths.tracing.graph import Level, Node, Unfusable
from adamite.maths.tracing.groups import Group, TracedGroup
from adamite.maths.tracing.matrices import Dims, Matrices
from adamite.maths.tracing.program import InputSpec, Program, common_scalars
from adamite.maths.tracing.sandbox import Sandbox
from adamite.maths.tracing.tracer import Traced, Tracer, is_array
from adamite.maths.traits import Traits

# This many are enough for four entries of a square matrix.
_MAX_READINGS = 16


def trace(
    owner: Any,
    name: str,
    traits: Traits,
    spec: InputSpec,
    shape: Sequence[int],
    group: Group,
    *,
    may_guard: bool,
    varying_sources: Collection[Hashable],
) -> tuple[Program, bool]:
    """Trace `owner.update_rule`. Return its program, and whether that holds only for this shape.

    A mistake in the rule is an obstacle like any other. It is raised when the rule meets real tensors.

    Args:
        may_guard: If false, both branches of a condition on the group's numbers are traced, as for `step`.
        varying_sources: The captured numbers that are to be inputs, because they have changed before.
    """
    attempt = partial(_trace_as, owner, name, traits, spec, shape, group, may_guard, varying_sources)
    failures = []
    for reading in _readings(spec, shape):
        if not (result := attempt(reading))[0].obstacle:
            return result
        failures.append(result)
    return failures[0] if failures else attempt({})


def _readings(spec: InputSpec, shape: Sequence[int]) -> Iterator[dict[str, Dims]]:
    """Yield the ways to take the state's other entries for values of rows or columns.

    For a square matrix the shapes leave that open. Any reading under which the rule can be traced is right.
    """
    if spec.others and len(shape) >= 2 and all(dtype == spec.dtype for *_, dtype in spec.others):
        choices = {key: Matrices(shape).readings_of(own_shape) for key, own_shape, _ in spec.others}
        for choice in islice(product(*choices.values()), _MAX_READINGS):
            yield dict(zip(choices, choice))


def _trace_as(
    owner: Any,
    name: str,
    traits: Traits,
    spec: InputSpec,
    shape: Sequence[int],
    group: Group,
    may_guard: bool,
    varying_sources: Collection[Hashable],
    reading: Mapping[str, Dims],
) -> tuple[Program, bool]:
    tracer = Tracer(spec.dtype, spec.device, (*shape,))
    traced_group = TracedGroup(group, tracer, may_guard)
    sandbox = Sandbox(partial(_input_if_varying, traced_group, varying_sources))
    counters = {key: tracer.graph.input(key, Level.STEP) for key, _ in spec.counters}
    arrays = {key: tracer.graph.input(key, Level.ELEMENT) for key in (PARAM, *spec.arrays)}
    for key, dims in reading.items():
        arrays[key] = tracer.graph.input(key, Level.ELEMENT, axes=tracer.matrices.axes_of(dims))
    grad = tracer.graph.input(GRAD, Level.ELEMENT)
    inputs = counters | arrays | {GRAD: grad}

    outputs, obstacle, has_mistake = [], None, False
    try:
        if traits.kernel:
            raise Unfusable(traits.kernel.why_unfused)
        with torch.no_grad(), tracer:
            run = partial(_run_once, owner, traits, sandbox, tracer, spec, reading, inputs, traced_group)
            outputs = tracer.branches.run_and_merge(run)
    except IdentityError:
        raise
    except Exception as error:
        # Correct code can raise these too, when it meets a stand-in or a proxy that it cannot use.
        may_be_from_tracing = isinstance(error, Unfusable | TypeError | AttributeError)
        has_mistake = isinstance(error, GroupWriteError) or not may_be_from_tracing
        obstacle = _describe_obstacle(error, has_mistake)
    if spec.others and not reading:
        obstacle = (
            f"keeps {spec.others[0][0]!r}, which is not a float for the tensor, an element, a row or a column"
        )
        has_mistake = False

    program = Program(name, tuple(counters), traced_group, sandbox.captured, sandbox.has_user_code)
    if not obstacle:
        scalar_inputs = [*traced_group.input_nodes(), *counters.values(), tracer.size]
        program.set_formulas(scalar_inputs, arrays, grad, outputs, tracer.has_matrices)
        program.has_branches, program.reads_values = tracer.branches.run_count > 1, tracer.has_read_values
    program.refuses_division_by_zero = traits.refuses_division_by_zero and not program.has_branches

    if program.has_user_code and not obstacle:
        program.read_numbers(group)  # A bad setting is raised here, since it is no fault of the rule's.
        try:
            read_shape = (*shape,) if tracer.has_read_shape else None
            matrices = tracer.matrices if tracer.has_matrices else None
            compare_with_unfused(program, owner.update_rule, spec, read_shape, group, matrices, reading)
        except Exception as error:
            has_mistake = not isinstance(error, Unfusable)
            obstacle = _describe_obstacle(error, has_mistake)

    if obstacle:
        if program.has_user_code:
            bytecode.refuse_identity_tests_in_module(owner, "update_rule")
        # An unfused rule reads outside values for itself, and may change them on every call. So only a
        # replacement of the function itself calls for a new trace.
        captured = CapturedValues()
        captured.add(partial(getattr, owner, "update_rule"), owner.update_rule)
        program.set_obstacle(f"its rule {obstacle}", has_mistake, captured)
    return program, tracer.has_read_shape or tracer.has_matrices


def _input_if_varying(
    group: TracedGroup, varying_sources: Collection[Hashable], source: Source, value: Any
) -> Any:
    """Return a stand-in for a captured number or tuple of numbers that varies, and None for a constant."""
    if source_key(source) not in varying_sources:
        return None
    if type(value) is tuple and value and all(map(is_number, value)):
        return (*map(group.captured_input, item_sources(source, len(value))),)
    return group.captured_input(source) if is_number(value) else None


def _run_once(
    owner: Any,
    traits: Traits,
    sandbox: Sandbox,
    tracer: Tracer,
    spec: InputSpec,
    reading: Mapping[str, Dims],
    inputs: dict[str, Node],
    group: TracedGroup,
) -> list[Node]:
    """Call the rule on fresh stand-ins, and return the outputs that `Program.set_formulas` takes."""
    graph = tracer.graph
    step = graph("add", inputs.get(STEP.key, 0.0), float(traits.counts_steps))
    count = tracer.traced(step, torch.float64)
    state: dict[str, Any] = {STEP.key: count} if spec.counters else {}
    state |= {key: tracer.traced(inputs[key], dtype) for key, dtype in spec.counters[1:]}
    state |= {key: tracer.traced(inputs[key]) for key in spec.arrays}
    state |= {key: tracer.traced(inputs[key], dims=dims) for key, dims in reading.items()}
    dims_by_key = {key: x.dims for key, x in state.items()}
    for key in spec.rowwise:
        state[key].is_rowwise = True
    keys, weight = set(state), tracer.traced(inputs[PARAM])
    sandbox.weight = tracer.weight = weight
    tracer.raises = graph.constant(False)
    group.start_run()

    common = common_scalars(group, count, traits.may_flush(group) if traits.may_flush else 0.0)
    scale, *other_common = [graph.number(x.node if type(x) is Traced else float(x)) for x in common]
    scale = graph("copy", scale)  # Clipping changes this column, so no equal constant may share it.
    grad = tracer.traced(graph("mul", scale, inputs[GRAD]))
    weight = sandbox.proxy(owner).update_rule(weight, grad, state, group)

    if state.keys() != keys or getattr(state.get(STEP.key, count), "node", None) is not step:
        raise ValueError("it changes which entries the state has, or its step")
    results = {}
    for key, value in {PARAM: weight, **state}.items():
        if type(value) is not Traced and inputs[key].is_scalar and isinstance(value, float | int):
            value = tracer.traced(graph.constant(value))
        if type(value) is Traced and value.dims != dims_by_key.get(key):
            raise Unfusable(f"gives {key!r} the shape of other rows or columns")
        if type(value) is not Traced or is_array(value) == inputs[key].is_scalar:
            raise ValueError(f"it gives {key!r} a value of another shape or kind")
        node = graph.number(value.node)
        results[key] = (
            graph.broadcast(node, inputs[key if key in reading else GRAD]) if is_array(value) else node
        )
    counters = [results[key] for key, _ in spec.counters[1:]]
    return [
        tracer.raises,
        scale,
        *other_common,
        *counters,
        *(results[key] for key in (PARAM, *spec.arrays, *reading)),
    ]


def _describe_obstacle(error: Exception, is_mistake: bool) -> str:
    """Return a text that completes "the rule ...", with the line of the user's code if there is one."""
    if isinstance(error, Unfusable):
        text = str(error)
    else:
        text = f"{'raises' if is_mistake else 'cannot be traced, because of'} {type(error).__name__}: {error}"
    location = _torch.innermost_user_line(error)
    return text if location is None else f"{text}, at {os.path.basename(location[0])}:{location[1]}"
