"""What PyTorch caches for the whole program stays out of regions."""

import os

import pytest
import torch

import rmm_ext
import simcuda
from pytorch.helpers import MIB, use_ours
from rmm_ext import pause, region, resume

computing = pytest.mark.simulated(devices=1, gib=1, compute=True)
no_values = pytest.mark.simulated(devices=1, gib=1)


def live_bytes_in(name):
    pause(name, keep=False)
    paused = rmm_ext.stats().paused_bytes
    resume(name)
    return paused


@no_values
@pytest.mark.parametrize("unified", ["0", "1"])
def test_the_workspaces_of_cublas_stay_out(unified):
    os.environ["TORCH_CUBLASLT_UNIFIED_WORKSPACE"] = unified
    use_ours()
    matrix, bias = torch.ones(64, 64, device="cuda"), torch.ones(64, device="cuda")
    with region("a"):
        matrix @ matrix
        torch.addmm(bias, matrix, matrix)
    assert torch.cuda.memory_allocated() >= MIB
    assert live_bytes_in("a") == 0


@computing
def test_autocast_s_weights_serve_while_a_region_is_paused_and_after_it_is_discarded():
    use_ours()
    model, x = torch.nn.Linear(64, 64).cuda(), torch.randn(4, 64).cuda().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        with region("a"):
            expected = model(x).cpu()
        loss = model(x).sum()  # which saves the cached weights
        pause("a", keep=False)
        assert torch.equal(model(x).cpu(), expected)
        resume("a")
    loss.backward()
    assert torch.allclose(x.grad[0].cpu(), model.weight.cpu().sum(0), atol=0.05)


@no_values
def test_other_casts_stay_inside():
    use_ours()
    model, x = torch.nn.Linear(64, 64).cuda(), torch.ones(4, 64, device="cuda")
    with region("own"), torch.autocast("cuda", torch.bfloat16):
        own = model.weight.to(torch.bfloat16)
    with region("uncached"), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        saved = model(x.requires_grad_()).grad_fn._saved_mat2
    with (
        region("graph"),
        torch.autocast("cuda", torch.bfloat16),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        captured = model(x).grad_fn._saved_mat2
    for name, tensor in [("own", own), ("uncached", saved), ("graph", captured)]:
        pause(name)
        assert simcuda.owner(tensor.data_ptr()) == -1


@computing
@pytest.mark.filterwarnings("ignore:rmm_ext is running without")
@pytest.mark.parametrize("has_adaptor", [True, False])
def test_a_pause_that_does_take_the_cached_weights_has_them_cast_again(has_adaptor, tmp_path):
    if not has_adaptor:
        os.environ |= {"CXX": "/bin/false", "RMM_EXT_CACHE_DIR": str(tmp_path)}
        os.environ.pop("RMM_EXT_REQUIRE_ADAPTOR", None)
    rmm_ext.setup()
    model = torch.nn.Linear(64, 64)
    state, x = {key: value.clone() for key, value in model.state_dict().items()}, torch.ones(64)
    model.cuda()
    random_state = torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
        with region("a"):
            expected = model(x.cuda()).cpu()
        pause(None if has_adaptor else "a", keep=False)
        resume()
        model.load_state_dict(state)
        assert torch.equal(model(x.cuda()).cpu(), expected)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@no_values
@pytest.mark.filterwarnings("ignore:Warning only once")
def test_cudnn_s_dropout_state_stays_out():
    """cuDNN cannot start on the simulator, so a kernel that only allocates takes its place."""
    use_ours()
    library = torch.library.Library("aten", "IMPL")
    library.impl("_cudnn_init_dropout_state", lambda *_, **__: torch.empty(MIB).cuda(), "CUDA")
    with region("a"):
        state = torch._cudnn_init_dropout_state(0.5, True, 1, dtype=torch.uint8, device="cuda")
    assert (state.is_cuda, live_bytes_in("a")) == (True, 0)


@no_values
def test_a_random_graph_replays_while_the_region_of_the_first_one_is_paused():
    use_ours()
    graphs = {name: torch.cuda.CUDAGraph() for name in "ab"}
    for name, graph in graphs.items():
        with region(name), torch.cuda.graph(graph):
            torch.rand(10, device="cuda")
    pause("a", keep=False)
    graphs["b"].replay()  # which first writes its seed and offset
    assert simcuda.calls("cudaGraphLaunch") == 1
