"""What vLLM's kernels compute, in plain torch, from the parameters as its loader filled them.

Nothing here reads the checkpoint or imports the plugin. `found` is vLLM's own parse of a layer's config group.
"""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant

FP8_MAX = 448
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
#: Whether inputs and the cache are rounded as the config says.
round_activations = True


def _unpack(words, bits):
    """Unsigned codes that follow each other through int32 words, lowest bit first."""
    stream = (words.long()[..., None] >> torch.arange(32) & 1).flatten(-2)
    codes = stream[..., : stream.shape[-1] // bits * bits].unflatten(-1, (-1, bits))
    return (codes << torch.arange(bits)).sum(-1).float()


def _spread(scale, codes, args, part_rows):
    """A scale or zero point for each weight. A fused layer with per-tensor scales has one for each part."""
    if args.strategy == "tensor":
        return scale.float().reshape(-1).repeat_interleave(torch.tensor(part_rows))[:, None]
    rows, columns = codes.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    return scale.float().repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]


def _stored_codes(parameter):
    packed = parameter("weight_packed")
    return parameter("weight") if packed is None else packed


def _dequantize(parameter, args, part_rows):
    codes, scale = _stored_codes(parameter), parameter("weight_scale")
    if codes.dtype == torch.int32:
        codes = _unpack(codes, args.num_bits)
        if args.symmetric:
            codes -= 2 ** (args.num_bits - 1)
        else:
            codes -= _spread(_unpack(parameter("weight_zero_point").T, args.num_bits).T, codes, args, part_rows)
    elif codes.dtype == torch.uint8 and args.num_bits == 6:
        fields = _unpack(codes.contiguous().view(torch.int32), 6).long()
        exponent, fraction = fields >> 3 & 3, (fields & 7) / 8  # E2M3
        codes = (1 - 2 * (fields >> 5)) * torch.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 1), fraction)
    elif codes.dtype == torch.uint8:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        codes = torch.cat([E2M1, -E2M1])[nibbles.long()]
    if scale.dtype == torch.uint8:
        scale = 2 ** (scale.float() - 127)
    elif args.strategy == "tensor_group":
        # vLLM keeps one global scale for a fused layer.
        scale = scale.float() / parameter("weight_global_scale").max()
    return codes.float() * _spread(scale, codes, args, part_rows)


def embedding(method, layer, ids):
    """Its kernel knows no zero point, and takes whole fields from each word."""
    bits, columns = method.num_bits, torch.arange(layer.hidden_size)
    words = layer.weight_packed[ids][..., columns // (32 // bits)]
    codes = (words >> columns % (32 // bits) * bits & 2**bits - 1) - 2 ** (bits - 1)
    return codes * layer.weight_scale[ids][..., columns * layer.weight_scale.shape[1] // len(columns)]


def _to_fp8(x):
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


def _round_inputs(x, parameter, args):
    if args.strategy == "tensor_group":
        return ref_nvfp4_quant_dequant(x, parameter("input_global_scale").max().float(), 16)
    if args.scale_dtype == torch.uint8:
        return x  # MX inputs have no stored scale, and only some GPUs round them
    top = FP8_MAX if args.type == "float" else 2 ** (args.num_bits - 1) - 1
    groups, zero = x.reshape(-1, args.group_size or x.shape[-1]), 0
    if not args.dynamic:
        scale = parameter("input_scale").max().float()
        zero = 0 if args.symmetric else parameter("input_zero_point").float().max()
    elif args.symmetric:
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / top
    else:
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scale = (high - low) / (2 * top + 1)
        zero = (-top - 1 - low / scale).round()
    if args.type == "float":
        return (_to_fp8(groups / scale) * scale).reshape(x.shape)
    codes = ((groups / scale).round() + zero).clamp(-top - 1, top)
    return ((codes - zero) * scale).reshape(x.shape)


def _matmul(x, parameter, found, part_rows):
    if round_activations and found["input_activations"] is not None:
        x = _round_inputs(x, parameter, found["input_activations"])
    return F.linear(x, _dequantize(parameter, found["weights"], part_rows))


def linear(method, layer, x, bias=None):
    part_rows = getattr(layer, "output_partition_sizes", None) or [layer.num_embeddings_per_partition]
    output = _matmul(x, lambda name: getattr(layer, name, None), layer.found, part_rows)
    return output if bias is None else output + bias


def _expert_matmul(x, layer, projection, expert):
    def parameter(name):
        stacked = getattr(layer, f"{projection}_{name}", None)
        return stacked[expert] if stacked is not None and stacked.numel() else None

    if not hasattr(layer, "found"):
        return F.linear(x, parameter("weight"))
    parts = 2 if projection == "w13" else 1
    return _matmul(x, parameter, layer.found, [len(_stored_codes(parameter)) // parts] * parts)


def experts(method, layer, x, topk_weights, topk_ids, **_):
    output = torch.zeros_like(x)
    for expert in topk_ids.unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = _expert_matmul(x[tokens], layer, "w13", expert).chunk(2, -1)
        output[tokens] += _expert_matmul(F.silu(gate) * up, layer, "w2", expert) * topk_weights[tokens, slots, None]
    return output


def attention(layer, query, key, value, *_, **__):
    """Causal attention over one sequence."""
    length = len(query)
    query, key, value = (x.reshape(length, -1, layer.head_size).transpose(0, 1) for x in (query, key, value))
    if round_activations and layer.kv_cache_dtype.startswith("fp8"):
        key_scale, value_scale = layer._k_scale.reshape(-1, 1, 1), layer._v_scale.reshape(-1, 1, 1)
        key, value = _to_fp8(key / key_scale) * key_scale, _to_fp8(value / value_scale) * value_scale
    mask = torch.ones(length, length).tril().triu(1 - (layer.sliding_window or length)).bool()
    output = F.scaled_dot_product_attention(query, key, value, mask, scale=layer.impl.scale, enable_gqa=True)
    return output.transpose(0, 1).reshape(length, -1)


def gated_delta_net(layer, hidden_states, *_, **__):
    """Qwen3.5's linear attention over one sequence, token by token."""
    length, repeats = len(hidden_states), layer.num_v_heads // layer.num_k_heads
    mixed, gate = layer.in_proj_qkvz(hidden_states)[0].split([2 * layer.key_dim + layer.value_dim, layer.value_dim], -1)
    b, a = layer.in_proj_ba(hidden_states)[0].chunk(2, -1)
    taps = layer.conv1d.weight
    mixed = F.silu(F.conv1d(mixed.T, taps, padding=taps.shape[-1] - 1, groups=len(taps))[:, :length].T)
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    query, key = (F.normalize(x.reshape(length, layer.num_k_heads, -1), dim=-1) for x in (query, key))
    query, key = query.repeat_interleave(repeats, 1), key.repeat_interleave(repeats, 1)
    value = value.reshape(length, layer.num_v_heads, -1)
    decay, beta = (-layer.A_log.exp() * F.softplus(a + layer.dt_bias)).exp(), b.sigmoid()
    state, outputs = torch.zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim), []
    for token in range(length):
        state = state * decay[token, :, None, None]
        update = (value[token] - (state * key[token, :, :, None]).sum(1)) * beta[token, :, None]
        state = state + key[token, :, :, None] * update[:, None]
        outputs.append((state * query[token, :, :, None]).sum(1) * layer.head_k_dim**-0.5)
    return layer._output_projection(torch.stack(outputs), gate.reshape(length, -1, layer.head_v_dim))
