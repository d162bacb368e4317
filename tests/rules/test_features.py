"""A rule gets all that Adamite's own classes have."""

import copy
import math
import pickle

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
    run_python,
    snapshot,
    through_a_file,
    train,
    train_rows,
)
from rules import AdamW, Factored, InPlace, Lion, Plain, Sums, follow, rule, zeros
from torch._dynamo.testing import CompileCounterWithBackend

import adamite

BF16 = torch.bfloat16
FUSABLE = [Lion, AdamW, InPlace, Sums]
every_rule = pytest.mark.parametrize("kind", [*FUSABLE, Factored])


def build(path, kind, params, **settings):
    arguments = {
        key: x for key, x in path.arguments.items() if kind is not Factored or key not in ("fused", "backend")
    }
    return kind(params, **arguments | settings)


@every_rule
def test_a_step_is_the_plain_call(path, kind):
    first, *rest = path.params([(5, 7), (9000,), (), (0, 3), (2, 3, 4)])
    optimizer = build(path, kind, [{"params": [first], "maximize": True, "lr": 0.1}, {"params": rest}])
    if kind is Sums:  # The mean of nothing is NaN.
        del optimizer.param_groups[1]["params"][2]

    def give_some(params, step):
        give_gradients(params, step)
        params[step % 2].grad = None

    follow(optimizer, 5, give_some)
    assert ("whole tensors" in paths_taken(optimizer)) == (kind is Factored)


@every_rule
def test_complex_weights_are_pairs_of_reals(kind):
    follow(kind(parameters([(5,), (2, 3)], torch.complex64)), 3, give_gradients)


@every_rule
@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_parameter_listed_twice_is_updated_twice_in_order(kind):
    params = parameters()
    follow(kind([*params, params[0]]), 3, give_gradients)


def test_a_transcription_of_adamw_is_ours(path):
    assert_agree(train(build(path, AdamW, path.params()), 5), train(adamite.AdamW(parameters(), lr=0.05), 5))


@every_rule
def test_clipping_skipping_and_the_average(path, kind):
    optimizer = build(path, kind, path.params(), max_grad_norm=0.5, skip_nonfinite=True, ema_decay=0.75)
    plain, average = Plain(optimizer), AverageOracle(optimizer, 0.75)
    for step in range(3):
        train(optimizer, 1, step)
        plain.step(0.5 / (torch.cat([p.grad.flatten() for p in params_of(optimizer)]).norm().item() + 1e-6))
        average.update()
        before = snapshot(optimizer)
        assert_unchanged(train(optimizer, 1, scale=math.nan), before)
    plain.check(), average.check()
    assert optimizer.skipped_steps == 3


def test_the_average_starts_from_the_weight_beside_a_second_moment_that_is_not_zero(path):
    kind = rule(
        lambda p, g, state, group: p - g * state["exp_avg_sq"],
        lambda p, _: {"exp_avg_sq": torch.ones_like(p)},
    )
    optimizer = build(path, kind, path.params(), ema_decay=0.9)
    average = AverageOracle(optimizer, 0.9)
    for step in range(2):
        train(optimizer, 1, step), average.update()
    average.check()


@every_rule
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_master_weights_follow_the_float32_trajectory(path, kind, dtype):
    follow(build(path, kind, path.params(dtype=dtype), master_weights=True), 4, give_gradients)


@pytest.mark.parametrize("is_fusable", [True, False])
def test_bfloat16_takes_steps_that_rounding_to_nearest_would_lose(path, is_fusable):
    def update_rule(p, g, state, group):
        state["slow"] = state["slow"] + 1e-4 * (g if is_fusable else g.flip(0))
        state["shadow"] = state["shadow"] - 1e-4 * g
        return p - 1e-4 * g

    kind = rule(update_rule, lambda p, _: {"slow": torch.zeros_like(p), "shadow": p.clone()})
    param = torch.ones(4096, dtype=BF16, device=path.device, requires_grad=True)
    optimizer, param.grad = kind([param], **path.arguments if is_fusable else {}), torch.ones_like(param)
    for _ in range(400):
        optimizer.step()
    means = [x.float().mean().item() for x in (param, *map(optimizer.state[param].get, ("shadow", "slow")))]
    assert means == pytest.approx([0.96, 0.96, 0.04], abs=1e-3)


