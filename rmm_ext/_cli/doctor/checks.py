"""The checks, in order. None of these opens a CUDA context in the doctor's own process."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence

from rmm_ext._base import pointer_needs
from rmm_ext._base.errors import CudaError
from rmm_ext._base.sizes import format_bytes
from rmm_ext._cli.doctor import packages
from rmm_ext._cli.doctor.result import Result
from rmm_ext._placement.launchers import detect, table

_SELF_TEST_SECONDS = 300
_CHECK_THE_GPU = "Check the GPU with nvidia-smi. If it is sound, report this output as a bug."
_REINSTALL = "Reinstall the package that it names, with pip install --force-reinstall."


def run_all(modules: Sequence[str], *, self_test: bool) -> Iterator[Result]:
    doctor = _Doctor()
    steps: dict[str, Callable[[], Result]] = {
        "driver": doctor.driver,
        "packages": doctor.packages,
        "adaptor": doctor.adaptor,
        "launcher": doctor.launcher,
        "GPU": doctor.gpu,
        "virtual memory": doctor.virtual_memory,
        "processes": doctor.processes,
        "libraries": _installed_libraries,
    }
    for name, step in steps.items():
        try:
            yield step()
        except (ImportError, OSError) as error:
            yield Result(name, "problem", f"A package does not load: {error}", _REINSTALL)
        except RuntimeError as error:
            yield Result(name, "problem", str(error), _CHECK_THE_GPU)

    if not self_test:
        yield Result("self-test", "skipped", "as asked")
    elif doctor.device is None or not doctor.torch_is_usable:
        yield Result("self-test", "skipped", "it needs a GPU, and a torch that suits it and RMM")
    else:
        yield from _self_test(doctor.device, modules)


class _Doctor:
    driver_major: int | None = None
    torch_is_usable = False
    launcher_is_valid = False
    device: int | None = None

    def driver(self) -> Result:
        if not packages.rmm_majors():
            return Result("driver", "skipped", "it needs RMM")
        from rmm_ext._native import _cuda

        try:
            count, version = _cuda.device_count(), _cuda.driver_version()
        except CudaError as error:
            cure = (
                "Run on a machine where nvidia-smi lists a GPU. In a container, pass --gpus all; "
                "in a batch job, ask for GPUs; and check CUDA_VISIBLE_DEVICES."
            )
            return Result("driver", "problem", str(error), cure)
        self.driver_major = version // 1000
        gpus = f"{count} GPU{'' if count == 1 else 's'} visible"
        return Result("driver", "ok", f"for CUDA {version // 1000}.{version % 1000 // 10}, {gpus}")

    def packages(self) -> Result:
        result = packages.check(packages.torch_versions(), packages.rmm_majors(), self.driver_major)
        self.torch_is_usable = result.status == "ok"
        return result

    def adaptor(self) -> Result:
        if not self.torch_is_usable:
            return Result("adaptor", "skipped", "it needs a torch that suits RMM and the driver")
        from rmm_ext._adaptor.builder import status

        found = status()
        if found.path:
            return Result("adaptor", "ok", f"built: {found.path}")
        if found.problem:
            cure = (
                "Install a C++ compiler (or set CXX), set RMM_EXT_CACHE_DIR to a folder of your "
                "own, and run `rmm-ext build`. Until then, torch's memory statistics do not work."
            )
            return Result("adaptor", "problem", found.problem, cure)
        return Result("adaptor", "ok", f"{found.compiler} will build it on first use")

    def launcher(self) -> Result:
        try:
            launch = detect()
        except ValueError as error:
            cure = "Start the job again with that variable corrected or unset."
            return Result("launcher", "problem", str(error), cure)
        self.launcher_is_valid = True
        if launch.launcher is table.SINGLE:
            return Result("launcher", "ok", "none: a single process")
        numbers = (launch.rank, launch.world_size, launch.local_rank, launch.local_world_size)
        place = "rank {} of {}, {} of {} on this node".format(
            *("?" if n is None else n for n in numbers)
        )
        return Result("launcher", "ok", f"{launch.launcher.name}: {place}")

    def gpu(self) -> Result:
        if self.driver_major is None or not self.launcher_is_valid:
            return Result("GPU", "skipped", "it needs the driver and the launcher")
        from rmm_ext._native import _cuda
        from rmm_ext._placement.rank_device import default_device

        try:
            self.device = device = default_device()
        except (RuntimeError, ValueError) as error:
            return Result("GPU", "problem", str(error), "Give each rank a GPU of its own.")
        name, total = _cuda.device_name(device), format_bytes(_cuda.total_memory(device))
        return Result("GPU", "ok", f"device {device}: {name}, {total}, {_cuda.device_uuid(device)}")

    def virtual_memory(self) -> Result:
        if self.device is None:
            return Result("virtual memory", "skipped", "it needs a GPU")
        from rmm_ext._native import _cuda

        if _cuda.supports_virtual_memory(self.device):
            return Result("virtual memory", "ok", "supported")
        return Result(
            "virtual memory",
            "warning",
            "not supported, so RMM's classic pool stands in for ours, and can fragment",
            "On a virtual GPU, ask its administrator to turn on unified memory; otherwise update "
            "the driver.",
        )

    def processes(self) -> Result:
        from rmm_ext._cli.doctor import processes

        return processes.check()


def _installed_libraries() -> Result:
    rows = [row for row in pointer_needs.TABLE if any(map(pointer_needs.is_installed, row.modules))]
    lines = [f"For {row.library}, {pointer_needs.describe(row.needs)}." for row in rows]
    if not lines:
        return Result("libraries", "ok", "none is installed that needs its memory made another way")
    return Result("libraries", "ok", "\n".join(["These apply to a job that uses them:", *lines]))


def _self_test(device: int, modules: Sequence[str]) -> Iterator[Result]:
    """Runs in another process, so that a crash or a hang is a finding too."""
    with tempfile.NamedTemporaryFile("r") as results:
        # -P, or a checkout in the working folder would hide the installed package.
        module = f"{__package__}.self_test"
        command = [sys.executable, "-P", "-m", module, results.name, str(device)]
        try:
            ended = subprocess.run(
                [*command, *modules],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SELF_TEST_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            failure = f"It did not end within {_SELF_TEST_SECONDS} s."
        else:
            failure = _describe_failure(ended.returncode, ended.stderr)
        yield from (Result(**json.loads(line)) for line in results if line.endswith("\n"))
    if failure:
        yield Result("self-test", "problem", failure, _CHECK_THE_GPU)


def _describe_failure(status: int, errors: str) -> str:
    if status == 0:
        return ""
    how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
    last_line = errors.strip().rpartition("\n")[2]
    return f"It {how}. {last_line}".strip()
