"""`explain()` sees every library, and accounts for the whole GPU."""

import dataclasses
import html.parser
import pickle
import sys

import pytest
import rmm
import torch

import rmm_ext
import simcuda
from core.helpers import GiB, MiB, tensor
from pytorch.helpers import set_up_without_the_adaptor

pytestmark = pytest.mark.simulated(devices=2, gib=1)


def line_above():
    return sys._getframe(1).f_lineno - 1


def whole(found):
    parts = found.graph_bytes, found.stranded_bytes, found.idle_bytes
    return sum(found.live_bytes.values()) + sum(parts) + found.outside_bytes + found.free_bytes


@pytest.mark.parametrize("options", [{}, {"pool": "rmm", "initial_pool_size": 64 * MiB}])
def test_each_library_has_its_line(options):
    rmm_ext.setup(**options)
    from numba import cuda

    kept = [cuda.device_array(30 * MiB, "u1")]
    first = line_above()
    kept.append(torch.nn.Linear(1024, 5120, bias=False, device="cuda"))
    kept.append(rmm.DeviceBuffer(size=10 * MiB))
    found = rmm_ext.explain()
    assert [(s.file, s.line - first, s.library, s.bytes / MiB, s.blocks) for s in found.sites] == [
        (__file__, 0, "numba", 30, 1),
        (__file__, 2, "torch", 20, 1),
        (__file__, 3, "rmm", 10, 1),
    ]
    assert found.live_bytes == {"numba": 30 * MiB, "torch": 20 * MiB, "rmm": 10 * MiB}
    assert whole(found) == GiB
    del kept
    assert (rmm_ext.explain().sites, rmm_ext.explain().live_bytes) == ((), {})


def test_rmms_pool_keeps_its_class_and_methods():
    rmm_ext.reinitialize(pool="rmm", initial_pool_size=64 * MiB)
    pool = rmm.mr.get_current_device_resource()
    assert isinstance(pool, rmm.mr.PoolMemoryResource)
    assert pool.pool_size() == 64 * MiB


@pytest.mark.parametrize("pool", ["virtual", "rmm"])
def test_blocks_that_go_with_their_pool_are_forgotten(pool):
    rmm_ext.reinitialize(pool=pool, initial_pool_size=64 * MiB)
    rmm.mr.get_current_device_resource().allocate(MiB)
    assert len(rmm_ext.explain().sites) == 1
    rmm_ext.reinitialize()
    assert (rmm_ext.explain().sites, rmm_ext.explain().live_bytes) == ((), {})


def test_without_the_adaptor_lines_are_named_all_the_same(monkeypatch):
    set_up_without_the_adaptor(monkeypatch)
    _kept = torch.empty(600 * MiB, dtype=torch.uint8, device="cuda")
    with pytest.raises(Exception, match=f"600.00 MiB .* {__file__}:{line_above()} in"):
        tensor(600 * MiB)


def test_graph_pools_and_mem_pools_are_seen_also_during_the_capture():
    rmm_ext.setup()
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
    with torch.cuda.graph(graph):
        tensor(100 * MiB).zero_()
        _captured = torch.empty(30 * MiB, dtype=torch.uint8, device="cuda")
        during = rmm_ext.explain()
    with torch.cuda.use_mem_pool(pool):
        _pooled = torch.empty(20 * MiB, dtype=torch.uint8, device="cuda")
    found = rmm_ext.explain()
    assert [(s.file, s.bytes / MiB) for s in found.sites[:2]] == [(__file__, 30), (__file__, 20)]
    assert during.sites[0] == found.sites[0]
    assert found.graph_bytes == pytest.approx(70 * MiB, abs=4 * MiB)
    assert whole(found) == GiB


def test_gradients_carry_their_nodes_name():
    rmm_ext.setup()
    weight = torch.ones(1024, 1024, device="cuda", requires_grad=True)
    output = weight.sin()
    name = output.grad_fn.name()
    output.sum().backward()
    (site,) = [site for site in rmm_ext.explain().sites if site.nodes]
    assert (site.nodes, site.function, site.bytes) == ((name,), name, weight.grad.nbytes)
    assert f"(backward pass) by {name}" in str(rmm_ext.explain())


def test_the_account_tells_stranded_and_idle_pages_from_others_memory():
    rmm_ext.setup()
    kept = [tensor(MiB) for _ in range(40)][::2]
    tensor(200 * MiB)
    simcuda.take(0, 300 * MiB)
    found = rmm_ext.explain()
    assert (found.stranded_bytes, found.outside_bytes) == (len(kept) * MiB, 300 * MiB)
    assert found.idle_bytes == rmm_ext.trim() == 200 * MiB
    assert whole(found) == found.total_bytes == GiB


def test_top_limits_the_lines_and_the_rest_are_summed():
    rmm_ext.reinitialize()
    _kept = [eval("\n" * n + f"rmm.DeviceBuffer(size={n} * MiB)") for n in range(1, 13)]
    assert [site.line - 1 for site in rmm_ext.explain().sites] == list(range(12, 2, -1))
    assert "45.00 MiB    4%  in 9 more lines" in str(rmm_ext.explain(top=3))
    assert len(rmm_ext.explain(top=10**30).sites) == 12
    assert rmm_ext.explain(top=0).sites == ()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"top": -1}, ValueError), ({"top": "3"}, TypeError), ({"device": 2}, ValueError)],
)
def test_a_bad_argument_is_refused(arguments, error):
    with pytest.raises(error, match=r"top|GPU 2"):
        rmm_ext.explain(**arguments)


def test_another_gpu_has_its_own_lines_and_an_unused_one_gets_no_context():
    rmm_ext.setup(local_rank=1)
    _kept = tensor(MiB)
    unused = rmm_ext.explain("cuda:0")
    assert (unused.sites, unused.free_bytes, simcuda.contexts()) == ((), None, {1})
    assert (rmm_ext.explain().device, len(rmm_ext.explain().sites)) == (1, 1)


def test_the_record_is_frozen_and_can_be_sent():
    rmm_ext.reinitialize()
    _kept = rmm.DeviceBuffer(size=MiB)
    found = rmm_ext.explain()
    assert pickle.loads(pickle.dumps(found)) == found
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.sites = ()


def test_a_files_name_stays_text():
    rmm_ext.reinitialize()
    name = "<img src=x>&amp;\x1b[2J\x9b\n\udcff.py"
    _kept = eval(compile("rmm.DeviceBuffer(size=MiB)", name, "eval"))
    found = rmm_ext.explain()
    assert found.sites[0].file == name.replace("\udcff", "\ufffd")
    shown = "<img src=x>&amp;?[2J??\ufffd.py:1 in <module>"
    assert shown in str(found)

    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(found._repr_html_())
    assert tags == {"table", "caption", "thead", "tbody", "tr", "th", "td"}
    assert shown in texts
