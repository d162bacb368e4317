"""What the benchmarks share: parameter sets, timing, peaks of memory and the manual's example model."""
