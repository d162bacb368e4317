"""What only SGD and Adagrad have: sparse gradients unasked, no count, and state from the constructor."""

import copy
from functools import partial

import pytest
import torch
from helpers import (
    ROWS,
    AverageOracle,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    row_gradient,
    snapshot,
    through_a_file,
    train,
    train_rows,
)
from internals import counters

import adamite

BF16 = torch.bfloat16
TABLES = [(ROWS, 3), (ROWS,)]
SPARSE = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
]
every_sparse_case = pytest.mark.parametrize(("name", "settings"), SPARSE, ids=str)


def dense_run(optimizer):
    states = optimizer.state_dict()["state"]
    return params_of(optimizer), {i: {key: x.to_dense() for key, x in states[i].items()} for i in states}


@every_sparse_case
def test_sparse_gradients_give_torchs_result(path, name, settings):
    arguments = {key: value for key, value in path.arguments.items() if key != "capturable"}
    ours = train_rows(getattr(adamite, name)(path.params(TABLES), **settings, **arguments), 6)
    theirs = train_rows(getattr(torch.optim, name)(parameters(TABLES), **settings), 6)
    torch.testing.assert_close(dense_run(ours), dense_run(theirs), check_device=False)


@every_sparse_case
def test_sparse_checkpoints_move_both_ways(name, settings):
    optimizer = train_rows(getattr(torch.optim, name)(parameters(TABLES), **settings), 2)
    for turn, library in enumerate((adamite, torch.optim), 1):
        saved, optimizer = (
            through_a_file(optimizer.state_dict()),
            getattr(library, name)(params_of(optimizer)),
        )
        optimizer.zero_grad(), optimizer.load_state_dict(saved)
        train_rows(optimizer, 2, 2 * turn)
    expected = train_rows(getattr(torch.optim, name)(parameters(TABLES), **settings), 6)
    torch.testing.assert_close(dense_run(optimizer), dense_run(expected))


@every_sparse_case
@pytest.mark.parametrize("kinds", ["sssss", "ddsss", "ssdds"])
def test_with_options_a_sparse_gradient_gives_the_result_of_its_dense_form(name, settings, kinds):
    options = settings | {"max_grad_norm": 2.0, "ema_decay": 0.5, "master_weights": True}
    ours, dense = (getattr(adamite, name)(parameters(TABLES, BF16), **options) for _ in range(2))
    average = AverageOracle(ours, 0.5)
    for step, kind in enumerate(kinds):
        for param, other in zip(params_of(ours), params_of(dense)):
            grad = row_gradient(param, [step, 11 - step], step)
            param.grad, other.grad = grad if kind == "s" else grad.to_dense(), grad.to_dense()
        ours.step(), dense.step(), average.update()
    torch.testing.assert_close([*ours.master_parameters()], [*dense.master_parameters()])
    average.check()


def test_a_sparse_momentum_holds_only_the_rows_that_have_had_a_gradient():
    table = torch.zeros(100_000, 2, requires_grad=True)
    optimizer = train_rows(adamite.SGD([table], momentum=0.9), 50)
    assert optimizer.state[table]["momentum_buffer"].indices().tolist() == [[*range(ROWS)]]


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_weight_decay_with_a_sparse_gradient_is_refused_unless_it_may_be_lazy(name):
    optimizer = train_rows(getattr(adamite, name)(parameters(TABLES)), 1)
    assert paths_taken(optimizer) == {"fused rows"}
    optimizer.param_groups[0]["weight_decay"] = 0.1
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="weight_decay option is not compatible with sparse gradients"):
        optimizer.step()
    assert_unchanged(optimizer, before)
    optimizer.param_groups[0]["sparse"] = "lazy"
    optimizer.step()
    assert (params_of(optimizer)[1] != before["params"][1]).nonzero().flatten().tolist() == [0, 3, 7]