def test_state_dtype_narrows_only_what_starts_at_zero(path):
    optimizer = follow(
        build(path, InPlace, path.params(), state_dtype=BF16), 3, give_gradients, rtol=0.02, atol=0.03
    )
    dtypes = {key: x.dtype for key, x in optimizer.state[params_of(optimizer)[0]].items()}
    assert dtypes == {"step": torch.float32, "start": torch.float32, "velocity": BF16, "total": torch.float64}


class WithSlowAverage(adamite.AdamW):
    @classmethod
    def first_state(cls, p, group):
        return super().first_state(p, group) | {"slow": torch.zeros_like(p)}

    @classmethod
    def update_rule(cls, p, g, state, group):
        state["slow"] = state["slow"].lerp(g, 0.1)
        return super().update_rule(p, g, state, group) - group["lr"] * state["slow"]


def test_a_subclass_of_ours_with_one_more_tensor(path):
    follow(build(path, WithSlowAverage, path.params(), lr=0.05), 3, give_gradients)
    packed = train(build(path, WithSlowAverage, path.params(), state_dtype="packed", skip_nonfinite=True), 3)
    assert [*packed.state[params_of(packed)[0]]] == ["step", "slow", "packed_moments"]
    assert "whole tensors" not in paths_taken(packed)
    exact, before = train(WithSlowAverage(parameters()), 3), snapshot(packed)
    torch.testing.assert_close(params_of(packed), params_of(exact), rtol=0, atol=1e-3, check_device=False)
    assert_unchanged(train(packed, 1, scale=math.nan), before)
    with pytest.raises(TypeError, match="Cannot export WithSlowAverage"):
        adamite.torch_state_dict(packed)


def test_a_subclass_of_ours_whose_second_moment_starts_at_one(path):
    class Ones(adamite.AdamW):
        @classmethod
        def first_state(cls, p, group):
            return super().first_state(p, group) | {"exp_avg_sq": torch.ones_like(p)}

    optimizer = Ones(path.params(), ema_decay=0.9, **path.arguments)
    plain, average = Plain(optimizer), AverageOracle(optimizer, 0.9)
    for step in range(2):
        train(optimizer, 1, step), plain.step(), average.update()
    plain.check(), average.check()


def test_a_class_that_is_pickled_by_value_keeps_its_own_rule():
    import cloudpickle  # It comes with Stable-Baselines3, which the GPU tests do without.

    kind = type("Local", (adamite.AdamW,), {"update_rule": staticmethod(lambda p, g, state, group: p - g)})
    stepped = train(kind(parameters()), 1)
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1]))._group_kind.rule.name)"
    assert run_python("-c", code, cloudpickle.dumps(stepped).hex()).strip() == "Local"


def test_a_declared_pair_is_packed_as_ours_is(path):
    settings = {"lr": 0.05, "betas": (0.5, 0.5), "state_dtype": "packed"}
    ours, theirs = (
        train(build(path, AdamW, path.params(), **settings), 1),
        train(adamite.AdamW(parameters(), **settings), 1),
    )
    assert_agree(ours, theirs)


def test_packing_is_refused_without_a_declaration():
    replaced = type("Replaced", (adamite.AdamW,), {"update_rule": staticmethod(Lion.update_rule)})
    for kind in (Lion, replaced):
        with pytest.raises(RuntimeError, match=r"packed_pair; state_dtype=torch\.bfloat16 works"):
            kind(parameters(), state_dtype="packed")
    with pytest.raises(ValueError, match="packed_pair must name two entries"):
        train(
            type("Wrong", (Lion,), {"packed_pair": ("exp_avg", "v")})(parameters(), state_dtype="packed"), 1
        )


