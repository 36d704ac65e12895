"""Run a TEQ folder that Neural Compressor wrote: python examples/neural_compressor.py FOLDER BASE_MODEL"""

import sys

import torch

from hf_quant_plugin import load

folder, base_model = sys.argv[1:]
# Neural Compressor saves no config.json, so the base model supplies it.
model = load(folder, base_model=base_model)
print(next(module for module in model.modules() if hasattr(module, "kernel_name")))
print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8, do_sample=False))
