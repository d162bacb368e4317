"""Kernels write through remembered addresses, so every change to a tensor has to be noticed."""

from types import SimpleNamespace

import pytest
import torch
from helpers import assert_agree, assert_identical, parameters, reference, train
from internals import Batch, Examination, Options, StateOptions, guard, rule_of

import adamite


class Subclass(torch.Tensor):
    pass


def rebind(view):
    return lambda x: setattr(x, "data", view(x.data))


CHANGES = {
    "shape": rebind(lambda x: x.view(2, 2, 2, 4, 1)),
    "last stride": lambda x: x.as_strided_(x.shape, (16, 8, 4, 2, 0)),
    "dimensions": lambda x: x.unsqueeze_(0),
    "dtype": rebind(lambda x: x.view(torch.float64)),
    "negation": rebind(torch._neg_view),
    "conjugation": rebind(torch.conj),
    "freed storage": lambda x: x.untyped_storage().resize_(0),
    "type": lambda x: setattr(x, "__class__", Subclass),
    "swap": lambda x: torch.utils.swap_tensors(x, torch.zeros(3)),
}
# A gradient may move, since its address is read on every step.
MOVES = {
    "offset": lambda x: x.as_strided_(x.shape, x.stride(), 1),
    "new storage": rebind(torch.clone),
    "moved storage": lambda x: x.share_memory_(),
}


def tensor():
    return torch.zeros(40, dtype=torch.complex64)[:32].view([2] * 5).data


@pytest.fixture
def batch():
    options, group = Options(rule_of(adamite.Adam), StateOptions()), {"lr": 0.1, "betas": (0.9, 0.999)}
    group |= {"eps": 1e-8, "weight_decay": 0.0}
    states = [{"step": torch.zeros(()), "exp_avg": tensor(), "exp_avg_sq": tensor()} for _ in range(3)]
    params, grads = ([tensor() for _ in range(3)] for _ in range(2))
    return Batch(params, grads, states, range(3), [0] * 3, [options], [group])


@pytest.fixture(params=[0, 1, 3], ids=["new", "used once", "used often"])
def sight(request, batch):
    """A guard compares whole blocks of parameters at once after its second use."""
    uses, slots = request.param, batch.options_of(0).slots(batch.params[0], batch.group_of(0), {})
    params = [Examination(batch, index, slots).param_for(batch, index, False) for index in range(3)]
    find_stale = guard.Guard(params).find_stale

    def sight():
        changed = find_stale(batch, written := [])
        return SimpleNamespace(changed=changed, written=written, grad_addresses=batch.grad_addresses)

    assert not any([sight().changed for _ in range(uses)])  # noqa: C419
    return sight


def test_new_values_are_no_change(batch, sight):
    batch.params[1].add_(1)
    seen = sight()
    assert seen.changed == []
    arrays = [
        *batch.params,
        *(tensor for state in batch.states for key, tensor in state.items() if key != "step"),
    ]
    assert sorted(map(id, seen.written)) == sorted(map(id, arrays))


@pytest.mark.parametrize("change", CHANGES | MOVES)
@pytest.mark.parametrize("key", ["param", "grad", "exp_avg_sq"])
def test_every_change_shows(batch, sight, key, change):
    (CHANGES | MOVES)[change]({"param": batch.params[1], "grad": batch.grads[1], **batch.states[1]}[key])
    seen = sight()
    if key == "grad" and change in MOVES:
        assert (seen.changed, seen.grad_addresses) == ([], [grad.data_ptr() for grad in batch.grads])
    else:
        assert seen.changed == [1]


@pytest.mark.parametrize("other", [None, [0.0], 0.0, torch.zeros(()), torch.zeros((), dtype=torch.float64)])
def test_another_counter_shows(batch, sight, other):
    batch.states[2]["step"] = other
    assert sight().changed == [2]


def test_a_missing_slot_and_another_order_show(batch, sight):
    batch.params.reverse()
    assert sight().changed == [0, 2]
    del batch.states[1]["exp_avg"]
    assert sight().changed == [0, 1, 2]


@pytest.mark.parametrize("count", [1, 8])
def test_a_copy_on_write_clone_keeps_its_values(count):
    params = [torch.ones(4, requires_grad=True) for _ in range(count)]
    optimizer = adamite.Adam(params, lr=0.25)
    for param in params:
        param.grad = torch.ones(4)
    optimizer.step(), optimizer.step()
    clone, before = torch._lazy_clone(params[0].detach()), params[0].detach().clone()
    optimizer.step()
    assert_identical(clone, before)
    torch.testing.assert_close(params[0].detach(), before - 0.25)


@pytest.mark.parametrize("moved", [0, 31, 32, 40, 41, 99])
def test_a_moved_tensor_is_followed_in_every_block(moved):
    params = parameters([(0,) if index == 40 else (3,) for index in range(100)])
    theirs, ours = train(reference("AdamW", params), 4), train(adamite.AdamW(params), 3)
    old, params[moved].data = params[moved].data, params[moved].data.clone()
    before = old.clone()
    assert_agree(train(ours, 1, 3), theirs)
    assert_identical(old, before)
