"""A server that reads prompts eagerly and decodes with a CUDA graph for each batch size."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from benchmarks.workloads import models

_BATCHES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
_CONTEXT, _NEW_TOKENS = 512, 16


@torch.no_grad()
def _next_tokens(model: Any, cache: torch.Tensor, tokens: torch.Tensor) -> Any:
    """A Llama's layers over a cache of fixed size, with nothing that a capture forbids."""
    batch, length = tokens.shape
    hidden = model.model.embed_tokens(tokens)
    for layer, kept in zip(model.model.layers, cache[:, :, :batch], strict=True):
        attention, normed = layer.self_attn, layer.input_layernorm(hidden)
        query, key, value = (
            project(normed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        kept[0, :, :, -length:], kept[1, :, :, -length:] = key, value
        attended = functional.scaled_dot_product_attention(query, kept[0], kept[1])
        hidden = hidden + attention.o_proj(attended.transpose(1, 2).flatten(2))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return model.lm_head(model.model.norm(hidden[:, -1:])).float().softmax(-1).argmax(-1)


def serve(name: str, steps: int, generator: random.Random) -> Iterator[None]:
    """A step answers one batch of requests. The graphs share a pool, and are captured first."""
    model = models.language_model(name, torch.bfloat16).eval()
    sizes = model.config
    shape = (sizes.num_hidden_layers, 2, _BATCHES[-1], sizes.num_key_value_heads, _CONTEXT)
    cache = torch.empty(*shape, sizes.head_dim, dtype=torch.bfloat16, device="cuda")
    latest = torch.zeros(_BATCHES[-1], 1, dtype=torch.long, device="cuda")
    _next_tokens(model, cache, latest)  # cuBLAS must start outside a capture
    pool, graphs = torch.cuda.graph_pool_handle(), {}
    for batch in _BATCHES:
        graphs[batch] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[batch], pool=pool):
            latest[:batch] = _next_tokens(model, cache, latest[:batch])
    for _ in range(steps):
        batch, length = generator.randint(1, _BATCHES[-1]), generator.randint(32, _CONTEXT)
        prompts = torch.randint(sizes.vocab_size, (batch, length), device="cuda")
        latest[:batch] = _next_tokens(model, cache, prompts)
        padded = next(size for size in _BATCHES if size >= batch)
        for _ in range(_NEW_TOKENS):
            graphs[padded].replay()
            latest[:batch].cpu()
        yield
