"""The C kernels for the parts of a model that are not quantized: a dense Linear, RMSNorm and attention.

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

#: From this many tokens on, torch's matrix product is the faster one, if torch has a fast one for the dtype.
_MANY_TOKENS = 17


@cache
def is_slow_in_torch(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this dtype several times slower than float32 on this CPU."""
    return dtype == torch.float16 or (dtype == torch.bfloat16 and not native.extension.multiplies_bfloat16())


def beats_torch(tokens: int, dtype: torch.dtype) -> bool:
    """Whether the C kernel multiplies this many tokens by a dense Linear faster than torch does."""
    return tokens < _MANY_TOKENS or is_slow_in_torch(dtype)


def may_bypass_torch(x: Tensor, *others: Tensor) -> bool:
    """Whether C may compute with these tensors: they are CPU floats of one dtype, and torch need not see the work.

    Torch must see it for autograd, autocast, tracing and compilation.
    """
    if is_compiling() or native.MISSING or native.is_traced() or torch.is_autocast_enabled("cpu"):
        return False
    dtype = x.dtype
    recording = torch.is_grad_enabled()
    for tensor in (x, *others):
        if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.dtype != dtype:
            return False
        if recording and tensor.requires_grad:
            return False
    return dtype in FLOAT_TYPES and x.numel() > 0


def product(weight: Tensor) -> native.NativeProduct:
    """The C kernel for a dense Linear with this `[N, K]` weight."""
    return native.NativeProduct(dense_layout(weight), native.choose_isa(), lambda x, bias: F.linear(x, weight, bias))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The result of `F.linear` computed in C, or None if torch has to compute it or is faster."""
    if not (may_bypass_torch(x, weight) if bias is None else may_bypass_torch(x, weight, bias)):
        return None
    if weight.dim() != 2 or weight.shape[1:] != x.shape[-1:] or not weight.is_contiguous() or not weight.numel():
        return None
    if not beats_torch(x.numel() // x.shape[-1], x.dtype):
        return None
    # The kernel is planned anew for each call, so that nothing here keeps a replaced weight alive.
    return product(weight)(x, bias)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
    """RMSNorm computed in C in float32, or None if torch has to compute it.

    The formula is `x / sqrt(mean(x * x) + epsilon) * (weight + offset)`.
    """
    if not may_bypass_torch(x, weight) or weight.dim() != 1 or weight.shape != x.shape[-1:]:
        return None
    x, weight = x.contiguous(), weight.contiguous()
    kind = FLOAT_TYPES[x.dtype]
    out = torch.empty_like(x)
    fields = (x.data_ptr(), x.nbytes, kind), (weight.data_ptr(), weight.nbytes, kind)
    native.extension.normalize(native.choose_isa(), *fields, epsilon, offset, out.data_ptr(), torch.get_num_threads())
    return out


def _cache_fields(states: Tensor, kind: int) -> tuple[int, ...] | None:
    """The address, size, type and first two strides of keys or values, or None if a head is not contiguous."""
    strides = states.stride()
    address = states.data_ptr()
    storage = states.untyped_storage()
    if strides[2:] != (states.shape[3], 1):
        return None
    return address, storage.data_ptr() + storage.nbytes() - address, kind, *strides[:2]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor | None:
    """Scaled dot-product attention computed in C, or None if torch has to compute it.

    `query` is `[B, heads, T, head_dim]`, `key` and `value` are `[B, kv_heads, S, head_dim]`, and the result is `[B, T,
    heads, head_dim]`. For a new token, T is 1 and `mask` is a boolean `[B, 1, 1, S]` or None. For a prompt, T is S,
    `mask` is None, and the attention is causal.
    """
    if query.dim() != 4 or key.dim() != 4 or not may_bypass_torch(query, key, value):
        return None
    batch, heads, tokens, head_dim = query.shape
    _, kv_heads, length, _ = key.shape
    if not key.shape == value.shape == (batch, kv_heads, length, head_dim) or not key.numel():
        return None
    if tokens != 1 and (tokens != length or mask is not None):
        return None
    if head_dim % 16 or head_dim > 1024 or heads % kv_heads:
        return None
    mask_fields = 0, 0, 0
    if mask is not None:
        if type(mask) not in PLAIN_TYPES or mask.dtype != torch.bool or not mask.is_cpu:
            return None
        if mask.shape != (batch, 1, 1, length):
            return None
        mask = mask.contiguous()
        mask_fields = mask.data_ptr(), mask.nbytes, 0
    query = query.transpose(1, 2).contiguous()
    kind = FLOAT_TYPES[query.dtype]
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
