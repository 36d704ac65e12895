"""Quantize inside from_pretrained: python examples/quantize_while_loading.py MODEL OUTPUT"""

import sys

from transformers import AutoModelForCausalLM

from hf_quant_plugin import HfQuantConfig

name, output = sys.argv[1:]
# With no dataset, calibration uses the package's general text.
config = HfQuantConfig(recipe="W4A16", num_samples=8, max_length=128)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
model.save_pretrained(output)
print(f"{model.get_memory_footprint() / 1e6:.1f} MB in memory; saved to {output}")
