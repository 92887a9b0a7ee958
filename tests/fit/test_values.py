"""What a job reads from its tensors. Each test is itself the job's process."""

import os
import sys

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional

from rmm_ext._fit.messages import Plan

pytestmark = pytest.mark.simulated(copies=False, capability=90)


class Stopped(Exception):
    pass


def become_a_job(folder):
    plan = Plan(str(folder), 1000, [0], True, 0, 0, False)
    os.environ.update(plan.variables())
    from rmm_ext._fit.job import startup
    from rmm_ext._fit.job.reporting import reporter

    def stop(state, cause=""):
        raise Stopped(cause)

    reporter.stop = stop
    startup.adapt_torch(torch)
    return reporter.report


@pytest.fixture
def report(tmp_path):
    return become_a_job(tmp_path)


def unknown(*shape):
    return torch.ones(*shape, 4, device="cuda") @ torch.ones(4, device="cuda")


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno} "


def test_small_known_values_are_computed_and_are_no_guess(report):
    lengths = torch.tensor([3, 1, 2]).cuda()
    mask = torch.arange(4, device="cuda") < lengths[:, None]
    assert mask.sum(1).tolist() == [3, 1, 2]
    assert unknown(3, 4, 8)[mask].shape == (6, 8)
    assert torch.repeat_interleave(lengths).tolist() == [0, 0, 0, 1, 2, 2]
    assert lengths.bincount().tolist() == [0, 1, 1, 1]
    assert (lengths // 2).unique().tolist() == [0, 1]
    lengths[1:] *= 5
    assert torch.equal(lengths, torch.tensor([3, 5, 10], device="cuda"))
    assert lengths.float().mean().item() == 6
    assert sorted(torch.randperm(5, device="cuda").tolist()) == [0, 1, 2, 3, 4]
    huge = torch.ones(1 << 14, 1 << 14, dtype=torch.bool, device="cuda")
    assert huge.all() and huge.sum() == 1 << 28
    assert huge.float().sum(1).max() == 1 << 14
    assert report.guesses == []

    # A new tensor at the same address, and a tensor that is overwritten, are not known.
    address = lengths.data_ptr()
    del lengths
    reused = [torch.empty(3, dtype=torch.long, device="cuda") for _ in range(20)]
    assert next(each for each in reused if each.data_ptr() == address).tolist() == [1, 1, 1]
    assert torch.zeros(5, device="cuda").add_(unknown(5)).count_nonzero() == 5
    assert len(report.guesses) == 2


def test_guesses_take_a_healthy_jobs_path_and_name_their_lines(report):
    x = unknown(64, 8)
    line, has_nan = here(), bool(x.isnan().any())
    assert not has_nan
    assert [guess for guess in report.guesses if guess.startswith(line)] != []
    for tensor in (x, x.sum(), unknown(1 << 13, 1 << 13)):
        assert tensor.isfinite().all() and not tensor.isinf().any()
    assert not (x.abs() > 1e4).any() and not (x < 0).any() and (x > 0.5).any()
    assert torch.allclose(x, x + 0)
    assert len(x[x > 0.5]) == len(x[~(x > 0.5)]) == len(x.unique()) == (x > 0).sum() == 512
    assert (unknown(1 << 22) > 0).float().sum() == 1 << 22
    assert x.long().sum() == 512

    assert x.topk(2).indices.flatten().bincount().tolist() == [16] * 8
    assert x.argmax(1).bincount().tolist() == [8] * 8
    logits = unknown(1, 32000)
    assert 100 < logits.argmax().item() < 31000
    assert 100 < logits.softmax(-1).multinomial(1).item() < 31000

    targets = torch.zeros(1, dtype=torch.long, device="cuda")
    losses = [functional.cross_entropy(logits, targets).item() for _ in range(5)]
    assert losses == sorted(set(losses), reverse=True) and 5 < losses[-1] < 11

    layer, scaler = nn.Linear(8, 8).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.Adam(layer.parameters())
    scaler.scale(layer(x).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert report.steps == 1 and scaler.get_scale() == 65536


def test_a_step_through_two_classes_counts_once(report):
    class Logged(torch.optim.SGD):
        def step(self):
            super().step()

    weights = [nn.Parameter(unknown(8))]
    torch.optim.SGD(weights)  # which gives that class its hooks too
    Logged(weights).step()
    assert report.steps == 1


def test_a_step_that_is_taken_in_parts_counts_once(report):
    weights = [nn.Parameter(unknown(8)) for _ in range(4)]
    optimizer = torch.optim.Adam(weights)
    for weight in weights:  # only one has a gradient at a time
        weight.grad = unknown(8)
        optimizer.step()
        weight.grad = None
    assert report.steps == 1
    for weight in weights:  # as DeepSpeed's ZeRO does
        optimizer.param_groups[0]["params"] = [weight]
        optimizer.step()
    assert report.steps == 2


@pytest.mark.simulated(copies=False, capability=89)
def test_cubs_kernels_start_on_a_card_that_torch_has_no_code_for(report):
    assert unknown(2, 200_000).topk(2000).indices.shape == (2, 2000)


def test_what_cannot_be_sized_stops_the_job(report):
    x = unknown(16)
    with pytest.raises(Stopped, match="cannot size repeat_interleave"):
        x.repeat_interleave(x.long())

    # A kernel that is not PyTorch's may have filled these zeros, so they do not read as zeros.
    import ctypes

    import simcuda

    driver = ctypes.CDLL("libcuda.so.1")
    kept = torch.zeros(16, dtype=torch.bool, device="cuda")
    launches = simcuda.counter("launches").value
    torch.cuda._sleep(1)
    assert simcuda.counter("launches").value == launches + 1
    assert len(x[kept]) == 16

    count = ctypes.c_long()
    driver.cuMemcpyDtoH_v2(ctypes.byref(count), ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(8))
    with pytest.raises(Stopped, match="a kernel outside PyTorch's own ops"):
        x + 1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_cudnns_stand_ins_give_the_cpus_shapes(report, layout):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=2, dilation=2),
        nn.BatchNorm2d(8),
        nn.ConvTranspose2d(8, 6, 4, stride=3, output_padding=1, groups=2),
    ).to(memory_format=layout)
    x = torch.zeros(2, 3, 17, 20).to(memory_format=layout)
    expected = model(x)
    y = model.cuda()(x.cuda())
    assert (y.shape, y.stride()) == (expected.shape, expected.stride())
    y.sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())

    sequence = nn.Conv1d(4, 4, 3).cuda()(unknown(2, 4, 9))
    output, _ = nn.LSTM(7, 5).cuda()(sequence)
    output.sum().backward()
    assert output.shape == (2, 4, 5)
    assert report.features == ["convolution", "recurrent"]


