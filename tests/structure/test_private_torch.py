"""Each private name in `adamite._torch` still does what Adamite counts on. Run these on every new torch.

That no other module has such a name is tested in `test_layers.py`. The refusals under DDP, ZeRO and
FullyShardedDataParallel need two ranks, and are in `integrations/two_ranks.py`.
"""

import ast
import re
import warnings

import pytest
import torch
from helpers import ROOT, give_gradients, parameters, run_code, train
from internals import _torch
from sources import TREES, imported_names, nodes
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

import adamite

SPEED_ONLY = [
    tuple(argument.value for argument in call.args[:2])
    for call in nodes("adamite._torch", ast.Call)
    if ast.unparse(call.func) == "_optional"
] + [("torch.autograd.profiler", "_is_profiler_enabled")]


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_no_other_module_looks_through_the_stack_or_the_heap():
    scanners = {"gc", "inspect", "traceback"}
    users = [module for module in TREES if scanners & {name.split(".")[0] for name in imported_names(module)}]
    assert users == ["adamite._torch"]


def test_the_architecture_page_lists_every_name():
    module = "adamite._torch"
    own = {node.name for kind in (ast.FunctionDef, ast.ClassDef) for node in nodes(module, kind)}
    texts = [node.attr for node in nodes(module, ast.Attribute)]
    texts += [x.value for x in nodes(module, ast.Constant) if re.fullmatch(r"[\w.]*[^_]", str(x.value))]
    used = {part for text in texts for part in str(text).split(".") if re.match("_[^_]", part)} - own
    used |= {name.rpartition(".")[2] for name in imported_names(module) if "._" in name}
    used -= {"_pre_hooks", "_post_hooks"}  # The ends of names that are put together.
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert len(used) > 30 and used - set(re.findall(r"\w+", page)) == set()


@pytest.mark.parametrize(("module", "name"), SPEED_ONLY)
def test_torch_has_each_name_that_buys_speed(module, name):
    assert _torch._optional(module, name, "missing") != "missing"


def test_without_those_names_adamite_still_trains():
    """torch needs some of them itself, so they are hidden only while Adamite is imported."""
    code = f"""
        import importlib, torch, torch._dynamo

        hidden = [(importlib.import_module(module), name) for module, name in {SPEED_ONLY}]
        values = [vars(module).pop(name) for module, name in hidden]
        import adamite
        for (module, name), value in zip(hidden, values):
            setattr(module, name, value)

        from helpers import assert_agree, parameters, paths_taken, reference, train
        params = parameters([(5, 7)] * 8)
        theirs, ours = train(reference("NAdam", params), 3), adamite.NAdam(params)
        ours.register_step_post_hook(lambda *_: print("hook"))
        assert_agree(train(ours, 3), theirs)
        print(*paths_taken(ours), adamite._torch.guard(*params))
    """
    assert run_code(code).split() == ["hook"] * 3 + ["fused", "None"]


def test_a_guard_holds_for_tensors_that_look_the_same():
    """What it must notice is in `engine/test_sighting.py`."""
    guard, others = _torch.guard(torch.ones(2), torch.ones(2)), (torch.zeros(2), torch.zeros(2))
    assert _torch.guard_holds(guard, *others)
    assert not _torch.guard_holds(guard, others[0], others[0])
    with PassThrough():
        assert not _torch.guard_holds(guard, *others)


def test_dynamo_is_seen_watching_and_can_be_left():
    seen = []

    def look():
        seen.append((torch.compiler.is_dynamo_compiling(), bool(_torch.dynamo_is_watching())))

    given_up_on, left = torch.compiler.disable(look, recursive=False), _torch.outside_dynamo(look)
    look()
    torch.compile(lambda: (given_up_on(), left()), backend="eager")()
    assert seen == [(False, False), (False, True), (False, False)]


def test_foreach_devices():
    assert "cuda" in _torch.foreach_devices() and "cpu" not in _torch.foreach_devices()


def test_fused_devices():
    assert {"cuda", "mps", "xpu", "hpu", "cpu"} <= set(_torch.fused_devices())


def test_an_unobserved_step_skips_torchs_wrapper(monkeypatch):
    """That hooks and the profiler do see a step is tested in `optimizers/test_interface.py`."""
    optimizer, ranges = adamite.Adam(parameters()), []
    record_function = torch.autograd.profiler.record_function
    monkeypatch.setattr(
        torch.autograd.profiler, "record_function", lambda name: ranges.append(name) or record_function(name)
    )
    train(optimizer, 1)
    assert ranges == []
    optimizer.register_step_pre_hook(lambda *_: None)
    train(optimizer, 1)
    assert ranges == ["Optimizer.step#Adam.step"]


