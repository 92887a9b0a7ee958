"""The values that a job reads from its tensors, on GPUs whose kernels compute nothing.

Each op still runs its CUDA kernel, for the sake of that kernel's allocations. If its inputs are
known and small, it is also computed on the CPU. Whatever else the job reads is guessed, by the
rules in `guessing`, and the line that read it is reported.
"""
