import gc
import math
import weakref

import pytest
import torch
from helpers import assert_identical, assert_same_bits, assert_unchanged, has_gradient, parameters, snapshot
from internals import threads
from torch import nn
from torch.utils.checkpoint import checkpoint

import adamite
from adamite.compat.timm import Nadam


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.hidden, self.head = nn.Embedding(11, 6), nn.Linear(6, 6), nn.Linear(6, 11)
        self.unused = nn.Parameter(torch.ones(2))
        self.head.weight = self.embedding.weight

    def forward(self, seed):
        tokens = torch.arange(seed, seed + 5, device=self.unused.device) % 11
        hidden = checkpoint(self.hidden, self.hidden(self.embedding(tokens)).tanh(), use_reentrant=False)
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens.roll(1))


def started(**arguments):
    model = Tied()
    optimizer = adamite.AdamW(model.parameters(), **arguments)
    return model, optimizer, adamite.step_in_backward(optimizer)


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"stochastic_rounding": True})]
)
def test_the_same_loop_gives_the_same_results_and_checkpoint(path, algorithm, dtype, options):
    def run(in_backward):
        model = Tied().to(path.device, dtype)
        first, *rest = model.parameters()
        optimizer = path.optimizer(algorithm, [{"params": [first]}, {"params": rest, "lr": 0.1}], **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        if in_backward:
            adamite.step_in_backward(optimizer)
        for step in range(3):
            optimizer.zero_grad()
            model(step).backward()
            assert any(map(has_gradient, model.parameters())) != in_backward
            optimizer.step()
            assert all(param.grad is None for param in model.parameters()) == in_backward
            scheduler.step()
        return optimizer

    eager, hooked = run(False), run(True)
    assert_same_bits(hooked, eager)
    assert hooked.state_dict()["param_groups"] == eager.state_dict()["param_groups"]


@pytest.mark.parametrize(("width", "expected"), [(1024, [1] * 6), (512, [1, 2, 3, 4, 1, 2])])
def test_less_than_four_megabytes_of_gradients_wait_for_their_update(width, expected):
    model = nn.Sequential(*[nn.Linear(width, width, bias=False) for _ in range(6)])
    held = []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(map(has_gradient, model.parameters())))
        )
    optimizer = adamite.Adam(model.parameters())
    adamite.step_in_backward(optimizer)
    model(torch.ones(width)).sum().backward()
    assert held == expected
    assert not any(map(has_gradient, model.parameters()))


def test_small_gradients_of_all_groups_share_a_call_of_the_kernel(monkeypatch):
    calls, parallel_for = [], threads.parallel_for
    monkeypatch.setattr(threads, "parallel_for", lambda *args: calls.append(parallel_for(*args)))
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(6)])
    weights, biases = ([getattr(layer, name) for layer in model] for name in ("weight", "bias"))
    optimizer = adamite.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}])
    adamite.step_in_backward(optimizer)
    model(torch.ones(4)).sum().backward()
    assert len(calls) == 1 and len(optimizer.state) == 12


def failing_backward(model):
    """Give the last layer its gradients, and then raise."""
    hidden = model[0](torch.ones(3))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[1](hidden).sum().backward()
    assert has_gradient(model[1].weight)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def test_step_applies_the_gradients_that_a_failed_backward_has_left_waiting():
    def run(build):
        optimizer = build(*(model := two_layers()).parameters())
        failing_backward(model)
        optimizer.step()
        return optimizer

    assert_same_bits(run(stepping_in_backward), run(lambda *params: adamite.AdamW(params, lr=0.1)))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_new_backward_does_not_apply_what_a_failed_one_has_left_waiting(set_to_none):
    optimizer = stepping_in_backward(*(model := two_layers()).parameters())
    failing_backward(model)
    optimizer.zero_grad(set_to_none)
    model[0](torch.ones(3)).sum().backward()
    assert set(optimizer.state) == set(model[0].parameters())
    assert_identical(list(model[1].parameters()), list(two_layers()[1].parameters()))


def test_a_waiting_gradient_that_a_reentrant_checkpoint_adds_to_is_applied_once_and_whole():
    def run(build):
        optimizer = build(*(model := two_layers()).parameters())
        model(checkpoint(model[1], torch.ones(3, requires_grad=True), use_reentrant=True)).sum().backward()
        optimizer.step()
        return optimizer

    assert_same_bits(run(stepping_in_backward), run(lambda *params: adamite.AdamW(params, lr=0.1)))