def test_a_scheduler_leaves_step_unwrapped_and_knows_that_it_ran():
    optimizer = adamite.Adam(parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert "step" not in vars(optimizer)
    train(optimizer, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()


def test_dynamo_runs_the_listing_for_real():
    params = parameters()
    optimizer = adamite.Adam(params)
    give_gradients(params, 0)
    torch.compile(optimizer.step, backend="eager", fullgraph=True)()
    assert [state["step"] for state in optimizer.state.values()] == [1] * len(params)


def test_a_trace_is_used_only_while_its_own_guard_holds():
    torch.compiler.reset()
    params, counter = parameters(), CompileCounter()
    step = torch.compile(adamite.Adam(params).step, backend=counter, fullgraph=True)
    for layout, traces in [(None, 1), (None, 1), ("transposed", 2), ("transposed", 2), (None, 2)]:
        give_gradients(params, 0)
        if layout:
            params[0].grad = params[0].grad.t().contiguous().t()
        step()
        assert counter.frame_count == traces


def test_the_policy_for_loading_dtypes_is_seen():
    assert not _torch.preserves_state_dtype()
    if context := getattr(torch.optim, "preserve_state_dtype_on_load", None):  # It came with torch 2.16.
        for preserves in (True, False):
            with context(preserves):
                assert _torch.preserves_state_dtype() == preserves


def test_load_hooks_are_found():
    optimizer = adamite.Adam(parameters())
    optimizer.register_load_state_dict_pre_hook(print)
    optimizer.register_load_state_dict_post_hook(repr)
    assert [*_torch.load_pre_hooks(optimizer), *_torch.load_post_hooks(optimizer)] == [print, repr]


@pytest.mark.parametrize("unscales", [True, False])
def test_grad_scaler_leaves_unscaling_to_an_optimizer_that_offers(unscales):
    (param,) = parameters([()])
    optimizer, scaler = adamite.Adam([param]), torch.amp.GradScaler("cpu", init_scale=4.0)
    _torch.set_unscales_in_step(optimizer, unscales)
    scaler.scale(param).backward()
    scaler.step(optimizer)
    assert param.grad == (4 if unscales else 1)


def test_a_callback_runs_when_its_backward_ends():
    weight, seen = torch.ones((), requires_grad=True), []

    def hook(_):
        _torch.call_after_backward(lambda: seen.append(weight.grad.item()))
        seen.append(_torch.running_backward())

    weight.register_hook(hook)
    weight.backward(), weight.backward()
    assert seen[1::2] == [1, 2] and len({*seen[::2], _torch.running_backward()}) == 3
    assert _torch.running_backward() is None


def test_foreach_ops():
    tensors = [torch.ones(2)]
    _torch.foreach.add_(tensors, 2)
    assert tensors[0].tolist() == [3, 3]


@pytest.mark.parametrize(("decoupled", "expected"), [(True, 2 * (1 - 0.25) - 0.5), (False, 2 - 0.5)])
def test_fused_adam(decoupled, expected):
    param, grad, m, v, step = (torch.tensor(x) for x in (2.0, 1.0, 0.0, 0.0, 1.0))
    settings = {"lr": 0.5, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.5, "eps": 0.0}
    _torch.fused_adam(decoupled)(
        [param], [grad], [m], [v], [], [step], amsgrad=False, maximize=False, **settings
    )
    assert param.item() == pytest.approx(expected)


def test_sparse_parts_keep_duplicates():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in _torch.sparse_parts(tensor)] == [[[1, 1]], [2, 3]]


def test_a_write_raises_the_version():
    tensor = torch.ones(2)
    assert _torch.version(tensor) < _torch.version(tensor.add_(1))


def test_a_freed_tensor_is_not_virtual():
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    assert not _torch.is_virtual(freed)
    assert _torch.is_virtual(torch._efficientzerotensor(2))
    assert _torch.is_virtual(torch._to_functional_tensor(torch.ones(2)))


def test_dispatch_modes_can_be_set_aside():
    with PassThrough(), _torch.without_dispatch_modes():
        assert not _torch.dispatch_mode_is_active()


def test_a_dispatch_mode_is_seen():
    assert not _torch.dispatch_mode_is_active()
    with PassThrough():
        assert _torch.dispatch_mode_is_active()