@pytest.mark.filterwarnings("ignore::UserWarning:torch._dynamo")
def test_a_compiled_step_takes_sparse_gradients():
    torch.compiler.reset()
    optimizer, expected = (adamite.SGD(parameters(TABLES), momentum=0.9) for _ in range(2))
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_identical(dense_run(train_rows(optimizer, 3)), dense_run(train_rows(expected, 3)))


def test_sgd_has_a_count_only_where_something_needs_it():
    def keys(dtype=torch.float32, **settings):
        optimizer = train(adamite.SGD(parameters([(3,)], dtype), **settings), 2)
        return [[*state] for state in optimizer.state.values()]

    assert keys() == keys(BF16, stochastic_rounding=False) == []
    assert keys(momentum=0.9) == [["momentum_buffer"]]
    assert keys(BF16) == [["step"]]
    assert keys(momentum=0.9, state_dtype=BF16) == [["step", "momentum_buffer"]]


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("run", [train, train_rows])
def test_without_a_count_the_tensor_op_paths_can_compute_their_scalars_as_on_a_gpu(monkeypatch, foreach, run):
    monkeypatch.setattr(counters, "stay_on_device", lambda *_: True)
    for lr, options in ((0.1, {}), (torch.tensor(0.1), {"skip_nonfinite": True, "max_grad_norm": 1e9})):
        ours = run(adamite.SGD(parameters(TABLES), lr, 0.9, foreach=foreach, **options), 3)
        theirs = run(torch.optim.SGD(parameters(TABLES), 0.1, 0.9), 3)
        torch.testing.assert_close(dense_run(ours), dense_run(theirs))


def test_sgd_saves_a_count_that_is_the_programs_own():
    optimizer = train(adamite.SGD(parameters([(3,)]), momentum=0.9), 1)
    optimizer.state[params_of(optimizer)[0]]["step"] = 7
    assert train(optimizer, 1).state_dict()["state"][0]["step"] == 7


def reset(optimizer):
    for state in optimizer.state.values():
        state["momentum_buffer"] = None


def inject(optimizer):
    optimizer.state.clear()
    for param in params_of(optimizer):
        optimizer.state[param]["momentum_buffer"] = torch.ones_like(param)


@pytest.mark.parametrize("dampening", [0, 0.5])
@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.9}], ids=str)
def test_momentum_can_be_switched_reset_and_replaced_in_mid_run(dampening, options):
    ours = adamite.SGD(parameters(), 0.1, dampening=dampening, **options)
    theirs = torch.optim.SGD(parameters(), 0.1, dampening=dampening)
    for turn, edit in enumerate([0.0, 0.9, 0.0, 0.5, reset, inject]):
        for optimizer in (ours, theirs):
            edit(optimizer) if callable(edit) else optimizer.param_groups[0].update(momentum=edit)
            train(optimizer, 2, 2 * turn)
        torch.testing.assert_close(params_of(ours), params_of(theirs))


def test_one_cycle_drives_the_momentum():
    def run(library):
        optimizer = library.SGD(parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=30)
        for step in range(30):
            train(optimizer, 1, step), schedule.step()
        return optimizer

    assert_agree(ours := run(adamite), run(torch.optim))
    assert paths_taken(ours) == {"fused"}


def test_an_old_checkpoint_without_momentum_loads():
    group = {"lr": 0.1, "momentum": 0, "dampening": 0, "weight_decay": 0, "params": [0, 1, 2]}
    optimizer = adamite.SGD(parameters())
    optimizer.load_state_dict(
        {"state": {i: {"momentum_buffer": None} for i in range(3)}, "param_groups": [group]}
    )
    assert_same_bits(train(optimizer, 2), train(adamite.SGD(parameters(), 0.1), 2))


def test_a_16_bit_run_goes_on_from_torchs_momentum():
    theirs = train(torch.optim.SGD(parameters(dtype=BF16), momentum=0.9, dampening=0.5), 2)
    ours = adamite.SGD(copy.deepcopy(params_of(theirs)))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for mine, other in zip(train(ours, 1, 2).state.values(), train(theirs, 1, 2).state.values()):
        torch.testing.assert_close(mine["momentum_buffer"], other["momentum_buffer"], rtol=0.02, atol=0.02)


