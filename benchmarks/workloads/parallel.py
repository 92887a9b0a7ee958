"""One rank of a job that trains a Llama on many GPUs. Its collectives go to torch's fake group."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.workloads import models

_RANKS, _LENGTH = 8, 2048
_STAGES, _STAGE, _MICROBATCHES = 4, 1, 8


def _mesh(rank: int, ranks: int) -> Any:
    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    return torch.distributed.init_device_mesh("cuda", (ranks,))


def _train(model: Any, optimizer: Any, batch: int, steps: int) -> Iterator[None]:
    tokens = torch.zeros(batch, _LENGTH, dtype=torch.long, device="cuda")
    for _ in range(steps):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()  # as when the loss is logged
        yield


def fsdp(name: str, steps: int) -> Iterator[None]:
    mesh = _mesh(0, _RANKS)
    model = models.language_model(name, device="meta", attn_implementation="eager").train()
    models.enable_checkpointing(model)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device="cuda")
    return _train(model, torch.optim.AdamW(model.parameters()), 4, steps)


def tensor(name: str, steps: int) -> Iterator[None]:
    mesh = _mesh(0, _RANKS)
    model = models.language_model(name, torch.bfloat16, device="meta").train()
    by_columns = ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")
    plan: dict[str, Any] = {part: ColwiseParallel() for part in by_columns}
    plan |= {part: RowwiseParallel() for part in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    model.to_empty(device="cuda")
    # An optimiser's group cannot mix sharded parameters with whole ones.
    groups: dict[type, list[Any]] = {}
    for parameter in model.parameters():
        groups.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], foreach=True)
    return _train(model, optimizer, 2, steps)


class _Neighbour:
    """The stage before or after this one. Transfers have a stream of their own, as NCCL's do."""

    def __init__(self, rank: int, width: int) -> None:
        self._rank, self._width, self._stream = rank, width, torch.cuda.Stream()

    def receive(self) -> torch.Tensor:
        main = torch.cuda.current_stream()
        with torch.cuda.stream(self._stream):
            received = torch.empty(2, _LENGTH, self._width, dtype=torch.bfloat16, device="cuda")
            torch.distributed.recv(received, self._rank)
        main.wait_stream(self._stream)
        received.record_stream(main)
        return received

    def send(self, sent: Any) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            torch.distributed.send(sent, self._rank)
        sent.record_stream(self._stream)


def pipeline(name: str, steps: int) -> Iterator[None]:
    """A middle stage, on the schedule of one forward and one backward pass."""
    _mesh(_STAGE, _STAGES)
    stage = models.language_model(name, torch.bfloat16, device="meta").train().model
    stage.layers = stage.layers[: len(stage.layers) // _STAGES]
    stage.embed_tokens, stage.norm = None, torch.nn.Identity()
    stage.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(stage.parameters())
    before, after = (_Neighbour(_STAGE + side, stage.config.hidden_size) for side in (-1, 1))
    in_flight: deque[tuple[Any, Any]] = deque()

    def forward() -> None:
        inputs = before.receive().requires_grad_()
        outputs = stage(inputs_embeds=inputs, use_cache=False).last_hidden_state
        after.send(outputs.detach())
        in_flight.append((inputs, outputs))

    def backward() -> None:
        inputs, outputs = in_flight.popleft()
        outputs.backward(after.receive())
        before.send(inputs.grad)

    for _ in range(steps):
        for _ in range(_MICROBATCHES):
            forward()
            if len(in_flight) == _STAGES - _STAGE:
                backward()
        while in_flight:
            backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        yield
