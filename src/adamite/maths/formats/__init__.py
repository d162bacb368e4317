"""Formats: how each weight and state tensor is stored, loaded and rounded.

A rule only sees its variables, the weight and its own arrays, in float32 or float64. Every kernel loads them
from their stored form, runs the rule, and stores the results with one rounding. A `Slot` in `slots` declares
a stored tensor. `storage.formats_of` describes all tensors of one parameter as a `Formats`, and
`storage.load` and `storage.store` call the functions of this table:

| Format | Declared by | Loaded by | Stored by |
|---|---|---|---|
| plain | the rule's `first_state` | a cast | a cast |
| stochastically rounded | `Formats.stochastic` | a cast | `rounding.to_bfloat16`, `to_float16` |
| master remainder | `slots.MASTER_REMAINDER` | `master_bits.join` | `master_bits.remainder` |
| master copy | `slots.MASTER_COPY` | `storage.load_weight` | `storage.store`, unchanged |
| packed moments | `slots.PACKED_MOMENTS` | `packing.unpack` | `packing.pack` |
| EMA | `slots.WEIGHT_EMA` | `averaging.load_average` | `storage.next_average` |

These functions are written against `xp`, an `Elementwise` namespace. So the same lines compute on tensors,
emit the CPU kernel and write the Triton kernel. `element_update` puts them around a traced rule.

Every new format needs the following. Paths outside this package start from `adamite/`.

1. Declare its `Slot` and list it in `slots.ADDED`. Allocation, checks and sharding follow, and so do
   checkpoints unless it replaces other arrays. An encoded array needs a key of its own, because an array
   under one of the rule's keys is cast as numbers.
2. Write its encoding in a module here, and call that from `storage.load` and `storage.store`. An operation
   or dtype that is new has to be added to `maths/elementwise.py`, `kernels/cpu/` and `kernels/triton/`.
3. Give it an option: `slots.StateOptions` holds it, `optimizers/arguments.py` and `optimizers/values.py`
   parse it and give it a flag in the launcher, and `engine/checks.py` refuses bad combinations.

If it needs random bits, `storage.formats_of` lists it in `Formats.stochastic`. It then also needs a case in
`kernels/tensor_ops/stochastic.py`, which repeats the rounding and `storage.add_entropy` with in-place ops.

If it holds extra bits of the weight, decode it in `storage.load_weight`, which the EMA and the exports call
directly. Then follow `MASTER_REMAINDER` through `storage`, `master_bits.master_in`, `state/masters.py` and
`tools/weights.py`. Three things would be new:

- Today's masters are exact. One that loses bits must be decoded again in `storage.weight_after_store`.
- A parameter has only one possible master today, so nothing converts one master into another.
- `kernels/cpu/inner_loops.py` has a quicker loop that takes only int16 and bfloat16 arrays.

If it replaces arrays of the rule, follow `PACKED_MOMENTS`, `PACKED` and `is_packed` through these places:

| Where | What it does for packed moments |
|---|---|
| `maths/rule.py` | puts their slot in place of the rule's two |
| `slots` | notices codes that a cast has damaged, and ordinary moments beside packed ones |
| `kernels/param.py` | has the rule traced with the two moments, although neither is stored |
| `averaging.load_average` | reads them in place of the second moment |
| `state/packed_moments.py` | converts whole tensors, for the four places below |
| `state/conform.py` | converts them when `state_dtype` changes |
| `state/saved_state.py`, `bitsandbytes.py` | convert a checkpoint's moments on a load |
| `tools/export.py` | unpacks them for torch |
| `optimizers/checkpoints.py`, `state/distributed.py` | recognize them in a checkpoint |
| `engine/examine.py`, `plan.py`, `planner.py` | note which parameters have them |
| `engine/packed_range.py` | warns about gradients that are outside their range |
| `kernels/triton/trial.py` | allows for their coarser rounding |
| `optimizers/base.py`, `muon.py`, `ademamix.py` | refuse them, or adapt a rule to them |
| `kernels/tensor_ops/stochastic.py` | packs them on the tensor-op paths |
| `kernels/tensor_ops/packed.py`, `kernels/foreach.py` | only for speed: unpack and pack with in-place ops |
| `kernels/cpu/inner_loops.py`, `paired.py` | only for speed: vector width, prefetching and 16-bit lanes |
"""
