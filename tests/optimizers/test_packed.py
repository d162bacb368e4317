"""`state_dtype="packed"` in training: with every path and option, and through checkpoints and edits."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    FUSED,
    RECORDINGS,
    ROWS,
    assert_are_nearest,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    snapshot,
    through_a_file,
    train,
    train_rows,
)
from torch.utils._python_dispatch import TorchDispatchMode

import adamite

PACKED = {"state_dtype": "packed"}
SHAPES = [(25, 40), (37,), ()]
# `(dtype, further options, bytes a parameter)`
KINDS = {
    "float32": (torch.float32, {}, 10),
    "master": (torch.bfloat16, {"master_weights": True}, 8),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True}, 6),
}
each_kind = pytest.mark.parametrize(("dtype", "options", "size"), KINDS.values(), ids=KINDS)


@pytest.fixture
def path(path):
    if path.name == "torch-fused":  # Its operator has no such format, so `fused=True` takes our kernel.
        return FUSED._replace(arguments={"fused": True})
    return path


def flat(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


def codes(optimizer):
    return flat(optimizer.state[param]["packed_moments"] for param in params_of(optimizer))


def assert_nearly_the_same_bits(ours, theirs):
    """A path may round a product another way. Now and then that tips an element to the next code."""
    assert (codes(ours) != codes(theirs)).float().mean() < 0.005
    weights = [flat(optimizer.master_parameters()) for optimizer in (ours, theirs)]
    assert torch.isclose(*weights).float().mean() > 0.995


def assert_follows(ours, theirs, start, within):
    """The distance between two runs, as a share of the distance that they have come."""
    ours, theirs = flat(params_of(ours)), flat(params_of(theirs))
    assert (ours - theirs).norm() < within * (theirs - flat(start)).norm()


@each_kind
def test_the_state_is_one_int16_tensor_and_the_paths_agree(path, dtype, options, size):
    settings = {"lr": 0.01, "max_grad_norm": 5.0, **PACKED, **options}
    ours = train(path.optimizer("AdamW", path.params(SHAPES, dtype), **settings), 3)
    assert_nearly_the_same_bits(
        ours, train(adamite.AdamW(parameters(SHAPES, dtype), foreach=False, **settings), 3)
    )
    for param, state in ours.state.items():
        assert state.keys() - {"master_remainder"} == {"step", "packed_moments"}
        assert (state["packed_moments"].dtype, state["packed_moments"].shape) == (torch.int16, param.shape)
        arrays = [param, param.grad, *(x for key, x in state.items() if key != "step")]
        assert sum(x.nbytes for x in arrays) == size * param.numel()


def test_each_algorithm_follows_torch(path, algorithm):
    settings = {"lr": 0.01, "weight_decay": 0.01, "maximize": True}
    ours = path.optimizer(algorithm, path.params(SHAPES[:1]), **settings, **PACKED)
    theirs = reference(algorithm, parameters(SHAPES[:1]), **settings)
    # A step uses the moments before they are rounded, so the first is exact.
    torch.testing.assert_close(flat(params_of(train(ours, 1))), flat(params_of(train(theirs, 1))))
    assert_follows(train(ours, 7, 1), train(theirs, 7, 1), parameters(SHAPES[:1]), within=0.1)


@each_kind
@pytest.mark.parametrize("scale", [1.0, 1e6, math.inf])
def test_an_element_gets_the_same_bits_whatever_its_neighbours_hold(dtype, options, size, scale):
    """The CPU loop takes another way through a vector that holds a value beyond the range."""

    def run(length, outlier):
        param = torch.nn.Parameter(parameters([(96,)], dtype)[0].detach()[:length].clone())
        optimizer = adamite.AdamW([param], **PACKED, **options)
        for step in range(4):
            grad = torch.randn(96, generator=torch.Generator().manual_seed(step))
            grad[15::16] *= outlier
            param.grad = grad[:length].to(dtype)
            optimizer.step()
        return [flat(optimizer.master_parameters())[:15], codes(optimizer)[:15]]

    assert_identical(run(96, scale), run(15, 1.0))


def test_other_groups_and_wide_parameters_keep_ordinary_moments():
    def build(**options):
        params = [parameters([(9,)], dtype)[0] for dtype in (torch.float64, torch.complex64, torch.float32)]
        groups = [{"params": [*params[:2], *parameters([(9,)], torch.float16)], **options}]
        return train(adamite.AdamW([*groups, {"params": params[2:], "amsgrad": True}]), 3)

    ours, plain = build(**PACKED), build()
    states = [[optimizer.state[param] for param in params_of(optimizer)] for optimizer in (ours, plain)]
    assert states[0].pop(2).keys() == {"step", "packed_moments"}
    del states[1][2]
    assert_identical(*states)


@pytest.mark.parametrize(
    "option", [{"amsgrad": True}, {"sparse": "rowwise"}, {"differentiable": True}], ids=str
)
def test_options_that_cannot_work_are_refused_however_they_arrive(option):
    (name,) = option
    with pytest.raises(RuntimeError, match=f"state_dtype.*{name}"):
        adamite.Adam(parameters(), **PACKED, **option)
    optimizer = train(adamite.Adam(parameters(), **PACKED), 1)
    with pytest.raises(RuntimeError, match=f"state_dtype.*{name}"):
        optimizer.add_param_group({"params": parameters(), **option})
    optimizer.param_groups[0].update(option)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"state_dtype.*{name}"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_a_refused_step_does_not_pack_the_moments():
    optimizer = train(adamite.Adam(parameters(), amsgrad=True), 1)
    state = copy.deepcopy(optimizer.state_dict()["state"])
    optimizer.param_groups[0].update(PACKED)
    with pytest.raises(RuntimeError, match="amsgrad"):
        optimizer.step()
    assert_identical(optimizer.state_dict()["state"], state)


@pytest.mark.parametrize("arguments", [{}, {"foreach": False}], ids=["fused", "single"])
def test_sparse_rows(arguments):
    def build(**options):
        return train_rows(adamite.Adam(parameters([(ROWS, 40)]), sparse="lazy", **options), 4)

    ours = build(**PACKED, **arguments)
    assert paths_taken(ours) == {"single-tensor" if arguments else "fused rows"}
    assert_nearly_the_same_bits(ours, build(**PACKED, foreach=True))
    assert_follows(ours, build(), parameters([(ROWS, 40)]), within=0.1)
    assert codes(ours).view(ROWS, -1).any(1).nonzero().flatten().tolist() == [0, 1, 2, 3, 5, 7, 10]


def test_a_skipped_step_leaves_the_codes_alone(path):
    optimizer = train(path.optimizer("Adam", path.params([(37,)]), skip_nonfinite=True, **PACKED), 1)
    before = snapshot(optimizer)
    assert_unchanged(train(optimizer, 1, scale=math.inf), before)


def test_stepping_in_backward_gives_the_same_bits():
    def run(in_backward):
        torch.manual_seed(0)
        model = torch.nn.Linear(9, 7).bfloat16()
        optimizer = adamite.AdamW(model.parameters(), stochastic_rounding=True, **PACKED)
        if in_backward:
            adamite.step_in_backward(optimizer)
        for _ in range(3):
            model(torch.randn(4, 9).bfloat16()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    assert_same_bits(run(True), run(False))


@pytest.mark.parametrize("arguments", [{}, {"foreach": True}], ids=["operator", "traced"])
def test_compiled(arguments):
    torch.compiler.reset()
    ours, eager = (adamite.AdamW(parameters(SHAPES[:1]), **PACKED, **arguments) for _ in range(2))
    step = torch.compile(ours.step, fullgraph=True, backend="inductor" if arguments else "aot_eager")
    for number in range(3):
        give_gradients(params_of(ours), number)
        step()
    assert_nearly_the_same_bits(ours, train(eager, 3))


def test_pruning_by_index_keeps_each_elements_moments():
    optimizer = train(adamite.Adam(parameters(SHAPES[:1]), **PACKED), 3)
    (param,), kept = params_of(optimizer), torch.tensor([20, 3, 4, 11])
    moments = adamite.torch_state_dict(optimizer)["state"][0]
    param.data, param.grad = param.data[kept], None
    optimizer.state[param]["packed_moments"] = optimizer.state[param]["packed_moments"][kept]

    theirs = reference("Adam", [param])
    theirs.state[params_of(theirs)[0]] = {key: x[kept] if x.dim() else x for key, x in moments.items()}
    torch.testing.assert_close(params_of(train(optimizer, 1, 3)), params_of(train(theirs, 1, 3)))


# Checkpoints


@each_kind
def test_resuming_is_bit_exact(path, dtype, options, size):
    ours = train(path.optimizer("NAdam", path.params([(37,)], dtype), **PACKED, **options), 2)
    # The options come from the file.
    resumed = path.optimizer("NAdam", copy.deepcopy(params_of(ours)))
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    assert_same_bits(pickle.loads(pickle.dumps(ours)), ours)
    assert_same_bits(train(resumed, 1, 2), train(ours, 1, 2))


@pytest.mark.parametrize("kind", KINDS)
def test_a_recorded_checkpoint_loads_whole_and_continues(kind):
    case = torch.load(RECORDINGS / "packed" / "checkpoints.pt", weights_only=True)[kind]
    optimizer = adamite.AdamW([torch.nn.Parameter(param) for param in case["params"]])
    optimizer.load_state_dict(case["state_dict"])
    assert_identical(optimizer.state_dict()["state"], case["state_dict"]["state"])
    assert optimizer.state_dict()["param_groups"] == case["state_dict"]["param_groups"]
    torch.testing.assert_close(params_of(train(optimizer, 1, 3)), case["next_params"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchs_checkpoint_is_rounded_to_the_nearest_codes(algorithm, dtype):
    theirs = train(reference(algorithm, parameters(SHAPES, dtype)), 3)
    ours, before = getattr(adamite, algorithm)(params_of(theirs), **PACKED), snapshot(theirs)
    ours.load_state_dict(theirs.state_dict())
    for param in params_of(ours):
        assert_are_nearest(ours.state[param], theirs.state[param])
        assert ours.state[param].keys() - {"mu_product"} == {"step", "packed_moments"}
    assert_unchanged(theirs, before)


class Allocations(TorchDispatchMode):
    """Notes the size of each float tensor that an op makes, apart from views."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if (
            isinstance(result, torch.Tensor)
            and result.is_floating_point()
            and not (op.is_view or result.is_meta)
        ):
            self.sizes.append(result.numel())
        return result


