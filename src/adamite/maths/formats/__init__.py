"""Formats: how each weight and state tensor is stored, loaded and rounded."""
