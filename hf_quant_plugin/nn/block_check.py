"""Comparing a fused block with the model's own code, on random numbers.

Both run a stand-in for the block: a shallow copy that shares the weights, but computes in float32, rounds no
activations, and has random norms. Otherwise rounding would hide a small difference, and equal norms a mix-up.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from hf_quant_plugin.kernels import c_dense
from hf_quant_plugin.kernels.c_parts import Delta, SelfAttention
from hf_quant_plugin.nn.block_run import FusedBlock
from hf_quant_plugin.nn.cache_argument import cache_keyword
from hf_quant_plugin.nn.cache_recurrent import state_shapes
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.nn.parts import NotFusable, adapter_modules, is_lora, shallow_copy
from hf_quant_plugin.nn.subclasses import original_class

_TOLERANCE = 1e-3
#: The sliding window of the stand-in. It is so short that a block which applies it itself, and not through the mask,
#: differs on a cache of a few tokens.
_WINDOW = 2
#: Each trial's batch size, new tokens, cached tokens, and size of the norms' weights. Large weights make the values
#: reach any clamp or soft cap.
_TRIALS = ((2, 1, 5, 1.0), (1, 3, 0, 100.0))
#: A function that returns random float32 numbers of a shape, from 0 to 1.
_Uniform = Callable[..., Tensor]


class _Past:
    """A minimal cache for one layer. It has nothing but `update`, so that a block which asks it for more fails."""

    def __init__(self, index: int, keys: Tensor, values: Tensor) -> None:
        self._index = index
        self.states = keys, values

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Append new keys and values, and return all of them."""
        if layer_idx != self._index:
            raise IndexError(layer_idx)
        self.states = torch.cat([self.states[0], keys], 2), torch.cat([self.states[1], values], 2)
        return self.states


def _copy_tree(module: nn.Module) -> nn.Module:
    """A copy of a module and of its children that shares their tensors, and has no forward hooks."""
    return shallow_copy(module, {name: _copy_tree(m) for name, m in module._modules.items() if m is not None})


def _stand_in(block: nn.Module) -> Any:
    """A copy of a block for the check, with float32 norms, a short sliding window and no rounding of activations."""
    twin = _copy_tree(block)
    adapters = {module for wrapper in twin.modules() if is_lora(wrapper) for module in adapter_modules(wrapper)}
    for module in twin.modules():
        state = vars(module)
        if "config" in state:
            state["config"] = copy.copy(state["config"])
        for settings in (state, vars(state.get("config", module))):
            if isinstance(settings.get("sliding_window"), int):
                settings["sliding_window"] = _WINDOW
        if isinstance(module, PackedLinear) and module.scheme.input_activations is not None:
            module.quantize_activations = False
            module.warm_up()
        if module in adapters or original_class(module) not in (nn.Linear, PackedLinear):
            for table in ("_parameters", "_buffers"):
                state[table] = {
                    name: t if t is None else t.detach().float().clone() for name, t in state[table].items()
                }
    return twin


def _use_own_code(twin: nn.Module) -> None:
    """Give the stand-in's modules their original classes back, so that it runs the model's own code.

    Only the Linears stay in C. A dense one then takes float32 inputs without a float32 copy of its weight.
    """
    for module in twin.modules():
        module.__class__ = original_class(module)
        if type(module) is nn.Linear:
            vars(module)["forward"] = partial(c_dense.product(module.weight), bias=module.bias)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether two tensors are equal to within the tolerance, relative to the largest expected value of each row."""
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).abs() <= _TOLERANCE * expected.abs().amax(-1, keepdim=True)).all())


@contextmanager
def _without_advice() -> Iterator[None]:
    """A context in which transformers does not log that its delta rule is slow, since only the check runs that code."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")

    def is_other(record: logging.LogRecord) -> bool:
        return "reference PyTorch implementation" not in record.getMessage()

    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _both_outputs(twin: Any, fused: FusedBlock, x: Tensor, theirs: dict[str, Any], ours: dict[str, Any]) -> bool:
    """Whether the stand-in's own `forward` and the fused block add the same to `x`, each given its own arguments."""
    try:
        with _without_advice():
            expected = twin.forward(x, **theirs)
    except Exception:  # The model's own code wants more than a fused block reads.
        return False
    actual = fused(x, ours)
    if actual is None or not isinstance(expected, Tensor) or expected.shape != x.shape:
        return False
    kept = x if fused.layout.output_scale is None else x * fused.layout.output_scale
    return _agree(actual - kept, expected - kept)


