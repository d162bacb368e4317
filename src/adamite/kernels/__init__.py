"""The paths: each updates tensors that the engine has checked.

`cpu`, `triton` and `tensor_ops` have the kernels. `kernel`, `batch` and `scalars` say what they are given.
The other modules are parts that several of them share.
"""
