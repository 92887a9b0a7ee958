"""What the pool asks of the driver for its pages and addresses, on machines that differ."""

import random
import resource

import pytest
import torch

import rmm_ext
import simcuda
from core.helpers import GiB, MiB, tensor, use_with_torch
from support import driver


@pytest.mark.parametrize(
    "has_fabric",
    [
        pytest.param(True, marks=pytest.mark.simulated(fabric=True)),
        pytest.param(False, marks=pytest.mark.simulated(fabric="refused")),
        pytest.param(False, marks=pytest.mark.simulated),
    ],
)
def test_pages_have_fabric_handles_where_the_device_gives_them(has_fabric):
    driver.select(0)
    assert driver.pool_flags() == {"exportable": True, "rdma": True, "fabric": has_fabric}


@pytest.mark.filterwarnings("ignore:GPU 0 is full")
@pytest.mark.parametrize(
    "node",
    [
        pytest.param(0, marks=pytest.mark.simulated),
        pytest.param(2, marks=pytest.mark.simulated(numa_nodes=4, refusing_nodes="0,1")),
    ],
)
def test_the_cpu_may_read_the_pages_of_overflow_from_a_node_that_has_them(node):
    use_with_torch(maximum_pool_size=64 * MiB, overflow=GiB)
    spike = tensor(200 * MiB)
    on_host = spike.data_ptr() + 64 * MiB
    assert simcuda.on_host(on_host, 136 * MiB) == 136 * MiB
    assert simcuda.cpu_can_access(on_host, 136 * MiB)
    assert simcuda.numa_node(on_host) == node


@pytest.mark.simulated(devices=1)
def test_under_a_limit_on_addresses_the_pool_takes_little_more_than_it_holds():
    use_with_torch()
    torch.cuda.init()
    resource.setrlimit(resource.RLIMIT_AS, (64 * GiB,) * 2)
    chance, live = random.Random(0), []
    for step in range(2000):
        with rmm_ext.region(str(step % 2)):
            live.append(tensor(int(2 ** chance.uniform(20, 28))))
        if len(live) > 60:
            del live[chance.randrange(len(live))]
    assert simcuda.reserved_addresses() <= 16 * GiB
    live.clear()
    rmm_ext.trim()
    assert simcuda.reserved_addresses() == 0
    assert tensor(20 * GiB).is_cuda
    assert not torch.empty(16 * GiB, dtype=torch.uint8).is_cuda