def test_accumulating_holds_updates_back():
    model, optimizer, handle = started()
    twin = Tied()
    plain = adamite.AdamW(twin.parameters())
    for step in range(2):
        with handle.accumulating():
            (model(step) + model.unused.sum()).backward()
        model(step + 5).backward()
        (twin(step) + twin.unused.sum()).backward(), twin(step + 5).backward()
        for each in (optimizer, plain):
            each.step(), each.zero_grad()
    assert_same_bits(optimizer, plain)


def test_a_closure_works():
    model, optimizer, _ = started()
    twin = Tied()
    plain = adamite.AdamW(twin.parameters())
    for step in range(2):
        plain.zero_grad()
        optimizer.step(lambda: model(step).backward()), plain.step(lambda: twin(step).backward())  # noqa: B023
    assert_same_bits(optimizer, plain)


def test_a_second_backward_raises_and_applies_nothing():
    model, optimizer, _ = started()
    model(0).backward()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"second gradient before step.*handle.accumulating"):
        model(1).backward()
    assert_unchanged(optimizer, before)


def test_remove_restores_the_ordinary_step():
    model, optimizer, handle = started()
    handle.remove(), handle.remove()
    model(0).backward()
    assert_identical(list(model.parameters()), list(Tied().parameters()))
    optimizer.step()
    assert optimizer.state
    assert not hasattr(optimizer, "_step_supports_amp_scaling")


def test_a_discarded_optimizer_stops_training():
    model = started()[0]
    gc.collect()
    model(0).backward()
    assert_identical(list(model.parameters()), list(Tied().parameters()))


def test_parameters_added_later_are_updated_in_step():
    model, optimizer, _ = started(weight_decay=0)
    extra = nn.Parameter(torch.ones(2))
    optimizer.add_param_group({"params": [extra], "lr": 0.5})
    (model(0) + extra.sum()).backward()
    optimizer.step()
    torch.testing.assert_close(extra.detach(), torch.full((2,), 0.5))


@pytest.mark.parametrize(
    "option", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}, {"differentiable": True}]
)
def test_options_that_need_all_gradients_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        started(**option)


def test_grad_scaler_is_refused():
    model, optimizer, _ = started()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="does not work with GradScaler"):
        scaler.step(optimizer)


def test_a_rate_set_between_backward_and_step_is_refused():
    model, optimizer, _ = started()
    model(0).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="changed between backward"):
        optimizer.step()


def test_other_optimizers_and_a_second_handle_are_refused():
    with pytest.raises(TypeError, match=r"not torch\.optim\.adamw\.AdamW"):
        adamite.step_in_backward(torch.optim.AdamW(Tied().parameters()))
    with pytest.raises(ValueError, match="already steps in backward"):
        adamite.step_in_backward(started()[1])


def test_after_refusing_grad_scaler_the_optimizer_can_go_on():
    model, optimizer, handle = started()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError):
        scaler.step(optimizer)
    handle.remove()
    assert not hasattr(optimizer, "grad_scale") and not hasattr(optimizer, "found_inf")


