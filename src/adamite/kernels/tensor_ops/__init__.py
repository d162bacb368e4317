"""The parts from which the single-tensor, foreach and unfused kernels are built.

They use only torch's own operators, and so run on any device.

| Module | Job |
|---|---|
| `schedule` | turns a traced rule into a sequence of torch's operators |
| `load_store` | cuts tensors into pieces, and loads and stores each in its format |
| `joined` | updates many 16-bit or packed pieces as one float32 tensor |
| `stochastic`, `packed` | round and pack in place, to the same bits as `maths/formats/` but sooner |
"""
