"""Ctrl-C or a lack of memory may leave half a step, as it does in torch.

It must lose no state and spoil no later step.
"""

import copy
import itertools
import signal
import sys

import pytest
import torch
from helpers import assert_same_bits, give_gradients, parameters, params_of, run_code, train
from torch.utils._python_dispatch import TorchDispatchMode

import adamite


def step_until(optimizer, stop):
    """Interrupt a step before the line of `optimizers/` with this number. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        return trace if frame.f_globals["__name__"].startswith("adamite.optimizers") else None

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        optimizer.step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
        torch.set_grad_enabled(True)
    return False


def test_state_survives_an_interrupt_at_any_line_of_a_step_that_replaces_it():
    for stop in itertools.count():
        (param,) = parameters([(3,)])
        optimizer = train(adamite.Adam([param]), 2)
        param.data = param.data.double()
        give_gradients([param], 2)
        if not step_until(optimizer, stop):
            break
        state = optimizer.state[param]
        assert list(state) == ["step", "exp_avg", "exp_avg_sq"] and state["exp_avg_sq"].all()
        assert train(optimizer, 1).state[param]["step"] in (3, 4)
    assert stop > 50


INTERRUPTED = """
import signal, sys, threading, torch, adamite
from helpers import assert_agree, parameters, paths_taken, reference, train

class Trigger:
    '''Presses Ctrl-C when the module is imported.'''

    def find_spec(self, name, path, target=None):
        if name == MODULE:
            sys.meta_path.remove(self)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Trigger())
params = parameters()
theirs, ours = train(reference("AdamW", params), 2), adamite.AdamW(params)
try:
    train(ours, 1)
except KeyboardInterrupt:
    print("interrupted")
assert_agree(train(ours, 2), theirs)
print(*paths_taken(ours))
"""


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="Windows cannot signal a thread")
@pytest.mark.parametrize(
    "module", ["llvmlite.ir.builder", "llvmlite.binding.targets", "adamite.kernels.cpu.inner_loops"]
)
def test_the_fused_kernel_survives_an_interrupt_while_llvmlite_starts(module):
    assert run_code(INTERRUPTED.replace("MODULE", repr(module))).split() == ["interrupted", "fused"]


class OutOfMemory(TorchDispatchMode):
    """The op with this number fails."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= func.namespace == "aten"
        if self.left == -1 and func.namespace == "aten":
            raise torch.OutOfMemoryError
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {"master_weights": True, "ema_decay": 0.5})],
    ids=str,
)
def test_running_out_of_memory_at_any_op_loses_no_state_and_a_checkpoint_resumes(foreach, dtype, options):
    start = train(adamite.AdamW(parameters([(3,), (2,)], dtype), foreach=foreach, **options), 2)
    expected = train(copy.deepcopy(start), 1, 2)
    for number in itertools.count():
        optimizer = copy.deepcopy(start)
        give_gradients(params_of(optimizer), 2)
        try:
            with OutOfMemory(number):
                optimizer.step()
            break
        except torch.OutOfMemoryError:
            pass
        for state, sound in zip(optimizer.state.values(), start.state.values(), strict=True):
            assert state.keys() == sound.keys() and state["exp_avg_sq"].all()
        for state in train(optimizer, 1, 3).state.values():
            assert state["step"] in (3, 4) and all(x.isfinite().all() for x in state.values())

        for param, saved in zip(params_of(optimizer), params_of(start)):
            param.detach().copy_(saved)
        optimizer.load_state_dict(start.state_dict())
        assert_same_bits(train(optimizer, 1, 2), expected)
    assert number > 5
