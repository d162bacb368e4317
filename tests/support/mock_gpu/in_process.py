"""The mock in place of Triton's interpreter, for one test at a time, in a process that uses both."""

import importlib.util
import os
import sys
from unittest import mock

from internals import trial
from internals import triton as kernel

from mock_gpu import driver

PROGRAMS = "adamite.kernels.triton.device_code"


def copy_of(module):
    copy = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(copy)
    return copy


class Compiled:
    """A second copy of `device_code`, which keeps its compiled variants from test to test."""

    def __init__(self, folder):
        import triton
        import triton.language as tl
        from triton.runtime.interpreter import InterpretedFunction

        interpreted = importlib.import_module(PROGRAMS)
        with mock.patch.dict(os.environ):
            driver.install(folder)
            self._variables = {key: value for key, value in os.environ.items() if key.startswith("TRITON_")}
            with mock.patch.object(kernel, "instructions", copy_of(kernel.instructions)):
                self.device_code = copy_of(interpreted)
            # Functions such as `tl.sum` are written in Triton, and were imported for the interpreter.
            self._language = [
                (module, name, triton.jit(function.fn))
                for module in (tl, tl.standard)
                for name, function in vars(module).items()
                if isinstance(function, InterpretedFunction)
            ]
        assert not self.device_code.INTERPRETED

    def swap_in(self, monkeypatch):
        """A fixture that imports `device_code` has to come after this, or it gets the interpreted copy."""
        for key, value in self._variables.items():
            monkeypatch.setenv(key, value)
        for module, name, function in self._language:
            monkeypatch.setattr(module, name, function)
        monkeypatch.setitem(sys.modules, PROGRAMS, self.device_code)
        monkeypatch.setattr(kernel, "device_code", self.device_code)
        absence = trial.absence
        monkeypatch.setattr(trial, "absence", lambda device: None if device == "cpu" else absence(device))
