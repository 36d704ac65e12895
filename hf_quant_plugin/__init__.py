"""Quantize transformers models, load them packed, and run them on fast kernels."""

__version__ = "0.1.0"
