"""What users do between steps either works or raises with nothing changed."""

import gc
import weakref

import pytest
import torch
from helpers import (
    assert_agree,
    assert_identical,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    reference,
    snapshot,
    train,
)

import adamite


def replace_data(optimizer, param):
    param.data = param.data * 2


def transpose_data(optimizer, param):
    param.data = param.data.t().contiguous().t()


def from_a_vector(optimizer, param):
    params = params_of(optimizer)
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(params).detach() + 1, params)


def share_memory(optimizer, param):
    for tensor in (param, *optimizer.state[param].values()):
        tensor.share_memory_()


def replace_state(optimizer, param):
    optimizer.state[param] = {key: value * 2 for key, value in optimizer.state[param].items()}


def replace_state_data(optimizer, param):
    for value in optimizer.state[param].values():
        value.data = value.data * 2


def reset_step(optimizer, param):
    optimizer.state[param]["step"].zero_()


def prune(optimizer, param):
    param.data, param.grad = param.data[:3].clone(), None
    for key in ("exp_avg", "exp_avg_sq"):
        optimizer.state[param][key] = optimizer.state[param][key][:3].clone()


def drop_state(optimizer, param):
    del optimizer.state[param]


def clear_state(optimizer, param):
    optimizer.state.clear()


def swap_params(optimizer, param):
    optimizer.param_groups[0]["params"] = [
        torch.nn.Parameter(param.detach() + 1),
        *params_of(optimizer)[:0:-1],
    ]


def empty_group(optimizer, param):
    optimizer.param_groups[0]["params"] = []


def swap_tensors(optimizer, param):
    param.grad = None
    torch.utils.swap_tensors(param, torch.nn.Parameter(param.detach() + 1))


def negate_lazily(optimizer, param):
    param.data = torch._neg_view(param.data)


def transpose_in_place(optimizer, param):
    optimizer.state[param]["exp_avg"].as_strided_((5, 7), (1, 5))


EDITS = [
    negate_lazily,
    transpose_in_place,
    replace_data,
    transpose_data,
    from_a_vector,
    share_memory,
    replace_state,
    replace_state_data,
]
EDITS += [reset_step, prune, drop_state, clear_state, swap_params, empty_group, swap_tensors]


@pytest.fixture(params=[1, 3])
def steps(request):
    """From its third step on, a launch checks its tensors in another way."""
    return request.param


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_has_the_effect_it_has_in_torch(path, edit, steps):
    params = path.params()
    theirs, ours = reference("AdamW", params, lr=0.1), path.optimizer("AdamW", params, lr=0.1)
    for optimizer in (ours, theirs):
        edit(train(optimizer, steps), params_of(optimizer)[0])
        train(optimizer, 2, steps)
    assert_agree(ours, theirs)


def test_a_long_group_finds_its_state_after_a_reordering():
    params = parameters([(2,)] * 300)
    ours, theirs = adamite.Adam(params), reference("Adam", params)
    for optimizer in (ours, theirs):
        listed = train(optimizer, 2).param_groups[0]["params"]
        listed[5], listed[290] = listed[290], listed[5]
        train(optimizer, 2, 2)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_state_follows_its_parameter_to_a_new_dtype(path, algorithm, dtype):
    model = torch.nn.Linear(5, 3, device=path.device)
    ours = train(path.optimizer(algorithm, model.parameters()), 2)
    model.to(dtype)
    theirs = path.optimizer(algorithm, [torch.nn.Parameter(p.detach().clone()) for p in model.parameters()])
    theirs.load_state_dict(ours.state_dict())
    assert_agree(train(ours, 2, 2), train(theirs, 2, 2), atol=0, rtol=0)
    assert ours.state[model.weight]["exp_avg"].dtype == dtype


@pytest.mark.cuda
@pytest.mark.parametrize("arguments", [{"foreach": True}, {"foreach": False, "capturable": True}])
def test_state_follows_its_parameter_to_a_new_device(algorithm, arguments):
    model = torch.nn.Linear(5, 3)
    theirs = train(reference(algorithm, model.parameters()), 6)
    ours = getattr(adamite, algorithm)(model.parameters(), **arguments)
    for turn, device in enumerate(["cpu", "cuda", "cpu"]):
        model.to(device)
        train(ours, 2, 2 * turn)
    assert_agree(ours, theirs)


def test_amsgrad_switched_on_starts_from_the_present_second_moment(path):
    params = path.params()
    theirs, ours = train(reference("Adam", params), 2), train(path.optimizer("Adam", params), 2)
    for state in theirs.state.values():
        state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
    for optimizer in (ours, theirs):
        optimizer.param_groups[0]["amsgrad"] = True
        train(optimizer, 2, 2, scale=0.01)
    assert_agree(ours, theirs)


def free(tensor):
    tensor.untyped_storage().resize_(0)


