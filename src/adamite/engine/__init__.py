"""The engine: it plans a step for a `Batch`, finds the gradient norm, and runs the kernels.

It is given tensors and settings, never an optimizer, and it never calls back into the layers above it.
Start reading at `step.py`.
"""
