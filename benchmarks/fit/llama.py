"""Llama 2 as people train it, for timing `rmm-ext fit`. No weights are needed.

python llama.py 7B             built on the host, and then moved
python llama.py 7B FOLDER      loaded with from_pretrained, cast, and trained by Trainer
torchrun ... llama.py 70B      sharded by FSDP2, with activation checkpointing
"""

import json
import math
import os
import struct
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

SHAPES = {"7B": (32, 4096, 11008, 32, 32), "70B": (80, 8192, 28672, 64, 8)}
LENGTH = 2048


def config(size: str) -> Any:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    shape: Any = dict(zip((*names, "num_key_value_heads"), SHAPES[size], strict=True))
    return transformers.LlamaConfig(**shape, use_cache=False)


def _build(size: str) -> Any:
    return transformers.LlamaForCausalLM(config(size))


def write_checkpoint(size: str, folder: Path) -> None:
    """In float16, as it was published. Only the header takes space on disk."""
    with torch.device("meta"):
        weights = _build(size).state_dict()
    entries, end = {}, 0
    for name, weight in weights.items():
        start, end = end, end + 2 * math.prod(weight.shape)
        entries[name] = {"dtype": "F16", "shape": weight.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    config(size).save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)


def _sharded(size: str) -> Any:
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    with torch.device("meta"):
        model = _build(size).bfloat16()
    model.gradient_checkpointing_enable()
    for part in (*model.model.layers, model):
        fully_shard(part)
    return model.to_empty(device="cuda")


def main(size: str, folder: str | None = None) -> None:
    tokens = torch.randint(3, 32000, (64, LENGTH))
    if folder:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
        options = transformers.TrainingArguments("out", per_device_train_batch_size=1, bf16=True)
        data: Any = [{"input_ids": row, "labels": row} for row in tokens]
        transformers.Trainer(model, options, train_dataset=data).train()
        return
    model = _sharded(size) if "RANK" in os.environ else _build(size).bfloat16().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for row in tokens[:, None].cuda():
        model(row, labels=row).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
