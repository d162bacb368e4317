"""Limits of real GPUs, met here with stand-ins."""

import contextlib
from unittest.mock import Mock

import pytest
import torch
from helpers import assert_agree, assert_same_bits, parameters, paths_taken, train
from internals import devices, offload, trial, triton_abi

import adamite


@pytest.mark.parametrize("options", [{}, {"caution": True, "track_norms": True, "max_grad_norm": 1}], ids=str)
def test_a_launch_is_split_before_it_has_too_many_threads(gpu, monkeypatch, options):
    from internals import Launcher

    def trained():
        params = [
            *parameters([(7000,), (5,)], device=gpu.device),
            *parameters([(3100,)], torch.bfloat16, gpu.device),
        ]
        return train(adamite.AdamW(params, **options), 2)

    assert triton_abi.MOST_INSTANCES * triton_abi.THREADS < 2**32
    expected, launch, sizes = trained(), Launcher.launch, []

    def counted(variant, stream, programs, *arguments):
        sizes.extend([programs] * variant.function.__name__.endswith("update"))
        launch(variant, stream, programs, *arguments)

    monkeypatch.setattr(triton_abi, "MOST_INSTANCES", 3)
    monkeypatch.setattr(Launcher, "launch", counted)
    assert_same_bits(split := trained(), expected)
    assert sizes == [3, 3, 2, 3, 1] * 2
    assert not options or adamite.statistics(split) == adamite.statistics(expected)


def test_an_old_card_is_told_why_it_cannot_clip_and_keeps_the_kernel_otherwise(stand_in, monkeypatch):
    monkeypatch.setattr(trial, "_nvidia_capability", lambda device: (6, 1))
    monkeypatch.setattr(trial, "_passed", set())
    devices.warn_once.cache_clear()
    with (
        monkeypatch.context() as patch,
        pytest.warns(RuntimeWarning, match=r"compute capability 7\.0, not 6\.1"),
    ):
        patch.setattr(trial, "_disagreement", Mock(side_effect=SystemExit("it was compiled")))
        clipped = train(adamite.AdamW(parameters(), max_grad_norm=1), 1)
    assert_agree(clipped, train(adamite.AdamW(parameters(), max_grad_norm=1, foreach=False), 1))
    assert paths_taken(train(adamite.AdamW(parameters()), 1)) == {"triton"}


def test_a_failure_to_pin_is_not_left_for_the_users_next_kernel(monkeypatch):
    latched = []

    def register(*arguments):
        latched.append("out of memory")
        return 2

    def kernel(*arguments, **keywords):
        if latched:
            raise RuntimeError(latched.pop())

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: Mock(cudaHostRegister=register))
    monkeypatch.setattr(torch.cuda, "check_error", Mock(side_effect=OSError))
    monkeypatch.setattr(torch, "ones", kernel)
    with pytest.raises(OSError):
        offload.pin(4096, 4096, torch.device("cuda"))
    assert not latched
