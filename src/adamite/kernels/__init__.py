"""The paths: each updates tensors that the engine has checked, with coefficients that it has worked out.

`single_tensor`, `foreach`, `torch_fused`, `cpu` and `triton` are the kernels. `kernel` and `batch`
say what they are given. The other modules are parts that several of them share.
"""
