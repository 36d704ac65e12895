"""Describing a layer's tensors to the C code: the fields of `hfq_layer` in csrc/hfq.h, in order."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import FP8
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE

F32, BF16, F16, E4M3, E8M0, INT8, FP4, PACKED = range(8)
INPUT_NONE, INPUT_INT, INPUT_FP8, INPUT_NVFP4, INPUT_MXFP4, INPUT_MXFP8, INPUT_ROUNDABLE = range(7)

FLOAT_TYPES = {torch.float32: F32, torch.bfloat16: BF16, torch.float16: F16}
_INTEGER_TYPES = {torch.int8: INT8, torch.int32: PACKED}
_WEIGHT_TYPES = {**FLOAT_TYPES, **_INTEGER_TYPES, FP8: E4M3, torch.uint8: FP4}

#: The buffers of `hfq_layer`, and the dtypes that the C code reads in each.
_BUFFERS: dict[str, Mapping[torch.dtype, int]] = {
    "weight": _WEIGHT_TYPES,
    "weight_scale": {**FLOAT_TYPES, FP8: E4M3, torch.uint8: E8M0},
    "weight_zero_point": _INTEGER_TYPES,
    "weight_g_idx": {torch.int32: PACKED},
    "weight_global_scale": FLOAT_TYPES,
    CHANNEL_SCALE: FLOAT_TYPES,
    "input_scale": FLOAT_TYPES,
    "input_zero_point": {torch.int8: INT8},
    "input_global_scale": FLOAT_TYPES,
}


@dataclass(frozen=True)
class CLayer:
    """The nine numbers that begin `hfq_layer`, and the tensors behind its buffers."""

    numbers: tuple[int, ...]
    tensors: Mapping[str, Tensor]

    def fields(self) -> list[int]:
        """The whole struct, with the tensors' present addresses. Raises ValueError for a tensor it cannot describe."""
        fields = list(self.numbers)
        for name, types in _BUFFERS.items():
            tensor = self.tensors.get(name)
            if tensor is None:
                fields += (0, 0, 0)
            elif tensor.dtype in types and tensor.is_cpu and tensor.is_contiguous():
                fields += (tensor.data_ptr(), tensor.nbytes, types[tensor.dtype])
            else:
                raise ValueError(f"{name} must be contiguous, on the CPU, and one of {', '.join(map(str, types))}")
        return fields


def quantizes_in_c(inputs: QuantArgs) -> bool:
    """Whether the C code can quantize these activations. It sees one token at a time, in whole vectors."""
    per_tensor = inputs.dynamic and inputs.strategy == "tensor"
    return not (per_tensor or inputs.is_mxfp6) and (inputs.group_size or 0) % 16 == 0


def _input_format(inputs: QuantArgs | None, roundable: bool = False) -> tuple[int, ...]:
    if inputs is None:
        return INPUT_ROUNDABLE if roundable else INPUT_NONE, 8, True, 0
    if inputs.is_fp4:
        floats = INPUT_NVFP4 if inputs.is_nvfp4 else INPUT_MXFP4
    else:
        floats = INPUT_MXFP8 if inputs.is_mx else INPUT_FP8
    return INPUT_INT if inputs.type == "int" else floats, inputs.num_bits, inputs.symmetric, inputs.group_size or 0


def packed_layout(
    scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, inputs: QuantArgs | None, roundable: bool = False
) -> CLayer:
    """A quantized layer whose activations are quantized to `inputs`, or else are `roundable` to int8 in a GEMM."""
    if scheme.weights.is_mxfp6:
        raise ValueError("floats must have 4 or 8 bits")
    used = {name: tensor for name, tensor in tensors.items() if name in _BUFFERS and name.startswith("weight")}
    if "weight_packed" in tensors:
        used["weight"] = tensors["weight_packed"]
    wanted = [CHANNEL_SCALE] * scheme.has_channel_scale
    if inputs is not None and inputs.is_nvfp4:
        wanted += ["input_global_scale"]
    elif inputs is not None and not inputs.dynamic:
        wanted += ["input_scale"] if inputs.symmetric else ["input_scale", "input_zero_point"]
    used.update({name: tensors[name] for name in wanted})
    # The C code reads no float64. Like the reference, it applies such scales in float32.
    used = {name: tensor.float() if tensor.dtype == torch.float64 else tensor for name, tensor in used.items()}
    rows = len(used["weight"])
    height, group = scheme.weights.tile(rows, columns)
    return CLayer((rows, columns, scheme.weights.num_bits, height, group, *_input_format(inputs, roundable)), used)


def dense_layout(weight: Tensor) -> CLayer:
    """An unquantized `[N, K]` weight."""
    rows, columns = weight.shape
    return CLayer((rows, columns, 8, 1, columns, *_input_format(None)), {"weight": weight})