def test_a_large_checkpoint_is_packed_in_pieces_and_laid_out_like_its_parameter():
    theirs = train(reference("Adam", parameters([(3, 601, 25, 25)])), 1)
    param = torch.nn.Parameter(torch.zeros(3, 601, 25, 25).to(memory_format=torch.channels_last))
    ours = adamite.Adam([param], **PACKED)
    with Allocations() as seen:
        ours.load_state_dict(theirs.state_dict())
    assert max(seen.sizes) < param.numel() / 2
    assert_are_nearest(ours.state[param], *theirs.state.values())
    assert ours.state[param]["packed_moments"].stride() == param.stride()


@pytest.mark.cuda
def test_only_the_packed_state_reaches_the_device():
    saved = train(reference("Adam", parameters([(1 << 22,)])), 1).state_dict()
    ours = adamite.Adam(parameters([(1 << 22,)], device="cuda"), **PACKED)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours.load_state_dict(saved)
    assert torch.cuda.max_memory_allocated() - before < 2.1 * (1 << 22)


@pytest.mark.parametrize("written", [torch.Tensor.tolist, torch.Tensor.numpy], ids=["lists", "numpy"])
def test_codes_that_are_not_tensors_load(written):
    ours = train(adamite.Adam(parameters(), **PACKED), 2)
    saved, resumed = (
        copy.deepcopy(ours.state_dict()),
        adamite.Adam(params_of(ours), state_dtype=np.str_("packed")),
    )
    for state in saved["state"].values():
        state["packed_moments"] = written(state["packed_moments"])
    resumed.load_state_dict(saved)
    assert_same_bits(resumed, ours)


