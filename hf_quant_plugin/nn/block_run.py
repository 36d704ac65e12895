"""One call of a fused block: deciding whether it can be served exactly, and running it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_plugin.kernels import c_dense
from hf_quant_plugin.kernels.c_block import BlockKernel
from hf_quant_plugin.kernels.native import PLAIN_TYPES
from hf_quant_plugin.nn import cache_buffer
from hf_quant_plugin.nn.block_parts import NotFusable, is_known_code, read_block, setting
from hf_quant_plugin.nn.cache_argument import MODEL_CACHE_ARGUMENTS, given_cache
from hf_quant_plugin.nn.cache_buffer import CacheBuffer

#: The arguments that a fused block reads, or that do not change what the original computes.
_KNOWN = {"hidden_states", "attention_mask", "position_embeddings", "position_ids", "cache_position", "use_cache"}
_KNOWN |= {*MODEL_CACHE_ARGUMENTS, "output_hidden_states", "return_dict"}


def _are_known(arguments: dict[str, Any]) -> bool:
    """Whether a fused block can honour all of a call's arguments. An unknown one must be None or an unwanted output."""
    return _KNOWN.issuperset(arguments) or all(
        name in _KNOWN or value is None or (value is False and name.startswith("output_"))
        for name, value in arguments.items()
    )


class FusedBlock:
    """The fused version of a decoder block: its C kernel, and the handling of its arguments and cache.

    A block that the C code cannot run raises NotFusable. Inputs must have `dtype`, which defaults to that of the
    block's parameters.
    """

    def __init__(self, block: nn.Module, dtype: torch.dtype | None = None) -> None:
        self.layout = layout = read_block(block)
        try:
            self._kernel = BlockKernel(layout)
        except ValueError as reason:  # The C code checks every size and dtype.
            raise NotFusable(str(reason)) from None
        self._attention = block.get_submodule("self_attn")
        self._index = setting(self._attention, "layer_idx")
        self._sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
        if setting(self._attention, "config")._attn_implementation != "sdpa" or not is_known_code(self._sdpa):
            raise NotFusable("its attention is not the sdpa of transformers")
        if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
            raise NotFusable("scaled_dot_product_attention has been patched")
        dtypes = {dtype or parameter.dtype for parameter in block.parameters()}
        if len(dtypes) > 1:
            raise NotFusable("its parameters have several dtypes")
        self._dtype = dtypes.pop()
        experts = layout.mixture.experts if layout.mixture else ()
        projections = [p for group in (layout.qkv, [layout.output], layout.mlp, *experts) for p in group if p]
        self._has_dense_layers = any("weight_scale" not in p.layout.tensors for p in projections)

    def __call__(
        self, x: Any, arguments: dict[str, Any], confirm: Callable[[int | None], bool] | None = None
    ) -> Tensor | None:
        """The block's output, or None if the block's own code has to run this call. The cache is then untouched.

        `confirm` says whether the expert of an index is still what the kernel was planned for. None asks about all.
        """
        angles = arguments.get("position_embeddings")
        mask = arguments.get("attention_mask")
        cache = given_cache(arguments)
        if not (type(angles) is tuple and len(angles) == 2 and _are_known(arguments) and self._takes_input(x, *angles)):
            return None
        if mask is not None and not (type(mask) in PLAIN_TYPES and mask.is_cpu and mask.dim() == 4):
            return None
        x, angles = x.contiguous(), (angles[0].contiguous(), angles[1].contiguous())
        if cache is not None:
            layer = cache_buffer.stock_layer(cache, self._index)
            if layer is None or arguments.get("use_cache") is False:
                return None
            batch, tokens, _ = x.shape
            layout = self.layout
            length = cache_buffer.growing_length(layer, batch, layout.kv_heads, layout.head_dim, x.dtype)
            fits = mask is None or (mask.dtype == torch.bool and mask.shape == (batch, 1, 1, length + 1))
            if tokens == 1 and length and fits:
                return self._decode(x, angles, layer, length + 1, mask, confirm)
        if confirm is not None and not confirm(None):
            return None
        return self._in_steps(x, angles, cache, mask)

    def _takes_input(self, x: Any, cos: Any, sin: Any) -> bool:
        """Whether the C code can take this input and these rotary angles, and is not slower than torch on them."""
        if type(x) not in PLAIN_TYPES or x.dtype != self._dtype or not c_dense.may_bypass_torch(x, cos, sin):
            return False
        shape, angles = x.shape, cos.shape
        if len(shape) != 3 or len(angles) != 3 or angles != sin.shape:
            return False
        batch, tokens, hidden = shape
        rows, positions, rotated = angles
        if self._has_dense_layers and not c_dense.beats_torch(batch * tokens, x.dtype):
            return False
        is_rotation = rows in (1, batch) and positions == tokens and rotated % 2 == 0
        return hidden == self.layout.hidden and is_rotation and 0 < rotated <= self.layout.head_dim

    def _decode(
        self,
        x: Tensor,
        angles: tuple[Tensor, Tensor],
        layer: DynamicLayer,
        length: int,
        mask: Tensor | None,
        confirm: Callable[[int], bool] | None,
    ) -> Tensor | None:
        """Run the block on one new token in a single C call, which writes the new key and value into the cache."""
        keys, values = CacheBuffer.reserve(layer.keys, 1), CacheBuffer.reserve(layer.values, 1)
        if mask is not None:
            mask = mask.contiguous()
        output = self._kernel.decode(x, angles, length, keys.to_struct(), values.to_struct(), mask, confirm)
        if output is not None:
            cache_buffer.commit(layer, keys, values, 1)
        return output

    def _in_steps(self, x: Tensor, angles: tuple[Tensor, Tensor], cache: Cache | None, mask: Tensor | None) -> Tensor:
        """Run the block in two C calls, with the cache's own `update` and the attention between them."""
        query, key, value = self._kernel.project(x, angles)
        if cache is not None:
            key, value = cache.update(key, value, self._index)
        scale = self.layout.scale
        is_causal = x.shape[1] == 1 or getattr(self._attention, "is_causal", True)
        attended = c_dense.attend(query, key, value, mask, scale) if is_causal else None
        if attended is None:
            if c_dense.is_slow_in_torch(x.dtype):
                query, key, value = query.float(), key.float(), value.float()
                if mask is not None and mask.is_floating_point():
                    mask = mask.float()
            attended, _ = self._sdpa(self._attention, query, key, value, mask, dropout=0.0, scaling=scale)
        return self._kernel.finish(x, attended)
