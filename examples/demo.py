"""Quantize a small model, load it again, and compare it with the original: python examples/demo.py [MODEL [OUTPUT]]"""

import sys
import time

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from hf_quant_plugin import quantize

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output = sys.argv[2] if len(sys.argv) > 2 else "out/demo"
QUESTION = "Why is the sky blue?"
NEW_TOKENS = 48


def trial(checkpoint: str, dtype: str = "auto") -> tuple[str, list[str]]:
    """Load a checkpoint and ask it the question. Return its answer, and its size, speed and kernel for the table."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)

    def timed(count: int) -> tuple[torch.Tensor, float]:
        start = time.perf_counter()
        ids = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return ids[0, inputs["input_ids"].shape[1] :], time.perf_counter() - start

    timed(2)  # the first call sets things up
    _, first = timed(1)
    answer, whole = timed(1 + NEW_TOKENS)
    kernels = {module.kernel_name for module in model.modules() if hasattr(module, "kernel_name")}
    size = model.get_memory_footprint() / 1e6
    speed = NEW_TOKENS / (whole - first)
    row = [f"{size:.0f} MB", f"{first:.2f} s", f"{speed:.1f}", ", ".join(sorted(kernels)) or "torch"]
    return tokenizer.decode(answer, skip_special_tokens=True), row


logging.disable_progress_bar()
print(f"Quantizing {name} to 4 bits, on 16 rows of 256 tokens of general text.", flush=True)
model = AutoModelForCausalLM.from_pretrained(name)
quantize(model, "W4A16", num_samples=16, max_length=256)
model.save_pretrained(output)
del model

trials = {"bfloat16": trial(name, "bfloat16"), "float32": trial(name, "float32"), "W4A16": trial(output)}
print(f"\n{QUESTION}\n\nBefore: {trials['float32'][0]}\n\nAfter: {trials['W4A16'][0]}\n")
table = Table("Model", "Size", "First token", "Tokens/s", "Kernel")
for label, (_, row) in trials.items():
    table.add_row(label, *row)
Console().print(table)
print(f'The checkpoint is in {output}. Try: hf-quant generate {output} "Name three rivers."')