@pytest.mark.parametrize("into", [PACKED, {"state_dtype": torch.float32}], ids=["packed", "float32"])
@pytest.mark.parametrize(
    ("options", "spoil", "message"),
    [
        (PACKED, lambda s: s.update(packed_moments=s["packed_moments"].bfloat16()), "packed_moments.*int16"),
        (PACKED, lambda s: s.update(packed_moments=s["packed_moments"].byte()), "packed_moments.*int16"),
        (
            PACKED,
            lambda s: s.update(packed_moments=s["packed_moments"][:2]),
            r"packed_moments has shape \(2,\)",
        ),
        (PACKED, lambda s: s.pop("packed_moments"), "has no '(packed_moments|exp_avg)'"),
        ({}, lambda s: s.update(exp_avg=s["exp_avg"][:1]), r"exp_avg has shape \(1,\)"),
        ({}, lambda s: s.pop("exp_avg_sq"), "has no 'exp_avg_sq'"),
    ],
    ids=["cast", "narrowed", "short", "missing", "short exp_avg", "missing exp_avg_sq"],
)
def test_spoilt_moments_are_refused_by_a_load_and_by_a_step(into, options, spoil, message):
    source, target = (train(adamite.Adam(parameters(), **each), 1) for each in (options, into))
    spoil(source.state[params_of(source)[1]])
    before = snapshot(target)
    with pytest.raises(ValueError, match=f"parameter 1 of group 0: .*{message}"):
        target.load_state_dict(source.state_dict())
    assert_unchanged(target, before)

    source.param_groups[0].update(into)
    before = copy.deepcopy([params_of(source), list(source.state.values())])
    with pytest.raises(RuntimeError, match=f"parameter 1 of group 0: .*{message}"):
        source.step()
    assert_identical([params_of(source), list(source.state.values())], before)


