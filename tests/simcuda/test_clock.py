"""Modelled time: what each thing costs, and who waits for whom."""

import pytest
import torch
from cuda.bindings import driver, runtime
from simcuda.price_list import describe
from torch.testing._internal.distributed.fake_pg import FakeStore

import simcuda
from support import ROOT
from support.driver import PAGE, create, grant, ok, properties, select
from support.forking import in_fork

pytestmark = pytest.mark.simulated(devices=2, clock="overlapping")

MIB = 1 << 20
US = 1e-6


def exactly(seconds):
    return pytest.approx(seconds, abs=5e-9)


def host_seconds(action):
    start = simcuda.clock()
    action()
    return simcuda.clock() - start


def gpu_seconds(action):
    """Behind a long kernel, so that the host's time is hidden."""
    simcuda.occupy(0, 1)
    start = simcuda.clock(0)
    action()
    return simcuda.clock(0) - start


def test_streams_overlap_and_waits_delay():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    start = first.record_event(torch.cuda.Event(enable_timing=True))
    simcuda.occupy(first.cuda_stream, 3)
    simcuda.occupy(second.cuda_stream, 2)
    assert simcuda.clock() < 1e-5
    done = first.record_event(torch.cuda.Event(enable_timing=True))
    second.synchronize()
    assert simcuda.clock() == pytest.approx(2, abs=1e-5)
    assert not done.query()

    second.wait_event(done)
    simcuda.occupy(second.cuda_stream, 1)
    assert simcuda.clock(second.cuda_stream) == pytest.approx(4, abs=1e-5)
    torch.cuda.synchronize()
    assert simcuda.clock() == pytest.approx(4, abs=1e-5)
    assert start.elapsed_time(done) == pytest.approx(3000)

    simcuda.occupy(first.cuda_stream, 10 * US)
    assert [first.query() for _ in range(10)] == [False] * 9 + [True]


def test_a_number_to_the_power_of_a_tensor_runs_as_in_a_rotary_embedding():
    exponent = torch.arange(1 << 20, device="cuda")
    assert (2.0**exponent).dtype == torch.float32
    assert gpu_seconds(lambda: 2.0**exponent) > 0


def test_kernels_are_priced_by_their_bytes_or_their_arithmetic():
    x = torch.empty(8192, 8192, dtype=torch.bfloat16, device="cuda")
    size, operations = 128 * MIB, 2 * 8192**3
    wide, pinned = x.float(), torch.empty_like(x, device="cpu", pin_memory=True)
    heads, rows = x.view(2, 32, 8192, 128), torch.zeros(4096, dtype=torch.long, device="cuda")
    attend = torch.nn.functional.scaled_dot_product_attention
    for action, seconds in [
        (x.t, 0),
        (lambda: torch.empty_like(x), 0),
        (x[0, :4].zero_, 2 * US),
        (x.zero_, size / 3e12),
        (x.sin_, 2 * size / 3e12),
        (x.clone, 2 * size / 3e12),
        (lambda: x[:, :4096] + x[0, :4096], (size + 8192) / 3e12),
        (lambda: x.index_select(0, rows), (size + 8 * 4096) / 3e12),
        (lambda: x.copy_(pinned, non_blocking=True), size / 50e9),
        (lambda: x @ x, operations / 800e12),
        (lambda: wide @ wide, operations / 54e12),
        (lambda: attend(heads, heads, heads, is_causal=True), operations / 800e12),
    ]:
        assert gpu_seconds(action) == exactly(seconds), action
    torch.set_float32_matmul_precision("high")
    assert gpu_seconds(lambda: wide @ wide) == exactly(operations / 400e12)
    assert host_seconds(x.sin_) == exactly(10 * US)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(3):
            x.sin_()
    assert host_seconds(graph.replay) == exactly(3 * US)
    assert gpu_seconds(graph.replay) == exactly(2 * US + 6 * size / 3e12)

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    group, ring = torch.distributed.group.WORLD.boxed(), 7 / 8 * size / 370e9
    for action, seconds in [
        (lambda: torch.distributed.all_reduce(x), 2 * ring),
        (lambda: torch.ops.c10d._allgather_base_(x, x[:1024], group, False), ring),
        (lambda: torch.distributed.send(x, 1), size / 370e9),
    ]:
        assert gpu_seconds(action) == exactly(6.6 * US + seconds), action

    x[0, 0].item()
    assert simcuda.clock() == simcuda.clock(0)


