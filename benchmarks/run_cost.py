"""What `rmm-ext run` adds to start-up, and `--record` to a step: `python -m benchmarks.run_cost`.

Both are CPU time over all threads, which other users of the machine disturb less than the clock.
Without a GPU, start it through tests/simcuda/run. Kernels take no time there, so a step is all
host time, and the recorder's share is larger than on a GPU. Exits with 1 if a target is missed.
"""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks import machine
from rmm_ext._trace.analysis.replay import replay

RUN = [sys.executable, "-m", "rmm_ext", "run"]
PAIRS = 9  # two processes of one program differ by more than recording costs
ROUNDS = 21
STEPS_PER_ROUND = 20

# Prints the time of torch's own import, whose noise would drown the figure. asyncio and
# importlib.metadata come first on both sides: wrapt needs them, but torch imports them anyway.
IMPORT_TORCH = """
import asyncio, importlib.machinery, importlib.metadata, os, time
loader = importlib.machinery.SourceFileLoader
execute = loader.exec_module
def timed(self, module):
    start = time.process_time()
    execute(self, module)
    if module.__name__ == "torch":
        print(time.process_time() - start, flush=True)
loader.exec_module = timed
import torch
os._exit(0)
"""

# What a process pays under the variables of `env` if it imports no GPU library. The .pth files of
# other packages are left out, since they would have imported some of what we need.
BYSTANDER = """
import site, sys, time
sys.path += sys.argv[1:]
start = time.process_time()
site.execsitecustomize()
print(time.process_time() - start)
"""

TRAIN = f"""
import sys, time, torch
layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4).cuda()
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(8, 64, 128, device="cuda")
end = time.process_time()
for _ in sys.stdin:
    for _ in range({STEPS_PER_ROUND}):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    torch.cuda.synchronize()
    start, end = end, time.process_time()  # with what the writer thread did between rounds
    print((end - start) / {STEPS_PER_ROUND}, flush=True)
"""


def added_start_up(code: str) -> float:
    def seconds(command: list[str]) -> float:
        start = _cpu_seconds_of_children()
        excluded = float(subprocess.check_output([*command, "-c", code]) or 0)
        return _cpu_seconds_of_children() - start - excluded

    return statistics.median(seconds(RUN) - seconds([sys.executable]) for _ in range(5))


def bystander_start_up() -> float:
    variables = json.loads(subprocess.check_output([*RUN[:-1], "env", "--json"]))
    env = os.environ | variables | {"PYTHONPATH": variables["PYTHONPATH"].split(os.pathsep)[0]}
    paths = [os.getcwd(), sysconfig.get_path("purelib")]
    command = [sys.executable, "-S", "-c", BYSTANDER, *paths]
    return statistics.median(float(subprocess.check_output(command, env=env)) for _ in range(5))


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def recording_cost() -> tuple[float, float, float]:
    """Seconds of a plain step, the ratio of a recorded one to it, and events per step."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.ExitStack() as stack:
            pipe = subprocess.PIPE
            commands = [[*RUN, *options, "-c", TRAIN] for options in ([], ["--record", folder])]
            processes = [
                stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0))
                for command in commands
            ]
            # The two take turns, so that both meet the same noise.
            rounds = [[_step_seconds(p) for p in processes] for _ in range(ROUNDS)][1:]
        events = sum(replay(path).events for path in Path(folder).iterdir())
    return (
        statistics.median(plain for plain, _ in rounds),
        statistics.median(recorded / plain for plain, recorded in rounds),
        events / ROUNDS / STEPS_PER_ROUND,
    )


def share_of_top_thread() -> float:
    """How much of a core the thread that answers `rmm-ext top` takes in a job that nobody asks."""
    pipe = subprocess.PIPE
    with subprocess.Popen([*RUN, "-c", TRAIN], stdin=pipe, stdout=pipe, bufsize=0) as job:
        _step_seconds(job)
        threads = Path(f"/proc/{job.pid}/task").iterdir()
        [thread] = [path for path in threads if (path / "comm").read_text() == "rmm_ext-top\n"]

        def nanoseconds() -> int:
            return int((thread / "schedstat").read_text().split()[0])

        start, before = time.monotonic_ns(), nanoseconds()
        while time.monotonic_ns() - start < 20e9:
            _step_seconds(job)
        return (nanoseconds() - before) / (time.monotonic_ns() - start)


def _step_seconds(process: "subprocess.Popen[bytes]") -> float:
    assert process.stdin and process.stdout
    process.stdin.write(b"\n")
    return float(process.stdout.readline())


def main() -> int:
    print(f"GPUs: {'simulated' if machine.simulated() else 'real'}")
    bare, with_torch = added_start_up("pass"), added_start_up(IMPORT_TORCH)
    print(f"start-up: +{bare:.2f} s; +{with_torch:.2f} s for a program that imports torch")
    bystander = bystander_start_up()
    print(f"under `env`, with no GPU library: +{bystander * 1e3:.1f} ms")
    top_share = share_of_top_thread()
    print(f"the thread that answers `top`: {top_share:.3%} of a core")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # cores differ in speed too
    steps, ratios, counts = zip(*(recording_cost() for _ in range(PAIRS)), strict=True)
    step, ratio, events = map(statistics.median, (steps, ratios, counts))
    print(
        f"recording: {ratio - 1:+.1%} (from {min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}) "
        f"on a step of {step * 1e3:.1f} ms and {events:,.0f} events"
    )
    return int(
        max(bare, with_torch) >= 0.3 or bystander >= 0.01 or ratio >= 1.05 or top_share >= 0.001
    )


if __name__ == "__main__":
    sys.exit(main())
