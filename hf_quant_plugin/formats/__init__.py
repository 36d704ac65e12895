"""Quantization schemes, number grids and packing."""
