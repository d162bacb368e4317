"""Kernels: the ways in which checked parameters are updated.

| Kernel | Module | Updates |
|---|---|---|
| `SingleTensor` | `single_tensor` | one tensor at a time, with torch's operators |
| `Foreach` | `foreach` | lists of tensors, with `torch._foreach_*` |
| `Dense`, `Rows` | `cpu/` | all tensors in one compiled loop, or the rows of a sparse gradient |
| `Triton` | `triton/` | all tensors of a GPU in one launch |
| `TorchFused` | `torch_fused` | with torch's fused Adam operator, on a GPU without Triton |
| `Unfused` | `unfused` | by calling the rule as it is written |

`kernel` has their interface. `param`, `batch`, `scalars` and `safeguards` have what they are given.
"""
