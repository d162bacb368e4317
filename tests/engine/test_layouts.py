"""Views of every kind give the contiguous result, and nothing outside them is touched."""

import pytest
import torch
from helpers import (
    LIBRARIES,
    NEAREST,
    assert_agree,
    assert_identical,
    assert_unchanged,
    draw,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    snapshot,
    train,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import adamite

SHAPE = (2, 3, 4, 5)
SIZE = 120
GUARD = 77.0

# Each takes a buffer of 4·SIZE elements.
VIEWS = {
    "contiguous": lambda x: x[16 : 16 + SIZE].view(SHAPE),
    "misaligned": lambda x: x[1 : 1 + SIZE].view(SHAPE),
    "transposed": lambda x: x[16 : 16 + SIZE].view(SHAPE[::-1]).permute(3, 2, 1, 0),
    "channels_last": lambda x: x[16 : 16 + SIZE].view(2, 4, 5, 3).permute(0, 3, 1, 2),
    "every other": lambda x: x[16 : 16 + 2 * SIZE : 2].view(SHAPE),
    "sliced": lambda x: x[16 : 16 + 2 * SIZE].view(2, 3, 4, 10)[..., 2:7],
    "negated": lambda x: torch._neg_view(x[16 : 16 + SIZE].view(SHAPE)),
    "conjugated": lambda x: x[16 : 16 + SIZE].view(SHAPE).conj(),
}


class Guarded:
    """Values placed in a view of a larger buffer."""

    def __init__(self, layout, values):
        self.buffer = values.new_full((4 * SIZE,), GUARD)
        self.view = VIEWS[layout](self.buffer).copy_(values)
        self.outside = torch.ones(4 * SIZE, dtype=torch.bool)
        self.outside[VIEWS[layout](torch.arange(4 * SIZE)).abs()] = False

    def assert_intact(self):
        assert (self.buffer.cpu()[self.outside] == GUARD).all()


layouts = st.sampled_from(list(VIEWS))


@settings(max_examples=40)
@given(
    st.sampled_from(["Adam", "NAdam"]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.complex64]),
    st.one_of(st.tuples(*[layouts] * 4), layouts.map(lambda layout: (layout,) * 4)),
)
def test_any_mix_of_views_gives_the_contiguous_result(path, algorithm, dtype, mix):
    settings = {"lr": 0.1, "weight_decay": 0.1, **NEAREST}
    plain = train(path.optimizer(algorithm, path.params([SHAPE], dtype), **settings), 1)
    (model,) = params_of(plain)
    state = plain.state[model]
    give_gradients([model], 1)
    guarded = list(map(Guarded, mix, (model.detach(), model.grad, state["exp_avg"], state["exp_avg_sq"])))

    param = torch.nn.Parameter(guarded[0].view)
    param.grad = guarded[1].view
    viewed = path.optimizer(algorithm, [param], **settings)
    viewed.state[param] = {key: value.clone() for key, value in state.items()}
    viewed.state[param].update(exp_avg=guarded[2].view, exp_avg_sq=guarded[3].view)
    for _ in range(2):
        plain.step(), viewed.step()
    assert_agree(viewed, plain)
    for placed in guarded:
        placed.assert_intact()


@given(st.sampled_from([torch.bfloat16, torch.float16]), layouts, layouts)
def test_any_view_is_rounded_stochastically_to_a_neighbour(path, dtype, of_param, of_grad):
    """The random bits follow an element's place in memory, so another layout may pick the other neighbour."""
    exact = adamite.Adam([path.params([SHAPE], dtype)[0].detach().float()], lr=0.1)
    (wide,), grad = params_of(exact), path.params([SHAPE], dtype)[0].detach().flip(0)
    guarded = Guarded(of_param, wide.to(dtype)), Guarded(of_grad, grad)
    param = torch.nn.Parameter(guarded[0].view)
    param.grad, wide.grad = guarded[1].view, guarded[1].view.float()
    path.optimizer("Adam", [param], lr=0.1).step(), exact.step()
    torch.testing.assert_close(param.float(), wide, rtol=torch.finfo(dtype).eps, atol=1e-7)
    for placed in guarded:
        placed.assert_intact()


def test_dense_layouts_keep_the_fused_path():
    params = [
        torch.nn.Parameter(Guarded(name, torch.ones(SHAPE)).view)
        for name in ("transposed", "channels_last", "misaligned")
    ]
    optimizer = adamite.Adam(params)
    sum(param.square().sum() for param in params).backward()
    optimizer.step()
    assert paths_taken(optimizer) == {"fused"}


