"""Algorithms, the update rule, and the state tensors with their formats. No optimizer, no device."""
