"""Train a LoRA adapter on packed weights (needs peft): python examples/lora.py CHECKPOINT ADAPTER"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_quant_plugin  # noqa: F401

checkpoint, adapter = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
ids = AutoTokenizer.from_pretrained(checkpoint)("The harbour opens at six.", return_tensors="pt").input_ids

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
for step in range(20):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained(adapter)
