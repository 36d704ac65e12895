"""Random layers in every stored format, and the measure of a kernel's error."""

import torch

from hf_quant_plugin.formats.grids import FP8, GGML_GRIDS, GgmlGrid
from hf_quant_plugin.formats.packing import unpack_fields
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, QuantizedWeight, encode, is_packed_int, tile_counts

TOKENS = {"strategy": "token", "dynamic": True}


def scheme(inputs=None, format="", **weights):
    return Scheme(weights=QuantArgs(**weights), input_activations=inputs and QuantArgs(**inputs), format=format)


SCHEMES = {
    **{f"int4-g{size}": scheme(num_bits=4, group_size=size) for size in (8, 16, 32, 48, 64, 128)},
    **{f"int4-g{size}-zeros": scheme(num_bits=4, group_size=size, symmetric=False) for size in (16, 32, 128)},
    **{f"int{bits}-zeros": scheme(num_bits=bits, group_size=32, symmetric=False) for bits in (2, 3, 5, 6, 7, 8)},
    "int4-channel": scheme(num_bits=4, strategy="channel"),
    "int4-channel-zeros": scheme(num_bits=4, strategy="channel", symmetric=False),
    "int4-tensor-zeros": scheme(num_bits=4, symmetric=False),
    "int4-g_idx": scheme(num_bits=4, group_size=32, actorder="group"),
    "int4-g_idx-zeros": scheme(num_bits=4, group_size=64, actorder="group", symmetric=False),
    "int8-g_idx": scheme(group_size=32, actorder="group"),
    "int4-teq": scheme(num_bits=4, group_size=32, symmetric=False, format=SCALED_PACKED_INT),
    "int8-channel": scheme(strategy="channel"),
    "int8-bytes": scheme(strategy="channel", format="int-quantized"),
    "w8a8-packed": scheme(TOKENS, "pack-quantized", strategy="channel"),
    "w8a8-zeros": scheme(TOKENS, strategy="channel", symmetric=False),
    "w8a8-groups": scheme(TOKENS, group_size=32),
    "w8a8-asymmetric": scheme({**TOKENS, "symmetric": False}, strategy="channel"),
    "w8a8-static": scheme({"strategy": "tensor"}),
    "w8a8-static-asymmetric": scheme({"symmetric": False}, strategy="channel"),
    "w8a8-dynamic-tensor": scheme({"dynamic": True}, strategy="channel"),
    "w8a8-input-groups": scheme({"dynamic": True, "group_size": 32, "symmetric": False}, strategy="channel"),
    "w8a8-odd-input-groups": scheme({"dynamic": True, "group_size": 24}, strategy="channel"),
    "w4a8-packed": scheme(TOKENS, "pack-quantized", num_bits=4, group_size=64),
    "fp8-weights": scheme(type="float", strategy="channel"),
    "fp8-small-blocks": scheme(type="float", strategy="block", block_structure=(5, 12)),
    **{name: PRESETS[name] for name in ("W8A16", "W8A8", "W4A8", "W4A4", "W4AFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")},
    **{name: PRESETS[name] for name in ("NVFP4A16", "NVFP4", "MXFP4A16", "MXFP4", "MXFP4XFP8", "MXFP8A16", "MXFP8")},
    "mxfp4-mxfp8-inputs": Scheme(
        weights=PRESETS["MXFP4"].weights, input_activations=PRESETS["MXFP8"].input_activations
    ),
}
#: llama.cpp's grids. A row must be a multiple of the group, which is 16 or 32.
GGML_SCHEMES = {name: scheme(type=name) for name in GGML_GRIDS}
#: The C code also has a path for each width, by the size of its groups.
NATIVE_SCHEMES = {
    **SCHEMES,
    **{f"int{bits}-g{size}": scheme(num_bits=bits, group_size=size) for bits in (2, 3, 5, 6) for size in (64, 128)},
    **{f"int{bits}-channel-zeros": scheme(num_bits=bits, strategy="channel", symmetric=False) for bits in (2, 3, 7)},
    **{f"w{bits}a8": scheme(TOKENS, "pack-quantized", num_bits=bits, group_size=32) for bits in (2, 3, 6)},
    "int5-g16": scheme(num_bits=5, group_size=16),
}


