"""Quantize a model, check it and push it to the Hub: python examples/quantize_and_push.py MODEL REPO [DATA]"""

import sys

from hf_quant_plugin import quantize_and_push

name, repo_id, *data = sys.argv[1:]
published = quantize_and_push(name, repo_id, recipe="W4A16", dataset=data[0] if data else None, private=True)
print(published.report)
print(published.url)
