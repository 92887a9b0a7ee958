"""generate() must make all its tokens, and a mixture of experts must use every expert."""

import torch
from transformers import AutoModelForCausalLM, MixtralConfig

config = MixtralConfig(
    vocab_size=2000,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
prompt = torch.randint(3, 2000, (2, 16), device="cuda")
mask = torch.ones_like(prompt)
mask[0, :4] = 0
for experts in ("eager", "grouped_mm"):
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation=experts
    ).cuda()
    for options in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
        tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=6, **options)
        assert tokens.shape == (2, 22), (options, tokens.shape)
    model(prompt, labels=prompt).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
