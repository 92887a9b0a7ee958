"""PyTorch's out-of-memory error gives the cure that fits the kind of memory."""

import gc
import os
import re
import signal
import sys

import pytest
import torch
from torch import nn

import rmm_ext
import simcuda
from core.helpers import MiB, tensor
from kinds.truth import check, state_of
from pytorch.helpers import set_up_without_the_adaptor
from rmm_ext._kinds import advice

pytestmark = pytest.mark.simulated(devices=1, gib=1)


def layers(mib, device="cuda"):
    """Parameters of this size, in layers of 16 MiB."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(mib // 16)))
    return model.to_empty(device=device)


def failure(function, *arguments):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        function(*arguments)
    return str(caught.value)


def train(model, optimizer, batch):
    model(torch.ones(batch, 2048, device="cuda")).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("batch", [1, 32768])
def test_no_batch_fits_beside_adams_state_even_before_there_is_any(batch):
    rmm_ext.setup()
    model = layers(320)
    text = failure(train, model, torch.optim.AdamW(model.parameters()), batch)
    assert "optimizer state (640.00 MiB) need 1.25 GiB in all" in text
    assert re.search(
        r"That is 25\d\.\d\d MiB more than .* no batch size will fit. Shard the opt", text
    )
    assert "smaller batch" not in text


def test_what_other_processes_have_is_no_room():
    rmm_ext.setup()
    simcuda.take(0, 24 * MiB)
    model = layers(320)
    text = failure(train, model, torch.optim.AdamW(model.parameters()), 1)
    assert re.search(r"than the (99\d\.\d\d|1000.00) MiB", text)


def test_gradients_without_state_fail_in_the_backward_pass():
    rmm_ext.setup()
    model = layers(640)
    text = failure(train, model, torch.optim.SGD(model.parameters()), 1)
    assert "and gradients (640.00 MiB) need 1.25 GiB" in text
    assert "optimizer" not in text.splitlines()[-1]


def test_the_step_of_the_optimizer_and_the_cure_works():
    rmm_ext.setup()
    model = layers(224)
    text = failure(train, model, torch.optim.AdamW(model.parameters()), 1)
    assert "Pass fused=True or foreach=False" in text and "smaller batch" not in text
    gc.collect()
    train(model, optimizer := torch.optim.AdamW(model.parameters(), foreach=False), 1)
    check(state_of(model, optimizer))


def test_a_fused_step_that_cannot_make_its_state_is_not_told_to_fuse():
    rmm_ext.setup()
    model, _data = layers(224), tensor(160 * MiB)
    text = failure(train, model, torch.optim.AdamW(model.parameters(), fused=True), 1)
    assert "fused" not in text.partition("All 1.00 GiB")[2] and "Shard the optimizer" in text


@pytest.mark.parametrize("trains", [True, False])
def test_activations(trains):
    rmm_ext.setup()
    model, kept = layers(64), []
    inputs = torch.ones(16384, 2048, device="cuda")
    with torch.set_grad_enabled(trains):
        text = failure(kept.extend, (model(inputs) for _ in range(99)))
    assert re.search(r"activations need at least .*, and there is room for .*smaller batch", text)
    assert ("checkpointing" in text) == trains
    assert "holders=True" in text and "Shard" not in text


def test_a_forward_pass_in_the_optimizers_closure_is_not_its_step():
    rmm_ext.setup()
    model = layers(224)
    train(model, optimizer := torch.optim.AdamW(model.parameters(), foreach=False), 1)
    text = failure(optimizer.step, lambda: model(torch.ones(4096, 2048, device="cuda")))
    assert "smaller batch" in text and "fused" not in text


def test_activations_beside_a_model_that_leaves_little_room():
    rmm_ext.setup()
    model = layers(896).requires_grad_(False)
    model[0].requires_grad_()
    model = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in model))
    text = failure(train, model, torch.optim.AdamW(model[0].parameters()), 512)
    assert "smaller batch" in text
    assert "whatever the batch size. Store the parameters in a smaller type" in text


def test_a_model_that_is_being_moved_is_counted_whole():
    rmm_ext.setup()
    text = failure(layers(1536, "cpu").cuda)
    assert "The parameters need at least 1.50 GiB, which is 512.00 MiB more" in text


def test_a_layer_that_is_being_built():
    rmm_ext.setup()
    _model = layers(320)
    text = failure(lambda: nn.Embedding(200 * 1024, 1024, device="cuda"))
    assert "The parameters need at least 1.09 GiB" in text and "batch" not in text


def test_other_causes_keep_their_cures():
    rmm_ext.setup()
    _kept = layers(64), tensor(400 * MiB)
    simcuda.take(0, 500 * MiB)
    text = failure(tensor, 200 * MiB)
    assert "64.00 MiB    6%  parameters" in text
    assert "is outside the pool" in text.splitlines()[-1]


def test_memory_of_no_kind_is_blamed_on_its_line():
    rmm_ext.setup()
    model, _kept = layers(64), tensor(900 * MiB)
    text = failure(model, torch.ones(3072, 2048, device="cuda"))
    assert text.splitlines()[-1].startswith("Hold less at")


def test_without_the_adaptor(monkeypatch):
    set_up_without_the_adaptor(monkeypatch)
    model = layers(320)
    assert "no batch size will fit" in failure(
        train, model, torch.optim.AdamW(model.parameters()), 1
    )


def test_the_line_of_an_installed_model_is_shown_beside_the_users():
    rmm_ext.setup()
    library = {"torch": torch}
    source = "def widen():\n    return torch.empty(150 << 20, device='cuda')"
    exec(compile(source, "/env/site-packages/zoo/modeling.py", "exec"), library)
    _kept, line = library["widen"](), sys._getframe().f_lineno
    rows = failure(tensor, 600 * MiB).partition("hold the most")[2].splitlines()
    assert f"{__file__}:{line} in" in rows[1]
    assert rows[2].strip() == "600.00 MiB of it at zoo/modeling.py:2 in widen"
    assert rmm_ext.explain().sites[0].model_frame.function == "widen"


def test_the_error_is_still_raised_if_the_kinds_fail(monkeypatch, capfd):
    rmm_ext.setup()
    _model = layers(960)
    monkeypatch.delattr(advice, "survey")
    text = failure(tensor, 100 * MiB)
    assert text.splitlines()[-1].startswith("Hold less at")
    assert capfd.readouterr().err == ""


def test_a_signal_waits_until_the_allocator_has_returned(monkeypatch):
    rmm_ext.setup()
    survey, finished = advice.survey, []

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        finished.append(survey(*arguments))
        return finished[0]

    monkeypatch.setattr(advice, "survey", interrupted)
    with pytest.raises(KeyboardInterrupt):
        failure(tensor, 2000 * MiB)
    assert finished


def test_a_class_name_stays_text():
    rmm_ext.setup()
    _model = type("A\x1b[2J\nB", (nn.Embedding,), {})(1024, 1024, device="cuda")
    assert "  A?[2J?B\n" in failure(tensor, 2000 * MiB)
