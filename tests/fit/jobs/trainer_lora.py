"""Trainer with from_pretrained and LoRA. It saves a checkpoint after every step."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
rows = [torch.randint(3, 1000, (128,)) for _ in range(64)]
data = [{"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)} for row in rows]
options = TrainingArguments(
    "out", per_device_train_batch_size=4, fp16=True, save_steps=1, logging_steps=1
)
Trainer(model, options, train_dataset=data).train()
