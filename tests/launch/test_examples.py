"""Each example under its real launcher: where its memory lies, and the numbers it prints."""

import re
import shlex
import sys
import tempfile

import pytest
import torch

from launch.launching import (
    HERE,
    MPIEXEC,
    ON_CPU,
    ON_GPUS,
    TORCHRUN,
    assert_on_own_gpus,
    loopback_only,
    loss,
)
from rmm_ext._adaptor.builder import build
from support import ROOT

pytestmark = pytest.mark.timeout(600)

EXAMPLES = ROOT / "examples"


def last_loss(parameters, predict, inputs, rate):
    """What ten steps give in one process, on the whole batch."""
    optimizer = torch.optim.SGD(parameters, lr=rate)
    for _ in range(10):
        optimizer.zero_grad()
        error = torch.nn.functional.mse_loss(predict(inputs).flatten(), inputs.sum(dim=1))
        error.backward()
        optimizer.step()
    return pytest.approx(error.item(), rel=1e-3)


def ddp_loss():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    return last_loss(model.parameters(), model, torch.randn(64, 16), 0.05)


def sharded_loss():
    torch.manual_seed(0)
    inputs = torch.randn(64, 16)
    first, second = (
        (torch.randn(32, 16) / 4).requires_grad_(),
        (torch.randn(32) / 4).requires_grad_(),
    )
    return last_loss([first, second], lambda x: torch.relu(x @ first.T) @ second, inputs, 0.02)


@pytest.mark.gpu(devices=2, compute=True)
def test_torchrun_on_one_node(tmp_path):
    command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = loopback_only([*command, EXAMPLES / "torchrun_ddp.py", *ON_GPUS], tmp_path).stdout
    assert "launcher torchrun" in output
    assert_on_own_gpus(output, tmp_path, [0, 1])
    assert loss(output) == ddp_loss()


def two_nodes(folder, ranks_per_node, arguments):
    def node(index):
        options = f"--nnodes=2 --node-rank={index} --master-addr=127.0.0.1".split()
        options += [f"--nproc-per-node={ranks_per_node}", str(EXAMPLES / "torchrun_ddp.py")]
        gpus = f"CUDA_VISIBLE_DEVICES={2 * index},{2 * index + 1}"
        return f"{gpus} {shlex.join([*TORCHRUN, *options, *arguments])}"

    return loopback_only(["sh", "-c", f"{node(1)} & {node(0)} && wait $!"], folder).stdout


@pytest.mark.slow
@pytest.mark.gpu(devices=4, compute=True)
def test_torchrun_on_two_nodes(tmp_path):
    output = two_nodes(tmp_path, 2, ON_GPUS)
    assert_on_own_gpus(output, tmp_path, [0, 1, 0, 1])
    assert loss(output) == ddp_loss()


@pytest.mark.slow
def test_torchrun_on_two_nodes_without_gpus(tmp_path):
    assert loss(two_nodes(tmp_path, 1, ON_CPU)) == ddp_loss()


MPI_GROUPS = [sys.executable, "-m", "mpi4py", EXAMPLES / "mpi_groups.py"]


@pytest.mark.gpu(devices=4, compute=True)
def test_mpi_groups(tmp_path):
    output = loopback_only([MPIEXEC, "-n", "4", *MPI_GROUPS, *ON_GPUS], tmp_path).stdout
    assert "launcher mpich" in output
    assert_on_own_gpus(output, tmp_path, [0, 1, 2, 3])
    assert loss(output) == sharded_loss()
    assert re.findall("data .*", output) == [
        "data (0, 2), model (0, 1)",
        "data (1, 3), model (0, 1)",
        "data (0, 2), model (2, 3)",
        "data (1, 3), model (2, 3)",
    ]


def test_mpi_groups_on_two_nodes_give_the_loss_of_one_process(tmp_path):
    # With -pmi-port, Hydra gives neither a world size nor an address; both come through MPI.
    nodes = ["-launcher", "fork", "-hosts", "127.0.0.1:2,127.0.0.2:2", "-pmi-port", "-n", "4"]
    output = loopback_only([MPIEXEC, *nodes, *MPI_GROUPS, *ON_CPU], tmp_path).stdout
    assert loss(output) == sharded_loss()


