"""Schemes, number grids, packing, and the on-disk dialects."""
