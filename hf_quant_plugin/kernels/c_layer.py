"""Describing a Linear to the C code, as the struct `hfq_layer` of csrc/structs.h."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import E4M3, FP8, MXFP4, MXFP6, MXFP8, NVFP4, GgmlGrid, Grid
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE
from hf_quant_plugin.kernels import c_structs
from hf_quant_plugin.kernels.c_structs import CONSTANTS

_FLOATS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_INTEGERS = {torch.int8: "INT8", torch.int32: "PACKED"}

#: The dtypes of the inputs that the fast kernels take, on any device.
FLOAT_DTYPES = tuple(_FLOATS)
#: The C code's constant for each of those dtypes. This is empty without the extension.
FLOAT_TYPES = {dtype: CONSTANTS[name] for dtype, name in _FLOATS.items() if name in CONSTANTS}

#: The name of the C constant for each float grid of activations.
_INPUT_FORMATS: dict[Grid, str] = {E4M3: "INPUT_FP8", NVFP4: "INPUT_NVFP4", MXFP4: "INPUT_MXFP4", MXFP8: "INPUT_MXFP8"}

#: For each tensor, its field of `hfq_layer`, and the C type that each of its possible dtypes stands for.
_BUFFERS: dict[str, tuple[str, Mapping[torch.dtype, str]]] = {
    "weight": ("weight", {**_FLOATS, **_INTEGERS, FP8: "FP8", torch.uint8: "FP4"}),
    "weight_scale": ("scale", {**_FLOATS, FP8: "FP8", torch.uint8: "E8M0", torch.int32: "PACKED"}),
    "weight_offset": ("offset", {**_FLOATS, torch.int32: "PACKED"}),
    "weight_block_scale": ("block_scale", _FLOATS),
    "weight_block_offset": ("block_offset", _FLOATS),
    "levels": ("levels", {torch.int8: "INT8"}),
    "weight_zero_point": ("zero_point", _INTEGERS),
    "weight_g_idx": ("g_idx", {torch.int32: "PACKED"}),
    "weight_global_scale": ("global_scale", _FLOATS),
    CHANNEL_SCALE: ("channel_scale", _FLOATS),
    "input_scale": ("input_scale", _FLOATS),
    "input_zero_point": ("input_zero_point", {torch.int8: "INT8"}),
    "input_global_scale": ("input_global_scale", _FLOATS),
}


@dataclass(frozen=True)
class CLayer:
    """A Linear as the C code reads it: its shape, its formats, and its tensors by their stored names."""

    rows: int
    columns: int
    #: The other integer fields of `hfq_layer`, by their names in C.
    formats: Mapping[str, int]
    tensors: Mapping[str, Tensor]

    def to_struct(self) -> Any:
        """The `hfq_layer` with the tensors' present addresses. Raises ValueError for a tensor that C cannot read."""
        buffers = {}
        for name, tensor in self.tensors.items():
            field, types = _BUFFERS[name]
            if not (tensor.dtype in types and tensor.is_cpu and tensor.is_contiguous()):
                raise ValueError(f"{name} must be contiguous, on the CPU, and one of {', '.join(map(str, types))}")
            buffers[field] = tensor.data_ptr(), tensor.nbytes, CONSTANTS[types[tensor.dtype]]
        return c_structs.Layer(rows=self.rows, columns=self.columns, **self.formats, **buffers)


def quantizes_in_c(inputs: QuantArgs) -> bool:
    """Whether the C code can quantize these activations. It sees one token at a time, in whole vectors."""
    per_tensor = inputs.dynamic and inputs.strategy == "tensor"
    return not (per_tensor or inputs.grid is MXFP6) and (inputs.group_size or 0) % 16 == 0


def _input_fields(inputs: QuantArgs | None, roundable: bool = False) -> dict[str, int]:
    """The fields of `hfq_layer` that say how the activations are quantized."""
    if inputs is None:
        unquantized = CONSTANTS["INPUT_ROUNDABLE" if roundable else "INPUT_NONE"]
        return {"input_format": unquantized, "input_bits": 8, "input_symmetric": True}
    return {
        "input_format": CONSTANTS["INPUT_INT" if inputs.grid.is_uniform else _INPUT_FORMATS[inputs.grid]],
        "input_bits": inputs.num_bits,
        "input_symmetric": inputs.symmetric,
        "input_group": inputs.group_size or 0,
    }


def packed_layout(
    scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, inputs: QuantArgs | None, roundable: bool = False
) -> CLayer:
    """Describe a quantized Linear whose activations the C code quantizes to `inputs`.

    If `inputs` is None, `roundable` lets a GEMM round the activations to int8.
    """
    grid = scheme.weights.grid
    if grid is MXFP6:
        raise ValueError("floats must have 4 or 8 bits")
    used = {name: tensor for name, tensor in tensors.items() if name in _BUFFERS and name.startswith("weight")}
    if "weight_packed" in tensors:
        used["weight"] = tensors["weight_packed"]
    if grid.has_offset != ("weight_offset" in used):
        raise ValueError("weight_offset does not match its grid")
    if grid.levels is not None:
        used["levels"] = torch.tensor(grid.levels, dtype=torch.int8, device="cpu")
    if scheme.has_channel_scale:
        used[CHANNEL_SCALE] = tensors[CHANNEL_SCALE]
    if inputs is not None and inputs.grid.has_global_scale:
        used["input_global_scale"] = tensors["input_global_scale"]
    elif inputs is not None and not inputs.dynamic:
        used["input_scale"] = tensors["input_scale"]
        if not inputs.symmetric:
            used["input_zero_point"] = tensors["input_zero_point"]
    # The C code reads no float64. Like the reference, it applies such scales in float32.
    used = {name: tensor.float() if tensor.dtype == torch.float64 else tensor for name, tensor in used.items()}
    rows = len(used["weight"])
    height, group = scheme.weights.tile(rows, columns)
    formats = {"bits": grid.bits, "height": height, "group": group, **_input_fields(inputs, roundable)}
    if isinstance(grid, GgmlGrid) and grid.scale_bits:
        formats |= {"scale_bits": grid.scale_bits, "signed_scales": grid.multiple_range[0] < 0}
    return CLayer(rows, columns, formats, used)


def dense_layout(weight: Tensor) -> CLayer:
    """Describe an unquantized Linear by its `[N, K]` weight."""
    rows, columns = weight.shape
    return CLayer(rows, columns, {"bits": 8, "height": 1, "group": columns, **_input_fields(None)}, {"weight": weight})
