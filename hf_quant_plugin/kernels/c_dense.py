"""The C kernels for what is not quantized: a dense Linear, RMSNorm and attention.

Each returns None where it does not apply, and the caller then runs torch's own operators.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES, dense_layout
from hf_quant_plugin.kernels.native import PLAIN_TYPES

#: From here on torch's matrix product wins, if it has a fast one for the dtype.
_MANY_TOKENS = 17


@cache
def is_slow_in_torch(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this dtype several times slower than float32 on this CPU."""
    return dtype == torch.float16 or (dtype == torch.bfloat16 and not native.extension.multiplies_bfloat16())


def beats_torch(tokens: int, dtype: torch.dtype) -> bool:
    """Whether the C kernel is the faster one for a dense Linear."""
    return tokens < _MANY_TOKENS or is_slow_in_torch(dtype)


def may_bypass_torch(x: Tensor, *others: Tensor) -> bool:
    """Whether these are CPU floats of one dtype, and nothing in torch has to see the operation."""
    if is_compiling() or native.MISSING or native.is_traced() or torch.is_autocast_enabled("cpu"):
        return False
    dtype, recording = x.dtype, torch.is_grad_enabled()
    for tensor in (x, *others):
        if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.dtype != dtype:
            return False
        if recording and tensor.requires_grad:
            return False
    return dtype in FLOAT_TYPES and x.numel() > 0


def product(weight: Tensor) -> native.NativeProduct:
    return native.NativeProduct(dense_layout(weight), native.choose_isa(), lambda x, bias: F.linear(x, weight, bias))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if not (may_bypass_torch(x, weight) if bias is None else may_bypass_torch(x, weight, bias)):
        return None
    if weight.dim() != 2 or weight.shape[1:] != x.shape[-1:] or not weight.is_contiguous() or not weight.numel():
        return None
    if not beats_torch(x.numel() // x.shape[-1], x.dtype):
        return None
    # Planned anew each time, so that nothing here keeps a replaced weight alive.
    return product(weight)(x, bias)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
    """`x / sqrt(mean(x * x) + epsilon) * (weight + offset)`, computed in float32."""
    if not may_bypass_torch(x, weight) or weight.dim() != 1 or weight.shape != x.shape[-1:]:
        return None
    x, weight, kind = x.contiguous(), weight.contiguous(), FLOAT_TYPES[x.dtype]
    out = torch.empty_like(x)
    fields = (x.data_ptr(), x.nbytes, kind), (weight.data_ptr(), weight.nbytes, kind)
    native.extension.normalize(native.choose_isa(), *fields, epsilon, offset, out.data_ptr(), torch.get_num_threads())
    return out


def _cache_fields(states: Tensor, kind: int) -> tuple[int, ...] | None:
    strides, address, storage = states.stride(), states.data_ptr(), states.untyped_storage()
    if strides[2:] != (states.shape[3], 1):
        return None
    return address, storage.data_ptr() + storage.nbytes() - address, kind, *strides[:2]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor | None:
    """`[B, heads, T, D]` on a `[B, cache heads, S, D]` cache, giving `[B, T, heads, D]`.

    Either T is 1 and `mask` is `[B, 1, 1, S]` or None, or T is S and there is no mask but the causal one.
    """
    if query.dim() != 4 or key.dim() != 4 or not may_bypass_torch(query, key, value):
        return None
    (batch, heads, tokens, head_dim), (_, kv_heads, length, _) = query.shape, key.shape
    if not key.shape == value.shape == (batch, kv_heads, length, head_dim) or not key.numel():
        return None
    if (tokens != 1 and (tokens != length or mask is not None)) or head_dim % 16 or head_dim > 1024 or heads % kv_heads:
        return None
    mask_fields = 0, 0, 0
    if mask is not None:
        if type(mask) not in PLAIN_TYPES or (mask.dtype, mask.is_cpu, mask.shape) != (
            torch.bool,
            True,
            (batch, 1, 1, length),
        ):
            return None
        mask = mask.contiguous()
        mask_fields = mask.data_ptr(), mask.nbytes, 0
    query, kind = query.transpose(1, 2).contiguous(), FLOAT_TYPES[query.dtype]
    keys, values = _cache_fields(key, kind), _cache_fields(value, kind)
    if keys is None or values is None:
        return None
    out = query.new_empty(query.shape)
    native.extension.attend(
        native.choose_isa(),
        (query.data_ptr(), query.nbytes, kind),
        keys,
        values,
        mask_fields,
        (batch, heads, kv_heads, length, head_dim, tokens > 1),
        head_dim**-0.5 if scale is None else scale,
        out.data_ptr(),
        torch.get_num_threads(),
    )
    return out