SETTINGS = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}


def test_the_function_rounds_a_constant_bfloat16_gradient_without_bias():
    weight = torch.ones(256, dtype=BF16)
    for _ in range(1000):
        adamite.functional.sgd([weight.data], [torch.ones_like(weight)], [], lr=2e-4, **SETTINGS)
    assert weight.float().mean().item() == pytest.approx(0.8, abs=0.01) and weight.float().std() < 0.05


def test_the_function_can_be_differentiated_and_compiled():
    start, grad = parameters([(3,), (3,)], torch.float64)

    def updated(start, grad):
        adamite.functional.sgd(
            [weight := start.clone()], [grad], [None], lr=0.1, **SETTINGS | {"momentum": 0.9}
        )
        return weight

    assert torch.autograd.gradcheck(updated, (start, grad))
    assert torch.autograd.gradcheck(partial(updated, start.detach()), grad)
    with torch.no_grad():
        compiled = torch.compile(updated, backend="eager", fullgraph=True)(start, grad)
    torch.testing.assert_close(compiled, start - 0.1 * grad)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_fused_unscales_and_skips_for_grad_scaler(name):
    ours, theirs = getattr(adamite, name)(parameters(), fused=True), getattr(torch.optim, name)(parameters())
    for optimizer in (ours, theirs):
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale(factor * sum(param.square().sum() for param in params_of(optimizer))).backward()
            scaler.step(optimizer), scaler.update()
    assert_agree(ours, theirs)


def test_adagrad_makes_its_state_at_once_and_keeps_it_shared():
    params = [*parameters(), torch.nn.Parameter(torch.ones(2), requires_grad=False)]
    optimizer = adamite.Adagrad(params, initial_accumulator_value=0.5)
    assert_agree(optimizer, torch.optim.Adagrad(params, initial_accumulator_value=0.5))
    optimizer.share_memory()
    sums = [state["sum"] for state in optimizer.state.values()]
    give_gradients(params[:3], 0), optimizer.step()
    assert all(x.is_shared() and x is state["sum"] for x, state in zip(sums, optimizer.state.values()))
    torch.testing.assert_close(sums[0], 0.5 + params[0].grad.square())


def test_adagrad_waits_for_a_lazy_module_and_follows_a_cast():
    model = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.Linear(3, 1))
    optimizer = adamite.Adagrad(model.parameters())
    model(torch.ones(2))
    model.double()(torch.ones(2).double()).backward()
    optimizer.step()
    assert [state["sum"].dtype for state in optimizer.state.values()] == [torch.float64] * 4


def test_a_parameter_that_is_itself_sparse_is_trained_and_saved_but_takes_no_options():
    def run(build, library):
        params = [torch.nn.Parameter(torch.eye(3).to_sparse()), torch.nn.Parameter(torch.ones(3, 2))]
        optimizer = build(params, 0.1, momentum=0.9)
        for _ in range(2):
            for _ in range(2):
                optimizer.zero_grad()
                torch.sparse.mm(*params).square().sum().backward()
                optimizer.step()
            saved, optimizer = through_a_file(optimizer.state_dict()), library.SGD(params)
            optimizer.load_state_dict(saved)
        return [param.to_dense() for param in params]

    torch.testing.assert_close(run(adamite.SGD, adamite), expected := run(torch.optim.SGD, torch.optim))
    with adamite.patch(max_grad_norm=1.0):
        torch.testing.assert_close(run(torch.optim.SGD, torch.optim), expected)
    with pytest.raises(
        RuntimeError, match="parameter 0 of group 0: it is sparse, so it cannot take ema_decay"
    ):
        run(partial(adamite.SGD, ema_decay=0.9), adamite)
