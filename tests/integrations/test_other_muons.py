"""Muon beside timm's and Keller Jordan's, and the checkpoints of his classes."""

import copy
from functools import partial

import muon as keller_jordan
import pytest
import torch
from helpers import assert_identical, assert_unchanged, parameters, params_of, snapshot, through_a_file, train
from oracle import orthogonalized
from packages import timms

import adamite

F64 = torch.float64


@pytest.mark.parametrize("steps", [3, 5, 10])
def test_polar_express_is_timms(steps, exact_muon, monkeypatch):
    shapes = [(4, 9), (12, 5), (20, 2, 2, 2)]
    settings = {"lr": 0.1, "weight_decay": 0.1, "nesterov": True, "adjust_lr_fn": "original"}
    settings |= {"ns_coefficients": "polar_express", "ns_steps": steps}
    theirs = timms("Muon")(parameters(shapes, F64), **settings)
    module = type(theirs).step.__wrapped__.__wrapped__.__globals__
    in_float64 = partial(module["zeropower_via_newtonschulz"], dtype=F64)
    monkeypatch.setitem(module, "zeropower_via_newtonschulz", in_float64)
    ours = adamite.Muon([{"params": parameters(shapes, F64), "use_muon": True}], **settings)
    torch.testing.assert_close(params_of(train(ours, 3)), params_of(train(theirs, 3)))


@pytest.fixture
def exact(monkeypatch, exact_muon):
    def iterate(matrices, steps):
        return torch.stack([*map(orthogonalized, matrices.reshape(-1, *matrices.shape[-2:]))]).view_as(
            matrices
        )

    update = keller_jordan.muon_update
    monkeypatch.setattr(keller_jordan, "zeropower_via_newtonschulz5", iterate)
    # His repository has this `reshape`, and the release lacks it.
    monkeypatch.setattr(
        keller_jordan, "muon_update", lambda grad, *x, **y: update(grad, *x, **y).reshape(grad.shape)
    )


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


def groups_of(params, has_adam):
    hidden = {"params": params[:-2], "use_muon": True}
    return [{"params": params[-2:], "use_muon": False}, hidden] if has_adam else [hidden]


def his(name, params):
    has_adam = name.endswith("AuxAdam")
    return getattr(keller_jordan, name)(groups_of(params, True) if has_adam else params[:-2])


def fit(optimizer, params, steps):
    """The gradients go by the model's order, which his distributed classes do not keep."""
    for step in steps:
        for param in params:
            param.grad = (param.detach() * (step + 3)).sin()
        optimizer.step()
    return params


@pytest.mark.parametrize(
    "name", ["SingleDeviceMuon", "SingleDeviceMuonWithAuxAdam", "Muon", "MuonWithAuxAdam"]
)
@pytest.mark.parametrize("way", ["file", "from_torch"])
@pytest.mark.filterwarnings("error")
def test_a_run_of_keller_jordans_goes_on(name, way, exact, one_rank):
    params = parameters([(4, 9), (12, 5), (3, 8, 4), (4, 9), (20, 3, 1, 1), (7,), (9, 4)], F64)
    fit(theirs := his(name, params), params, range(3))
    copies = copy.deepcopy(params)
    if way == "file":
        ours = adamite.Muon(groups_of(copies, name.endswith("AuxAdam")), nesterov=False, ns_steps=2)
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    else:
        original = his(name, copies)
        original.load_state_dict(through_a_file(theirs.state_dict()))
        ours = adamite.from_torch(original)
    assert type(ours) is adamite.Muon
    torch.testing.assert_close(fit(ours, copies, range(3, 6)), fit(theirs, params, range(3, 6)))


def test_a_file_with_one_ranks_momenta_loads_with_a_warning(one_rank):
    params = parameters([(2, 3), (6, 3), (4, 3), (5, 3), (3, 3)])
    saved = train(keller_jordan.Muon(params), 1).state_dict()
    del saved["state"][1], saved["state"][3]
    ours = adamite.Muon(params)
    with pytest.warns(UserWarning, match="only the momenta of rank 0 of 2"):
        ours.load_state_dict(saved)
    assert_identical(
        [ours.state[params[index]]["momentum_buffer"] for index in (1, 2, 0)],
        [state["momentum_buffer"] for state in saved["state"].values()],
    )


def test_a_shape_that_he_sees_in_another_way_is_refused():
    theirs = train(keller_jordan.SingleDeviceMuon(parameters([(2, 2, 2, 3, 3)])), 1)
    with pytest.raises(ValueError, match=r"shape \(2, 2, 2, 3, 3\) for a batch"):
        adamite.from_torch(theirs)


def test_another_projects_muon_py_is_not_taken_for_his():
    kind = type("Muon", (torch.optim.Optimizer,), {"__module__": "muon"})
    with pytest.raises(TypeError, match="only the Muon of the package muon-optimizer"):
        adamite.from_torch(kind(parameters([(3, 3)]), {"lr": 0.02, "momentum": 0.9, "wd": 0.1}))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop])
def test_other_optimizers_with_a_momentum_are_not_taken_for_his(kind):
    saved = train(kind(parameters([(3, 3)]), momentum=0.9), 1).state_dict()
    before = snapshot(ours := adamite.Muon(parameters([(3, 3)])))
    with pytest.raises(ValueError, match="did not save it"):
        ours.load_state_dict(saved)
    assert_unchanged(ours, before)
