"""The fused CPU kernels: one pass over memory, compiled by LLVM, run on torch's thread pool."""

from adamite.kernels.cpu.dense import Dense
from adamite.kernels.cpu.loader import CompileError
from adamite.kernels.cpu.rows import Rows

__all__ = ["CompileError", "Dense", "Rows"]
