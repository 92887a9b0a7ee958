"""Real models, built from their configurations and driven the way users drive them.

Every shape comes from the host's seeded generator and none from a kernel's result, so a workload
asks for the same sizes on simulated and on real GPUs.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.workloads import graphs, models, parallel
from benchmarks.workloads.catalogue import Workload

MIB = 1 << 20


@dataclass(frozen=True)
class Run:
    """What a workload is given. It yields at the end of each step."""

    model: str
    steps: int
    random: random.Random
    device_buffer: Callable[[int], Any]


class _Trainer:
    def __init__(self, model: Any) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(self, loss_of: Callable[[], Any]) -> None:
        mixed = next(self.model.parameters()).dtype == torch.float32
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            loss = loss_of()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step_on_text(self, batch: int, length: int) -> None:
        tokens = _tokens(self.model, batch, length)
        self.step(lambda: self.model(tokens, labels=tokens, use_cache=False).loss)


def _tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device="cuda")


def _changing_shape(run: Run) -> tuple[int, int]:
    return run.random.randint(2, 12), run.random.randint(128, 1024)


def fixed(run: Run) -> Iterator[None]:
    trainer = _Trainer(models.language_model(run.model))
    for _ in range(run.steps):
        trainer.step_on_text(8, 512)
        yield


def changing(
    run: Run, *, checkpointing: bool = False, dtype: torch.dtype = torch.float32
) -> Iterator[None]:
    trainer = _Trainer(models.language_model(run.model, dtype))
    if checkpointing:
        models.enable_checkpointing(trainer.model)
    for _ in range(run.steps):
        trainer.step_on_text(*_changing_shape(run))
        yield


def checkpointing(run: Run) -> Iterator[None]:
    return changing(run, checkpointing=True)


def bfloat16(run: Run) -> Iterator[None]:
    return changing(run, dtype=torch.bfloat16)


def decoding(run: Run, *, fewest_prompts: int = 24) -> Iterator[None]:
    """Two batches of requests, one after the other; a step is one token."""
    model = models.language_model(run.model, torch.bfloat16).eval()
    keyword = models.cache_keyword(model)
    for _ in range(2):
        batch = run.random.randint(fewest_prompts, 2 * fewest_prompts)
        tokens, cache = _tokens(model, batch, run.random.randint(64, 256)), None
        for _ in range(run.steps // 2):
            with torch.no_grad():
                output = model(tokens, use_cache=True, logits_to_keep=1, **{keyword: cache})
            tokens, cache = output.logits.argmax(-1), output[keyword]
            del output
            yield


def serving(run: Run) -> Iterator[None]:
    return decoding(run, fewest_prompts=96)


def streams(run: Run) -> Iterator[None]:
    trainer = _Trainer(models.language_model(run.model))
    rotation = [torch.cuda.Stream() for _ in range(3)]
    previous = torch.cuda.current_stream()
    for step in range(run.steps):
        stream = rotation[step % len(rotation)]
        stream.wait_stream(previous)
        with torch.cuda.stream(stream):
            trainer.step_on_text(8, 512)
        previous = stream
        yield


def vision(run: Run) -> Iterator[None]:
    """Multi-scale training: the resolution changes each step."""
    trainer = _Trainer(models.vision_model(run.model))

    def loss() -> torch.Tensor:
        side = 32 * run.random.randint(5, 11)
        images = torch.randn(32, 3, side, side, device="cuda")
        labels = torch.randint(1000, (32,), device="cuda")
        return torch.nn.functional.cross_entropy(trainer.model(images), labels)

    for _ in range(run.steps):
        trainer.step(loss)
        yield


def experts(run: Run) -> Iterator[None]:
    trainer = _Trainer(models.mixture_of_experts(run.model, run.random))
    for _ in range(run.steps):
        trainer.step_on_text(8, 512)
        yield


def small(run: Run) -> Iterator[None]:
    trainer = _Trainer(models.language_model(run.model))
    for _ in range(run.steps):
        trainer.step_on_text(run.random.randint(2, 8), run.random.randint(32, 128))
        yield


def _data_frame_phase(run: Run) -> None:
    """Load a table, then filter and join it: each operation builds new columns from the old."""
    rows = run.random.randint(24, 32) * MIB + run.random.randrange(MIB)
    widths = [run.random.choice((1, 4, 8, 8, 24)) for _ in range(12)]
    table = [run.device_buffer(rows * width) for width in widths]
    for _ in range(4):
        scratch = [run.device_buffer(rows * width) for width in (4, 4, 16)]
        rows = int(rows * run.random.uniform(0.6, 1.25))
        table = [run.device_buffer(rows * width) for width in widths]
        del scratch
    del table


def frames(run: Run) -> Iterator[None]:
    trainer = _Trainer(models.language_model(run.model))
    for step in range(run.steps):
        if step % 4 == 0:
            _data_frame_phase(run)
        else:
            trainer.step_on_text(8, 512)
        yield


def columns(run: Run) -> Iterator[None]:
    """Large tensors take the place of a table's equal columns: of every other, then of the rest."""
    rows = 12_500_000
    for _ in range(run.steps):
        table = [run.device_buffer(8 * rows) for _ in range(80)]
        del table[::2]
        tensors = [torch.zeros(rows, 20, device="cuda") for _ in range(4)]
        del table
        tensors += [torch.zeros(rows, 20, device="cuda") for _ in range(4)]
        del tensors
        yield


def cramped(run: Run) -> Iterator[None]:
    trainer = _Trainer(models.language_model(run.model))
    for _ in range(run.steps):
        trainer.step_on_text(run.random.randint(3, 4), run.random.randint(256, 1024))
        yield


def emptying(run: Run) -> Iterator[None]:
    for _ in fixed(run):
        torch.cuda.empty_cache()
        yield


_KINDS: dict[str, Callable[[Run], Iterator[None]]] = {
    "fixed": fixed,
    "changing": changing,
    "checkpointing": checkpointing,
    "bfloat16": bfloat16,
    "decoding": decoding,
    "serving": serving,
    "streams": streams,
    "vision": vision,
    "experts": experts,
    "small": small,
    "frames": frames,
    "columns": columns,
    "fsdp": lambda run: parallel.fsdp(run.model, run.steps),
    "tensor": lambda run: parallel.tensor(run.model, run.steps),
    "pipeline": lambda run: parallel.pipeline(run.model, run.steps),
    "graphs": lambda run: graphs.serve(run.model, run.steps, run.random),
    "cramped": cramped,
    "emptying": emptying,
}


def start(workload: Workload, device_buffer: Callable[[int], Any]) -> Iterator[None]:
    """The workload's steps. The first also builds the model."""
    torch.manual_seed(workload.seed)
    run = Run(workload.model, workload.steps, random.Random(workload.seed), device_buffer)
    return _KINDS[workload.kind.name](run)
