"""Records one job in this process, and asks `rmm-ext report` for its verdict."""

import contextlib
import io
import json
import logging
import tempfile
import warnings
from typing import Any

import torch

from benchmarks import allocators
from benchmarks.verdicts.jobs import JOBS
from rmm_ext._cli import main
from rmm_ext._cli.watching import steps
from rmm_ext._native import _recorder
from rmm_ext._trace.format import Gpu, Process, recording


def verdict_of(allocator: allocators.Allocator, name: str) -> str:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    allocators.install(allocator)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if allocator == allocators.OURS:  # as `run --record` does, without importing torch again
            process = Process(gpus={0: Gpu(capacity=torch.cuda.mem_get_info()[1])})
            recording.record(recording.Destination(folder), process)
            steps.after_each(_recorder.mark_step)
        else:
            torch.cuda.memory._record_memory_history(stacks="python")
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(torch.OutOfMemoryError):
            JOBS[name].run()
        if allocator == allocators.OURS:
            _recorder.finish()
        else:
            torch.cuda.memory._dump_snapshot("job.pickle")
        return str(report_on(folder)["verdict"])


def report_on(path: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["report", "--json", path])
    return json.loads(printed.getvalue())["processes"][0]
