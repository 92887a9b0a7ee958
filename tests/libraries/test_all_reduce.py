"""vLLM's and SGLang's all-reduce, as a stand-in that makes the calls of their source."""

import pytest
import torch

import rmm_ext
from libraries.helpers import has_legacy_ipc, import_stand_in, is_whole
from pytorch.helpers import MIB, block, use_ours

pytestmark = pytest.mark.gpu(compute=True)

ALL_REDUCE = """
from cuda.bindings import driver
from support.driver import ok, pointer_attribute

class CustomAllreduce:
    inputs = []

    def custom_all_reduce(self, input):
        self.inputs.append(input.data_ptr())
        return input * 2

    def register_graph_buffers(self):
        starts = [pointer_attribute(pointer, "RANGE_START_ADDR") for pointer in self.inputs]
        return [ok(driver.cuIpcGetMemHandle(start)) for start in starts]

CustomAllReduceV2 = type("CustomAllReduceV2", (), dict(vars(CustomAllreduce)))
"""
MODULES = [
    ("vllm.distributed.device_communicators.custom_all_reduce", "CustomAllreduce"),
    ("sglang.srt.distributed.device_communicators.custom_all_reduce", "CustomAllreduce"),
    ("sglang.srt.distributed.device_communicators.custom_all_reduce_v2", "CustomAllReduceV2"),
]


@pytest.mark.parametrize(("module", "name"), MODULES)
def test_every_input_of_a_graph_can_be_shared_and_regions_still_pause(tmp_path, module, name):
    use_ours()
    reducer = getattr(import_stand_in(tmp_path, module, ALL_REDUCE), name)()
    older, plain, in_region = torch.ones(1000).cuda(), *(torch.cuda.CUDAGraph() for _ in range(2))
    with torch.cuda.graph(plain):
        hidden = older + 1
        results = [reducer.custom_all_reduce(hidden), reducer.custom_all_reduce(older)]
    with rmm_ext.region("graphs"), torch.cuda.graph(in_region):
        _scratch = block(64 * MIB)
        results.append(reducer.custom_all_reduce(older + 2))
    assert len(reducer.register_graph_buffers()) == 3
    assert reducer.inputs[0] == hidden.data_ptr()  # with no copy
    assert rmm_ext.pause("graphs") >= 64 * MIB
    rmm_ext.resume()
    older.fill_(5)
    plain.replay()
    in_region.replay()
    assert [result[0].item() for result in results] == [12, 10, 14]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_tensors_outside_graphs_stay_on_pages(tmp_path, engine):
    import_stand_in(tmp_path, engine)
    use_ours()
    assert not has_legacy_ipc(block(64 * MIB))


@pytest.mark.parametrize(
    "worker", ["vllm.v1.worker.gpu_worker", "sglang.srt.model_executor.model_runner"]
)
def test_a_worker_is_ready_for_a_transport_that_it_imports_late(tmp_path, worker):
    (tmp_path / "nixl.py").touch()
    use_ours()
    import_stand_in(tmp_path, worker)
    assert is_whole(block(300 * MIB))
