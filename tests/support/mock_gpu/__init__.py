"""A stand-in for a GPU: Triton's real compiler and launcher, with the compiled PTX run on the CPU.

It shows wrong arguments, misaligned accesses, barriers that only some threads reach, and wrong arithmetic. It
shows no race within a block, and says nothing of torch's CUDA side or of speed. It needs gcc 12 or later.
An approximate root or reciprocal has the worst error that PTX documents, which a real GPU need not reach.

`libcuda.c` stands in for the driver's library, and `driver` connects Triton to it. `ptx` translates each
kernel to C, which `machine.h` runs. `in_process` lets a test use all this in place of Triton's interpreter.
"""
