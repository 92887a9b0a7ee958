"""Programs that are written from their sources' descriptions: `python described.py NAME`."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_VOCABULARY, _WIDTH = 131072, 4096


def _thrice(step: Callable[[], object]) -> None:
    for _ in range(3):
        step()


def _input(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def _mlp(batch: int, activation: str) -> None:
    transformers: Any = import_module("transformers")
    config = transformers.LlamaConfig(hidden_act=activation)
    layer = transformers.models.llama.modeling_llama.LlamaMLP(config).cuda().bfloat16()
    x = _input(batch, 8192, _WIDTH, dtype=torch.bfloat16)
    _thrice(lambda: (y := layer(x)).backward(torch.randn_like(y), retain_graph=True))


def _norm(layer: nn.Module, x: Tensor) -> None:
    layer.cuda()
    gradient = torch.randn_like(x)
    _thrice(lambda: layer(x).backward(gradient, retain_graph=True))


def _rms_norm() -> None:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    _norm(LlamaRMSNorm(32768), _input(2048, 32768, dtype=torch.bfloat16))


def _cross_entropy() -> None:
    logits, labels = _input(16384, _VOCABULARY), torch.zeros(16384, dtype=torch.long).cuda()
    _thrice(lambda: functional.cross_entropy(logits, labels).backward())


def _head_and_loss() -> None:
    # The source also keeps the head of its own kernel on the GPU.
    heads = [nn.Linear(_WIDTH, 128256, bias=False).bfloat16().cuda() for _ in range(2)]
    x = _input(32768, _WIDTH, dtype=torch.bfloat16)
    labels = torch.zeros(32768, dtype=torch.long).cuda()
    _thrice(lambda: functional.cross_entropy(heads[0](x), labels).backward())


def _kl_divergence() -> None:
    logs = _input(16384, _VOCABULARY).log_softmax(-1)
    target = torch.randn(16384, _VOCABULARY, device="cuda").softmax(-1)
    loss = nn.KLDivLoss(reduction="batchmean")
    _thrice(lambda: loss(logs, target).backward(retain_graph=True))


def _resnet() -> None:
    import torchvision

    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(torchvision.models.resnet50().cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, foreach=False)
    while True:
        images, labels = torch.rand(32, 3, 224, 224).cuda(), torch.zeros(32).long().cuda()
        loss = functional.cross_entropy(model(images), labels)
        optimizer.zero_grad(set_to_none=False)  # as the PyTorch of 2021 did
        loss.backward()
        optimizer.step()


def _gpt2(batch: int) -> None:
    transformers: Any = import_module("transformers")
    config = transformers.GPT2Config(attn_implementation="eager")  # as in 2019 and 2020
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.cuda().parameters(), foreach=False)
    while True:
        tokens = torch.randint(50257, (batch, 1024)).cuda()
        outputs = model(tokens, labels=tokens)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


PROGRAMS: dict[str, Callable[[], None]] = {
    "swiglu": lambda: _mlp(4, "silu"),
    "geglu": lambda: _mlp(8, "gelu_pytorch_tanh"),
    "rms_norm": _rms_norm,
    "layer_norm": lambda: _norm(nn.LayerNorm(16384), _input(4096, 16384)),
    "cross_entropy": _cross_entropy,
    "fused_linear_cross_entropy": _head_and_loss,
    "kl_div": _kl_divergence,
    "resnet50": _resnet,
    "gpt2-4": lambda: _gpt2(4),
    "gpt2-1": lambda: _gpt2(1),
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]]()
