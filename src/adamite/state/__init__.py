"""Everything that is done to a parameter's state outside the kernels. Nothing here knows an optimizer class.

Keeping the state in line with its parameter:

- `conform.py` creates the state, and repairs it after the model or the options have changed.
- `arrays.py` decides whether one tensor fits, and copies it into place. A step and a load share it.
- `masters.py` reads and writes a 16-bit weight together with its master.
- `packed_moments.py` packs and unpacks the moments.
- `evaluation.py` swaps the weights for the schedule-free optimizer's `eval()` and `train()`.

Saving and loading, which `optimizers/checkpoints.py` directs:

- `saved_state.py` checks and copies one parameter's saved state.
- `legacy.py` migrates old layouts, such as a `step` that is an int.
- `foreign.py` refuses the checkpoints of similar algorithms, and `bitsandbytes.py` decodes that package's.
- `distributed.py` and `group_metadata.py` make state dicts work with `torch.distributed.checkpoint`.
"""