@pytest.mark.parametrize(
    "stall",
    [0, pytest.param(1, marks=pytest.mark.simulated(clock=" Blocking"))],
    ids=["overlapping", "blocking"],
)
def test_driver_calls_behind_a_kernel_of_one_second(stall):
    stream = simcuda.create_stream()

    def takes(seconds, function, *arguments):
        ok(driver.cuCtxSynchronize())
        simcuda.occupy(stream, 1)
        before = simcuda.clock()
        result = ok(function(*arguments))
        assert simcuda.clock() - before == exactly(seconds)
        return result

    start = int(takes(2 * US, driver.cuMemAddressReserve, 2 * PAGE, 0, 0, 0))
    for address in (start, start + PAGE):
        handle = takes(10 * US, driver.cuMemCreate, PAGE, properties(), 0)
        takes(0.5 * US, driver.cuMemMap, address, PAGE, 0, handle, 0)
        takes(36 * US, driver.cuMemRelease, handle)
    takes(stall + 2 * 77 * US, grant, start, 2 * PAGE, 0)
    takes(stall + 2 * 36.5 * US, driver.cuMemUnmap, start, 2 * PAGE)
    for size, allocating, freeing in [(PAGE, 18, 47), (1 << 30, 18, 353)]:
        takes(1 + freeing * US, runtime.cudaFree, takes(allocating * US, runtime.cudaMalloc, size))


def test_gloo_copies_to_the_host_and_back_without_delaying_it():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=store)
    buckets = [torch.ones(MIB, device="cuda") for _ in range(8)]
    simcuda.occupy(0, 1)
    start = simcuda.clock(0)
    for work in [torch.distributed.all_reduce(bucket, async_op=True) for bucket in buckets]:
        work.wait()
    assert simcuda.clock() < 0.02  # it pins 32 MiB
    assert simcuda.clock(0) - start == exactly(8 * 2 * 4 * MIB / 50e9)


def times_of_branches(devices):
    """With two devices, autograd has two branches to run at once."""
    weights = [torch.ones(512, 512, device=device, requires_grad=True) for device in devices]
    for _ in range(3):
        ends = weights
        for _ in range(20):
            ends = [(x @ w).sin() for x, w in zip(ends, weights, strict=True)]
        sum(x.sum().to(0) for x in ends).backward()
    return simcuda.clock(), simcuda.clock(0)


@pytest.mark.parametrize("devices", [[0], [0, 1]])
def test_the_same_program_takes_the_same_time(devices):
    assert in_fork(times_of_branches, devices) == in_fork(times_of_branches, devices)


@pytest.mark.simulated(clock="")
def test_without_the_setting_there_is_no_time():
    with pytest.raises(RuntimeError, match="set SIMCUDA_CLOCK to blocking or overlapping"):
        simcuda.clock()


@pytest.mark.parametrize("factor", [1, 8, 0.25])
def test_a_handle_costs_by_its_size_and_the_price_factor(factor, monkeypatch):
    monkeypatch.setenv("SIMCUDA_PRICE_FACTOR", str(factor))
    select(0)
    for mib, microseconds in [(2, 36), (160, 70), (448, 133)]:
        handle, before = create(mib << 20), simcuda.memory_seconds()
        spent = host_seconds(lambda handle=handle: ok(driver.cuMemRelease(handle)))
        assert spent == exactly(factor * microseconds * US)
        assert simcuda.memory_seconds() - before == exactly(spent)


def test_pinning_costs_by_the_byte():
    select(0)
    assert host_seconds(lambda: ok(driver.cuMemHostAlloc(1 << 29, 0))) == exactly(0.17)


def test_the_manual_has_the_prices():
    page = (ROOT / "docs" / "simulator.md").read_text()
    for name, price in simcuda.prices().items():
        assert f"| `{name}` | {price.subject} | {describe(price)} | {price.source} |" in page