def random_layer(scheme, rows, columns, dtype=torch.bfloat16, seed=0):
    """Stored tensors with codes over the whole grid, and scales that differ from tile to tile."""
    generator = torch.Generator().manual_seed(seed)
    args, inputs = scheme.weights, scheme.input_activations
    tiles, (low, high) = tile_counts(args, rows, columns), args.grid.code_range

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    def codes(*shape):
        return args.grid.round(low - 0.5 + uniform(*shape) * (high - low + 1))

    if isinstance(args.grid, GgmlGrid):
        # Scales and offsets have either sign, as the format allows, and some scales are zero.
        scale = (uniform(*tiles) - (0.05 if args.grid.has_offset else 0.5)) / high
        offset = uniform(*tiles) - 0.2 if args.grid.has_offset else None
        scales = args.grid.nearest_scales(scale, offset)
        return encode(scheme, QuantizedWeight.of(args, codes(rows, columns), scales), dtype)
    weight = QuantizedWeight(args, codes(rows, columns), ((uniform(*tiles) + 0.25) / high).to(dtype).float())
    if args.type == "float":
        weight.codes = args.grid.round(weight.codes * uniform(rows, columns) ** (args.num_bits / 4))
    if args.grid.has_global_scale:
        weight.global_scale = torch.tensor([1234.5])
        weight.scale = (weight.scale * weight.global_scale).to(FP8).float() / weight.global_scale
    if not args.symmetric:
        weight.zero_point = codes(*tiles)
    if args.actorder == "group":
        weight.g_idx = torch.randperm(columns, generator=generator) // args.group_size
    tensors = encode(scheme, weight, dtype)
    if scheme.has_channel_scale:
        tensors[CHANNEL_SCALE] = uniform(columns) + 0.5
    if inputs and inputs.grid.has_global_scale:
        tensors["input_global_scale"] = torch.tensor([500.0])
    elif inputs and not inputs.dynamic:
        tensors["input_scale"] = torch.tensor([3 / inputs.grid.code_range[1]], dtype=dtype)
        if not inputs.symmetric:
            tensors["input_zero_point"] = torch.tensor([-37], dtype=torch.int8)
    return tensors


def random_input(tokens, columns, dtype=torch.float32, seed=0):
    """Activations with a few outlying channels, as language models have."""
    x = torch.randn(tokens, columns, generator=torch.Generator().manual_seed(seed))
    x[:, 3::61] *= 30
    return x.to(dtype)


def error(actual, expected):
    """The worst element's error, relative to the largest expected output of its token."""
    assert actual.shape == expected.shape
    expected = expected.double()
    return ((actual.double() - expected).abs() / expected.abs().amax(-1, keepdim=True).clamp(min=1e-30)).max().item()


def repack_in_whole_words(scheme, tensors, columns):
    """The older packing, in which no field straddles two words."""
    bits = scheme.weights.num_bits
    if not is_packed_int(scheme) or 32 % bits == 0:
        return tensors

    def repack(words, count):
        fields = torch.nn.functional.pad(unpack_fields(words, bits, count).long(), (0, -count % (32 // bits)))
        return (fields.unflatten(1, (-1, 32 // bits)) << torch.arange(32 // bits) * bits).sum(-1).int()

    changed = {"weight_packed": repack(tensors["weight_packed"], columns)}
    if not scheme.weights.symmetric:
        rows = len(tensors["weight_packed"])
        changed["weight_zero_point"] = repack(tensors["weight_zero_point"].T, rows).T.contiguous()
    return {**tensors, **changed}


def attention_case(batch, heads, kv_heads, length, head_dim, dtype, masked):
    """Query, keys, values and mask for one new token, and torch's float32 result."""
    generator = torch.Generator().manual_seed(length)
    query = (3 * torch.randn(batch, heads, 1, head_dim, generator=generator)).to(dtype)
    key, value = torch.randn(2, batch, kv_heads, length, head_dim, generator=generator).to(dtype)
    mask = torch.rand(batch, 1, 1, length, generator=generator) > 0.4 if masked else None
    attention = torch.nn.functional.scaled_dot_product_attention
    return query, key, value, mask, attention(query.float(), key.float(), value.float(), mask, enable_gqa=True)


def prompt_case(batch, heads, kv_heads, length, head_dim, dtype):
    """Queries as `[batch, length, heads, head_dim]`, keys, values, and torch's causal result in float32."""
    _, key, value, _, _ = attention_case(batch, heads, kv_heads, length, head_dim, dtype, False)
    query = (3 * torch.randn(batch, length, heads, head_dim, generator=torch.Generator().manual_seed(0))).to(dtype)
    inputs = query.transpose(1, 2).float(), key.float(), value.float()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    return query, key, value, expected.transpose(1, 2)


GRIDS = ["W3A16", "W4A16", "W4A16_ASYM", "W8A8", "NVFP4", "MXFP6A16", "FP8", "Q4_K", "IQ4_XS"]


def random_columns(preset, columns, rows, device="cpu"):
    """Arguments for `column_loop.in_torch`. Each column takes one whole error, so the order of sums cannot matter."""
    args, noise = (PRESETS | GGML_SCHEMES)[preset].weights, torch.Generator().manual_seed(columns * rows)
    scale = 2.0 ** torch.randint(-3, 3, (columns, rows), generator=noise)
    wanted, reference = torch.randint(-300, 300, (2, columns, rows), generator=noise) / 32
    feedback = torch.eye(columns)[torch.randperm(columns, generator=noise)]
    zero_point = None if args.symmetric else torch.randint(-8, 8, (columns, rows), generator=noise).float().to(device)
    return wanted.to(device), reference.to(device), feedback.to(device), scale.to(device), zero_point, args.grid
