"""CUDA tensors through torch.multiprocessing queues."""

import gc
import io
import os
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor

import rmm_ext
import simcuda
from pytorch.helpers import FORK, MIB, RESOURCES, block, in_fork, overlap, span, started, use_ours
from rmm_ext.allocators.torch import rmm_torch_allocator

WAIT = 60


def pattern(size):
    return torch.arange(size, dtype=torch.int32)


def upload(data):
    """In pieces, since the simulated GPUs leave out large copies."""
    tensor = torch.empty_like(data, device="cuda")
    for piece, source in zip(tensor.split(MIB), data.split(MIB), strict=True):
        piece.copy_(source)
    return tensor


def download(tensor):
    return torch.cat([piece.cpu() for piece in tensor.split(MIB)])


def install(options):
    """None stands for PyTorch's allocator."""
    if options is not None:
        use_ours(**options)


def exchange(send, receive):
    """Runs `send(put, wait)` here and `receive(get, signal)` in another process."""
    queue, signals = FORK.Queue(), FORK.Queue()
    with started(receive, lambda: queue.get(timeout=WAIT), lambda: signals.put(None)) as result:
        _kept = send(queue.put, lambda: signals.get(timeout=WAIT))
        return result()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        pytest.param(None, None, id="pytorch to pytorch"),
        pytest.param({}, {}, id="ours to ours"),
        pytest.param({}, None, id="ours to pytorch"),
        pytest.param(None, {}, id="pytorch to ours"),
        pytest.param(RESOURCES["rmm"], None, id="rmm's pool to pytorch"),
        pytest.param(RESOURCES["rmm"], {}, id="rmm's pool to ours"),
        pytest.param(RESOURCES["plain"], {}, id="no pool to ours"),
    ],
)
def test_both_processes_see_the_same_memory(sender, receiver):
    sizes = (0, 3, 1000, MIB + 1, 10 * MIB)  # neighbours in one page, and spans of several

    def send(put, wait):
        install(sender)
        tensors = [upload(pattern(size)) for size in sizes]
        put([*tensors, tensors[2][500:]])
        wait()
        assert torch.equal(tensors[1].cpu(), torch.tensor([7, 8, 9], dtype=torch.int32))
        return tensors

    def receive(get, signal):
        install(receiver)
        *tensors, view = get()
        equal = [torch.equal(download(t), pattern(n)) for t, n in zip(tensors, sizes, strict=True)]
        tensors[1].copy_(torch.tensor([7, 8, 9], dtype=torch.int32))
        torch.cuda.synchronize()
        signal()
        return (all(equal), view.data_ptr() - tensors[2].data_ptr(), torch.cuda.memory_allocated())

    assert exchange(send, receive) == (True, 2000, 0)


@pytest.mark.simulated(devices=1, gib=1)
@pytest.mark.parametrize("receiver", [{}, None], ids=["ours", "pytorch"])
def test_a_sent_tensor_is_kept_for_its_receiver_and_reclaimed_when_memory_runs_out(receiver):
    go = FORK.Queue()

    def send(put, wait):
        use_ours()
        tensor = block(600 * MIB)
        tensor[-16:].copy_(pattern(16))
        sent = span(tensor)
        put(bytes(ForkingPickler.dumps(tensor)))
        del tensor
        wait()
        rmm_ext.trim()
        assert not overlap(span(block(200 * MIB)), sent)
        go.put(None)
        wait()
        block(600 * MIB)
        assert torch.cuda.memory_stats()["num_ooms"] == 0

    def receive(get, signal):
        install(receiver)
        tensor = pickle.loads(get())[1:]
        gc.collect()
        signal()
        go.get(timeout=WAIT)
        tail = tensor[-16:].cpu().tolist()
        del tensor
        signal()
        return tail, simcuda.mappings()

    assert exchange(send, receive) == (list(range(16)), 0)


@pytest.mark.gpu(devices=2)
def test_under_pytorchs_allocator_a_received_tensor_reaches_peers_but_is_not_sent_on():
    def receive(get, signal):
        block(1)
        tensor = get()
        with pytest.raises(RuntimeError, match="received from another process"):
            ForkingPickler.dumps(tensor)
        return tensor.to("cuda:1").tolist(), torch.cuda.get_allocator_backend()

    def send(put, wait):
        use_ours()
        put(tensor := pattern(3).cuda())
        return tensor

    assert exchange(send, receive) == ([0, 1, 2], "native")


