"""vLLM's sleep mode: a MemPool whose own allocator unmaps the segments, and maps them again."""

import pytest
import torch
from cuda.bindings import driver as cuda

import rmm_ext
import simcuda
from pytorch.helpers import GIB, MIB, OtherAllocator, block
from support import driver
from support.driver import ok

pytestmark = pytest.mark.simulated(devices=1, gib=8)


class SleepingAllocator(OtherAllocator):
    def _allocate(self, size, device, stream):
        address = int(ok(cuda.cuMemAddressReserve(size, 0, 0, 0)))
        self.live[address] = size
        self._map(address, size)
        return address

    def _free(self, pointer, size, device, stream):
        ok(cuda.cuMemUnmap(pointer, self.live.pop(pointer)))

    def _map(self, address, size):
        handle = ok(cuda.cuMemCreate(size, driver.properties(), 0))
        ok(cuda.cuMemMap(address, size, 0, handle, 0))
        ok(cuda.cuMemRelease(handle))

    def sleep(self):
        for address, size in self.live.items():
            ok(cuda.cuMemUnmap(address, size))
        torch.cuda.empty_cache()

    def wake_up(self):
        torch.cuda.empty_cache()
        for address, size in self.live.items():
            self._map(address, size)


def test_the_pool_can_use_what_sleeps_and_explain_adds_up_to_the_card():
    rmm_ext.setup(stacks="all")
    engine = SleepingAllocator()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(engine.allocator)):
        cache = block(5 * GIB)
        block(100 * MIB)
    engine.sleep()
    batch = block(6 * GIB)
    simcuda.take(0, GIB)

    asleep = rmm_ext.explain()
    assert (dict(asleep.live_bytes), asleep.graph_bytes) == ({"torch": 6 * GIB}, 0)
    assert (asleep.stranded_bytes, asleep.outside_bytes, asleep.free_bytes) == (0, GIB, GIB)
    assert asleep.paused_bytes == 5 * GIB + 100 * MIB
    assert [site.bytes for site in asleep.sites] == [6 * GIB]

    del batch
    engine.wake_up()
    awake = rmm_ext.explain()
    assert (dict(awake.live_bytes), awake.graph_bytes) == ({"torch": 5 * GIB}, 100 * MIB)
    assert awake.paused_bytes == 0
    del cache, pool
    assert not engine.live
