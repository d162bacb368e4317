"""The GPU step: one upload and at most three kinds of launch, for all parameters of a device.

`programs` is what runs on the device, with the parts that `source` generates. `kernel` lays out the tables
that `layout` describes, and `uploads` sends them. `trial` tests each variant before it is trusted.
Only `programs` imports Triton, and it is itself imported when a plan first needs it.
"""

from adamite.kernels.triton import trial
from adamite.kernels.triton.kernel import Triton

# The types of device on which it is the default. ROCm's are called "cuda" too.
DEVICES = {"cuda"}

__all__ = ["DEVICES", "Triton", "trial"]