def error_in_receiver(send, receiver):
    def receive(get, signal):
        install(receiver)
        with pytest.raises(RuntimeError) as caught:
            get()
        return str(caught.value)

    return exchange(send, receive)


def sending(options):
    def send(put, wait):
        warnings.simplefilter("ignore")
        use_ours(**options)
        put(tensor := block(MIB))
        return tensor

    return send


@pytest.mark.gpu
def test_a_process_without_our_allocator_can_pass_a_handle_on():
    """As the driver of an RLHF job does, between a trainer and an inference worker."""

    def send(put, wait):
        use_ours()
        put(reduce_tensor(tensor := pattern(100).cuda()))
        return tensor

    def work(rebuild, arguments):
        use_ours()
        return rebuild(*arguments).tolist()

    assert exchange(send, lambda get, signal: in_fork(work, *get())) == list(range(100))


@pytest.mark.simulated(devices=1, exportable=False)
def test_where_pages_cannot_be_exported_the_receiver_is_told_and_does_not_hang():
    assert "cannot share the pool's pages" in error_in_receiver(sending({}), {})


@pytest.mark.gpu
def test_managed_memory_is_refused():
    assert "managed" in error_in_receiver(sending({"managed_memory": True}), {})


@pytest.mark.gpu
def test_our_mem_pool_under_pytorchs_allocator_is_refused():
    def send(put, wait):
        warnings.simplefilter("ignore")
        block(1)
        rmm_ext.reinitialize()
        pool = torch.cuda.MemPool(rmm_torch_allocator.allocator())
        with torch.cuda.use_mem_pool(pool):
            put(tensor := block(MIB))
        return tensor, pool

    assert "Send a clone" in error_in_receiver(send, None)


@pytest.mark.simulated(devices=1, exportable=False)
def test_the_sender_is_warned_too():
    use_ours()
    with pytest.warns(RuntimeWarning, match="could not be sent to another process"):
        ForkingPickler.dumps(block(MIB))


@pytest.mark.gpu
def test_a_sender_that_has_died_is_named_even_if_a_fork_of_it_lives():
    reader, writer = os.pipe()

    def send():
        use_ours()
        handle = block(MIB).untyped_storage()._share_cuda_()
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        return handle[0], bytes(handle[1]), *handle[2:-1], False

    handle = in_fork(send)
    use_ours()
    torch.cuda.init()
    with pytest.raises(RuntimeError, match=r"sender cannot be reached \(connect: Connection ref"):
        torch.UntypedStorage._new_shared_cuda(*handle)
    os.close(writer)


@pytest.mark.gpu
def test_a_handle_with_a_wrong_secret_opens_nothing():
    def send(put, wait):
        use_ours()
        tensor = block(MIB)
        device, handle, *rest = tensor.untyped_storage()._share_cuda_()
        put((device, handle[:16] + bytes(16) + handle[32:], *rest))
        return tensor

    def receive(get, signal):
        use_ours()
        torch.cuda.init()
        with pytest.raises(RuntimeError) as caught:
            torch.UntypedStorage._new_shared_cuda(*get())
        return str(caught.value)

    assert "could not be opened" in exchange(send, receive)


class AllowList(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.partition(".")[0] == "torch", module
        return super().find_class(module, name)


@pytest.mark.gpu
def test_a_sent_tensor_names_only_torchs_modules():
    def send(put, wait):
        use_ours()
        put(bytes(ForkingPickler.dumps(tensor := pattern(3).cuda())))
        return tensor

    def receive(get, signal):
        use_ours()
        return AllowList(io.BytesIO(get())).load().tolist()

    assert exchange(send, receive) == [0, 1, 2]


@pytest.mark.gpu
def test_without_expandable_segments_any_process_can_receive():
    def send(put, wait):
        use_ours()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        put(tensors := [pattern(3).cuda(), pattern(4).cuda()])
        return tensors

    assert exchange(send, lambda get, signal: get()[1].tolist()) == [0, 1, 2, 3]
