"""A small model under torchrun and NCCL. The argument chooses how it is split."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("nccl", device_id=device)
assert dist.get_backend() == "nccl"
rank, ranks, kind = dist.get_rank(), dist.get_world_size(), sys.argv[1]
dist.all_reduce(count := torch.ones((), device=device))
assert count.item() == ranks
dist.all_gather_object(names := [None] * ranks, "name")
assert names == ["name"] * ranks

width = 16384 if kind == "pipeline" and rank == ranks - 1 else 4096
model = nn.Sequential(nn.Linear(1024, width), nn.GELU(), nn.Linear(width, 1024)).cuda()
x = torch.randn(64, 1024, device=device)
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
elif kind == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
elif kind == "tensor":
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, dist.init_device_mesh("cuda", (ranks,)), plan)
elif kind == "pipeline":
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage = PipelineStage(model, rank, ranks, device)
    schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)

optimizer = torch.optim.AdamW(model.parameters())
while True:
    if kind != "pipeline":
        model(x).square().mean().backward()
    elif rank == 0:
        schedule.step(x)
    else:
        schedule.step(target=x)
    optimizer.step()
    optimizer.zero_grad()
