"""What a GPU's live memory is for, worked out from the process's torch objects.

    from rmm_ext import _kinds

    found = _kinds.survey(torch.cuda.memory_allocated(0), _kinds.blocks_of_torch(0))
    found.kinds    # bytes of "parameters", "gradients", "optimizer", "activations" and "other"
    found.modules  # bytes by the class of the module that owns or made them, largest first

This works under any allocator and needs no RMM. It may be called from any thread at any point of
a step, also inside a backward pass or an operator. It allocates nothing on the GPU and takes tens
of milliseconds. The kinds add up to the total that it is given.

Some answers need the stacks that made the blocks: which module made an activation, and the
activations that autograd has not saved, as under `no_grad` or in the middle of a backward pass.
rmm_ext's core samples those stacks. PyTorch's own allocator keeps them after
`torch.cuda.memory._record_memory_history("state", stacks="python")`, which must come before the
first allocation.
"""

from rmm_ext._kinds.blocks import blocks_of_torch
from rmm_ext._kinds.surveying import Survey, survey

__all__ = ["Survey", "blocks_of_torch", "survey"]
