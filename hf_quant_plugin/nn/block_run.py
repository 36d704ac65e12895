"""One call of a fused block: deciding whether it can be served exactly, and running it."""

import inspect
from collections.abc import Callable, MutableMapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_plugin.kernels import c_dense
from hf_quant_plugin.kernels.c_block import BlockKernel, Confirm
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES
from hf_quant_plugin.kernels.c_parts import Delta, SelfAttention
from hf_quant_plugin.kernels.c_structs import States
from hf_quant_plugin.kernels.native import PLAIN_TYPES
from hf_quant_plugin.nn import cache_buffer
from hf_quant_plugin.nn.block_parts import mixer_of, read_block
from hf_quant_plugin.nn.cache_argument import MODEL_CACHE_ARGUMENTS, given_cache
from hf_quant_plugin.nn.cache_buffer import CacheBuffer
from hf_quant_plugin.nn.cache_recurrent import RecurrentStates
from hf_quant_plugin.nn.known_code import is_known_code
from hf_quant_plugin.nn.parts import NotFusable, adapter_modules, is_lora, setting
from hf_quant_plugin.nn.subclasses import original_class

#: The arguments that a fused block reads, or that do not change what the original computes.
BLOCK_ARGUMENTS = frozenset(
    {"hidden_states", "attention_mask", "position_embeddings", "position_ids", "cache_position", "use_cache"}
    | {*MODEL_CACHE_ARGUMENTS, "output_hidden_states", "return_dict", "per_layer_input", "shared_kv_states"}
)
#: A function that says whether the expert of an index is still what the kernel was planned for. None asks about all.
ConfirmExpert = Callable[[int | None], bool]
Angles = tuple[Tensor, Tensor]


def are_known(arguments: dict[str, Any], known: frozenset[str]) -> bool:
    """Whether each of a call's arguments is among the `known` ones, is None, or declines an output."""
    return known.issuperset(arguments) or all(
        name in known or value is None or (value is False and name.startswith("output_"))
        for name, value in arguments.items()
    )


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.is_cpu


def _for_kernel(confirm: ConfirmExpert | None) -> Confirm | None:
    return None if confirm is None else lambda _, expert: confirm(expert)


def _dtype_of(block: nn.Module) -> torch.dtype:
    """The dtype in which a block computes. Its adapters, and the rates and norm of a delta rule, may have another."""
    exempt = {
        id(p)
        for module in block.modules()
        if is_lora(module)
        for m in adapter_modules(module)
        for p in m._parameters.values()
    }
    if (delta := block._modules.get("linear_attn")) is not None:
        exempt |= {id(p) for p in (*delta._parameters.values(), *delta.get_submodule("norm").parameters())}
    first, *others = {parameter.dtype for parameter in block.parameters() if id(parameter) not in exempt}
    if others:
        raise NotFusable("its parameters have several dtypes")
    return first


