"""The recipes of the manual: unchanged programs, with equal losses under both allocators."""

import json
import os
import sys
from pathlib import Path

import pytest

from cli.programs import traces_in
from launch.launching import loopback_only
from rmm_ext._trace.format import OUR_POOL, TORCH_ALLOCATOR
from rmm_ext._trace.report.summary import summarize

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SCRIPTS = Path(__file__).parent / "scripts"
CELLS = [
    "import json, pathlib, torch; torch.cuda.get_device_name()",
    "torch.manual_seed(0); model = torch.nn.Linear(16, 1).cuda(); data = torch.rand(8, 16).cuda()",
    """
losses, weights = [], list(model.parameters())
for _ in range(10):
    loss = torch.nn.functional.mse_loss(model(data), data.sum(1, keepdim=True))
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights)):
        weight.data -= 0.02 * gradient
    losses.append(loss.item())
pathlib.Path("losses0.json").write_text(json.dumps(losses))
""",
]


def train(folder, pool, command):
    folder.mkdir()
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin",
        "PYTHONPATH": os.environ.get("PYTHONPATH"),  # without the examples' audit
        "HF_HUB_OFFLINE": 1,
        **dict.fromkeys(["HF_HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR"], folder / "settings"),
    }
    run = ["rmm-ext", "run", "--pool", pool, "--stats", "--record", "."]
    result = loopback_only([*run, *command], folder, env)
    assert "but this rank's GPU" not in result.stderr
    summary = summarize(traces_in(folder))
    assert summary.findings == []
    gpus = [row.trace.process.gpus[row.usage.device] for row in summary.rows]
    assert {gpu.allocator for gpu in gpus} == {TORCH_ALLOCATOR if pool == "torch" else OUR_POOL}
    losses = [json.loads(path.read_text()) for path in sorted(folder.glob("losses*.json"))]
    return losses, [(row.name, row.usage.device) for row in summary.rows]


def assert_trains_alike(folder, command, devices):
    losses, places = train(folder / "ours", "virtual", command)
    assert places == [(f"rank {rank}", device) for rank, device in enumerate(devices)]
    assert len(losses) == len(devices)
    assert all(rank[-1] < 0.9 * rank[0] for rank in losses)
    assert train(folder / "theirs", "torch", command) == (losses, places)


@pytest.mark.gpu(compute=True)
def test_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # it would spread over all
    assert_trains_alike(tmp_path, [SCRIPTS / "with_trainer.py"], devices=[0])


@pytest.mark.gpu(devices=2, compute=True)
def test_accelerate_launch(tmp_path):
    launch = ["--", "accelerate", "launch", "--multi_gpu", "--num_processes=2"]
    assert_trains_alike(tmp_path, [*launch, SCRIPTS / "with_accelerate.py"], devices=[0, 1])


@pytest.mark.gpu(devices=4, compute=True)
def test_lightning_on_gpus_of_its_own_choice(tmp_path):
    assert_trains_alike(tmp_path, [SCRIPTS / "with_lightning.py"], devices=[2, 3])


@pytest.mark.gpu(compute=True)
def test_a_notebook_through_nbclient(tmp_path):
    import nbformat  # here, so that the other tests run on a GPU machine that lacks it

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    nbformat.write(notebook, tmp_path / "train.ipynb")
    execute = "cp ../train.ipynb . && jupyter execute train.ipynb"
    assert_trains_alike(tmp_path, ["--", "sh", "-c", execute], devices=[0])
