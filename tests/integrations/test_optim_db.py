"""PyTorch's own table of optimizer configurations and error inputs."""

import copy
import re

import hypothesis
import pytest
import torch
from helpers import ROWS, assert_agree, parameters, params_of, through_a_file, train, train_rows
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import adamite

hypothesis.settings.load_profile("seeded")  # torch's test utilities have just loaded their own.

TABLE = {info.optim_cls.__name__: info for info in optim_db if hasattr(adamite, info.optim_cls.__name__)}

# The messages with which torch refuses inputs that Adamite supports.
SUPPORTED = [
    "lr as a Tensor is not supported for capturable=False and foreach=True",
    r"betas\[\d\] as a Tensor is not supported for capturable=False and foreach=True",
    "betas must be either both floats or both Tensors",
]


def configurations():
    for name, info in TABLE.items():
        for case in info.optim_inputs_func(device="cpu", dtype=torch.float32):
            paths = [{}, {"foreach": True}, {"foreach": False}, {"fused": True}, {"capturable": True}]
            if name == "Muon":  # Its matrix products cannot be fused.
                paths.remove({"fused": True})
            if name == "SGD":  # It has no such argument.
                paths.remove({"capturable": True})
            for path in paths[:1] if name == "SparseAdam" else paths:
                yield pytest.param(name, case.kwargs, path, id=f"{name}-{case.desc}-{path}")


def error_inputs():
    for name, info in TABLE.items():
        for number, case in enumerate(info.optim_error_inputs_func(device="cpu", dtype=torch.float32)):
            yield pytest.param(name, case, id=f"{name}-{number}-{case.optimizer_error_input.desc}")


def test_only_lbfgs_is_left_to_torch():
    assert {info.optim_cls.__name__ for info in optim_db} - TABLE.keys() == {"LBFGS"}


@pytest.mark.filterwarnings("ignore:loading changes the weight decay")
@pytest.mark.parametrize(("name", "settings", "path"), list(configurations()))
def test_configuration(name, settings, path, request):
    if path.get("foreach") is not False:  # That path of Muon's has torch's own rounding.
        request.getfixturevalue("exact_muon")
    run = train_rows if name == "SparseAdam" else train
    shapes = [(ROWS, 3), (3, ROWS) if name == "Muon" else (ROWS,)]
    theirs = run(getattr(torch.optim, name)(parameters(shapes), **copy.deepcopy(settings)), 8)
    ours = run(getattr(adamite, name)(parameters(shapes), **copy.deepcopy(settings) | path), 4)
    resumed = getattr(adamite, name)(params_of(ours), **path)
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    run(resumed, 4, 4)
    if name == "Muon":  # torch keeps no count.
        assert [state.pop("step") for state in resumed.state.values()] == [8, 8]
    if name == "SGD":  # Only dampening needs a count.
        assert all(state.pop("step", 0) == 0 or "dampening" in settings for state in resumed.state.values())
    assert_agree(resumed, theirs)


@pytest.mark.parametrize(("name", "case"), list(error_inputs()))
def test_error_input(name, case):
    given = case.optimizer_error_input

    def attempt():
        params = parameters() if given.params is None else given.params
        optimizer = getattr(adamite, name)(params, **given.kwargs)
        if case.error_on == OptimizerErrorEnum.STEP_ERROR:
            optimizer.step()
        return optimizer

    if any(re.match(message, case.error_regex.replace("\\", "")) for message in SUPPORTED):
        assert all(param.isfinite().all() for param in params_of(train(attempt(), 1)))
    else:
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type, match=case.error_regex):
            attempt()
