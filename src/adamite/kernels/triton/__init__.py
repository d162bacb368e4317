"""The GPU step: one upload and a few launches, for all parameters of a device.

`programs` is what runs on the device, with the parts that `source` generates. `kernel` lays out the tables
that `layout` describes, and `uploads` sends them. `trial` tests each variant before it is trusted.
Only `programs` imports Triton, and it is itself imported when a step first needs it.
"""

from adamite.kernels.batch import Options
from adamite.kernels.triton import trial
from adamite.kernels.triton.kernel import Triton
from adamite.kernels.triton.layout import MOST_ARRAYS, MOST_COUNTERS

# The types of device on which it is the default. ROCm's are called "cuda" too.
DEVICES = {"cuda"}


def is_wanted(device_type: str, options: Options) -> bool:
    """Tell whether these options ask for this kernel on this type of device, or leave it as the default."""
    return bool(options.backend) or (device_type in DEVICES and options.wants_fused_kernel)


__all__ = ["DEVICES", "MOST_ARRAYS", "MOST_COUNTERS", "Triton", "is_wanted", "trial"]
