"""The schemes and storage formats that vLLM takes, for Linears and for routed experts.

The rules follow `_get_scheme_from_parts` and `get_moe_method` in vLLM's
`model_executor/layers/quantization/compressed_tensors`.
"""

from hf_quant_plugin.formats.grids import MXFP6, MXFP8, NVFP4
from hf_quant_plugin.formats.scheme import INT_BYTES, PACKED_INT, QuantArgs, Scheme

W4AFP8_GROUP_SIZE = 128
#: The group sizes of the Marlin kernels, which are vLLM's usual ones for integer weights.
MARLIN_GROUP_SIZES = (32, 64, 128)


def is_w4afp8(scheme: Scheme) -> bool:
    """Whether a scheme has int4 weights and FP8 inputs."""
    weights, inputs = scheme.weights, scheme.input_activations
    return inputs is not None and (_number_type(weights), _number_type(inputs)) == ("int4", "float8")


def is_w4a8(scheme: Scheme) -> bool:
    """Whether a scheme has int4 weights and int8 inputs."""
    weights, inputs = scheme.weights, scheme.input_activations
    return inputs is not None and (_number_type(weights), _number_type(inputs)) == ("int4", "int8")


def with_served_format(scheme: Scheme, routed: bool) -> Scheme:
    """The scheme in the storage format to write if the recipe names none. `routed` says that it covers routed experts.

    Integer weights with quantized inputs are packed, unless they are W8A8 or vLLM takes them only as bytes.
    """
    weights, inputs = scheme.weights, scheme.input_activations
    if inputs is None or weights.type != "int" or weights.strategy not in ("group", "channel"):
        return scheme
    packed, unpacked = _in_format(scheme, PACKED_INT), _in_format(scheme, INT_BYTES)
    only_bytes = _takes(unpacked, routed) and not _takes(packed, routed)
    return unpacked if only_bytes or weights.num_bits == inputs.num_bits == 8 else packed


def scheme_refusal(scheme: Scheme, routed: bool) -> str | None:
    """The reason why vLLM would refuse or misread a scheme on any Linear, or with `routed` on any expert.

    The result is None if vLLM takes the scheme.
    """
    if scheme.has_channel_scale:
        return "it scales its inputs at run time; use TEQ with folding"
    if not scheme.weights.grid.is_portable:
        return "it reads llama.cpp's grids from no folder; quantize with --runtime vllm"
    if scheme.weights.actorder == "group":
        return "g_idx is no longer read; use actorder 'weight'"
    if _takes(scheme, routed):
        return None
    if scheme.weights.type == "int":
        for other in (PACKED_INT, INT_BYTES):
            if _takes(_in_format(scheme, other), routed):
                return f"there is no kernel for it in the format {scheme.format}; set the group's format to {other}"
    if is_w4afp8(scheme):
        return f"there is no kernel for it; W4AFP8 needs symmetric groups of {W4AFP8_GROUP_SIZE} and inputs per token"
    return f"there is no kernel for {'experts with it' if routed else 'it'}; use the scheme of a preset"


def _number_type(args: QuantArgs) -> str:
    return f"{args.type}{args.num_bits}"


def _in_format(scheme: Scheme, name: str) -> Scheme:
    return Scheme(weights=scheme.weights, input_activations=scheme.input_activations, format=name)


def _takes(scheme: Scheme, routed: bool) -> bool:
    """Whether vLLM has a method for the scheme, on a routed expert or on a Linear."""
    weights, inputs = scheme.weights, scheme.input_activations
    if weights.grid is NVFP4:
        return inputs is None or inputs.grid is NVFP4
    if routed and weights.grid is MXFP6:
        return inputs is None or (inputs.grid is MXFP8 and inputs.dynamic is True)
    if weights.grid.has_exponent_scales:
        # vLLM has no parameter for a stored input scale.
        return inputs is None or inputs.dynamic is True
    return _takes_fp8(weights, inputs, routed) if weights.type == "float" else _takes_int(scheme, routed)


def _takes_fp8(weights: QuantArgs, inputs: QuantArgs | None, routed: bool) -> bool:
    if weights.strategy == "group":
        return False
    if inputs is None:
        return not routed
    if _number_type(inputs) != "float8":
        return False
    if weights.strategy == "block":
        return inputs.dynamic is True
    return not routed or (weights.strategy, inputs.strategy) in (("tensor", "tensor"), ("channel", "token"))


def _takes_int(scheme: Scheme, routed: bool) -> bool:
    weights, inputs = scheme.weights, scheme.input_activations
    packed = scheme.format == PACKED_INT
    by_row = weights.strategy in ("group", "channel")
    if inputs is None:
        return packed and by_row
    per_token = inputs.strategy == "token"
    if is_w4afp8(scheme):
        return packed and weights.symmetric and weights.group_size == W4AFP8_GROUP_SIZE and per_token
    if inputs.type == "float":
        return False
    if packed:
        # vLLM's methods for experts ignore the format, and read bytes.
        return not routed and by_row and inputs.num_bits in (4, 8) and inputs.symmetric and inputs.strategy != "tensor"
    if not weights.symmetric or inputs.num_bits != 8:
        return False
    if weights.num_bits == 4:
        return by_row and per_token
    if routed:
        return weights.num_bits == 8 and weights.strategy == "channel" and per_token
    return weights.num_bits == 8 and weights.strategy in ("tensor", "channel") and (per_token or not inputs.dynamic)
