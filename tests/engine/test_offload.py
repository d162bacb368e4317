"""`offload_state`: where the state lies, and that the host keeps off it while a step is queued."""

import copy
import gc
import mmap
import os
import pickle
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    ROWS,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    row_gradient,
    snapshot,
    through_a_file,
    train,
    train_rows,
)
from internals import offload, trial
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import adamite

SHAPES = [(5, 7)]
PACKED_MASTER = {"state_dtype": "packed", "master_weights": True}
pytestmark = pytest.mark.filterwarnings(
    "error:Adamite is using", "error::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture
def gpu(gpu):
    if gpu.device == "cuda":
        gc.collect()  # Or an earlier test's state could be released in the middle of this one.
    gpu.allow_offloading()
    yield gpu
    if gpu.device == "cpu":
        gpu.release_offloaded_state()


only_stand_in = pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)


def pair(gpu, steps=1, dtype=torch.bfloat16, shapes=SHAPES, **options):
    """An optimizer with offloaded state and its twin without."""
    return [
        train(adamite.AdamW(parameters(shapes, dtype, gpu.device), offload_state=offloads, **options), steps)
        for offloads in (True, False)
    ]


def arrays_of(optimizer):
    return [x for state in optimizer.state.values() for key, x in state.items() if key != "step"]


def assert_offloaded(optimizer):
    assert arrays_of(optimizer)
    for array in arrays_of(optimizer):
        assert array.is_cpu and offload.device_of(array) == params_of(optimizer)[0].device
        assert params_of(optimizer)[0].is_cpu or array.is_pinned()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"amsgrad": True, "fused": True, "max_grad_norm": 1.0}),
        (torch.bfloat16, PACKED_MASTER),
        (torch.float16, {"master_weights": True}),
        (torch.complex64, {}),
    ],
    ids=str,
)
def test_every_array_is_on_the_host_and_the_bits_are_the_same(gpu, dtype, options):
    ours, twin = pair(gpu, 2, dtype, [(1030,), (), (3, 2)], **options)
    assert_offloaded(ours)
    assert_same_bits(ours, twin)
    assert paths_taken(ours) == {"triton"} and "with offloaded state" in adamite.explain(ours)


def test_float32_weights_and_the_average_wait_for_a_queued_step(gpu):
    def uses(optimizer):
        model = torch.nn.ParameterList(params_of(optimizer))

        def shown():
            with adamite.ema_weights(optimizer):
                return model[0].detach().clone()

        def loaded():
            adamite.load_master_state_dict(model, optimizer, {"0": torch.full(SHAPES[0], 0.1)})
            return 0

        exports = adamite.master_state_dict, adamite.ema_state_dict
        return *(partial(export, model, optimizer) for export in exports), shown, loaded

    ours, twin = pair(gpu, lr=0.1, master_weights=True, ema_decay=0.5)
    for number, (use, expected) in enumerate(zip(uses(ours), uses(twin)), 1):
        train(twin, 1, number), give_gradients(params_of(ours), number)
        with gpu.busy(may_wait=True):
            ours.step()
            found = use()
        assert_identical(found, expected())
        assert_same_bits(ours, twin)
    assert_offloaded(ours)


def test_a_cpu_parameter_is_left_as_it_is():
    ours, twin = (train(adamite.AdamW(parameters(), offload_state=x, foreach=True), 2) for x in (True, False))
    assert_same_bits(ours, twin)
    assert not any(map(offload.device_of, arrays_of(ours)))


def test_a_group_can_opt_out_and_an_empty_parameter_needs_nothing(gpu):
    table, empty, weight = parameters([(ROWS, 2), (0, 3), (9,)], device=gpu.device)
    groups = [{"params": [table], "offload_state": False}, {"params": [empty, weight]}]
    ours = train(adamite.AdamW(groups, offload_state=True), 1)
    assert [bool(offload.device_of(state["exp_avg"])) for state in ours.state.values()] == [
        False,
        False,
        True,
    ]