def test_an_address_that_is_not_a_multiple_of_the_element_size():
    param = torch.nn.Parameter(torch.frombuffer(bytearray(401), dtype=torch.float32, offset=1))
    theirs, ours = train(reference("Adam", [param]), 2), train(adamite.Adam([param]), 2)
    assert_agree(ours, theirs)
    assert paths_taken(ours) == {"fused"}


@pytest.mark.parametrize(
    "unusual",
    [
        lambda p: torch.full((), 0.5, device=p.device).expand(p.shape),
        lambda p: torch.arange(7.0, device=p.device).expand(p.shape),
        lambda p: torch.autograd.grad(p.sgn().sum(), p)[0],
        lambda p: p.detach(),
    ],
    ids=["expanded scalar", "expanded row", "zero tensor", "the parameter itself"],
)
def test_unusual_gradients(path, unusual):
    (param,) = path.params([(5, 7)])
    theirs = train(reference("NAdam", [param], weight_decay=0.1, decoupled_weight_decay=True), 1)
    ours = train(path.optimizer("NAdam", [param], weight_decay=0.1, decoupled_weight_decay=True), 1)
    for _ in range(2):
        param.grad = unusual(param)
        params_of(theirs)[0].grad = torch.zeros(5, 7) + param.grad.cpu()
        ours.step(), theirs.step()
    assert_agree(ours, theirs)


def test_torchs_fused_step_is_wrong_for_a_gradient_with_other_strides():
    def is_right(library):
        (param,) = parameters([(5, 7)])
        expected = train(reference("Adam", [param], lr=0.1), 1)
        param.grad = params_of(expected)[0].grad.t().contiguous().t()
        library.Adam([param], lr=0.1, fused=True).step()
        return torch.allclose(param, params_of(expected)[0])

    assert [is_right(library) for library in LIBRARIES] == [False, True]


@pytest.mark.parametrize("shapes", [[(0,)], [()], [(3, 0), (), (2,), (0,)]])
def test_empty_and_scalar_parameters(path, algorithm, shapes):
    params = path.params(shapes)
    theirs = reference(algorithm, params)
    assert_agree(train(path.optimizer(algorithm, params), 3), train(theirs, 3))


def test_a_float32_gradient_on_a_bfloat16_parameter(path):
    (param,) = path.params([(50,)], torch.bfloat16)
    theirs = reference("Adam", [param.float()], lr=0.1)
    ours = path.optimizer("Adam", [param], lr=0.1, state_dtype=torch.float32)
    param.grad_dtype = torch.float32
    param.grad = draw((50,), torch.float32, 1000).to(path.device)
    ours.step()
    (wide,) = params_of(train(theirs, 1))
    torch.testing.assert_close(param.cpu(), wide.bfloat16())
    torch.testing.assert_close(ours.state[param]["exp_avg"].cpu(), theirs.state[wide]["exp_avg"])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_updated_twice(path, algorithm):
    def listed(params):
        return [params[0], params[1], params[0]]

    ours = path.optimizer(algorithm, listed(path.params([(5000,), (3,)])), lr=0.1)
    theirs = getattr(torch.optim, algorithm)(listed(parameters([(5000,), (3,)])), lr=0.1, foreach=False)
    assert_agree(train(ours, 4), train(theirs, 4))


def test_a_parameter_appended_to_a_second_group_in_mid_run_is_updated_twice(path):
    ours = path.optimizer("NAdam", [{"params": [param]} for param in path.params([(9,), (3,)])])
    theirs = torch.optim.NAdam([{"params": [param]} for param in parameters([(9,), (3,)])], foreach=False)
    for optimizer in (ours, theirs):
        first, second = train(optimizer, 1).param_groups
        second["params"].append(first["params"][0])
        assert train(optimizer, 3, 1).state[first["params"][0]]["step"] == 7
    assert_agree(ours, theirs)


