"""What the kinds should be, worked out without rmm_ext's help."""

import pytest
import torch

import rmm_ext
from pytorch.helpers import leaving_cuda_alone

with leaving_cuda_alone():
    import torch._dynamo  # once, and not in each test that makes an optimizer


def bytes_of(tensors):
    local = (t.to_local() if hasattr(t, "to_local") else t for t in tensors if t is not None)
    return sum(tensor.nbytes for tensor in local if tensor.is_cuda)


def state_of(model, optimizer):
    state = [value for values in optimizer.state.values() for value in values.values()]
    return {
        "parameters": bytes_of(model.parameters()),
        "gradients": bytes_of(parameter.grad for parameter in model.parameters()),
        "optimizer": bytes_of(filter(torch.is_tensor, state)),
    }


def check(expected, found=None):
    """Activations must be within 10%, and the other kinds within 1%."""
    kinds = (found or rmm_ext.explain()).kinds
    assert sum(kinds.values()) == torch.cuda.memory_allocated()
    for kind, size in expected.items():
        share = 0.1 if kind == "activations" else 0.01
        assert kinds[kind] == pytest.approx(size, rel=share, abs=1 << 14), (kind, kinds, expected)


def check_a_step(model, optimizer, forward):
    """Checks the state after a step, and the activations of the next. Returns what it last saw."""
    for _ in range(2):  # DDP rebuilds its buckets in the second
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()
    check(state_of(model, optimizer) | {"activations": 0})
    before = torch.cuda.memory_allocated()
    loss = forward()
    found = rmm_ext.explain()
    check({"activations": torch.cuda.memory_allocated() - before}, found)
    loss.backward()
    return found