def test_a_sparse_table_trains_beside_offloaded_state_once_its_group_opts_out(gpu):
    def run(device, offloads):
        table, weight = parameters([(ROWS, 2), (9,)], device=device)
        groups = [{"params": [table], "sparse": "lazy", "offload_state": False}, {"params": [weight]}]
        optimizer = adamite.AdamW(groups, offload_state=offloads)
        table.grad = row_gradient(table, [1, 5, 1])
        give_gradients([weight], 0)
        optimizer.step()
        return optimizer

    ours = run(gpu.device, True)
    assert [bool(offload.device_of(x["exp_avg"])) for x in ours.state.values()] == [False, True]
    assert_agree(ours, run("cpu", False))


def test_the_state_has_its_parameters_strides(gpu):
    weight = torch.randn(2, 3, 4, 5, device=gpu.device).to(memory_format=torch.channels_last).requires_grad_()
    weight.grad = torch.ones_like(weight)
    optimizer = adamite.AdamW([weight], offload_state=True)
    optimizer.step()
    assert [array.stride() for array in arrays_of(optimizer)] == [weight.stride()] * 2


def test_the_option_is_pickled_but_is_in_no_state_dict(gpu):
    ours, twin = pair(gpu, **PACKED_MASTER)
    ours.param_groups[0]["offload_state"] = True
    saved = through_a_file(ours.state_dict())
    assert saved["param_groups"] == twin.state_dict()["param_groups"]
    assert saved["state"][0]["packed_moments"].untyped_storage().nbytes() == 2 * 5 * 7

    twin.load_state_dict(saved)
    assert not any(map(offload.device_of, arrays_of(twin)))
    unpickled = train(pickle.loads(pickle.dumps(ours)), 1, 1)
    assert_offloaded(unpickled)
    assert_same_bits(unpickled, train(twin, 1, 1))


@pytest.mark.parametrize("options", [{}, {"state_dtype": "packed"}], ids=str)
def test_a_load_goes_straight_to_the_host(gpu, options):
    saved = train(reference("AdamW", parameters(SHAPES)), 2).state_dict()
    ours, twin = pair(gpu, 0, torch.float32, **options)
    if gpu.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    ours.load_state_dict(saved)
    assert gpu.device != "cuda" or torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert_offloaded(ours)

    addresses = [array.data_ptr() for array in arrays_of(ours)]
    ours.load_state_dict(ours.state_dict())
    twin.load_state_dict(saved)
    assert_same_bits(train(ours, 1, 2), train(twin, 1, 2))
    assert [array.data_ptr() for array in arrays_of(ours)] == addresses


def test_state_that_a_framework_has_moved_goes_back(gpu):
    ours, twin = pair(gpu)
    for state in ours.state.values():
        state["exp_avg"], state["exp_avg_sq"] = (
            state["exp_avg"].to(gpu.device, copy=True),
            state["exp_avg_sq"].clone(),
        )
    assert_same_bits(train(ours, 1, 1), train(twin, 1, 1))
    assert_offloaded(ours)


def test_under_compile_the_step_runs_eagerly(gpu):
    torch.compiler.reset()
    ours, twin = pair(gpu, 0)
    step = torch.compile(ours.step, backend="aot_eager")
    for number in range(2):
        give_gradients(params_of(ours), number)
        step()
    assert_offloaded(ours)
    assert_same_bits(ours, train(twin, 2))


def test_a_graph_replays_it(gpu):
    ours, twin = pair(gpu, capturable=True)

    def iteration():
        yield
        ours.step()

    gpu.capture(iteration)()
    twin.step()
    assert_identical(snapshot(ours)["state"], snapshot(twin)["state"])


# Ordering


def test_a_steady_step_does_not_wait(gpu):
    ours, twin = pair(gpu)
    with gpu.busy():
        ours.step()
        ours.step()
    twin.step(), twin.step()
    assert_identical(snapshot(ours)["state"], snapshot(twin)["state"])


def loaded_elsewhere(optimizer):
    """From the live tensors, which nothing has waited for."""
    other = adamite.AdamW(params_of(optimizer), state_dtype=torch.float32)
    groups = [{**optimizer.param_groups[0], "params": [0]}]
    other.load_state_dict({"state": dict(enumerate(optimizer.state.values())), "param_groups": groups})
    return arrays_of(other)


