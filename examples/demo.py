"""Fit a small model to a size, and compare it with the original: python examples/demo.py [MODEL [OUTPUT]]"""

import sys
import time

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from hf_quant_plugin import evaluate, quantize

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output = sys.argv[2] if len(sys.argv) > 2 else "out/demo"
#: The size target. For the default model it is 104 MB, which is less than the W4A16 preset takes.
BITS = 6.2
QUESTIONS = ("Why is the sky blue?", "What is the capital of Australia?", "Give me one tip for sleeping better.")
NEW_TOKENS = 32


def ask(checkpoint: str, dtype: str, questions: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Load a checkpoint and ask it the questions. Return its answers, and its size, speed and kernel for the table."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def answer(question: str, **limits: int) -> tuple[str, float]:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        start = time.perf_counter()
        ids = model.generate(**inputs, **limits, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True), time.perf_counter() - start

    answers = [answer(question, max_new_tokens=NEW_TOKENS)[0] for question in questions]
    first, whole = (answer(QUESTIONS[0], min_new_tokens=n, max_new_tokens=n)[1] for n in (1, 1 + NEW_TOKENS))
    kernels = {module.kernel_name for module in model.modules() if hasattr(module, "kernel_name")}
    size = f"{model.get_memory_footprint() / 1e6:.0f} MB"
    return answers, [size, f"{NEW_TOKENS / (whole - first):.0f}", ", ".join(sorted(kernels)) or "torch"]


logging.disable_progress_bar()
print(f"Quantizing {name} to {BITS} bits a weight. To be quick, the demo calibrates on little text.", flush=True)
model = AutoModelForCausalLM.from_pretrained(name)
quantize(model, bits=BITS, num_samples=8, max_length=256)
model.save_pretrained(output)
del model
quality = evaluate(output, name, num_samples=4, max_length=256)

# A CPU may be faster in either dtype, so the original is timed in both.
before, in_float32 = ask(name, "float32", QUESTIONS)
_, in_bfloat16 = ask(name, "bfloat16", ())
after, quantized = ask(output, "auto", QUESTIONS)

answers = Table("Question", "Original", "Quantized", show_lines=True)
for row in zip(QUESTIONS, before, after, strict=True):
    answers.add_row(*map(Text, row))
figures = Table("Model", "Size", "Tokens/s", "Kernel", "KL")
figures.add_row("Original, float32", *in_float32, "0")
figures.add_row("Original, bfloat16", *in_bfloat16, "")
figures.add_row("Quantized", *quantized, f"{quality.kl:.2g}, {quality.closeness}")
Console().print(answers, figures)
print(f"Both models pick the same next token at {quality.top1:.0%} of the positions, so answers drift apart in time.")
print(f"The checkpoint is in {output}. Try: hf-quant chat {output}")
