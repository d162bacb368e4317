"""What tests do with a GPU, for a real one and for a CPU that stands in for it."""

import contextlib
from functools import partial
from unittest import mock

import torch
from internals import offload, trial, triton, uploads


class Cuda:
    device, collectives = "cuda", "nccl"

    def allow_offloading(self):
        pass

    def capture(self, iteration):
        """Returns the function that replays. `iteration` is a generator function: see `StandIn.capture`."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            list(iteration())
        return graph.replay

    @contextlib.contextmanager
    def side_stream(self):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def busy(self, may_wait=False):
        """The device is behind by about a second. By default, waiting for it is an error."""
        torch.cuda._sleep(2_000_000_000)
        torch.cuda.set_sync_debug_mode("default" if may_wait else "error")
        # The debug mode does not notice a wait for the whole device.
        wait = offload.synchronize if may_wait else mock.Mock(side_effect=AssertionError("the host waited"))
        try:
            with mock.patch.object(offload, "synchronize", wait):
                yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class StandIn:
    """The Triton kernel is the default, and the mock GPU runs the launches: at once, or from a queue."""

    device, collectives = "cpu", "gloo"
    side_stream = contextlib.nullcontext

    def __init__(self, monkeypatch):
        self._is_capturing, self._monkeypatch = False, monkeypatch
        self._pending, self._may_wait = [], True
        monkeypatch.setattr(triton, "DEVICES", {"cpu"})
        monkeypatch.setattr(torch.accelerator, "current_accelerator", self._accelerator)
        monkeypatch.setattr(torch.cpu, "is_initialized", lambda: True, raising=False)
        monkeypatch.setattr(
            torch.cpu, "is_current_stream_capturing", lambda: self._is_capturing, raising=False
        )

    def allow_offloading(self):
        """Call `release_offloaded_state` at the end, so that no region asks a real device to unpin it."""
        # The size of each pinned range, by its address.
        self.pinned = {}
        self._monkeypatch.setattr(offload, "DEVICES", {"cpu"})
        self._monkeypatch.setattr(
            offload, "pin", lambda address, size, _: self.pinned.update({address: size})
        )
        self._monkeypatch.setattr(offload, "unpin", self._unpin)
        self._monkeypatch.setattr(offload, "synchronize", self._synchronize)
        self._monkeypatch.setattr(trial, "_host_words", {})

    def release_offloaded_state(self):
        for region in (*offload._regions.values(), *offload._never_released):
            region._pinned_by = None
        offload._regions.clear(), offload._shared.clear(), offload._never_released.clear()

    def _unpin(self, address, device):
        assert not self._pending, "memory was released while a step was queued"
        del self.pinned[address]

    def _synchronize(self, device):
        assert self._may_wait, "the host waited for the device"
        while self._pending:
            self._pending.pop(0)()

    def _accelerator(self, check_available=False):
        return torch.device("cpu") if self._is_capturing else None

    @contextlib.contextmanager
    def _queued(self):
        from internals import Launcher

        queue, launch = [], Launcher.launch
        with self._monkeypatch.context() as patch:
            patch.setattr(Launcher, "launch", lambda *arguments: queue.append(partial(launch, *arguments)))
            yield queue, patch

    @contextlib.contextmanager
    def busy(self, may_wait=False):
        with self._queued() as (self._pending, patch):
            patch.setattr(self, "_may_wait", may_wait)
            yield
        self._synchronize(self.device)

    def capture(self, iteration):
        """Only the optimizer's step, after the `yield`, is recorded. What comes before is run again."""
        steps, upload = iteration(), uploads.upload
        next(steps)

        def recorded_upload(*arguments):
            words = upload(*arguments)
            queue.append(partial(words.copy_, uploads._captured[-1]))
            return words

        with self._queued() as (queue, patch):
            patch.setattr(uploads, "upload", recorded_upload)
            patch.setattr(self, "_is_capturing", True)
            list(steps)

        def replay():
            next(iteration())
            for work in queue:
                work()

        return replay


def speed_up_interpreter():
    """It patches Triton's language at each launch, and again at each call inside, for a third of its time."""
    from triton.language import core
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call = InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        # Triton's own functions use parts of the language that our programs' launch has not patched.
        if function.fn.__module__.startswith("adamite"):
            return function.rewrite()(*args, **kwargs)
        # It never undoes the patches for such a call, and they would break the compiler.
        unpatched = dict(vars(core))
        try:
            return patch_and_call(function, *args, **kwargs)
        finally:
            vars(core).update(unpatched)

    InterpretedFunction.__call__ = call
