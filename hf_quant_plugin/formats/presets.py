"""The named schemes of compressed-tensors."""

from typing import Any

from hf_quant_plugin.formats.scheme import EXPONENTS, QuantArgs, Scheme


def _int(bits: int, strategy: str, **more: Any) -> QuantArgs:
    return QuantArgs.model_validate({"num_bits": bits, "strategy": strategy, **more})


def _float(bits: int, strategy: str, **more: Any) -> QuantArgs:
    return _int(bits, strategy, type="float", **more)


def _presets() -> dict[str, Scheme]:
    nvfp4 = _float(4, "tensor_group", group_size=16)
    mxfp4 = _float(4, "group", group_size=32)
    mxfp6 = _float(6, "group", group_size=32, scale_dtype=EXPONENTS)
    mxfp8 = _float(8, "group", group_size=32, scale_dtype=EXPONENTS)
    fp8_groups = _float(8, "group", group_size=128, dynamic=True)
    int8_tokens = _int(8, "token", dynamic=True)
    fp8_tokens = _float(8, "token", dynamic=True)
    grouped = {bits: _int(bits, "group", group_size=128) for bits in range(2, 9)}
    pairs: dict[str, tuple[QuantArgs, QuantArgs | None]] = {
        **{f"W{bits}A16": (grouped[bits], None) for bits in range(2, 9)},
        **{f"W{bits}A8": (grouped[bits], int8_tokens) for bits in range(2, 8)},
        **{f"W{bits}A4": (grouped[bits], _int(4, "token", dynamic=True)) for bits in range(2, 5)},
        "W4A16_ASYM": (grouped[4].replace(symmetric=False), None),
        "W8A8": (_int(8, "channel"), int8_tokens),
        "INT8": (_int(8, "channel"), int8_tokens),
        "W4AFP8": (grouped[4], fp8_tokens),
        "FP8": (_float(8, "tensor"), _float(8, "tensor")),
        "FP8_DYNAMIC": (_float(8, "channel"), fp8_tokens),
        "FP8_BLOCK": (_float(8, "block", block_structure=(128, 128)), fp8_groups),
        "NVFP4A16": (nvfp4, None),
        "NVFP4": (nvfp4, nvfp4.replace(dynamic="local")),
        "MXFP4A16": (mxfp4, None),
        "MXFP4": (mxfp4, mxfp4.replace(dynamic=True)),
        "MXFP4XFP8": (mxfp4, fp8_groups),
        "MXFP6A16": (mxfp6, None),
        "MXFP6A8": (mxfp6, mxfp8.replace(dynamic=True)),
        "MXFP8A16": (mxfp8, None),
        "MXFP8": (mxfp8, mxfp8.replace(dynamic=True)),
    }
    return {name: Scheme(weights=weights, input_activations=inputs) for name, (weights, inputs) in pairs.items()}


#: The scheme of each preset. The names are in upper case here, and users may write them in any case.
PRESETS = _presets()
#: The name of a group whose targets stay dense.
UNQUANTIZED = "UNQUANTIZED"
#: Presets of compressed-tensors that are refused by name.
UNSUPPORTED_PRESETS = ("LUTB", "LUTB_BLOCK32")
