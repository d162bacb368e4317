"""The GPU step. `python benchmarks/gpu.py` tests and measures it, and `host` needs no GPU."""
