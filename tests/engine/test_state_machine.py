"""Random histories of steps, saves, loads, path switches, layout changes and failures, beside torch."""

import copy

import pytest
import torch
from helpers import (
    assert_agree,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    snapshot,
    through_a_file,
)
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import adamite

SHAPES = [(4, 6), (3, 2, 5), (40, 3), (1, 1)]
indices = st.integers(0, len(SHAPES) - 1)
LAYOUTS = [
    lambda x: x.contiguous().clone(),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: torch.stack([x, x], -1)[..., 1],
    lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
]


class History(RuleBasedStateMachine):
    @initialize(algorithm=st.sampled_from(["Adam", "AdamW", "NAdam", "RAdam"]))
    def start(self, algorithm):
        self.algorithm, self.clock, self.saved = algorithm, 0, None
        self.ours, self.theirs = self.build(adamite), self.build(torch.optim, foreach=False)

    def build(self, library, **arguments):
        params = parameters(SHAPES, torch.float64)
        groups = [{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:], "betas": (0.4, 0.9)}]
        return getattr(library, self.algorithm)(groups, lr=0.01, **arguments)

    @rule(absent=st.sets(indices, max_size=2), layout=st.sampled_from(LAYOUTS), count=st.integers(1, 3))
    def step(self, absent, layout, count):
        for self.clock in range(self.clock + 1, self.clock + 1 + count):  # noqa: B020
            for optimizer in (self.ours, self.theirs):
                give_gradients(params_of(optimizer), self.clock)
                for index, param in enumerate(params_of(optimizer)):
                    param.grad = None if index in absent else layout(param.grad)
                optimizer.step()

    @rule(lr=st.sampled_from([0.0, 0.003, 0.1]), group=st.integers(0, 1))
    def schedule(self, lr, group):
        self.ours.param_groups[group]["lr"] = self.theirs.param_groups[group]["lr"] = lr

    @rule(foreach=st.sampled_from([None, True, False]), capturable=st.booleans(), group=st.integers(0, 1))
    def switch_path(self, foreach, capturable, group):
        self.ours.param_groups[group].update(foreach=foreach, capturable=capturable)

    @rule(
        index=indices, key=st.sampled_from([None, "exp_avg", "exp_avg_sq"]), layout=st.sampled_from(LAYOUTS)
    )
    def change_layout(self, index, key, layout):
        param = params_of(self.ours)[index]
        if key is None:
            param.data = layout(param.data)
        elif state := self.ours.state.get(param):
            state[key] = layout(state[key])

    @rule()
    def save(self):
        self.saved = [through_a_file(optimizer.state_dict()) for optimizer in (self.ours, self.theirs)]

    @precondition(lambda self: self.saved)
    @rule(exchanged=st.booleans())
    def load(self, exchanged):
        for_us, for_them = copy.deepcopy(self.saved[::-1] if exchanged else self.saved)
        for group in for_them["param_groups"]:
            group.update(foreach=False, capturable=False)
        self.ours.load_state_dict(for_us)
        self.theirs.load_state_dict(for_them)
        for state in self.theirs.state.values():
            if "mu_product" in state:  # torch has cast it to the parameter's dtype.
                state["mu_product"] = state["mu_product"].float()

    @rule()
    def continue_in_a_copy(self):
        self.ours = copy.deepcopy(self.ours)

    @rule(index=indices)
    def fail_a_step(self, index):
        params, before = params_of(self.ours), snapshot(self.ours)
        give_gradients(params, 0)
        params[index].grad = params[index].grad.to_sparse()
        with pytest.raises(RuntimeError, match="sparse"):
            self.ours.step()
        assert_unchanged(self.ours, before)

    @precondition(lambda self: self.saved and self.saved[0]["state"])
    @rule()
    def fail_a_load(self):
        damaged, before = copy.deepcopy(self.saved[0]), snapshot(self.ours)
        damaged["state"][max(damaged["state"])]["exp_avg_sq"] = torch.zeros(11)
        with pytest.raises(ValueError, match="shape"):
            self.ours.load_state_dict(damaged)
        assert_unchanged(self.ours, before)

    @invariant()
    def agrees_with_torch(self):
        assert_agree(self.ours, self.theirs)


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=60, stateful_step_count=30)
