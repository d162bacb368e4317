"""The GPU kernel. A step is one upload and a few launches, for all parameters of a device.

| Module | Has |
|---|---|
| `kernel` | the host's side of a step |
| `abi` | the data that the host and the device agree on |
| `uploads` | the copies to the device, in eager steps and in CUDA graphs |
| `device_code` | the Triton functions that are launched, and their launchers |
| `source` | the parts of those functions that are generated from a program |
| `expressions` | the elementwise functions as Triton source |
| `quotients` | the choice of the quotients that may be approximate |
| `instructions` | the Triton functions that choose their own instructions on NVIDIA's GPUs |
| `trial` | the test that the compiled code must pass before it touches a user's weights |

Only `device_code` and `instructions` import Triton, and they are imported when a step first needs them.
Triton calls each member of a launch's grid a program instance. We say "instance" for that, and "program" for
a traced rule.
"""

from adamite.kernels.batch import Options
from adamite.kernels.triton import trial
from adamite.kernels.triton.abi import MOST_ARRAYS, MOST_COUNTERS
from adamite.kernels.triton.kernel import Triton

# The types of device on which this kernel is the default. ROCm's devices are called "cuda" too.
DEVICES = {"cuda"}


def is_wanted(device_type: str, options: Options) -> bool:
    """Tell whether these options ask for this kernel on this type of device, or leave it as the default."""
    return bool(options.backend) or (device_type in DEVICES and options.wants_fused_kernel)


__all__ = ["DEVICES", "MOST_ARRAYS", "MOST_COUNTERS", "Triton", "is_wanted", "trial"]
