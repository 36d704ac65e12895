"""Recognising quantized tensors in a checkpoint whose config does not say how to read them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

#: Where older releases of ModelOpt, AutoGPTQ and AutoAWQ put what is now the `quantization_config`.
SIDE_CONFIGS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
#: The ends of the names that only quantized layers have. The group `fused` is a tensor that stacks experts.
QUANTIZED_TENSOR = re.compile(
    r"\.(qweight|qzeros|weight_packed|weight_scale|weight_scale_inv|SCB|W_q|weight\.absmax|weight\._data)$"
    r"|(?P<fused>\.(gate_up|down)_proj)_(blocks|scale|scale_inv|weight_scale)$"
)


def tensor_names(file: str, sharded_metadata: dict[str, Any] | None) -> list[str]:
    """The tensor names that a load can learn cheaply: from the index, or from a single safetensors file's header."""
    if sharded_metadata is not None:
        return list(sharded_metadata.get("weight_map", ()))
    with suppress(SafetensorError, OSError), safe_open(file, framework="pt", backend="pread") as opened:
        return list(opened.keys())
    return []


def may_have_side_config(file: str, names: list[str]) -> bool:
    """Whether a checkpoint shows signs of one of `SIDE_CONFIGS`, so that a request to the Hub is worth making."""
    return any(map(QUANTIZED_TENSOR.search, names)) or any(Path(file).with_name(n).exists() for n in SIDE_CONFIGS)


def quantized_weights(tensors: Iterable[str]) -> dict[str, str]:
    """A mapping from the name of each tensor that belongs to a quantized weight to that weight's dense name."""
    matches = filter(None, map(QUANTIZED_TENSOR.search, tensors))
    return {match.string: match.string[: match.start()] + (match["fused"] or ".weight") for match in matches}


def undeclared_quantization(tensor: str, has_unknown_method: bool = False) -> str:
    """The text of the error for a checkpoint that holds this quantized tensor, but has no config to read it by."""
    evidence = f"its tensor {tensor} shows that the checkpoint is already quantized"
    if has_unknown_method:
        return (
            f"{evidence}, but neither transformers nor this plugin knows the quant_method in config.json. "
            "Import the package that adds that method, or start from the dense model."
        )
    return f"{evidence}, but config.json has no quantization_config. Restore that key, or start from the dense model."
