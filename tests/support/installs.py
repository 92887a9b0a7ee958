"""New Python environments, and a check that the project works in one."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

from support import ROOT, no_driver, run

USE = """
import json, sys
import rmm, rmm_ext, simcuda

rmm_ext.reinitialize(devices=5)
rmm._cuda.gpu.setDevice(5)
buffer = rmm.DeviceBuffer.to_device(b"x" * 4096)
assert buffer.tobytes() == b"x" * 4096 and simcuda.owner(buffer.ptr) == 5
if sys.argv[1] == "True":
    import torch
    from rmm_ext.allocators.torch import rmm_torch_allocator

    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    tensor = torch.zeros(1024, device="cuda:5")
    assert torch.cuda.memory_allocated(5) == 4096
stats = rmm_ext.stats(5)
print(json.dumps({"package": rmm_ext.__file__, "rmm": rmm.__file__, "release": rmm.__version__,
                  "resource": stats.resource, "live": stats.live_bytes}))
"""

TRAINING = """
import torch

layer = torch.nn.Conv2d(3, 64, 3).cuda()
optimizer = torch.optim.Adam(layer.parameters())
while True:
    layer(torch.empty(256, 3, 130, 130, device="cuda")).sum().backward()
    optimizer.step()
"""


def snapshot(folder):
    """A git repository of the checkout's files as they are now, without its build output."""
    listed = run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in filter(None, listed.stdout.split("\0")):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run(["git", *command], cwd=folder)
    return folder


def pip(python, *arguments):
    """Runs this environment's pip on that of another interpreter."""
    command = [sys.executable, "-m", "pip", "--python", python, *arguments]
    return run(command, env=no_driver(), timeout=1500).stdout


class Environment:
    def __init__(self, folder, python=sys.executable):
        run([python, "-m", "venv", "--without-pip", folder])
        self.folder = folder
        self.python = folder / "bin/python"
        (self.site,) = folder.glob("lib/python*/site-packages")

    def pip(self, *arguments):
        return pip(self.python, *arguments)

    def borrow_packages(self):
        """Puts our packages behind its own, to save downloading torch. No .pth of ours is run."""
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def use(self, *, torch=False):
        """Allocates from the pool on a simulated GPU, from outside the checkout."""
        options = {"cwd": self.folder, "env": {"RMM_EXT_REQUIRE_ADAPTOR": 1}}
        found = json.loads(run([self.python, "-c", USE, torch], **options).stdout)
        assert found["resource"] == "VirtualPoolMemoryResource"
        assert found["live"] == (8192 if torch else 4096)
        assert "doctor" in run([self.folder / "bin/rmm-ext", "--help"], **options).stdout
        return Path(found["package"]), Path(found["rmm"]), found["release"]

    def fit(self):
        """Runs `rmm-ext fit` with no driver, on a simulator that it compiles from what it ships."""
        (self.folder / "train.py").write_text(TRAINING)
        cache = self.folder / "cache"
        command = [self.folder / "bin/rmm-ext", "fit", "--gpu", "l4", "--json", "train.py"]
        variables = no_driver() | {"RMM_EXT_CACHE_DIR": cache}
        answer = json.loads(run(command, cwd=self.folder, env=variables, timeout=1500).stdout)
        for allocator in ("torch", "rmm_ext"):
            assert answer[allocator]["verdict"] == "fits"
            assert answer[allocator]["peak_allocated_bytes"] > 1 << 30  # the layer's output
        assert list(cache.glob("simulator/**/libcuda.so.1"))
