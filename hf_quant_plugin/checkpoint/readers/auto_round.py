"""The parser of auto-round's config, whose `packing_format` says in which other format its tensors are stored."""

import re
from functools import partial
from typing import Any

from hf_quant_plugin.checkpoint.readers import fp8
from hf_quant_plugin.checkpoint.readers.awq import AwqGemm
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.readers.gptq import GptqReader, Zeros
from hf_quant_plugin.checkpoint.readers.integer_groups import read_schemes, refuse_settings, with_overrides
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, Group, StockFeatureError
from hf_quant_plugin.formats.presets import PRESETS

_GPTQ = ("auto_round:auto_gptq", "auto_round:gptq", "auto_gptq", "gptq", "auto")
#: The packings in GPTQ's layout that store zero points as they are, and not one too low.
_EXACT_GPTQ = ("auto_round", "auto_round:gptqmodel")
_AWQ = ("auto_round:auto_awq", "auto_round:awq", "auto_awq", "awq")
_FP8 = ("auto_round:fp8", "auto_round:fp8_static")
_COMPRESSED = "auto_round:llm_compressor"
#: Releases before 0.5 add a kernel to the name of the layout. These kernels leave the tensors as they are.
_KERNEL = re.compile(r":(exllama|exllamav2|triton|tritonv2|cuda|gemm)$")
#: The preset for each combination of `data_type`, `bits` and `act_bits`.
_PRESETS = {
    ("mx_fp", 4, 4): "MXFP4",
    ("mx_fp", 4, 16): "MXFP4A16",
    ("mx_fp", 8, 8): "MXFP8",
    ("mx_fp", 8, 16): "MXFP8A16",
    ("nv_fp", 4, 4): "NVFP4",
    ("nv_fp", 4, 16): "NVFP4A16",
}


def recognises(declared: Declaration) -> bool:
    """Whether a quantization config is auto-round's."""
    return declared.method in ("auto-round", "intel/auto-round")


def parse(declared: Declaration) -> Opener:
    """The function that opens an auto-round checkpoint with the reader of the format that it is packed in."""
    settings = with_overrides(declared.raw, "extra_config")
    for entry in settings:
        refuse_settings("auto-round", entry, rotation_config=(), hadamard_config=(), spinquant_config=(), super_bits=())
    first = settings[0]
    # Older releases call the packing `backend`.
    packing = _KERNEL.sub("", str(first.get("packing_format") or first.get("backend") or "auto").lower())
    if packing in _FP8 or (packing, first.get("data_type")) == ("auto", "fp"):
        return fp8.parse(declared._replace(raw=first if first.get("act_bits") == 8 else first | fp8.WEIGHT_ONLY))
    if packing == _COMPRESSED:
        return partial(CompressedTensors, _compressed_config(settings))
    refuse_settings("auto-round", {"packing_format": packing}, packing_format=(*_GPTQ, *_EXACT_GPTQ, *_AWQ))
    for entry in settings:
        refuse_settings("auto-round", entry, data_type=("int", "int_sym", "int_asym"), act_bits=(16, 32))
    if packing in _AWQ:
        return partial(AwqGemm, "auto-round", read_schemes(settings), (4,))
    zeros: Zeros = "exact" if packing in _EXACT_GPTQ else "low"
    return partial(GptqReader, zeros, "auto-round", read_schemes(settings), (2, 3, 4, 5, 6, 7, 8))


def _compressed_config(settings: list[dict[str, Any]]) -> CompressedConfig:
    """The compressed-tensors config for auto-round's MX and NVFP4 checkpoints, which must use one preset."""
    grids = [(entry.get("data_type"), entry.get("bits"), entry.get("act_bits", 16)) for entry in settings]
    preset = next((name for grid, name in _PRESETS.items() if all(other == grid for other in grids)), None)
    if preset is None:
        raise StockFeatureError(
            f"auto-round with data_type, bits and act_bits of {grids!r:.200} is not supported; one of "
            f"{', '.join(_PRESETS.values())} for all layers is."
        )
    return CompressedConfig((Group(("Linear",), PRESETS[preset]),), ignore_is_complete=False)
