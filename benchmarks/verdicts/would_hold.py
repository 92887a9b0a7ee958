"""`python -m benchmarks.verdicts.would_hold`, through tests/simcuda/run with SIMCUDA_GIB=80.

Sets what a snapshot of a few steps says that the pool would hold beside what it holds in many.
"""

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks import allocators, machine
from benchmarks.allocators import DEFAULT, OURS, Allocator
from benchmarks.measure.isolation import Servers
from benchmarks.verdicts.judging import report_on
from benchmarks.workloads.models import enable_checkpointing, language_model, vision_model

RECORDED_STEPS, STEPS = (1, 3), 100


def _train(
    name: str, lengths: tuple[int, ...], *, checkpoints: bool = False, empties: bool = False
) -> Iterator[None]:
    model = language_model(name).train()
    if checkpoints:
        enable_checkpointing(model)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        for length in lengths:
            tokens = torch.ones(4, length, dtype=torch.long, device="cuda")
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if empties:
            torch.cuda.empty_cache()
        yield


def _classify() -> Iterator[None]:
    model = vision_model("resnet18")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    while True:
        optimizer.zero_grad()
        model(torch.ones(8, 3, 512, 512, device="cuda")).sum().backward()
        optimizer.step()
        yield


def _serve() -> Iterator[None]:
    model = language_model("llama", torch.bfloat16).requires_grad_(False)
    while True:
        model(torch.ones(8, 1024, dtype=torch.long, device="cuda"))
        yield


JOBS: dict[str, Callable[[], Iterator[None]]] = {
    "GPT-2": partial(_train, "gpt2", (512,)),
    "GPT-2 that accumulates three lengths": partial(_train, "gpt2", (300, 900, 500)),
    "GPT-2 that empties the cache": partial(_train, "gpt2", (512,), empties=True),
    "Llama with checkpointing": partial(_train, "llama", (1024,), checkpoints=True),
    "ResNet-18": _classify,
    "Llama's inference": _serve,
}


def estimates(allocator: Allocator, name: str) -> list[int]:
    allocators.install(allocator)
    torch.cuda.memory._record_memory_history(stacks="python")
    found = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for step, _ in zip(range(1, max(RECORDED_STEPS) + 1), JOBS[name](), strict=False):
            if step in RECORDED_STEPS:
                torch.cuda.memory._dump_snapshot("job.pickle")
                found.append(report_on(folder)["would_hold_bytes"])
    return found


def peak_held_bytes(allocator: Allocator, name: str) -> int | None:
    import rmm_ext

    allocators.install(allocator)
    list(itertools.islice(JOBS[name](), STEPS))
    return rmm_ext.stats().peak_held_bytes


def main() -> int:
    print(f"GPUs: {'simulated' if machine.simulated() else 'real'}")
    with Servers() as servers:
        for name in JOBS:
            held = servers.call(OURS, "verdicts.would_hold.peak_held_bytes", name)
            found = servers.call(DEFAULT, "verdicts.would_hold.estimates", name)
            errors = (
                f"{size / held - 1:+.1%} from {steps}"
                for steps, size in zip(RECORDED_STEPS, found, strict=True)
            )
            print(f"{name}: {held >> 20:,} MiB in {STEPS} steps; {', '.join(errors)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
