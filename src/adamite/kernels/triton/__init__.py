"""The Triton kernel: one launch for all parameters of one device and format."""

from adamite.kernels.triton.launch import Triton, obstacle

__all__ = ["Triton", "obstacle"]
