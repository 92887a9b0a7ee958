"""Live bytes by kind and by module."""

import gc
import threading

import pytest
import rmm
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rmm_ext
from core.helpers import MiB, tensor
from kinds.truth import check, check_a_step, state_of
from rmm_ext import _kinds
from rmm_ext._kinds import surveying

pytestmark = pytest.mark.simulated(devices=2, gib=2)


class Attention(nn.Module):
    def forward(self, x):
        return (x @ x.T).softmax(-1) @ x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.attend = nn.Linear(256, 256), Attention()

    def forward(self, x):
        return self.attend(self.mix(x))


def job():
    """Each Attention keeps 16 MiB and its output, and each Linear its output of 2 MiB."""
    model = nn.Sequential(Block(), Block(), Block()).cuda()
    return model, torch.optim.AdamW(model.parameters()), torch.ones(2048, 256, device="cuda")


@pytest.mark.parametrize("stacks", ["sampled", "off"])
def test_a_step(stacks):
    rmm_ext.setup(stacks=stacks)
    model, optimizer, inputs = job()
    found = check_a_step(model, optimizer, lambda: model(inputs).square().mean())
    assert list(found.kinds) == ["parameters", "gradients", "optimizer", "activations", "other"]
    state = sum(state_of(model, optimizer).values())
    by_stacks = [("Attention", 54 * MiB), ("Linear", state + 6 * MiB)]
    assert list(found.modules.items()) == (
        by_stacks if stacks == "sampled" else [("Linear", state)]
    )
    assert "Linear, mostly in Block" in str(found)
    assert "optimizer state" in found._repr_html_()


@pytest.mark.parametrize("records", [False, True])
def test_under_pytorchs_own_allocator(records):
    if records:
        torch.cuda.memory._record_memory_history("state", stacks="python")
    model, optimizer, inputs = job()
    model(inputs).sum().backward()
    optimizer.step()
    _loss = model(inputs).sum()
    found = _kinds.survey(torch.cuda.memory_allocated(), _kinds.blocks_of_torch(0))
    check(state_of(model, optimizer) | {"activations": 52 * MiB + 6 * MiB}, found)
    assert next(iter(found.modules)) == ("Attention" if records else "Linear")


@pytest.mark.simulated(devices=1, gib=80)
def test_activations_too_small_to_be_sampled_are_still_counted():
    rmm_ext.setup()
    model, optimizer, inputs = job()
    check_a_step(model, optimizer, lambda: model(inputs[:256]).sum())


@pytest.mark.parametrize("how", ["autocast", "reentrant", "non-reentrant", "on the host"])
def test_other_ways_to_save_activations(how):
    rmm_ext.setup()
    model, optimizer, inputs = job()
    calls = []
    model[1].register_forward_pre_hook(lambda *_: calls.append(1))

    def forward():
        if how.endswith("reentrant"):
            return checkpoint(model[1:], model[0](inputs), use_reentrant=how == "reentrant").sum()
        with torch.autocast("cuda") if how == "autocast" else torch.autograd.graph.save_on_cpu():
            return model(inputs).sum()

    check_a_step(model, optimizer, forward)
    assert len(calls) == (6 if how.endswith("reentrant") else 3)  # looking recomputed nothing


def test_tied_weights_and_flat_buffers_count_once():
    rmm_ext.setup()
    embedding, head = nn.Embedding(1024, 1024).cuda(), nn.Linear(1024, 1024, bias=False)
    head.weight = embedding.weight
    flat, gradients = torch.ones(2, 3 * MiB, device="cuda"), torch.ones(6 * MiB, device="cuda")
    pieces = nn.ParameterList(flat.unbind())
    for piece, gradient in zip(pieces, gradients.chunk(2), strict=True):
        piece.grad = gradient
    check({"parameters": 28 * MiB, "gradients": 24 * MiB, "other": 0})
    assert rmm_ext.explain().modules == {"ParameterList": 48 * MiB, "Embedding": 4 * MiB}


def test_data_buffers_and_other_libraries_are_other():
    rmm_ext.setup()
    model, _, _ = job()
    model[0].register_buffer("table", tensor(8 * MiB))
    data, _frame = torch.ones(64, 2048, 256, device="cuda"), rmm.DeviceBuffer(size=32 * MiB)
    _loss = model(data[3]).sum()
    for _ in range(2):
        found = rmm_ext.explain()
        assert found.kinds["activations"] == pytest.approx(58 * MiB, rel=0.01)
        assert sum(found.kinds.values()) == sum(found.live_bytes.values())
        assert found.modules["Block"] == 8 * MiB