def seen_by_a_hook(optimizer):
    seen = []
    optimizer.register_state_dict_pre_hook(lambda optimizer: seen.extend(copy.deepcopy(arrays_of(optimizer))))
    optimizer.state_dict()
    return seen


READERS = {
    "state_dict": lambda optimizer: copy.deepcopy(optimizer.state_dict()["state"]),
    "a hook": seen_by_a_hook,
    "pickle": lambda optimizer: arrays_of(pickle.loads(pickle.dumps(optimizer))),
    "deepcopy": lambda optimizer: arrays_of(copy.deepcopy(optimizer)),
    "torch_state_dict": lambda optimizer: adamite.torch_state_dict(optimizer)["state"],
    "master_parameters": lambda optimizer: list(optimizer.master_parameters()),
    "another optimizer's load": loaded_elsewhere,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_reading_waits_for_the_queued_step(gpu, read):
    ours, twin = pair(gpu, **PACKED_MASTER)
    twin.step()
    with gpu.busy(may_wait=True):
        ours.step()
        found = read(ours)
    assert_identical(found, read(twin))


@pytest.mark.parametrize(
    "change", [{"offload_state": False}, {"amsgrad": True}, {"state_dtype": "packed"}], ids=str
)
def test_a_change_of_options_waits_before_it_copies(gpu, change):
    ours, twin = pair(gpu)
    twin.step()
    twin.param_groups[0].update(change)
    twin.step()
    with gpu.busy(may_wait=True):
        ours.step()
        ours.param_groups[0].update(change)
        ours.step()
    assert_identical(snapshot(ours)["state"], snapshot(twin)["state"])


def test_a_load_waits_before_its_hooks_run(gpu):
    ours, twin = pair(gpu)
    saved, seen = snapshot(ours), []
    ours.register_load_state_dict_pre_hook(lambda *_: seen.extend(copy.deepcopy(arrays_of(ours))))
    twin.step()
    with gpu.busy(may_wait=True):
        ours.step()
        ours.load_state_dict(saved)
    assert_identical(seen, arrays_of(twin))
    assert_identical(snapshot(ours)["state"], saved["state"])


@pytest.mark.parametrize("how", ["clear", "delete"])
def test_dropped_state_is_released_after_the_queued_step(gpu, how):
    ours, twin = pair(gpu)
    weights, releases = params_of(ours), offload.Region.releases
    twin.step()
    with gpu.busy(may_wait=True):
        ours.step()
        if how == "clear":
            ours.state.clear()
        else:
            del ours
        gc.collect()
        assert offload.Region.releases > releases
    assert_identical(weights, params_of(twin))


@only_stand_in
def test_memory_is_not_released_during_a_capture_or_by_a_forked_child(gpu, monkeypatch):
    device, pinned = torch.device("cpu"), len(gpu.pinned)
    for owner, name, value in ((gpu, "_is_capturing", True), (os, "getpid", lambda: -1)):
        region = offload.Region(8, device)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            del region
    assert len(gpu.pinned) == pinned + 2


@only_stand_in
def test_ordinary_memory_at_an_address_that_was_pinned_is_noticed(gpu):
    ours, twin = pair(gpu, dtype=torch.float32)
    region = offload._regions[arrays_of(ours)[0].data_ptr()]
    # The pages stay mapped, which is how it looks when the system hands the same address out again.
    region.__del__()
    region._pinned_by = None
    offload._regions.clear(), offload._shared.clear()
    assert_same_bits(train(ours, 1, 1), train(twin, 1, 1))
    assert_offloaded(ours)


@only_stand_in
@pytest.mark.parametrize("size", [1000, 12 * mmap.PAGESIZE - 2, 12 * mmap.PAGESIZE + 2, (1 << 22) + 2])
def test_the_host_memory_is_within_a_tenth_of_the_state(gpu, size):
    param, count = torch.empty(size // 2), 20_000_000 // size
    arrays = [offload.zeros_like(param, torch.int16) for _ in range(count)]
    assert size * count <= sum(gpu.pinned.values()) <= 1.1 * size * count
    assert all(array.data_ptr() % 16 == 0 for array in arrays)
    del arrays
    assert not gpu.pinned


# Refusals


@pytest.mark.parametrize("path", [{"foreach": True}, {"foreach": False}, {"fused": False}], ids=str)
def test_other_paths_are_refused(gpu, path):
    ours, _ = pair(gpu)
    ours.param_groups[0].update(path)
    before = snapshot(ours)
    with pytest.raises(
        RuntimeError, match="parameter 0 of group 0: offload_state=True needs the Triton kernel"
    ):
        ours.step()
    assert_unchanged(ours, before)
    assert paths_taken(ours) == {"none"}


@pytest.mark.parametrize("cause", ["gaps", "shares memory"])
def test_a_tensor_that_the_kernel_cannot_take_is_refused(gpu, cause):
    values = torch.ones(8, device=gpu.device)
    views = [values[::2]] if cause == "gaps" else [values[:6], values[2:]]
    ours = adamite.AdamW([view.detach().requires_grad_() for view in views], offload_state=True)
    with pytest.raises(RuntimeError, match=f"offload_state=True needs the Triton kernel.*{cause}"):
        train(ours, 1)
    assert not ours.state and values.eq(1).all()


@pytest.mark.parametrize("sparse", ["lazy", "rowwise"])
def test_sparse_gradients_are_refused(gpu, sparse):
    ours = adamite.AdamW(parameters([(ROWS, 2)], device=gpu.device), sparse=sparse, offload_state=True)
    with pytest.raises(RuntimeError, match="sparse gradient cannot be used with offload_state"):
        train_rows(ours, 1)
    assert not ours.state


def test_a_dtensor_is_refused_by_a_step_and_by_a_load(gpu):
    dist.init_process_group(gpu.collectives, store=dist.HashStore(), rank=0, world_size=1)
    try:
        whole = torch.ones(4, device=gpu.device)
        param = torch.nn.Parameter(distribute_tensor(whole, init_device_mesh(gpu.device, (1,)), [Shard(0)]))
        param.grad = torch.ones_like(param)
        ours = adamite.AdamW([param], offload_state=True)
        with pytest.raises(RuntimeError, match=r"offload_state.*DTensor.*CPUOffloadPolicy"):
            ours.step()
        with pytest.raises(ValueError, match=r"offload_state.*DTensor"):
            ours.load_state_dict(train(reference("AdamW", [whole]), 1).state_dict())
        assert not ours.state and paths_taken(ours) == {"none"}
    finally:
        dist.destroy_process_group()


def test_another_kind_of_device_is_refused():
    ours = adamite.AdamW(parameters(device="meta"), offload_state=True)
    with pytest.raises(RuntimeError, match="offload_state=True needs a CUDA device, not meta"):
        train(ours, 1)


@only_stand_in
def test_a_device_that_sees_the_host_at_other_addresses_is_refused(gpu, monkeypatch):
    from internals import device_code

    monkeypatch.setattr(device_code, "store_own_address", {(1,): lambda word, **options: word.fill_(4096)})
    with pytest.raises(RuntimeError, match="does not see pinned memory at the host's address"):
        pair(gpu)


@only_stand_in
def test_without_triton_it_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(trial, "failure", Mock(return_value="the Triton kernel could not be built"))
    with pytest.raises(RuntimeError, match=r"offload_state=True needs the Triton kernel.*could not be built"):
        pair(gpu)


@only_stand_in
def test_memory_that_cannot_be_pinned_is_named(gpu, monkeypatch):
    class OutOfMemory(torch.cuda.CudaError):
        __init__ = RuntimeError.__init__

    monkeypatch.setattr(offload, "pin", Mock(side_effect=OutOfMemory("out of memory")))
    with pytest.raises(
        RuntimeError, match=r"parameter 0 of group 0: offload_state.* host memory: out of memory"
    ):
        pair(gpu)
