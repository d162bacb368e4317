"""The engine: it plans a step for a `Batch`, finds the gradient norm, and runs the kernels.

It is given tensors and settings, never an optimizer, and it never calls back into the layers above it.
`planner.py` finds the `Plan` (`plan.py`), and makes each new `Param` through `examine.py` and `routing.py`.
`run.py` then finds the norm and writes. `ema.py`, `track_norms.py` and `shards.py` each serve one feature.
"""