def test_weights_tied_through_their_storage_wait_for_step():
    def run(in_backward):
        torch.manual_seed(0)
        model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)])
        model[2].weight.data = model[1].weight.data
        optimizer = adamite.AdamW(model.parameters(), lr=0.1)
        if in_backward:
            adamite.step_in_backward(optimizer)
        for _ in range(3):
            model(torch.ones(4)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return optimizer

    assert_same_bits(run(True), run(False))


def test_a_function_may_return_no_gradient():
    class FirstOnly(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, grad: (grad, None))

    first, second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = adamite.Adam([first, second])
    adamite.step_in_backward(optimizer)
    FirstOnly.apply(first, second).sum().backward()
    optimizer.step()
    assert (first < 1).all() and (second == 1).all()


def test_two_optimizers_cannot_both_take_a_gradient():
    model, _first, _ = started()
    second = adamite.Adam(model.parameters())
    adamite.step_in_backward(second)
    with pytest.raises(RuntimeError, match="another optimizer that steps in backward"):
        model(0).backward()


def test_timms_name_for_a_setting_can_be_written_between_steps():
    def run(in_backward):
        model = Tied()
        optimizer = Nadam(model.parameters())
        if in_backward:
            adamite.step_in_backward(optimizer)
        optimizer.param_groups[0]["schedule_decay"] = 0.5
        model(0).backward()
        optimizer.step()
        return optimizer

    assert_same_bits(run(True), run(False))


@pytest.mark.parametrize("in_place", [False, True])
def test_backward_can_be_retried_once_a_refused_setting_is_mended(in_place):
    model, optimizer, _ = started()
    group = optimizer.param_groups[0]
    group["betas"] = [1.0, 0.999]
    with pytest.raises(ValueError, match="cannot take step 1"):
        model(0).backward()
    group["betas"] = group["betas"] if in_place else list(group["betas"])
    group["betas"][0] = 0.9
    optimizer.zero_grad()
    model(0).backward()
    optimizer.step()

    untroubled = Tied()
    untroubled(0).backward()
    adamite.AdamW(untroubled.parameters()).step()
    assert_identical(list(model.parameters()), list(untroubled.parameters()))


def test_each_update_uses_the_rate_of_its_own_moment():
    first, second = params = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizer = adamite.Adam(params, lr=0.5)
    adamite.step_in_backward(optimizer)
    first.backward()
    optimizer.param_groups[0]["lr"] = 0.25
    second.backward()
    assert [first.item(), second.item()] == pytest.approx([-0.5, -0.25])


def stepping_in_backward(*params, **options):
    optimizer = adamite.AdamW(params, lr=0.1, **options)
    adamite.step_in_backward(optimizer)
    return optimizer


def test_a_layer_shared_between_reentrant_checkpoints_counts_as_a_second_backward():
    layer, x = nn.Linear(3, 3), torch.ones(3, requires_grad=True)
    _optimizer = stepping_in_backward(*layer.parameters())
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="second gradient before step"):
        x.sum().backward()


def gan(steps_in_backward, freezes):
    torch.manual_seed(0)
    generator, critic = nn.Linear(3, 3), nn.Linear(3, 1)
    build = stepping_in_backward if steps_in_backward else lambda *params: adamite.AdamW(params, lr=0.1)
    for_generator, for_critic = build(*generator.parameters()), build(*critic.parameters())
    for noise in torch.randn(3, 3):
        for_critic.zero_grad()
        critic.requires_grad_(True)(generator(noise).detach()).backward()
        for_critic.step()
        for_generator.zero_grad()
        critic.requires_grad_(not freezes)(generator(noise)).neg().backward()
        for_generator.step()
    return [*generator.parameters(), *critic.parameters()]


def test_a_gans_discriminator_must_be_frozen_for_the_generators_backward():
    assert_identical(gan(True, freezes=True), gan(False, freezes=False))
    with pytest.raises(RuntimeError, match="second gradient before step"):
        gan(True, freezes=False)


def test_zeroed_gradients_do_not_move_a_parameter_that_a_step_in_backward_leaves_out():
    used, unused = parameters([(3,)] * 2)
    optimizer = stepping_in_backward(used, unused)
    (used + unused).sum().backward()
    optimizer.step(), optimizer.zero_grad(set_to_none=False)
    before = unused.detach().clone()
    used.sum().backward()
    optimizer.step()
    assert_identical(unused, before)
    assert [optimizer.state[param]["step"] for param in (used, unused)] == [2, 1]


@pytest.mark.parametrize(
    "read",
    [lambda x, w: x * w.data, lambda x, w: checkpoint(lambda y: y * w.detach(), x, use_reentrant=False)],
    ids=["data", "checkpoint"],
)
def test_a_large_weight_that_is_read_behind_autograds_back_shows_its_new_value(read):
    weight, x = (torch.ones(1 << 20, requires_grad=True) for _ in range(2))
    _optimizer = stepping_in_backward(weight)
    (read(x, weight) * weight).sum().backward()
    assert (weight < 1).all()
    assert_identical(x.grad, weight.detach())


