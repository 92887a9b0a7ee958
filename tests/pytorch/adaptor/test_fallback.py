"""Without the adaptor: torch's plug-in allocator over the plain hooks."""

import tempfile
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import rmm_ext
import simcuda
from pytorch.helpers import MIB, block, in_fork, overlap, span, use_ours
from pytorch.test_processes import exchange
from rmm_ext.allocators.torch import rmm_torch_allocator


@pytest.fixture(autouse=True)
def _no_adaptor(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("RMM_EXT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("RMM_EXT_REQUIRE_ADAPTOR", raising=False)


def fall_back(**options):
    rmm_ext.reinitialize(**options)
    with pytest.warns(RuntimeWarning, match="without its PyTorch adaptor"):
        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "CXX names"), ("false", "could not compile it")]
)
def test_one_warning_says_why_what_is_unavailable_and_how_to_get_it(monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert rmm_torch_allocator.allocator() is rmm_torch_allocator.allocator()
    (warning,) = caught
    assert all(part in str(warning.message) for part in (cause, "snapshots", "rmm-ext build"))


@pytest.mark.gpu
@pytest.mark.parametrize("value", ["1", " True\n"])
def test_falling_back_can_be_made_an_error_that_changes_nothing(monkeypatch, value):
    monkeypatch.setenv("RMM_EXT_REQUIRE_ADAPTOR", value)
    with pytest.raises(RuntimeError, match=r"RMM_EXT_REQUIRE_ADAPTOR is set.*no-such-compiler"):
        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    assert torch.cuda.get_allocator_backend() == "native"


def test_an_unclear_setting_is_refused(monkeypatch):
    monkeypatch.setenv("RMM_EXT_REQUIRE_ADAPTOR", "maybe")
    with pytest.raises(ValueError, match="ADAPTOR='maybe' is neither on nor off"):
        rmm_torch_allocator.allocator()


@pytest.mark.gpu
def test_tensors_come_from_the_pool_and_empty_cache_gives_it_back():
    fall_back()
    tensors = block(0), block(32 * MIB)
    assert rmm_ext.stats().live_bytes == 32 * MIB
    del tensors
    torch.cuda.empty_cache()
    assert rmm_ext.stats().held_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("api", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_statistics_are_as_under_pytorchs_allocator(api):
    def scenario():
        _kept = block(1000)
        block(20 * MIB)
        seen = [set(api.memory_stats()), api.memory_allocated(), api.max_memory_allocated()]
        api.empty_cache()
        api.reset_peak_memory_stats()
        api.reset_accumulated_memory_stats()
        assert "Requested memory" in torch.cuda.memory_summary()
        with pytest.raises(RuntimeError, match="Invalid device"):
            torch.cuda.memory_stats(torch.cuda.device_count())
        freed = api.memory_stats()["allocation.all.freed"]
        return [*seen, api.max_memory_allocated(), api.max_memory_reserved(), freed]

    their_keys, *theirs = in_fork(scenario)
    fall_back()
    our_keys, *ours = scenario()
    assert our_keys >= their_keys
    assert ours == theirs


@pytest.mark.simulated(devices=1, gib=1)
def test_the_settings_are_obeyed(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "per_process_memory_fraction:0.25")
    fall_back()
    with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
        block(300 * MIB)
    assert torch.cuda.memory_stats()["num_ooms"] == 1


@pytest.mark.simulated(devices=1, gib=1)
def test_the_memory_fraction_is_enforced_with_an_exception():
    fall_back()
    torch.cuda.set_per_process_memory_fraction(0.25)
    with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
        block(300 * MIB)
    assert block(200 * MIB).data_ptr()


@pytest.mark.gpu
def test_running_out_is_pytorchs_error_also_in_a_backward_pass(resource):
    fall_back(**resource)
    sentences = r"^CUDA out of memory. Tried to allocate 4.00 TiB. GPU 0 has a total capacity of "
    with pytest.raises(torch.OutOfMemoryError, match=sentences):
        block(1 << 42)
    weights = torch.empty(1, device="cuda", requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError, match=sentences):
        weights.expand(1 << 40)[:1].sum().backward()
    assert block(MIB).zero_().data_ptr()


@pytest.mark.simulated(devices=1, lazy=True)
def test_recorded_streams_are_honoured():
    fall_back()
    tensor, side = block(8 * MIB), torch.cuda.Stream()
    old = span(tensor)
    work = simcuda.enqueue(side.cuda_stream, *old)
    tensor.record_stream(side)
    del tensor
    assert not overlap(span(block(8 * MIB)), old) or simcuda.ordered(side.cuda_stream, work, 0)


@pytest.mark.gpu
def test_graph_capture_is_honoured():
    fall_back()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        scratch = span(block(32 * MIB).zero_())
    with torch.cuda.stream(stream):
        assert not overlap(span(block(32 * MIB)), scratch)
    graph.replay()
    del graph
    torch.cuda.empty_cache()
    assert rmm_ext.stats().held_bytes == 0


@pytest.mark.parametrize(
    "_machine",
    [
        pytest.param("peers", marks=pytest.mark.gpu(devices=2)),
        pytest.param("no peers", marks=pytest.mark.simulated(devices=2, peer_access=False)),
    ],
)
def test_copies_between_devices(_machine):
    fall_back(devices=0)
    data = torch.arange(MIB)
    first = data.to("cuda:1")  # kept, or the way back would find the data in its old block
    assert torch.equal(first.to("cuda:0").to("cuda:1").cpu(), data)


@pytest.mark.gpu
def test_a_tensor_sent_to_another_process_fails_there_with_the_cause():
    fall_back()
    with pytest.warns(RuntimeWarning, match="could not be sent"):
        message = ForkingPickler.dumps(block(MIB))
    with pytest.raises(RuntimeError, match="without its adaptor"):
        ForkingPickler.loads(message)


@pytest.mark.gpu
def test_a_tensor_from_a_process_with_the_adaptor_opens(monkeypatch):
    def send(put, wait):
        monkeypatch.undo()
        use_ours()
        put(tensor := torch.arange(5).cuda())
        return tensor

    def receive(get, signal):
        fall_back()
        return get().tolist()

    assert exchange(send, receive) == list(range(5))
