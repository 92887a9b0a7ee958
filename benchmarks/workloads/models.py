"""The models of the workloads, with random weights made on the GPU."""

import inspect
import random
from typing import Any

import torch
import torchvision
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from benchmarks import machine

_LANGUAGE_MODELS: dict[str, tuple[Any, dict[str, int]]] = {
    "gpt2": (GPT2Config, {}),
    "tiny": (
        GPT2Config,
        {
            "n_embd": 128,
            "n_layer": 4,
            "n_head": 4,
            "n_positions": 128,
            "vocab_size": 1000,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
    ),
    "llama": (
        LlamaConfig,
        {
            "hidden_size": 1536,
            "intermediate_size": 4096,
            "num_hidden_layers": 22,
            "num_attention_heads": 12,
        },
    ),
    "7b": (LlamaConfig, {}),
    "moe": (
        LlamaConfig,
        {
            "hidden_size": 768,
            "intermediate_size": 2048,
            "num_hidden_layers": 8,
            "num_attention_heads": 12,
        },
    ),
}


def language_model(
    name: str, dtype: torch.dtype = torch.float32, *, device: str = "cuda", **options: Any
) -> Any:
    configuration, sizes = _LANGUAGE_MODELS[name]
    factory: Any = AutoModelForCausalLM
    with torch.device(device):
        model = factory.from_config(configuration(**sizes), dtype=dtype, **options)
    model.loss_type = "ForCausalLM"
    return model


# transformers 5 renamed both of these along the way.
def enable_checkpointing(model: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def vision_model(name: str) -> Any:
    if machine.simulated():
        torch.backends.cudnn.enabled = False  # cuDNN carries a CUDA runtime of its own
    with torch.device("cuda"):
        return torchvision.models.get_model(name)


class _Experts(torch.nn.Module):
    """Two of eight experts a token, unevenly loaded.

    The host draws each expert's share, since a simulated router would compute nothing.
    """

    COUNT = 8

    def __init__(self, dense: Any, generator: random.Random) -> None:
        super().__init__()
        self.generator = generator
        self.router = torch.nn.Linear(dense.config.hidden_size, self.COUNT)
        self.experts = torch.nn.ModuleList(type(dense)(dense.config) for _ in range(self.COUNT))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, 1)
        weights = self.router(tokens).softmax(-1)
        shares = [self.generator.gammavariate(2, 1) for _ in self.experts]
        mixed = torch.zeros_like(tokens)
        for index, (expert, share) in enumerate(zip(self.experts, shares, strict=True)):
            count = max(1, int(2 * len(tokens) * share / sum(shares)))
            chosen = torch.randint(len(tokens), (count,), device=tokens.device)
            weight = weights[:, index, None].index_select(0, chosen)
            mixed.index_add_(0, chosen, expert(tokens.index_select(0, chosen)) * weight)
        return mixed.view_as(hidden)


def mixture_of_experts(name: str, generator: random.Random) -> Any:
    model = language_model(name)
    with torch.device("cuda"):
        for layer in model.model.layers:
            layer.mlp = _Experts(layer.mlp, generator)
    return model