def switched_to_channels_last(optimizer, prepare=lambda state: None):
    model = torch.nn.ParameterList(params_of(optimizer))
    for step in range(3):
        optimizer.zero_grad()
        model[0].float().square().sum().backward()
        optimizer.step()
        if step == 0:
            prepare(optimizer.state[model[0]])
            model.to(memory_format=torch.channels_last)
    return optimizer


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"amsgrad": True}), (torch.bfloat16, {"master_weights": True, "ema_decay": 0.5})],
    ids=str,
)
def test_state_is_laid_out_again_when_channels_last_is_switched_on(path, dtype, options):
    ours, plain = (path.optimizer("Adam", path.params([SHAPE], dtype), **options) for _ in range(2))
    (weight,), (twin,) = params_of(switched_to_channels_last(ours)), params_of(plain)
    for _ in range(3):
        twin.grad = 2 * twin.detach()
        plain.step()
    assert {x.stride() for x in ours.state[weight].values() if x.dim()} == {weight.stride()}
    assert paths_taken(ours) == paths_taken(plain)
    torch.testing.assert_close(list(ours.master_parameters()), list(plain.master_parameters()))


def test_state_that_others_can_see_is_not_moved_for_that():
    buffer, held = torch.zeros(2, *SHAPE), {}

    def prepare(state):
        state["exp_avg"] = buffer[1].copy_(state["exp_avg"])
        state["exp_avg_sq"].share_memory_()
        held.update(state)

    ours = switched_to_channels_last(adamite.Adam(parameters([SHAPE])), prepare)
    assert all(ours.state[params_of(ours)[0]][key] is tensor for key, tensor in held.items())
    assert_agree(ours, switched_to_channels_last(torch.optim.Adam(parameters([SHAPE]))))


@pytest.mark.parametrize("in_groups", [False, True])
def test_overlapping_parameters_are_updated_in_order(path, in_groups):
    def run(device, build):
        memory = draw((6000,), torch.float32, 0).to(device)
        params = [torch.nn.Parameter(view) for view in (memory[:5000], memory[1000:], memory[4000:4100])]
        groups = [{"params": [param]} for param in params] if in_groups else params
        return train(build(groups, lr=0.1, weight_decay=2.0), 3)

    ours = run(path.device, lambda params, **settings: path.optimizer("AdamW", params, **settings))
    assert_agree(ours, run("cpu", torch.optim.AdamW))


@pytest.mark.parametrize(
    "view", [lambda x: x[:1].expand(4), lambda x: x.unfold(0, 3, 1), lambda x: x.as_strided((3, 3), (2, 4))]
)
def test_a_parameter_that_overlaps_itself_is_refused(path, view):
    sound, memory = path.params([(3,), (20,)])
    optimizer = path.optimizer("Adam", [sound, torch.nn.Parameter(view(memory.detach()))])
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="parameter 1 of group 0: it overlaps itself"):
        train(optimizer, 1)
    assert_unchanged(optimizer, before)


def test_a_tensor_subclass_takes_tensor_ops(algorithm):
    class Logged(torch.Tensor):
        pass

    (plain,) = parameters([(5,)])
    theirs = train(reference(algorithm, [plain]), 2)
    param = plain.detach().as_subclass(Logged).requires_grad_()
    assert paths_taken(train(getattr(adamite, algorithm)([param]), 2)) == {"single-tensor"}
    torch.testing.assert_close(plain, params_of(theirs)[0])


def test_a_dispatch_mode_sees_the_update():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, params = [], parameters()
    theirs = train(reference("Adam", params), 3)
    optimizer = train(adamite.Adam(params), 1)
    give_gradients(params, 1)
    with Recorder():
        optimizer.step()
    assert torch.ops.aten.addcdiv_.default in seen
    assert_agree(train(optimizer, 1, 2), theirs)
    assert paths_taken(optimizer) == {"fused"}


def test_meta_and_fake_tensors_are_not_dereferenced():
    from torch._subclasses import FakeTensorMode

    for context in (torch.device("meta"), FakeTensorMode()):
        with context:
            param = torch.zeros(4, requires_grad=True)
            param.grad = torch.ones(4)
            optimizer = adamite.NAdam([param])
            optimizer.step(), optimizer.step()
        assert optimizer.state[param]["exp_avg"].shape == (4,)


def test_parameters_cut_from_one_buffer_keep_the_fused_path():
    memory = draw((60,), torch.float32, 0)
    params = [torch.nn.Parameter(view) for view in memory.split([7, 33, 20])]
    separate = train(adamite.Adam([torch.nn.Parameter(p.detach().clone()) for p in params]), 2)
    assert paths_taken(train(adamite.Adam(params), 2)) == {"fused"}
    assert_identical(params, params_of(separate))
