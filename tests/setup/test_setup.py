import os
import threading

import pytest
import torch

import rmm_ext
import simcuda
from launch.helpers import devices_with_pools, export, srun, start, torchrun
from rmm_ext import setup
from rmm_ext.allocators.torch import rmm_torch_allocator

pytestmark = pytest.mark.simulated(devices=8)

MIB = 1 << 20


def devices_with_memory():
    return {device for device in range(8) if simcuda.used(device)}


def assert_untouched():
    assert not devices_with_pools()
    assert torch.cuda.get_allocator_backend() == "native"


def test_tensors_come_from_a_pool_on_the_ranks_gpu_and_no_other():
    export(srun(5, 8))
    assert setup() == rmm_ext.placement()
    tensor = torch.empty(MIB, dtype=torch.uint8, device="cuda")
    assert simcuda.owner(tensor.data_ptr()) == 5
    assert rmm_ext.stats(5).live_bytes == MIB
    assert simcuda.contexts() == devices_with_memory() == devices_with_pools() == {5}
    assert "CUDA_VISIBLE_DEVICES" not in os.environ
    assert torch.cuda.device_count() == 8


@pytest.mark.gpu(devices=1)
@pytest.mark.parametrize("again", [{}, {"maximum_pool_size": "64MiB"}])
def test_a_second_call_keeps_the_pool(again):
    first = setup(maximum_pool_size="64MiB")
    tensor = torch.empty(MIB, dtype=torch.uint8, device="cuda")
    assert setup(**again) == first
    assert (rmm_ext.stats().live_bytes, rmm_ext.stats().maximum_bytes) == (tensor.nbytes, 64 * MIB)


def test_a_second_call_keeps_an_explicit_rank_and_selects_it_in_its_thread():
    first = setup(3)
    seen = []
    thread = threading.Thread(target=lambda: seen.extend([setup(), torch.cuda.current_device()]))
    thread.start()
    thread.join()
    assert seen == [first, 3]
    assert simcuda.contexts() == {3}


@pytest.mark.simulated(devices=2)
def test_a_second_call_need_not_allow_sharing_again():
    export(torchrun(3, 4))
    assert setup(allow_sharing=True) == setup()


def test_it_accepts_our_allocator_already_in_use():
    rmm_ext.reinitialize(devices=2)
    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    torch.cuda.set_device(2)
    assert setup(2).device == 2


def test_after_torch_has_initialised_cuda_it_says_what_to_move():
    export(torchrun(1, 2))
    torch.cuda.set_device(0)
    cure = r"Move rmm_ext.setup\(\).*above.*get_device_name.*cell.*restart the kernel"
    with pytest.raises(RuntimeError, match=cure):
        setup()
    assert_untouched()
    assert (torch.cuda.current_device(), simcuda.contexts()) == (0, {0})


def test_it_also_notices_cuda_started_from_cpp():
    torch._C._cuda_init()
    assert not torch.cuda.is_initialized()
    with pytest.raises(RuntimeError, match=r"Move rmm_ext.setup\(\)"):
        setup()
    assert_untouched()


@pytest.mark.parametrize("first_use", [rmm_ext.placement, torch.cuda.init, setup])
def test_in_a_forked_child_it_says_what_to_move(first_use):
    first_use()
    before = devices_with_pools()

    def child():
        with pytest.raises(RuntimeError, match=r"forked.*'spawn'.*move the parent's first use"):
            setup(1)
        return devices_with_pools()

    assert start(child)() == before


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"maximum_pool_size": "lots"}, ValueError, "maximum_pool_size"),
        ({"pool_size": 1}, TypeError, "pool_size"),
        ({"devices": 1}, TypeError, "local_rank="),
        ({"local_rank": 8}, RuntimeError, "9 ranks"),
        ({"initial_pool_size": "1TiB"}, (MemoryError, ValueError), "initial_pool_size|memory"),
    ],
)
def test_a_failed_call_changes_nothing(options, kind, words):
    with pytest.raises(kind, match=words):
        setup(**options)
    assert_untouched()
    assert not torch.cuda.is_initialized()
    assert setup(1).device == 1
