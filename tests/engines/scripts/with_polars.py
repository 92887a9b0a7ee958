"""Goes through what Polars' GPU engine does around a query."""

import os
import sys
from types import SimpleNamespace

import polars as pl
import pytest
from cudf_polars import callback  # before rmm, which it imports halfway
from cudf_polars.containers import DataFrame
from cudf_polars.streaming.actor_graph.utils import set_memory_resource as for_an_engine
from cudf_polars.utils.config import MemoryResourceConfig
from rapidsmpf.memory.buffer_resource import BufferResource

# isort: split
import rmm
import torch

import rmm_ext
import simcuda

MIB = 1 << 20
if sys.argv[1:] == ["setup"]:
    rmm_ext.setup()
tensor = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
del tensor


def is_in_the_pool():
    before = rmm_ext.stats().live_bytes
    _column = rmm.DeviceBuffer(size=64 * MIB)
    return before is not None and rmm_ext.stats().live_bytes == before + 64 * MIB


def query(given=None, executor="in-memory"):
    with callback.set_memory_resource(given, None, SimpleNamespace(name=executor)):
        return is_in_the_pool()


calls = simcuda.memory_calls()
assert query() and query(executor="streaming")
assert simcuda.memory_calls() == calls

# A real query gets as far as its first kernel, on the pool.
DataFrame.from_polars = lambda *_, **__: sys.exit(f"in the pool: {is_in_the_pool()}")
with pytest.raises(BaseException, match="in the pool: True"):
    pl.LazyFrame({"a": [1]}).collect(engine=pl.GPUEngine(executor="in-memory", raise_on_fail=True))

# The streaming engines' own steps. The engines themselves need threads that cannot start here.
buffers = BufferResource(MemoryResourceConfig.default().create_memory_resource())
with for_an_engine(adaptor := buffers.device_mr_adaptor()):
    assert query(executor="streaming")
    column = rmm.DeviceBuffer(size=MIB)
    tensor = torch.empty(MIB, device="cuda")
    assert (adaptor.current_allocated, rmm_ext.stats().live_bytes) == (MIB, 5 * MIB)
    del column
assert is_in_the_pool()

assert not query(rmm.mr.CudaMemoryResource())
os.environ["POLARS_GPU_ENABLE_CUDA_MANAGED_MEMORY"] = "1"
assert not query()
assert is_in_the_pool()
