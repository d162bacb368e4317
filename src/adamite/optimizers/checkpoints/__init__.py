"""Saving and loading: matching a file to the parameters, checking it, and old and foreign formats."""
