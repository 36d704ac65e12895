"""Load a compressed-tensors checkpoint with its weights packed: python examples/load.py CHECKPOINT"""

import sys

from transformers import pipeline

import hf_quant_plugin  # noqa: F401 (importing it is all that it takes)

generator = pipeline("text-generation", sys.argv[1])
print(next(module for module in generator.model.modules() if hasattr(module, "kernel_name")))
print(generator("The sky is blue because", max_new_tokens=32, do_sample=False)[0]["generated_text"])