def test_a_checkpoint_with_amsgrad_is_refused():
    with pytest.raises(ValueError, match=r"group 0: state_dtype.*amsgrad"):
        adamite.Adam(parameters(), **PACKED).load_state_dict(
            reference("Adam", parameters(), amsgrad=True).state_dict()
        )


# Switching in mid-run


@pytest.mark.parametrize(("first", "then"), [(None, "packed"), ("packed", None), ("packed", torch.bfloat16)])
def test_a_switch_converts_the_moments_and_a_checkpoint_in_between_resumes(first, then):
    ours = train(adamite.Adam(parameters(SHAPES), state_dtype=first), 3)
    ours.param_groups[0]["state_dtype"] = then
    unsaved, resumed = copy.deepcopy(ours), adamite.Adam(copy.deepcopy(params_of(ours)))
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    for other in (unsaved, resumed):
        train(other, 3, 3)
    assert_same_bits(train(ours, 3, 3), unsaved)
    assert_same_bits(ours, resumed)

    assert_follows(ours, train(reference("Adam", parameters(SHAPES)), 6), parameters(SHAPES), within=0.1)
    for state in ours.state.values():
        assert state.keys() - {"step"} == (
            {"packed_moments"} if then == "packed" else {"exp_avg", "exp_avg_sq"}
        )


def test_the_moments_follow_a_model_to_float64():
    ours = train(adamite.Adam(parameters(), **PACKED), 3)
    saved = adamite.torch_state_dict(ours)
    for param in params_of(ours):
        param.data, param.grad = param.data.double(), None
    theirs = reference("Adam", params_of(ours))
    theirs.load_state_dict(saved)
    torch.testing.assert_close(params_of(train(ours, 2, 3)), params_of(train(theirs, 2, 3)))


def test_a_maximum_that_is_no_longer_used_goes_with_the_ordinary_moments():
    ours = train(adamite.Adam(parameters(), amsgrad=True), 1)
    ours.param_groups[0].update(PACKED, amsgrad=False)
    assert all(state.keys() == {"step", "packed_moments"} for state in train(ours, 1).state.values())


@pytest.mark.parametrize("written", ["Packed", "bfloat16", torch.float16, torch.int8])
def test_another_state_dtype_in_a_group_is_refused_by_the_step(written):
    ours = train(adamite.Adam(parameters()), 1)
    ours.param_groups[0]["state_dtype"] = written
    before = snapshot(ours)
    with pytest.raises(RuntimeError, match=f"state_dtype must be .* not {written!r}"):
        ours.step()
    assert_unchanged(ours, before)


# Edits and casts


