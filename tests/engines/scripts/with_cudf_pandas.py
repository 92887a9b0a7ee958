"""Makes a column larger than the GPU under cudf.pandas, beside a tensor."""

import sys

import rmm
import torch

import rmm_ext
import simcuda

if sys.argv[1] == "setup first":
    rmm_ext.setup()

import cudf.pandas

cudf.pandas.install()
if sys.argv[1] == "setup last":
    rmm_ext.setup()

GIB = 1 << 30
tensor = torch.empty(GIB, dtype=torch.uint8, device="cuda")
assert rmm_ext.stats().live_bytes == GIB
rmm.mr.set_current_device_resource(
    rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_current_device_resource())
)
through_an_adaptor = torch.empty(GIB // 4, dtype=torch.uint8, device="cuda")
column = rmm.DeviceBuffer(size=12 * GIB)
assert rmm_ext.stats().live_bytes == torch.cuda.memory_allocated() == GIB + GIB // 4
del through_an_adaptor
assert rmm_ext.pause(keep=False) == GIB + GIB // 4
assert simcuda.owner(column.ptr) == 0