def test_one_update_has_used_scaled_gradients_when_grad_scaler_is_refused():
    weight, scaler = torch.ones(3, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = stepping_in_backward(weight)
    scaler.scale(weight.sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    assert optimizer.state[weight]["step"] == 1
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"], torch.full((3,), 102.4))


# Clipping, and other code that uses `.grad`


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("limit", [math.inf, 1e3])
def test_clipping_that_changes_nothing_gives_the_true_norm(foreach, dtype, limit):
    def run(in_backward):
        model, norms = Tied().to(dtype), []
        optimizer = adamite.AdamW(model.parameters())
        if in_backward:
            adamite.step_in_backward(optimizer)
        for step in range(3):
            model(step).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=foreach))
            norms.append(model.hidden.bias.grad.data.norm(2))
            optimizer.step(), optimizer.zero_grad()
        return norms, list(model.parameters())

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_that_would_have_changed_the_gradients_stops_the_step(foreach):
    model, optimizer, handle = started()
    (1e6 * model(0)).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach) > 1e5
    with pytest.raises(RuntimeError, match=r"was not clipped.*max_grad_norm=0.*remove\(\)"):
        optimizer.step()
    handle.remove()
    model(1).backward()
    assert has_gradient(model.hidden.bias)


@pytest.mark.parametrize(
    "use",
    [
        lambda params: nn.utils.clip_grad_value_(params, 0.1),
        lambda params: nn.utils.clip_grad_norm_(params, 1.0, norm_type=math.inf),
        lambda params: params[0].grad.div_(2),
        lambda params: params[0].grad.sum(),
        lambda params: torch.optim.SGD(params, lr=0.1, weight_decay=0.1, maximize=True).step(),
    ],
    ids=["value", "another norm", "division", "reading", "another optimizer"],
)
def test_any_other_use_of_a_freed_gradient_raises(use):
    model, optimizer, _ = started()
    model(0).backward()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"parameter \d of group 0 was updated in backward"):
        use([model.hidden.weight])
    assert_unchanged(optimizer, before)


def test_the_gradient_is_freed_and_its_stand_in_goes_with_the_handle():
    model, _optimizer, handle = started()
    storages = []
    model.hidden.weight.register_hook(lambda grad: storages.append(weakref.ref(grad.untyped_storage())))
    model(0).backward()
    assert storages[0]() is None and "norm" in repr(model.hidden.weight.grad)
    handle.remove()
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("AdamW", dtype) for dtype in (torch.float32, torch.bfloat16, torch.complex64, torch.float64)),
        ("Adafactor", torch.float32),
    ],
    ids=str,
)
def test_each_of_the_gradients_that_are_updated_together_keeps_its_own_norm(name, dtype):
    shapes = [(3, 5), (300, 300), (0,), (), (7,)] if name == "AdamW" else [(20, 30), (300, 300), (40, 17)]
    params = parameters(shapes, dtype)
    optimizer = getattr(adamite, name)(params)
    # Backward finishes the gradients in another order than the optimizer lists them.
    loss = sum((index + 1) * param.abs().square().sum() for index, param in enumerate(params))
    expected = [grad.norm() for grad in torch.autograd.grad(loss, params, retain_graph=True)]
    adamite.step_in_backward(optimizer)
    loss.backward()
    assert_identical([param.grad.norm() for param in params], expected)


def test_a_sparse_gradient_has_its_norm_too():
    table = nn.Embedding(5, 4, sparse=True)
    optimizer = adamite.Adam(table.parameters(), sparse="lazy")
    adamite.step_in_backward(optimizer)
    table(torch.tensor([1, 1])).sum().backward()
    assert nn.utils.clip_grad_norm_(table.parameters(), math.inf) == 4


def test_the_stand_in_survives_what_modules_and_loggers_do_with_a_gradient():
    weight = nn.Parameter(torch.zeros(2, 2, dtype=torch.float16))
    model, optimizer = nn.ParameterList([weight]), adamite.Adam([weight])
    adamite.step_in_backward(optimizer)
    weight.backward(torch.full_like(weight, 5e4))
    model.share_memory(), weight.grad.float().mul_(0.1)
    assert weight.grad.flatten().float().cpu().norm().item() == pytest.approx(1e5, rel=1e-3)
    optimizer.step()


def test_zeroing_a_gradient_that_has_been_applied_stops_the_step():
    model, optimizer, _ = started()
    model(0).backward()
    model.hidden.bias.grad.zero_()
    with pytest.raises(RuntimeError, match="clipped or scaled after"):
        optimizer.step()
