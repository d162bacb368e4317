"""A variant is tried on scratch tensors before it touches a weight, and the step goes on if it fails."""

import warnings

import pytest
import torch
from helpers import (
    HAS_TRITON,
    NEAREST,
    assert_agree,
    assert_identical,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    snapshot,
    train,
)
from internals import devices, torch_fused, trial, triton_abi

import adamite

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton, which exists only for Linux")


@pytest.fixture(autouse=True)
def nothing_tried_yet(monkeypatch):
    monkeypatch.setattr(trial, "_passed", set())
    monkeypatch.setattr(trial, "_failures", {})
    devices.warn_once.cache_clear()


@pytest.fixture
def intercept(gpu, monkeypatch):
    """Calls `instead(launch, programs, *arguments)` for each launch of the named program."""
    from internals import Launcher

    def install(name, instead):
        def launch(variant, stream, *arguments, real=Launcher.launch):
            if variant.function.__name__ != name:
                return real(variant, stream, *arguments)
            return instead(lambda *given: real(variant, stream, *given), *arguments)

        monkeypatch.setattr(Launcher, "launch", launch)

    return install


def without_a_compiler(launch, *arguments):
    raise RuntimeError("Failed to find C compiler.")


def without_the_last_program(launch, programs, *arguments):
    launch(programs - 1, *arguments)


def with_the_wrong_sign(launch, programs, rows, owners, words, *arguments):
    words.view(torch.float64)[triton_abi.HEADER_WORD["scale"]].neg_()
    launch(programs, rows, owners, words, *arguments)


FAULTS = [
    ("update", without_a_compiler, {}, "could not be built or run .*Failed to find C compiler"),
    ("update", without_the_last_program, {}, "gave a wrong param"),
    ("update", with_the_wrong_sign, {}, "gave a wrong"),
    ("norm", without_the_last_program, {"max_grad_norm": 1e3}, "gave a wrong"),
    ("clocks", without_a_compiler, {"capturable": True}, "could not be built"),
]
each_fault = pytest.mark.parametrize(("program", "fault", "options", "cause"), FAULTS)


@each_fault
def test_the_default_warns_once_and_goes_on(gpu, intercept, program, fault, options, cause):
    intercept(program, fault)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        optimizers = [train(adamite.NAdam(parameters(device=gpu.device), **options), 2) for _ in range(2)]
    assert sum("Triton" in str(warning.message) for warning in caught) == 1
    for optimizer in optimizers:
        assert_agree(optimizer, train(reference("NAdam", parameters()), 2))
        assert paths_taken(optimizer) == {"foreach" if gpu.device == "cuda" else "fused"}
        assert cause.partition(" .*")[0] in adamite.explain(optimizer)


@each_fault
def test_the_backend_raises_and_changes_nothing(gpu, intercept, program, fault, options, cause):
    intercept(program, fault)
    optimizer = adamite.NAdam(parameters(device=gpu.device), backend="triton", **options)
    give_gradients(params_of(optimizer), 0)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"backend='triton' cannot be used: the Triton kernel {cause}"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.filterwarnings("ignore:Adamite is using")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("Adam", {"amsgrad": True, "weight_decay": 0.1}), ("AdamW", {"maximize": True})],
)
def test_fused_true_goes_on_with_torchs_own_fused_bits(
    gpu, intercept, monkeypatch, algorithm, settings, dtype
):
    """That operator is less exact than the other paths, so it is held to torch's results with it."""
    intercept("update", without_a_compiler)
    monkeypatch.setattr(torch_fused, "serves", lambda device: True)
    ours, theirs = (
        getattr(library, algorithm)(parameters(dtype=dtype, device=gpu.device), fused=True, **settings, **own)
        for library, own in ((adamite, NEAREST), (torch.optim, {}))
    )
    assert_agree(train(ours, 10), train(theirs, 10), rtol=0, atol=0)
    assert paths_taken(ours) == {"torch fused"}


def test_a_variant_is_tried_once_and_on_scratch_tensors_first(gpu, intercept):
    (param,), parameter_counts = parameters([(9,)], device=gpu.device), []

    def note(launch, programs, rows, *arguments):
        parameter_counts.append(len(rows) // triton_abi.RECORD_WIDTH)
        launch(programs, rows, *arguments)

    intercept("update", note)
    train(adamite.Adam([param]), 2)
    train(adamite.Adam([param], lr=0.5, maximize=True), 1)
    train(adamite.Adam([param], amsgrad=True), 1)
    assert parameter_counts == [3, 1, 1, 1, 3, 1]


def test_the_trial_draws_from_no_generator_of_the_users(gpu):
    def generators():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    optimizer = adamite.AdamW(parameters([(9,)], torch.bfloat16, gpu.device), stochastic_rounding=True)
    before = generators()
    assert paths_taken(train(optimizer, 1)) == {"triton"}
    assert_identical(generators(), before)


def test_the_trial_ignores_the_default_dtype_autocast_and_inference_mode(gpu):
    optimizer = adamite.NAdam(parameters([(9,)], device=gpu.device), fused=True, max_grad_norm=1.0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(gpu.device), torch.inference_mode(), torch.device(gpu.device):
            assert paths_taken(optimizer) == {"triton"}
    finally:
        torch.set_default_dtype(torch.float32)


def captured_after(gpu, prepare):
    theirs = train(reference("AdamW", parameters([(9,)]), lr=0.1), 1)
    params = [torch.nn.Parameter(p.detach().to(gpu.device, copy=True)) for p in params_of(theirs)]
    ours = adamite.AdamW(params, capturable=True)
    saved = theirs.state_dict()
    saved["param_groups"][0]["capturable"] = True
    ours.load_state_dict(saved)
    prepare()
    give_gradients(params, 1)

    def iteration():
        yield
        ours.step()

    return ours, gpu.capture(iteration), train(theirs, 1, 1)


def test_a_loaded_optimizer_can_be_captured_at_once(gpu):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Adamite is using")
        ours, replay, theirs = captured_after(gpu, lambda: None)
    replay()
    assert_agree(ours, theirs)
    assert paths_taken(ours) == {"triton"}


def test_no_trial_is_made_during_a_capture(gpu):
    with pytest.warns(RuntimeWarning, match="take one step before capturing"):
        ours, replay, theirs = captured_after(gpu, trial._passed.clear)
    replay()
    assert_agree(ours, theirs)
    assert not trial._passed and not trial._failures
