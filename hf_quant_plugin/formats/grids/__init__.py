"""The grids: the sets of values that a quantized tensor can hold, with one file for each family."""

from hf_quant_plugin.formats.grids.base import Grid, Layout, Scales, TensorSpec
from hf_quant_plugin.formats.grids.floats import E4M3, FP8, FloatGrid
from hf_quant_plugin.formats.grids.ggml import GGML_GRIDS, WIDE_GRIDS, GgmlGrid
from hf_quant_plugin.formats.grids.integers import INTEGER_GRIDS, IntegerGrid
from hf_quant_plugin.formats.grids.microscaling import MXFP4, MXFP6, MXFP8, MxGrid
from hf_quant_plugin.formats.grids.nvfp4 import NVFP4, global_scale_for

__all__ = [
    "E4M3",
    "FP8",
    "GGML_GRIDS",
    "INTEGER_GRIDS",
    "MXFP4",
    "MXFP6",
    "MXFP8",
    "NVFP4",
    "WIDE_GRIDS",
    "FloatGrid",
    "GgmlGrid",
    "Grid",
    "IntegerGrid",
    "Layout",
    "MxGrid",
    "Scales",
    "TensorSpec",
    "global_scale_for",
]