def _peak_of_two_steps():
    torch.cuda.reset_peak_memory_stats()
    layer = nn.TransformerEncoderLayer(1024, 8, batch_first=True, device="cuda")
    optimizer = torch.optim.AdamW(layer.parameters())
    for _ in range(2):
        layer(torch.randn(8, 512, 1024, device="cuda")).square().mean().backward()
        optimizer.step()
    return torch.cuda.max_memory_allocated()


def test_following_values_changes_no_peak(tmp_path):
    import gc

    _peak_of_two_steps()  # which leaves cuBLAS's workspaces behind
    gc.collect()
    plain = _peak_of_two_steps()
    gc.collect()
    become_a_job(tmp_path)
    assert _peak_of_two_steps() == plain


def test_large_weights_take_no_host_memory_but_data_keeps_its_values(report, tmp_path):
    from safetensors.torch import load_file, save_file

    save_file(
        {"weight": torch.ones(8192, 4096, dtype=torch.float16)}, tmp_path / "model.safetensors"
    )
    before = psutil.Process().memory_info().rss
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(8)))
    nn.init.trunc_normal_(model[0].weight)
    model.bfloat16()
    loaded = load_file(tmp_path / "model.safetensors")["weight"].float()
    assert psutil.Process().memory_info().rss - before < loaded.nbytes / 2

    assert 0.4 < torch.rand(1 << 21).double().mean() < 0.6
    assert report.guesses == []
    model[0](torch.ones(1, 4096, dtype=torch.bfloat16))
    assert "large weights on the host were not filled in" in report.guesses[0]