class FusedBlock:
    """The fused version of a decoder block: its C kernel, and the handling of its arguments and cache.

    A block that the C code cannot run raises NotFusable. Inputs must have `dtype`, which defaults to that of the
    block's parameters.
    """

    def __init__(self, block: nn.Module, dtype: torch.dtype | None = None) -> None:
        self.layout = layout = read_block(block)
        try:
            self.kernel = BlockKernel(layout)
        except ValueError as reason:  # The C code checks every size and dtype.
            raise NotFusable(str(reason)) from None
        self._mixer = mixer = cast(nn.Module, mixer_of(block))
        #: The block's layer in the cache.
        self.index: int = setting(mixer, "layer_idx")
        self.dtype = dtype or _dtype_of(block)
        attention = layout.attention
        #: Whether the block is like gpt-oss's, whose attention is eager and gets one angle for each pair of columns.
        self.has_sinks = attention is not None and attention.sinks is not None
        self._reads_shared = attention is not None and attention.form == "QKV_QUERIES_ONLY"
        self._writes_shared = bool(getattr(mixer, "store_full_length_kv", False))
        if attention is not None:
            self._attention_function = self._find_attention_function()
        inputs = attention.qkv if attention else cast(Delta, layout.delta).inputs[:2]
        mlps = layout.mlp or (), *(layout.mixture.experts if layout.mixture else ())
        large = [projection for group in (inputs, [layout.output], *mlps) for projection in group if projection]
        self._has_dense_layers = any("weight_scale" not in projection.layer.tensors for projection in large)

    def _find_attention_function(self) -> Callable[..., Any]:
        """The function of transformers that computes the block's attention where the C code cannot."""
        implementation = setting(self._mixer, "config")._attn_implementation
        function = ALL_ATTENTION_FUNCTIONS["sdpa"] if implementation == "sdpa" else None
        if self.has_sinks:
            helpers = inspect.unwrap(original_class(self._mixer).forward).__globals__
            function = helpers.get("eager_attention_forward") if implementation == "eager" else None
        if function is None or not is_known_code(function):
            raise NotFusable(f"its attention is not the {'eager one' if self.has_sinks else 'sdpa'} of transformers")
        if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
            raise NotFusable("scaled_dot_product_attention has been patched")
        return function

    @property
    def stands_alone(self) -> bool:
        """Whether the block needs nothing from its model but its input, its angles, its mask and the cache."""
        return not (self._reads_shared or self.layout.layer_input)

    def is_faster_for(self, tokens: int) -> bool:
        """Whether the C code is at least as fast as torch on this many tokens."""
        return not self._has_dense_layers or self.layout.delta is not None or c_dense.beats_torch(tokens, self.dtype)

    def __call__(self, x: Any, arguments: dict[str, Any], confirm: ConfirmExpert | None = None) -> Tensor | None:
        """The block's output, or None if the block's own code has to run this call. The cache is then untouched.

        The caller has made sure that torch need not see the call.
        """
        if not _is_plain(x) or x.dtype != self.dtype or x.dim() != 3 or not x.numel():
            return None
        batch, tokens, hidden = x.shape
        mask, cache = arguments.get("attention_mask"), given_cache(arguments)
        if hidden != self.layout.hidden or not self.is_faster_for(batch * tokens):
            return None
        if not are_known(arguments, BLOCK_ARGUMENTS) or not (mask is None or _is_plain(mask)):
            return None
        if cache is not None and (arguments.get("use_cache") is False or not cache_buffer.is_stock_cache(cache)):
            return None
        if self.layout.delta is not None:
            return self._with_delta(x.contiguous(), mask, cache, confirm)
        return self._with_attention(x.contiguous(), mask, cache, arguments, confirm)

    def _with_delta(
        self, x: Tensor, mask: Tensor | None, cache: Cache | None, confirm: ConfirmExpert | None
    ) -> Tensor | None:
        """Run a block with a delta rule, in one C call for any number of tokens."""
        batch, tokens, _ = x.shape
        if mask is not None:
            # The model multiplies the input by the mask.
            if mask.shape != (batch, tokens) or not mask.eq(mask.bool()).all():
                return None
            mask = mask.bool().contiguous()
        states = RecurrentStates.of(cache, self.index, cast(Delta, self.layout.delta), batch, x.dtype)
        if states is None:
            return None
        copies = [] if confirm is None else states.copies()
        output = self.kernel.recur(x, states.tensors, mask, _for_kernel(confirm))
        if output is None:
            states.restore(copies)
        else:
            states.commit(tokens)
        return output

    def whole_angles(self, cos: Tensor, sin: Tensor) -> Angles:
        """The model's rotary angles as the C code takes them: contiguous, and with one for each rotated column."""
        if self.has_sinks:
            return torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
        return cos.contiguous(), sin.contiguous()

    def _read_angles(self, x: Tensor, given: Any) -> Angles | None:
        """The `whole_angles` for an input, or None if the C code cannot take the given ones."""
        if not (type(given) is tuple and len(given) == 2):
            return None
        cos, sin = given
        if not (_is_plain(cos) and _is_plain(sin) and cos.dtype == sin.dtype == self.dtype):
            return None
        if cos.dim() != 3 or cos.shape != sin.shape:
            return None
        angles = self.whole_angles(cos, sin)
        rows, positions, rotated = angles[0].shape
        fits = rows in (1, x.shape[0]) and positions == x.shape[1] and rotated % 2 == 0
        return angles if fits and 0 < rotated <= cast(SelfAttention, self.layout.attention).head_dim else None

    def _with_attention(
        self,
        x: Tensor,
        mask: Tensor | None,
        cache: Cache | None,
        arguments: dict[str, Any],
        confirm: ConfirmExpert | None,
    ) -> Tensor | None:
        """Run a block with an attention, in one C call for a new token if the cache allows it, and else in two."""
        angles = self._read_angles(x, arguments.get("position_embeddings"))
        own_input: Any = arguments.get("per_layer_input")
        shared = arguments.get("shared_kv_states")
        if angles is None or (mask is not None and mask.dim() != 4):
            return None
        if (self._reads_shared or self._writes_shared) and not isinstance(shared, MutableMapping):
            return None
        if (branch := self.layout.layer_input) is None:
            own_input = None
        elif c_dense.may_bypass_torch(x, own_input) and own_input.shape == (*x.shape[:2], branch.gate.layer.rows):
            own_input = own_input.contiguous()
        else:
            return None
        layer = None
        if cache is not None and not self._reads_shared:
            layer = cache_buffer.stock_layer(cache, self.index)
            if layer is None:
                return None
        if x.shape[1] == 1 and (self._reads_shared or layer is not None):
            seen = mask if mask is None or mask.dtype == torch.bool else _as_boolean(mask)
            length = self._length_with_new_token(x, layer, shared)
            if length and (mask is None or (seen is not None and seen.shape == (len(x), 1, 1, length))):
                seen = None if seen is None else seen.contiguous()
                return self._decode(x, angles, length, layer, shared, seen, own_input, _for_kernel(confirm))
        if confirm is not None and not confirm(None):
            return None
        return self._in_steps(x, angles, cache, shared, mask, own_input)

    def cached_length(self, layer: Any, batch: int) -> int:
        """The number of tokens in a cache layer, or 0 unless the C code can append the block's to it in place."""
        attention = cast(SelfAttention, self.layout.attention)
        return cache_buffer.growing_length(layer, batch, attention.kv_heads, attention.head_dim, self.dtype)

    def _length_with_new_token(self, x: Tensor, layer: Any, shared: Any) -> int:
        """The number of keys that a new token sees, or 0 if the C code cannot read them where they are."""
        if not self._reads_shared:
            length = self.cached_length(layer, x.shape[0])
            return length and length + 1
        attention = cast(SelfAttention, self.layout.attention)
        keys, values = shared[self._mixer.layer_type]
        shape = len(x), attention.kv_heads, keys.shape[-2], attention.head_dim
        fits = c_dense.may_bypass_torch(x, keys, values) and keys.shape == values.shape == shape
        return shape[2] if fits and keys.stride()[2:] == values.stride()[2:] == (shape[3], 1) else 0

    def _decode(
        self,
        x: Tensor,
        angles: Angles,
        length: int,
        layer: Any,
        shared: Any,
        mask: Tensor | None,
        own_input: Tensor | None,
        confirm: Confirm | None,
    ) -> Tensor | None:
        """Run the block on one new token in a single C call, which writes the new key and value into the cache."""
        if self._reads_shared:
            states = [*map(_states_of_view, shared[self._mixer.layer_type])]
            return self.kernel.decode(x, angles, length, states, mask, own_input, confirm)
        keys, values = CacheBuffer.reserve(layer.keys, 1), CacheBuffer.reserve(layer.values, 1)
        output = self.kernel.decode(x, angles, length, (keys.to_struct(), values.to_struct()), mask, own_input, confirm)
        if output is not None:
            if self._writes_shared:
                shared[self._mixer.layer_type] = keys.view(1), values.view(1)
            cache_buffer.commit(cast(DynamicLayer, layer), keys, values, 1)
        return output

    def _in_steps(
        self, x: Tensor, angles: Angles, cache: Cache | None, shared: Any, mask: Tensor | None, own_input: Tensor | None
    ) -> Tensor | None:
        """Run the block in two C calls, with the cache's own `update` and the attention between them."""
        query, key, value, gates = self.kernel.project(x, angles)
        if self._reads_shared:
            key, value = shared[self._mixer.layer_type]
        elif cache is not None:
            key, value = cache.update(key, value, self.index)
        if self._writes_shared:
            shared[self._mixer.layer_type] = key, value
        scale = cast(SelfAttention, self.layout.attention).scale
        is_causal = x.shape[1] == 1 or getattr(self._mixer, "is_causal", True)
        attended = c_dense.attend(query, key, value, mask, scale) if is_causal and not self.has_sinks else None
        if attended is None:
            if c_dense.is_slow_in_torch(x.dtype):
                query, key, value = query.float(), key.float(), value.float()
                if mask is not None and mask.is_floating_point():
                    mask = mask.float()
            attended, _ = self._attention_function(self._mixer, query, key, value, mask, dropout=0.0, scaling=scale)
        return self.kernel.finish(x, attended, gates, own_input)


def _as_boolean(mask: Tensor) -> Tensor | None:
    """The boolean form of an additive mask, or None unless it only hides keys, and leaves one in each row."""
    if not mask.is_floating_point():
        return None
    seen = mask == 0
    return seen if (seen | (mask <= torch.finfo(mask.dtype).min)).all() and seen.any(-1).all() else None


def _states_of_view(states: Tensor) -> Any:
    """The `hfq_states` of keys or values whose heads are contiguous."""
    batch, heads, length, head_dim = states.shape
    strides = states.stride()[:2]
    size = ((batch - 1) * strides[0] + (heads - 1) * strides[1] + length * head_dim) * states.itemsize
    return States(buffer=(states.data_ptr(), size, FLOAT_TYPES[states.dtype]), strides=strides)
