"""Checkpoints that bitsandbytes has saved. Nothing here imports it."""

import copy

import pytest
import torch
from helpers import (
    RECORDINGS,
    assert_are_nearest,
    assert_identical,
    assert_unchanged,
    params_of,
    snapshot,
    train,
)
from torch.utils._python_dispatch import TorchDispatchMode

import adamite

FILES = {
    file.stem: torch.load(file, map_location="cpu", weights_only=True)
    for file in sorted((RECORDINGS / "bitsandbytes").glob("*.pt"))
}
ADAMS = ["Adam8bit", "AdamW8bit", "PagedAdamW8bit", "Adam32bit", "AdamW32bit", "PagedAdamW32bit"]
NESTED = "__bnb_optimizer_quant_state__"


@pytest.fixture(params=FILES)
def cases(request):
    return copy.deepcopy(FILES[request.param])


def build(case, kind=adamite.AdamW, device="cpu", **options):
    return kind([torch.nn.Parameter(param.to(device, copy=True)) for param in case["params"]], **options)


def loaded(case, *arguments, **options):
    optimizer = build(case, *arguments, **options)
    optimizer.load_state_dict(case["state_dict"])
    return optimizer


def step_on(optimizer, case):
    for param, grad in zip(params_of(optimizer), case["grads"]):
        param.grad = grad.to(param.device)
    optimizer.step()
    return [param.detach().cpu() for param in params_of(optimizer)]


def tensors_of(case):
    state = case["state_dict"]["state"][0]
    return state.get(NESTED, state)


@pytest.mark.parametrize("name", ADAMS)
def test_the_moments_are_its_own_and_the_next_step_is_too(cases, name):
    case, before = cases[name], copy.deepcopy(cases[name]["state_dict"]["state"])
    optimizer = loaded(case)
    expected = [{"step": torch.tensor(5.0), "exp_avg": m, "exp_avg_sq": v} for m, v in case["moments"]]
    assert_identical(list(optimizer.state.values()), expected)
    assert optimizer.param_groups[0].keys() == build(case).param_groups[0].keys()
    torch.testing.assert_close(step_on(optimizer, case), case["params_after"], rtol=0, atol=2e-6)
    assert_identical(case["state_dict"]["state"], before)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit", "AdamW8bit, bfloat16"])
@pytest.mark.parametrize("state_dtype", [None, torch.float32, torch.bfloat16, "packed"], ids=str)
def test_it_loads_into_every_state_dtype(cases, name, state_dtype, device):
    case = cases[name]
    optimizer = loaded(case, device=device, state_dtype=state_dtype)
    for (param, state), (m, v) in zip(optimizer.state.items(), case["moments"]):
        if state_dtype == "packed":
            assert state.keys() == {"step", "packed_moments"}
            assert_are_nearest(state, {"exp_avg": m, "exp_avg_sq": v})
        else:
            dtype = state_dtype or param.dtype
            assert_identical([state["exp_avg"], state["exp_avg_sq"]], [m.to(dtype), v.to(dtype)])
    assert [state["step"] for state in train(optimizer, 1).state.values()] == [6, 6]


def test_its_adam_decays_as_adamw_does(cases):
    case = cases["Adam8bit"]
    with pytest.warns(UserWarning, match="from L2 to decoupled"):
        optimizer = loaded(case, adamite.Adam)
    torch.testing.assert_close(step_on(optimizer, case), case["params_after"], rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("Lion8bit", "AdamW", "one moment"),
        ("AdEMAMix8bit", "AdamW", "AdEMAMix"),
        ("LAMB8bit", "AdamW", "max_unorm"),
        ("AdamW8bit, channels_last", "AdamW", "channels_last"),
        ("AdamW32bit, channels_last", "AdamW", "channels_last"),
        ("AdamW8bit", "RAdam", "saved by Adam or AdamW"),
        ("AdamW8bit", "NAdam", "saved by Adam or AdamW"),
    ],
)
def test_what_would_go_on_by_other_maths_is_refused(cases, name, kind, cause):
    optimizer = train(build(cases[name], getattr(adamite, kind)), 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(cases[name]["state_dict"])
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(
    ("key", "spoil"),
    [
        ("state1", lambda x: x.t().contiguous()),
        ("state1", torch.Tensor.float),
        ("state1", lambda x: None),
        ("state2", torch.Tensor.tolist),
        ("qmap1", lambda x: x[1:]),
        ("absmax2", lambda x: x[1:]),
        ("absmax1", lambda x: None),
    ],
)
def test_a_damaged_entry_is_named(cases, key, spoil):
    case = cases["AdamW8bit"]
    tensors_of(case)[key] = spoil(tensors_of(case)[key])
    with pytest.raises(ValueError, match=f"parameter 0 of group 0: .*{key}"):
        loaded(case)


def test_a_users_own_state1_is_not_taken_for_its():
    saved = train(build({"params": [torch.ones(3)]}), 1).state_dict()
    saved["state"][0]["state1"] = torch.ones(2)
    optimizer = loaded({"params": [torch.ones(3)], "state_dict": saved})
    assert_identical(optimizer.state_dict()["state"], saved["state"])


class Float32Sizes(TorchDispatchMode):
    """The size of each new float32 tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = all(output.alias_info is None for output in func._schema.returns)
        if (
            is_new
            and isinstance(result, torch.Tensor)
            and result.dtype == torch.float32
            and not result.is_meta
        ):
            self.seen.append(result.numel())
        return result


@pytest.mark.parametrize("block", [256, 2048])
@pytest.mark.parametrize(("state_dtype", "whole"), [("packed", 0), (torch.bfloat16, 0), (None, 2)], ids=str)
def test_a_large_tensor_is_decoded_in_pieces(block, state_dtype, whole):
    """It is laid out as the files of older releases are: flat, and before 0.44 with the larger blocks."""
    shape, tables = (1100, 1001), tensors_of(FILES["0.51.0-cpu"]["AdamW8bit"])
    state, moments = {"step": 3}, {}
    for number, key, lowest in ((1, "exp_avg", 0), (2, "exp_avg_sq", 200)):
        codes, table = torch.randint(lowest, 256, shape, dtype=torch.uint8), tables[f"qmap{number}"]
        scales = torch.rand(-(-codes.numel() // block)) + 1
        state |= {f"state{number}": codes, f"qmap{number}": table, f"absmax{number}": scales}
        moments[key] = table[codes.long()] * scales[torch.arange(codes.numel()).view(shape) // block]
    groups = [{"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "params": [0]}]

    optimizer = build({"params": [torch.zeros(shape)]}, state_dtype=state_dtype)
    with Float32Sizes() as sizes:
        optimizer.load_state_dict({"state": {0: state}, "param_groups": groups})
    assert sum(size > codes.numel() / 2 for size in sizes.seen) == whole

    expected = build({"params": [torch.zeros(shape)]}, state_dtype=state_dtype)
    expected.load_state_dict({"state": {0: {"step": 3, **moments}}, "param_groups": groups})
    assert_identical(optimizer.state_dict()["state"], expected.state_dict()["state"])
