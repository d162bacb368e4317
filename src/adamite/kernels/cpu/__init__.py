"""The fused CPU kernels. Each makes one pass over memory, in a loop that LLVM compiles on first use.

These modules run on every step, and do not import llvmlite:

| Module | Has |
|---|---|
| `dense`, `factored`, `rows` | the three kernels, which pack a loop's arguments and call it |
| `abi` | the arguments that those kernels and the loops agree on |
| `loader` | the cache of compiled loops, and the reasons why there may be none |
| `threads` | the call into torch's thread pool |

These generate a loop, from the outside in:

| Module | Has |
|---|---|
| `compiler` | the call into LLVM, and what it knows of this processor |
| `outer_loops` | the loops over tensors, or over the rows of a sparse gradient |
| `matrix_loops` | the loops that spread values along rows and columns, and sum along them |
| `inner_loops` | the loops over adjacent elements, and their tuning for each processor |
| `vectors`, `paired` | the elementwise functions as vector instructions |
| `words` | integer arithmetic and control flow |
"""

from adamite.kernels.cpu.dense import Dense
from adamite.kernels.cpu.factored import Factored
from adamite.kernels.cpu.loader import CompileError
from adamite.kernels.cpu.rows import Rows

__all__ = ["CompileError", "Dense", "Factored", "Rows"]
