"""The engine: it plans a step for a `Batch`, finds the gradient norm, and runs the kernels.

It is given tensors and settings, never an optimizer, and it never calls back into the layers above it.
`planner.py` finds the `Plan` (`plan.py`), and makes each new `Param` through `examine.py` and `routing.py`.
Those rely on `checks.py` and `counters.py`. A steady step only compares its tensors with the plan, in
`guard.py` and `overlaps.py`.

`run.py` then finds the norm, by `norms.py` or by leaving it to a GPU kernel, and writes. `compiled.py` does
all this under `torch.compile`. `ema.py`, `track_norms.py` and `shards.py` each serve one feature.
"""
