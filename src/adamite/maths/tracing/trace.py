"""Making a program from a rule: run it on stand-ins in a sandbox, cut up the graph, and check the result."""

import os
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from adamite import _torch
from adamite.maths import identity
from adamite.maths.formats.slots import GRAD, PARAM, STEP
from adamite.maths.identity import IdentityError
from adamite.maths.plain_call import GroupWriteError
from adamite.maths.tracing import check
from adamite.maths.tracing.captured import CapturedValues, is_number, item_readers, place_of
from adamite.maths.tracing.graph import Level, Node, Unfusable
from adamite.maths.tracing.groups import Group, TracedGroup
from adamite.maths.tracing.program import Layout, Program, common
from adamite.maths.tracing.sandbox import Sandbox
from adamite.maths.tracing.tracer import Traced, Tracer, is_array
from adamite.maths.traits import Traits


def trace(
    owner: Any,
    name: str,
    traits: Traits,
    layout: Layout,
    shape: Sequence[int],
    group: Group,
    *,
    may_guard: bool,
    varying: Collection[Hashable],
) -> tuple[Program, bool]:
    """The program of a class's rule, and whether it is only good for this shape.

    A mistake in the rule is an obstacle like any other. It is raised when the rule meets real tensors.

    Args:
        may_guard: If not, a condition on the group's numbers is treated like one on `step`.
        varying: The places outside the rule whose number is to be an input, because it has changed before.
    """
    tracer = Tracer(layout.dtype, layout.device, (*shape,))
    seen, counters = TracedGroup(group, tracer, may_guard), tuple(key for key, _ in layout.counters)
    inputs = {key: tracer.graph.input(key, Level.STEP) for key in counters}
    inputs |= {key: tracer.graph.input(key, Level.ELEMENT) for key in (PARAM, *layout.arrays, GRAD)}

    def as_input(read: partial[Any], value: Any) -> Any:
        if place_of(read) not in varying:
            return None
        if type(value) is tuple and value and all(map(is_number, value)):
            return (*map(seen.outside_number, item_readers(read, len(value))),)
        return seen.outside_number(read) if is_number(value) else None

    sandbox, outputs, obstacle, has_mistake = Sandbox(as_input), [], None, False
    try:
        if traits.kernel:
            raise Unfusable("has an update of its own")
        with torch.no_grad(), tracer:
            outputs = tracer.branches.merged(
                partial(_run, owner, traits, sandbox, tracer, layout, inputs, seen)
            )
    except IdentityError:
        raise
    except Exception as error:
        # Correct code can give these two as well, by meeting a stand-in or a proxy that it cannot use.
        is_of_tracing = isinstance(error, Unfusable | TypeError | AttributeError)
        has_mistake = isinstance(error, GroupWriteError) or not is_of_tracing
        obstacle = _described(error, has_mistake)
    if layout.others:
        obstacle = f"keeps {layout.others[0]!r}, which is neither like the parameter nor a single float"
        has_mistake = False

    reader, numbers = seen.finish()
    program = Program(name, reader, sandbox.captured, counters, sandbox.has_users_code)
    if not obstacle:
        program.has_branches, program.reads_values = tracer.branches.paths > 1, tracer.has_read_values
        given = [*numbers, *(inputs[key] for key in counters), tracer.size]
        program.make_formulas(
            given, {key: inputs[key] for key in (PARAM, *layout.arrays)}, inputs[GRAD], outputs
        )
        if program.is_users:
            reader.read(group)  # A setting that no step could take is no fault of the rule's.
            read_shape = (*shape,) if tracer.has_read_shape else None
            try:
                check.compare(program, owner.update_rule, layout, read_shape, group)
            except Exception as error:
                has_mistake = not isinstance(error, Unfusable)
                obstacle = _described(error, has_mistake)
    if obstacle:
        if program.is_users:
            identity.check_unfused(owner, "update_rule")
        # An unfused rule reads the outside for itself, and may change it on every call.
        program.captured = CapturedValues()
        program.captured.add(partial(getattr, owner, "update_rule"), owner.update_rule)
        program.obstacle, program.has_mistake = f"its rule {obstacle}", has_mistake
    return program, tracer.has_read_shape


def _run(
    owner: Any,
    traits: Traits,
    sandbox: Sandbox,
    tracer: Tracer,
    layout: Layout,
    inputs: dict[str, Node],
    group: TracedGroup,
) -> list[Node]:
    """Run one way through the rule, and give the outputs that `Program.make_formulas` takes."""
    g = tracer.graph
    step = g("add", inputs[STEP.key], 1.0)
    state: dict[str, Any] = {STEP.key: tracer.traced(step, torch.float64)}
    state |= {key: tracer.traced(inputs[key], dtype) for key, dtype in layout.counters[1:]}
    state |= {key: tracer.traced(inputs[key]) for key in layout.arrays}
    for key in layout.per_row:
        state[key].is_per_row = True
    keys, weight = [*state], tracer.traced(inputs[PARAM])
    sandbox.weight = tracer.weight = weight
    tracer.raises = g.constant(False)
    group.start_again()

    k = common(group, state[STEP.key], traits.may_flush(group) if traits.may_flush else 0.0)
    scale, *rest = [g.number(x.node if type(x) is Traced else float(x)) for x in k]
    scale = g("copy", scale)
    weight = sandbox.proxy(owner).update_rule(
        weight, tracer.traced(g("mul", scale, inputs[GRAD])), state, group
    )

    if state.keys() != set(keys) or getattr(state[STEP.key], "node", None) is not step:
        raise ValueError("it changes which entries the state has, or its step")
    new = {}
    for key, value in {PARAM: weight, **state}.items():
        if type(value) is not Traced and inputs[key].is_scalar and isinstance(value, float | int):
            value = tracer.traced(g.constant(value))
        if type(value) is not Traced or is_array(value) == inputs[key].is_scalar:
            raise ValueError(f"it gives {key!r} a value of another shape or kind")
        new[key] = g.spread(g.number(value.node), inputs[GRAD]) if is_array(value) else g.number(value.node)
    counters = [new[key] for key, _ in layout.counters[1:]]
    return [tracer.raises, scale, *rest, *counters, *(new[key] for key in (PARAM, *layout.arrays))]


def _described(error: Exception, is_mistake: bool) -> str:
    if isinstance(error, Unfusable):
        what = str(error)
    else:
        what = f"{'raises' if is_mistake else 'cannot be traced, because of'} {type(error).__name__}: {error}"
    place = _torch.innermost_user_line(error)
    return what if place is None else f"{what}, at {os.path.basename(place[0])}:{place[1]}"