def test_a_plain_tensor_that_is_trained_and_a_sparse_gradient():
    rmm_ext.setup()
    image = torch.ones(MiB, device="cuda", requires_grad=True)
    _optimizer = torch.optim.SGD([image])
    rows = torch.zeros(1, 1024, dtype=torch.long, device="cuda")
    table = nn.Embedding(4096, 256, sparse=True, device="cuda")
    values = torch.ones(1024, 256, device="cuda")
    table.weight.grad = torch.sparse_coo_tensor(rows, values, (4096, 256), check_invariants=False)
    check({"parameters": 8 * MiB, "gradients": MiB + rows.nbytes})


def test_what_a_model_makes_without_autograd_is_activations():
    rmm_ext.setup()
    model, _, inputs = job()
    with torch.inference_mode():
        _outputs = [model(inputs) for _ in range(5)]
    check({"activations": 10 * MiB})
    assert rmm_ext.explain().modules["Attention"] == 10 * MiB


@pytest.mark.parametrize("thread", ["autograd's", "another"])
def test_in_the_middle_of_a_backward_pass(thread):
    rmm_ext.setup()
    model, _, inputs = job()
    seen = []

    def look(gradient):
        watcher = threading.Thread(target=lambda: seen.append(rmm_ext.explain()))
        if thread == "another":
            watcher.start()
            watcher.join()
        else:
            watcher.run()

    hidden = model[:2](inputs)
    hidden.register_hook(look)
    model[2](hidden).sum().backward()
    # Two blocks have yet to run, and one gradient is on its way to them.
    assert seen[0].kinds["activations"] == pytest.approx(42 * MiB, rel=0.1)


def test_another_gpu_and_a_paused_region_are_left_out():
    rmm_ext.setup()
    with rmm_ext.region("reference"):
        _reference = nn.Linear(2048, 2048, bias=False, device="cuda")
    _here, _there = (nn.Embedding(1024, 1024, device=device) for device in (0, 1))
    _data = tensor(64 * MiB)
    rmm_ext.pause("reference")
    found = rmm_ext.explain()
    assert (found.kinds["parameters"], found.modules) == (4 * MiB, {"Embedding": 4 * MiB})


def test_classes_that_share_a_forward_go_by_their_base():
    rmm_ext.setup()
    first, second = (type(name, (Attention,), {})() for name in ("First", "Second"))
    inputs = torch.ones(2048, 256, device="cuda", requires_grad=True)
    _output = first(inputs)
    assert list(rmm_ext.explain().modules) == ["Attention"]
    del second
    assert list(rmm_ext.explain().modules) == ["First"]


def test_looking_runs_no_operator_and_keeps_nothing():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, *arguments):
            raise AssertionError(arguments)

    rmm_ext.setup()
    gc.collect()
    model, optimizer, inputs = job()
    gc.disable()
    loss = model(inputs).sum()
    with Refusing():
        assert rmm_ext.explain().kinds["activations"]
    del model, inputs, loss, optimizer
    assert not gc.isenabled()
    assert rmm_ext.explain().kinds["activations"] == 0


def test_explain_warns_and_goes_on_if_the_kinds_fail(monkeypatch):
    rmm_ext.setup()
    _kept = nn.Embedding(1024, 1024, device="cuda")
    monkeypatch.delattr(surveying, "Scan")
    with pytest.warns(RuntimeWarning, match="telling its kinds failed with NameError"):
        found = rmm_ext.explain()
    assert found.kinds["other"] == found.sites[0].bytes == 4 * MiB


@pytest.mark.simulated(devices=1, gib=1, compute=True)
def test_no_frame_of_the_simulator_is_blamed():
    rmm_ext.setup()
    weight = torch.ones(MiB, device="cuda", requires_grad=True)
    output = weight.sin()
    output.sum().backward()
    sites = rmm_ext.explain().sites
    assert {(s.file, s.model_frame) for s in sites} == {(__file__, None), ("", None)}
    assert [site.nodes for site in sites if not site.file] == [("SinBackward0",)]