def test_objects_travel_over_mpi_and_an_exception_on_one_rank_ends_the_job(tmp_path):
    code = """
import torch.distributed, rmm_ext.distributed as distributed
place = distributed.init(device="cpu")
del torch.distributed.ProcessGroupGloo
gathered = distributed.Comm().all_gather_object(place.rank * 7)
if place.rank == 1:
    raise ValueError(f"gathered {gathered}")
distributed.Comm().barrier()
"""
    result = loopback_only([MPIEXEC, "-n", "2", sys.executable, "-c", code], tmp_path, check=False)
    assert result.returncode
    assert "ValueError: gathered [0, 7]" in result.stderr


def test_mpi_ranks_behind_a_wrapper_script_meet_without_mpi4py(tmp_path):
    code = """
import sys, rmm_ext.distributed as distributed
rank = distributed.init(device="cpu", timeout=120).rank
assert "mpi4py" not in sys.modules
sys.modules["mpi4py"] = None
assert distributed.Comm().all_gather_object(rank) == [0, 1]
print("met")
"""
    wrapper = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", code]
    assert loopback_only([MPIEXEC, "-n", "2", *wrapper], tmp_path).stdout.count("met") == 2


TORCHREC = [sys.executable, EXAMPLES / "torchrec_sharded.py"]
TABLE_BYTES = 10_000 * 64 * 4


def assert_torchrec_losses(output):
    # Each row that is used starts at 1 and takes a step of 0.1 * 2x, averaged over two ranks.
    losses = [float(text) for text in re.findall(r"step \d: loss (\S+)", output)]
    assert losses == pytest.approx([1, 0.9**2, 0.9**4], rel=1e-3)


@pytest.mark.slow
@pytest.mark.gpu(devices=2, compute=True)
def test_torchrec_trains_in_its_ranks_pools_exactly_as_under_pytorchs_allocator(tmp_path):
    output = loopback_only([*TORCHREC, *ON_GPUS, "--compare"], tmp_path).stdout
    assert "launcher spawn" in output
    assert_on_own_gpus(output, tmp_path, [0, 1], least_bytes=2 * TABLE_BYTES)
    ours, theirs = output.split("Under PyTorch's allocator:")
    assert_torchrec_losses(ours)
    results = r"^step .*|tables' SHA-256 .*"
    assert len(expected := re.findall(results, theirs, re.MULTILINE)) == 5
    assert re.findall(results, ours, re.MULTILINE) == expected


@pytest.mark.slow
@pytest.mark.gpu(devices=1)  # fbgemm's CUDA build needs a driver even to load
def test_torchrec_trains_on_the_cpu(tmp_path):
    assert_torchrec_losses(loopback_only([*TORCHREC, *ON_CPU], tmp_path).stdout)


def on_local_ray(folder, *commands):
    """Each command's output."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": folder,
        "RMM_EXT_CACHE_DIR": build().parent,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "RAY_USAGE_STATS_ENABLED": 0,
        # Ray's ids are then neither the local ranks nor the device indices.
        "CUDA_VISIBLE_DEVICES": "3,1",
    }
    quoted = [shlex.join([str(EXAMPLES / script), *rest]) for script, *rest in commands]
    command = [sys.executable, HERE / "on_local_ray.py", *quoted]
    # Ray's socket paths would be too long under tmp_path.
    with tempfile.TemporaryDirectory() as short:
        output = loopback_only(command, folder, environment | {"RAY_TMPDIR": short}).stdout
    return re.split(r"^\$ .*$", output, flags=re.MULTILINE)[1:]


@pytest.mark.slow
@pytest.mark.gpu(devices=4, compute=True)
def test_ray_train_and_plain_actors(tmp_path):
    # One test, since Ray is slow to start.
    train, actors = on_local_ray(tmp_path, ["ray_train.py", *ON_GPUS], ["ray_actors.py", *ON_GPUS])
    assert "launcher ray-train" in train
    for output in (train, actors):
        assert_on_own_gpus(output, tmp_path, [0, 1], order=sorted, jobs=2)
    assert re.findall(r"pool, sum (\S+)", actors) == ["3.0", "3.0"]
    assert loss(train) == ddp_loss()


@pytest.mark.slow
@pytest.mark.gpu(devices=4)
def test_ray_train_without_gpus(tmp_path):
    assert loss(*on_local_ray(tmp_path, ["ray_train.py", *ON_CPU])) == ddp_loss()