@pytest.mark.parametrize("keys", [["exp_avg"], ["exp_avg", "exp_avg_sq"]], ids=str)
@pytest.mark.parametrize("then", ["step", "compiled step", "checkpoint", "export"])
def test_an_assigned_moment_takes_effect(keys, then):
    torch.compiler.reset()
    ours = adamite.Adam(parameters(), lr=0.1, **PACKED)
    if then == "compiled step":
        ours.step = torch.compile(ours.step, backend="aot_eager")
    theirs = reference("Adam", params_of(train(ours, 3)))
    theirs.load_state_dict(adamite.torch_state_dict(ours))
    for optimizer in (ours, theirs):
        for param, state in optimizer.state.items():
            state.update({key: torch.zeros_like(param) for key in keys})
    if then in ("checkpoint", "export"):
        saved = through_a_file(ours.state_dict() if then == "checkpoint" else adamite.torch_state_dict(ours))
        ours = adamite.Adam(params_of(ours), state_dtype=torch.float32)
        ours.load_state_dict(saved)
    torch.testing.assert_close(params_of(train(ours, 1, 3)), params_of(train(theirs, 1, 3)))
    assert all(("exp_avg" in state) != ("packed_moments" in state) for state in ours.state.values())


def test_zeroing_the_packed_moments_resets_both():
    ours, theirs = (
        train(x, 3)
        for x in (adamite.Adam(parameters(), state_dtype="packed"), reference("Adam", parameters()))
    )
    for param, twin in zip(params_of(ours), params_of(theirs)):
        twin.detach().copy_(param)
        ours.state[param]["packed_moments"].zero_()
        theirs.state[twin]["exp_avg"].zero_(), theirs.state[twin]["exp_avg_sq"].zero_()
    torch.testing.assert_close(params_of(train(ours, 1, 3)), params_of(train(theirs, 1, 3)))


def test_an_assigned_moment_of_the_wrong_shape_stops_the_step():
    ours = train(adamite.Adam(parameters(), **PACKED), 1)
    before, ours.state[params_of(ours)[1]]["exp_avg"] = copy.deepcopy(params_of(ours)), torch.zeros(1)
    with pytest.raises(RuntimeError, match="parameter 1 of group 0: exp_avg has shape"):
        ours.step()
    assert_identical(params_of(ours), before)


@pytest.mark.parametrize("into", [PACKED, {"state_dtype": torch.float32}], ids=["packed", "float32"])
def test_a_moment_that_an_earlier_release_ignored_does_not_come_back(into):
    saved = through_a_file(train(adamite.Adam(parameters(), **PACKED), 3).state_dict())
    clean, ours = (adamite.Adam(parameters(), **into) for _ in range(2))
    clean.load_state_dict(saved)
    saved["state"][0] |= dict.fromkeys(["exp_avg", "exp_avg_sq"], torch.zeros(5, 7))
    with pytest.warns(UserWarning, match="only the packed ones are loaded"):
        ours.load_state_dict(saved)
    assert_same_bits(ours, clean)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_codes_that_torchs_loader_has_cast_resume_where_that_lost_nothing(dtype):
    first = train(adamite.Adam(parameters(SHAPES, dtype), **PACKED), 3)
    theirs = torch.optim.Adam(copy.deepcopy(params_of(first)))
    theirs.load_state_dict(through_a_file(first.state_dict()))
    if dtype == torch.float32:
        assert_same_bits(train(adamite.from_torch(theirs), 2, 3), train(first, 2, 3))
    else:
        with pytest.raises(ValueError, match=f"packed_moments holds bits.*cast to {dtype}"):
            adamite.from_torch(theirs)


@pytest.mark.parametrize("value", [0.5, 2**15, math.nan])
def test_a_number_that_is_no_code_is_refused(value):
    ours = train(adamite.Adam(parameters(), **PACKED), 1)
    saved = through_a_file(ours.state_dict())
    saved["state"][1]["packed_moments"] = torch.full((33,), value)
    with pytest.raises(ValueError, match="packed_moments holds bits"):
        ours.load_state_dict(saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_joined_bucket_has_the_bits_of_its_tensors_taken_singly(dtype):
    def trained(foreach):
        params = parameters([(5, 7), (), (0,), (2, 3, 4, 5)], dtype)
        params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
        return train(adamite.AdEMAMix(params, state_dtype="packed", foreach=foreach), 4)

    assert_same_bits(trained(True), trained(False))