def _attention_passes(twin: Any, fused: FusedBlock, x: Tensor, cached: int, uniform: _Uniform) -> bool:
    """Whether a block with an attention gives the same output and cache both ways."""
    attention = cast(SelfAttention, fused.layout.attention)
    batch, tokens, _ = x.shape
    share = (getattr(twin.self_attn.config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1.0)
    angles = tuple(2 * uniform(2, batch, tokens, int(attention.head_dim * share) // (2 if fused.has_sinks else 1)) - 1)
    states = 2 * uniform(2, batch, attention.kv_heads, cached + tokens, attention.head_dim) - 1
    mask = None
    if cached or fused.has_sinks:
        mask = torch.ones(batch, 1, tokens, cached + tokens, dtype=torch.bool, device="cpu").tril(cached)
        mask[0, ..., : min(cached, 2)] = False
        mask = torch.where(mask, x.new_zeros(()), torch.finfo(x.dtype).min) if fused.has_sinks else mask
    # A block that reads the positions, and not only their angles, fails on this object.
    common: dict[str, Any] = {"attention_mask": mask, "position_embeddings": angles, "position_ids": object()}
    if branch := fused.layout.layer_input:
        common["per_layer_input"] = uniform(batch, tokens, branch.gate.layer.rows) - 0.5

    past, cache = _Past(fused.index, *states[..., :cached, :]), DynamicCache()
    cache.update(*states[..., :cached, :], fused.index)
    theirs, ours = ({**common, cache_keyword(twin.forward): each} for each in (past, cache))
    if hasattr(twin.self_attn, "is_kv_shared_layer"):
        for arguments in (theirs, ours):
            arguments["shared_kv_states"] = {getattr(twin.self_attn, "layer_type", None): tuple(states)}
    if not _both_outputs(twin, fused, x, theirs, ours):
        return False
    layer = cache.layers[fused.index]
    actual, expected = [layer.keys, layer.values], [*past.states]
    for found, arguments in ((actual, ours), (expected, theirs)):
        found += [tensor for pair in arguments.get("shared_kv_states", {}).values() for tensor in pair]
    return len(actual) == len(expected) and all(map(_agree, actual, expected))


def _delta_passes(twin: Any, fused: FusedBlock, x: Tensor, cached: int, uniform: _Uniform) -> bool:
    """Whether a block with a delta rule gives the same output and states both ways."""
    batch, tokens, _ = x.shape
    conv, rule = (2 * uniform(shape) - 1 for shape in state_shapes(cast(Delta, fused.layout.delta), batch))
    mask = None if cached else torch.arange(tokens, device="cpu").ne(1).expand(batch, -1)
    layers: list[Any] = [LinearAttentionLayer(), LinearAttentionLayer()]
    calls = []
    for layer in layers:
        if cached:
            layer.update_conv_state(conv)
            layer.update_recurrent_state(rule)
        cache = DynamicCache()
        cache.layers = [layer] * (fused.index + 1)
        calls.append({"attention_mask": mask, "position_embeddings": object(), cache_keyword(twin.forward): cache})
    if not _both_outputs(twin, fused, x, *calls):
        return False
    expected, actual = ([layer.conv_states[0].flatten(1), layer.recurrent_states[0].flatten(1)] for layer in layers)
    lengths = {int(getattr(layer, "cumulative_length_linear", 0)) for layer in layers}
    return all(map(_agree, actual, expected)) and len(lengths) == 1


def _passes(twin: Any, fused: FusedBlock, batch: int, tokens: int, cached: int, gain: float, seed: int) -> bool:
    """Whether the fused block and the stand-in's own `forward` give the same output and cache on one random input."""
    layout = fused.layout
    generator = torch.Generator("cpu").manual_seed(seed)
    uniform = partial(torch.rand, generator=generator, dtype=torch.float32, device="cpu")
    for norm in layout.norms():
        if norm.is_learned:
            norm.weight.copy_((uniform(norm.weight.shape) + 0.5) * gain - norm.offset)
    for scales in (layout.output_scale, layout.mixture.expert_scales if layout.mixture else None):
        if scales is not None:
            scales.copy_(uniform(scales.shape) + 0.5)
    # The input is small, so that the residual hides neither branch.
    x = (uniform(batch, tokens, layout.hidden) - 0.4) / 16
    return (_delta_passes if layout.delta else _attention_passes)(twin, fused, x, cached, uniform)


def check_block(block: nn.Module) -> None:
    """Compare the fused version of a block with the block's own `forward`, and raise NotFusable if they differ."""
    twin = _stand_in(block)
    fused = FusedBlock(twin, torch.float32)
    _use_own_code(twin)
    trials = (partial(_passes, twin, fused, *trial) for trial in _TRIALS)
    # Rounding decides a near tie between two keys or experts, so two other inputs may overrule a failure.
    if not all(passes(seed=0) or (passes(seed=1) and passes(seed=2)) for passes in trials):
        raise NotFusable("it computes something else than the fused block")
