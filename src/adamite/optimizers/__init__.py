"""The optimizer classes. Each algorithm has one file, with its maths, its function and its class.

- `base.py` has `Optimizer`. `built_in.py` and `adam_family.py` have the two bases between it and our classes.
- `step.py` has the step, `compiled_step.py` the same under `torch.compile`, and `backward.py` the same during
  backward. `list_step.py` has the step of the functions.
- `arguments.py` has the table of options, and `values.py` the checks of single values.
- `checkpoints.py` and `saved_groups.py` save and load a state dict.
"""
