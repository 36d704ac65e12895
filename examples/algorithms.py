"""Compare the recipes in examples/recipes with the default: python examples/algorithms.py MODEL DATA"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM

from hf_quant_plugin import evaluate, quantize

name, data = sys.argv[1:]
recipes = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}
for label, recipe in {**recipes, "default": "W4A16"}.items():
    model = AutoModelForCausalLM.from_pretrained(name)
    report = quantize(model, recipe, dataset=data, num_samples=16, max_length=256, progress=False)
    quality = evaluate(model, progress=False)
    print(f"{label:12} KL {quality.kl:.4f}  {report.bytes_after / 1e6:7.1f} MB  {report.seconds:5.0f} s")
