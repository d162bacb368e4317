"""`torch.compile(optimizer.step)`: the fused operator by default, and the traced rule on request."""

import math

import numpy as np
import pytest
import torch
from helpers import (
    ROWS,
    assert_agree,
    assert_same_bits,
    give_gradients,
    parameters,
    params_of,
    reference,
    row_gradient,
    train,
    train_rows,
)
from torch._dynamo.testing import CompileCounterWithBackend

import adamite
from adamite.compat import timm

SHAPES = [(5, 7), (33,)]
pytestmark = pytest.mark.filterwarnings("error:Dynamo")  # It has strayed into the eager step.
both_ways = pytest.mark.parametrize("arguments", [{}, {"foreach": True}], ids=["operator", "traced"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def train_compiled(optimizer, step, steps, first=0, scale=1.0):
    for number in range(first, first + steps):
        give_gradients(params_of(optimizer), number, scale)
        step()
    return optimizer


@pytest.mark.parametrize(
    ("kind", "first_group", "edit"),
    [
        (adamite.AdamW, {}, {"corrected_weight_decay": True}),
        (adamite.Muon, {"use_muon": False}, {"momentum": 0.7}),
        (timm.Nadam, {}, {"schedule_decay": 0.7}),
    ],
)
def test_a_key_that_the_step_turns_into_another_is_written_into_every_group(kind, first_group, edit):
    def run(wrap):
        first, second = parameters([(5, 7), (3, 2)])
        optimizer = kind([{"params": [first], **first_group}, {"params": [second]}], weight_decay=0.3)
        step = wrap(optimizer.step)
        for number in (0, 2):
            train_compiled(optimizer, step, 1, number)
            for group in optimizer.param_groups:
                group.update(edit, lr=0.1)
            train_compiled(optimizer, step, 1, number + 1)
        return optimizer

    compiled, eager = run(torch.compile(backend="eager")), run(lambda step: step)
    assert_same_bits(compiled, eager)
    for own, other in zip(compiled.param_groups, eager.param_groups):
        # Before torch 2.16, Dynamo leaves a group that it has edited capturable, in torch's optimizers too.
        ignored = dict.fromkeys(["params", "capturable"])
        assert own | ignored == other | ignored


@both_ways
def test_one_graph_that_alternates_with_eager_steps(algorithm, arguments):
    params, counter = parameters(SHAPES), CompileCounterWithBackend("inductor")
    theirs = train(reference(algorithm, params, lr=0.01, weight_decay=0.1), 9)
    ours = getattr(adamite, algorithm)(params, lr=0.01, weight_decay=0.1, **arguments)
    step = torch.compile(ours.step, fullgraph=True, backend=counter)
    for first in (0, 3, 6):
        train(train_compiled(ours, step, 2, first), 1, first + 2)
    assert_agree(ours, theirs)
    assert counter.frame_count == 1


@both_ways
@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize(("as_lr", "graphs"), [(float, 2), (torch.tensor, 1)])
@pytest.mark.parametrize("algorithm", ["AdamW", "NAdam"])
def test_a_scheduler_costs_at_most_one_more_graph(algorithm, arguments, as_lr, graphs):
    def run(optimizer, compile):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20, cycle_momentum=as_lr is float)
        step = compile(optimizer.step)
        for number in range(8):
            train_compiled(optimizer, step, 1, number)
            scheduler.step()
        return optimizer

    counter = CompileCounterWithBackend("aot_eager")
    ours = getattr(adamite, algorithm)(parameters(SHAPES), lr=as_lr(0.1), **arguments)
    run(ours, torch.compile(fullgraph=True, backend=counter))
    assert_agree(ours, run(reference(algorithm, parameters(SHAPES), lr=as_lr(0.1)), lambda step: step))
    assert counter.frame_count <= graphs


@both_ways
def test_clipping_skipping_and_master_weights(arguments):
    def build():
        params = [*parameters(SHAPES[:1], torch.bfloat16), *parameters(SHAPES)]
        groups = [{"params": params[:2], "amsgrad": True}, {"params": params[2:], "lr": 0.1}]
        return adamite.AdamW(groups, max_grad_norm=0.5, skip_nonfinite=True, master_weights=True, **arguments)

    ours, eager = build(), build()
    step = torch.compile(ours.step, fullgraph=True)
    for number, scale in enumerate([1.0, math.nan, 2.0]):
        train_compiled(ours, step, 1, number, scale), train(eager, 1, number, scale)
    torch.testing.assert_close(list(ours.master_parameters()), list(eager.master_parameters()))
    torch.testing.assert_close((ours.grad_norm, ours.skipped_steps), (eager.grad_norm, torch.tensor(1)))


def test_the_operator_gives_the_eager_bits_in_a_whole_training_step():
    def run(compile):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)
        optimizer = adamite.NAdam(model.parameters(), lr=0.1)

        @compile
        def train_step(x):
            model(x).square().sum().backward()
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            return model.weight.clone()

        assert all(train_step(torch.ones(2, 4)).equal(model.weight) for _ in range(4))
        return optimizer

    assert_same_bits(run(torch.compile(backend="aot_eager")), run(lambda function: function))