FAULTS = {
    "pruned state": (lambda p, s: s.update(exp_avg=s["exp_avg"][:1]), "its exp_avg has shape"),
    "resized state": (lambda p, s: s["exp_avg_sq"].resize_(2), "its exp_avg_sq has shape"),
    "missing entry": (lambda p, s: s.pop("exp_avg"), "its state has no 'exp_avg'"),
    "not a tensor": (lambda p, s: s.update(exp_avg=[0.0]), "its exp_avg is a list"),
    "vector step": (lambda p, s: s.update(step=torch.ones(2)), "its step must be a tensor with one element"),
    "shared moments": (lambda p, s: s.update(exp_avg=s["exp_avg_sq"]), "shares memory"),
    "shrunk gradient": (lambda p, s: setattr(p.grad, "data", p.grad[:1]), "its gradient has shape"),
    "sparse gradient": (lambda p, s: setattr(p, "grad", p.grad.to_sparse()), "sparse='lazy'"),
    "freed gradient": (lambda p, s: free(p.grad), "its gradient has had its storage freed"),
    "freed state": (lambda p, s: free(s["exp_avg"]), "its exp_avg has had its storage freed"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_step_changes_nothing_and_can_be_retried(path, fault, steps):
    def groups(params):
        return [{"params": params[:1]}, {"params": params[1:]}]

    params = path.params()
    optimizer = train(path.optimizer("NAdam", groups(params)), steps)
    give_gradients(params, 2)
    before, (spoil, message) = snapshot(optimizer), FAULTS[fault]
    sound = {key: value.clone() for key, value in optimizer.state[params[2]].items()}
    spoil(params[2], optimizer.state[params[2]])
    with pytest.raises(RuntimeError, match=f"parameter 1 of group 1: .*{message}"):
        optimizer.step()
    optimizer.state[params[2]] = sound
    assert_unchanged(optimizer, before)
    assert_agree(train(optimizer, 1, steps), train(torch.optim.NAdam(groups(parameters())), steps + 1))


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
def test_a_rate_that_would_overflow_changes_nothing(path, algorithm, key):
    optimizer = train(path.optimizer(algorithm, [{"params": [param]} for param in path.params()]), 2)
    optimizer.param_groups[-1][key] = 1e60
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=f"{key} is 1e.60; .* overflow float32"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("foreach", [None, True, False])
def test_a_tensor_rate_that_would_overflow_changes_nothing(foreach):
    optimizer = train(adamite.Adam(parameters(), lr=torch.tensor(0.1), foreach=foreach), 2)
    optimizer.param_groups[0]["lr"].fill_(3e38)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="lr is 3e"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_a_failed_first_step_leaves_no_state(path):
    params = path.params()
    optimizer = path.optimizer("Adam", [{"params": [param]} for param in params])
    give_gradients(params, 0)
    params[2].grad = params[2].grad.to_sparse()
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optimizer.step()
    assert not optimizer.state
    assert_identical(params, parameters())


def test_an_offloaded_parameter_raises(path, steps):
    params = path.params()
    optimizer = train(path.optimizer("Adam", params), steps)
    free(params[1])
    with pytest.raises(RuntimeError, match="parameter 1 of group 0: it has had its storage freed"):
        optimizer.step()


def test_backward_through_a_stale_graph_raises(path):
    params = path.params()
    optimizer = train(path.optimizer("Adam", params), 1)
    loss = params[1].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_torchs_fused_step_lets_a_stale_graph_through():
    def stale_gradient(library):
        (param,) = parameters([(3,)])
        loss = param.square().sum()
        train(library.Adam([param], fused=True), 1)
        return torch.autograd.grad(loss, param)[0], 2 * param.detach()

    assert_identical(*stale_gradient(torch.optim))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale_gradient(adamite)


def test_released_tensors_are_not_kept_alive(path, steps):
    params = path.params()
    optimizer = train(path.optimizer("Adam", params), steps)
    tensors = [params[0], params[0].grad, *optimizer.state.pop(params[0]).values()]
    watched = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors, params[0], optimizer.param_groups[0]["params"][0]
    gc.collect()
    assert [alive() for alive in watched] == [None] * 5


def test_state_made_in_inference_mode_can_be_stepped_outside_it(path):
    params = path.params()
    theirs, ours = train(reference("NAdam", params), 2), path.optimizer("NAdam", params)
    give_gradients(params, 0)
    with torch.inference_mode():
        ours.step()
    assert_agree(train(ours, 1, 1), theirs)


def test_a_differentiable_step_refuses_a_leaf_before_it_writes():
    optimizer = adamite.Adam(parameters(), differentiable=True)
    give_gradients(params_of(optimizer), 0)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"parameter 0 of group 0: .* leaf Variable"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_a_differentiable_step_takes_settings_of_one_element_for_a_0_d_parameter():
    settings = {"lr": torch.tensor([0.1]), "betas": (torch.tensor([0.9]), torch.tensor([0.99]))}
    weight = torch.ones((), requires_grad=True).clone()
    weight.grad = torch.ones(())
    adamite.AdamW([weight], differentiable=True, **settings).step()
    assert weight.item() == pytest.approx(1 - 0.1 * 0.01 - 0.1)