@every_rule
def test_stepping_in_backward_changes_no_bit(kind):
    def run(is_in_backward):
        optimizer = kind(parameters([(5, 7), (9000,)]), ema_decay=0.5)
        if is_in_backward:
            adamite.step_in_backward(optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            sum(p.sin().sum() for p in params_of(optimizer)).backward()
            assert len(optimizer.state) == 2 or not is_in_backward
            optimizer.step()
        return optimizer

    assert_same_bits(run(True), run(False))


@every_rule
@pytest.mark.parametrize("options", [{}, {"master_weights": True, "ema_decay": 0.9}], ids=["plain", "master"])
def test_resuming_is_bit_exact(path, kind, options):
    whole = train(build(path, kind, path.params(dtype=BF16), **options), 2)
    resumed = build(path, kind, [torch.nn.Parameter(p.detach().clone()) for p in params_of(whole)], lr=1.0)
    resumed.load_state_dict(through_a_file(whole.state_dict()))
    copies = resumed, copy.deepcopy(whole), pickle.loads(pickle.dumps(whole))
    train(whole, 2, 2)
    for optimizer in copies:
        assert_same_bits(train(optimizer, 2, 2), whole)


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        (Lion, lambda x: x["state"][1].pop("exp_avg"), "parameter 1 of group 0: it has no 'exp_avg'"),
        (
            Lion,
            lambda x: x["param_groups"][0].pop("betas"),
            "it has no 'betas' entry, so Lion did not save it",
        ),
        (
            Lion,
            lambda x: x.update(train(torch.optim.AdamW(parameters()), 1).state_dict()),
            "'exp_avg_sq', so Lion did not",
        ),
        (InPlace, lambda x: x["state"][2].update(start=torch.zeros(3)), r"start has shape \(3,\)"),
        (InPlace, lambda x: x["state"][2].update(total=torch.zeros(3)), "total must be 1-element"),
        (Factored, lambda x: x["state"][0].update(rows=torch.zeros(7, 1)), r"first_state gives it \(5, 1\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(kind, edit, message):
    optimizer, saved = train(kind(parameters()), 1), copy.deepcopy(train(kind(parameters()), 2).state_dict())
    before = snapshot(optimizer)
    edit(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_unchanged(optimizer, before)


def test_torchs_checkpoint_loads_into_a_transcription():
    theirs = train(torch.optim.AdamW(parameters(), lr=0.1), 2)
    ours = AdamW([torch.nn.Parameter(p.detach().clone()) for p in params_of(theirs)])
    ours.load_state_dict(theirs.state_dict())
    assert_agree(train(ours, 2, 2), train(theirs, 2, 2))


@every_rule
def test_state_that_is_made_early_changes_nothing(kind):
    adamite.init_state(early := kind(parameters()))
    assert_same_bits(train(early, 2), train(kind(parameters()), 2))


def test_state_that_starts_from_the_weights_takes_loaded_ones():
    model, weights = torch.nn.Linear(3, 2, dtype=BF16), torch.nn.Linear(3, 2).state_dict()
    optimizer = InPlace(model.parameters(), master_weights=True)
    adamite.load_master_state_dict(model, optimizer, weights)
    assert_identical(optimizer.state[model.weight]["start"], weights["weight"])


@every_rule
def test_a_compiled_step_gives_the_eager_bits(kind):
    torch.compiler.reset()
    counter, optimizer = (
        CompileCounterWithBackend("aot_eager"),
        kind(parameters(), lr=torch.tensor(0.05), max_grad_norm=1.0),
    )
    step = torch.compile(optimizer.step, backend=counter, fullgraph=kind is not Factored)
    eager = kind(parameters(), lr=torch.tensor(0.05), max_grad_norm=1.0)
    for number in range(4):
        give_gradients(params_of(optimizer), number)
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            step(), train(eager, 1, number)
        for each in (optimizer, eager):
            each.param_groups[0]["lr"].mul_(0.5)
    assert_same_bits(optimizer, eager)
    assert bool(counter.frame_count) == (kind is not Factored)


@pytest.mark.parametrize("kind", FUSABLE)
def test_a_captured_step_is_replayed(gpu, kind):
    lr = torch.tensor(0.05, device=gpu.device)
    optimizer = train(kind(parameters(device=gpu.device), lr=lr, capturable=True), 1)
    grads = [p.grad for p in params_of(optimizer)]

    def iteration():
        yield
        optimizer.step()

    replay, eager = gpu.capture(iteration), train(kind(parameters(), foreach=False), 1)
    for _ in range(3):
        eager.param_groups[0]["lr"] = lr.mul_(0.5).item()
        replay(), train(eager, 1)
    assert_agree(optimizer, eager, rtol=1e-5, atol=1e-5)
    assert paths_taken(optimizer) == {"triton"} and grads


def test_sums_on_a_gpu_do_not_wait_for_it(gpu):
    optimizer = train(Sums(parameters(device=gpu.device)), 1)
    give_gradients(params_of(optimizer), 1)
    with gpu.busy():
        optimizer.step()
    assert_agree(optimizer, train(Sums(parameters(), foreach=False), 2), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("arguments", [{}, {"foreach": True}, {"foreach": False}], ids=str)
def test_sums_depend_neither_on_the_threads_nor_on_the_other_tensors(arguments, restore_threads):
    def run(threads, shapes):
        torch.set_num_threads(threads)
        return params_of(train(Sums(parameters(shapes), **arguments), 2))[0]

    assert_identical(
        [run(2, [(700_001,), (9,)]), run(3, [(700_001,)])], [run(1, [(700_001,), (50_000,)])] * 2
    )


@pytest.mark.parametrize("arguments", [{}, {"foreach": False}], ids=str)
def test_an_elementwise_rule_updates_the_rows_of_a_sparse_gradient(arguments):
    sparse, dense = (
        Lion(parameters([(ROWS, 4)]), **options, **arguments) for options in ({"sparse": "lazy"}, {})
    )
    (table,), (whole,) = params_of(sparse), params_of(dense)
    table.grad = row_gradient(table, [1, 5, 1])
    whole.grad, before = table.grad.to_dense(), whole.detach().clone()
    sparse.step(), dense.step()
    before[[1, 5]] = whole.detach()[[1, 5]]
    torch.testing.assert_close(table.detach(), before)


@pytest.mark.parametrize("kind", [Sums, Factored])
def test_what_needs_the_whole_tensor_refuses_a_sparse_gradient_and_a_flat_parameter(kind):
    optimizer = kind(parameters([(ROWS, 4)]), sparse="lazy")
    with pytest.raises(RuntimeError, match=r"parameter 0 of group 0: .* cannot take a sparse gradient"):
        train_rows(optimizer, 1)
    params_of(optimizer)[0]._is_flat_param = True
    with pytest.raises(RuntimeError, match="needs each tensor whole; use fully_shard"):
        train(optimizer, 1)
    assert not optimizer.state
    assert_identical(params_of(optimizer), parameters([(ROWS, 4)]))


def test_a_rule_with_more_arrays_than_the_gpu_kernel_takes(gpu):
    def update_rule(p, g, state, group):
        for index in range(12):
            g = state[str(index)] = state[str(index)].lerp(g, 0.5)
        return p - g

    with pytest.raises(RuntimeError, match="at most 12 arrays"):
        train(
            (kind := rule(update_rule, zeros(*map(str, range(12)))))(
                parameters(device=gpu.device), backend="triton"
            ),
            1,
        )
    follow(kind(parameters(device=gpu.device)), 2, give_gradients)