def test_a_compiled_step_notices_loads_edits_and_missing_gradients():
    params = parameters(SHAPES)
    ours, theirs = adamite.AdamW(params), reference("AdamW", params)
    steps = torch.compile(ours.step, fullgraph=True, backend="aot_eager"), theirs.step
    saved = train(reference("AdamW", params, lr=0.1), 4).state_dict()
    for optimizer, step in zip((ours, theirs), steps):
        train_compiled(optimizer, step, 2).load_state_dict(saved)
        train_compiled(optimizer, step, 2).param_groups[0]["maximize"] = True
        params_of(train_compiled(optimizer, step, 2))[0].grad = None
        step()
        train_compiled(optimizer, step, 1)
    assert_agree(ours, theirs)


@both_ways
def test_the_functional_kernels_compile(arguments):
    def call(function):
        param = parameters(SHAPES)[0].detach()
        lists = [param], [param * 2], [torch.ones_like(param)], [torch.ones_like(param)], [torch.tensor(6.0)]
        function(*lists, beta1=0.8, beta2=0.9, lr=0.1, weight_decay=0.1, eps=1e-8, **arguments)
        return lists

    compiled = torch.compile(adamite.functional.radam, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(call(compiled), call(adamite.functional.radam))


def test_step_in_backward_inside_a_compiled_training_step():
    def run(compile):
        params = parameters(SHAPES)
        optimizer = adamite.AdamW(params)
        adamite.step_in_backward(optimizer)

        @compile
        def train_step():
            sum(param.square().sum() for param in params).backward()
            optimizer.step()

        train_step(), train_step()
        return optimizer

    assert_agree(run(torch.compile(backend="aot_eager")), run(lambda function: function))


def test_a_sparse_step_runs_eagerly():
    (param,) = parameters([(ROWS, 3)])
    optimizer = adamite.Adam([param], sparse="lazy")
    param.grad = row_gradient(param, [0, 3, 7, 3, 0])
    torch.compile(optimizer.step, backend="aot_eager")()
    assert_same_bits(optimizer, train_rows(adamite.Adam(parameters([(ROWS, 3)]), sparse="lazy"), 1))


@pytest.mark.cuda
def test_compiled_and_eager_steps_alternate_on_cuda(algorithm):
    params = parameters(SHAPES, device="cuda")
    theirs, ours = train(reference(algorithm, params), 9), getattr(adamite, algorithm)(params)
    step = torch.compile(ours.step, fullgraph=True)
    for first in (0, 3, 6):
        train(train_compiled(ours, step, 2, first), 1, first + 2)
    assert_agree(ours, theirs)


def test_complex_parameters_compile(algorithm):
    params = parameters(SHAPES, torch.complex64)
    theirs, ours = train(reference(algorithm, params), 3), getattr(adamite, algorithm)(params)
    assert_agree(train_compiled(ours, torch.compile(ours.step, fullgraph=True), 3), theirs)


@pytest.mark.parametrize("written", [{"weight_decay": 0}, {"lr": np.float64(0.25)}], ids=["int", "numpy"])
def test_numbers_that_a_schedule_wrote_compile(written):
    ours, eager = adamite.AdamW(parameters(SHAPES)), adamite.AdamW(parameters(SHAPES))
    for optimizer in (ours, eager):
        optimizer.param_groups[0].update(written)
    step = torch.compile(ours.step, fullgraph=True, backend="aot_eager")
    assert_agree(train_compiled(ours, step, 3), train(eager, 3))


def widen(model):
    model.to(torch.float32)


def to_channels_last(model):
    model.to(memory_format=torch.channels_last)


def widen_and_come_back(model):
    model.to(torch.float32 if model[0].dtype == torch.float16 else torch.float16)


@both_ways
@pytest.mark.parametrize(
    ("dtype", "master", "edit"),
    [
        (torch.bfloat16, False, widen),
        (torch.bfloat16, True, widen),
        (torch.float16, False, widen_and_come_back),
        (torch.float32, False, to_channels_last),
    ],
)
def test_state_follows_a_change_of_dtype_or_layout(arguments, dtype, master, edit):
    """With Inductor, which would otherwise read the new memory in the old way."""

    def run(compile):
        model = torch.nn.ParameterList(parameters([(2, 3, 4, 5)], dtype))
        # With these settings no value comes near a tie, so both runs round to 16 bits alike.
        optimizer = adamite.Adam(model.parameters(), 0.1, (0.75, 0.875), master_weights=master, **arguments)
        step = compile(optimizer.step)
        for _ in range(3):
            optimizer.zero_grad()
            model[0].float().square().sum().backward()
            step(), edit(model)
        return optimizer

    assert_agree(run(torch.compile(fullgraph=True)), run(lambda step: step))


def test_a_traced_step_notices_a_gradient_with_other_strides():
    ours, eager = (adamite.AdamW(parameters(SHAPES[:1]), foreach=True) for _ in range(2))
    train_compiled(ours, step := torch.compile(ours.step, fullgraph=True), 1)
    (weight,) = params_of(ours)
    give_gradients([weight], 1)
    weight.grad = weight.grad.t().contiguous().t()
    step()
    assert_agree(ours, train(eager, 2))
