"""Comparing a fused block with the model's own code, on random numbers.

Both run a stand-in for the block: a shallow copy that shares the weights, but computes in float32, rounds no
activations, and has random norms. Otherwise rounding would hide a small difference, and equal norms a mix-up.
"""

import copy
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from hf_quant_plugin.kernels import c_dense
from hf_quant_plugin.nn.block_parts import NotFusable
from hf_quant_plugin.nn.block_run import FusedBlock
from hf_quant_plugin.nn.cache_argument import cache_keyword
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.nn.subclasses import original_class

_TOLERANCE = 1e-3
#: The sliding window of the stand-in. It is so short that a block which applies it itself, and not through the mask,
#: differs on a cache of a few tokens.
_WINDOW = 2
#: Each trial's batch size, new tokens, cached tokens, and size of the norms' weights. Large weights make the values
#: reach any clamp or soft cap.
_TRIALS = ((2, 1, 5, 1.0), (1, 3, 0, 100.0))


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


def _shallow_copy(module: nn.Module) -> nn.Module:
    """A copy of a module and of its children that shares their tensors, and has no forward hooks."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    vars(twin).update(_modules={name: _shallow_copy(m) for name, m in module._modules.items() if m is not None})
    return twin


def _stand_in(block: nn.Module) -> Any:
    """A copy of a block for the check, with float32 norms, a short sliding window and no rounding of activations."""
    twin = _shallow_copy(block)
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
        if original_class(module) not in (nn.Linear, PackedLinear):
            parameters = module._parameters.items()
            state["_parameters"] = {name: p if p is None else p.detach().float().clone() for name, p in parameters}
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
    largest = expected.abs().amax(-1, keepdim=True)
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= _TOLERANCE * largest).all())


def _passes(twin: Any, fused: FusedBlock, batch: int, tokens: int, cached: int, gain: float, seed: int) -> bool:
    """Whether the fused block and the stand-in's own `forward` give the same output and cache on one random input."""
    layout = fused.layout
    index = twin.self_attn.layer_idx
    generator = torch.Generator("cpu").manual_seed(seed)
    uniform = partial(torch.rand, generator=generator, dtype=torch.float32, device="cpu")
    for norm in filter(None, (*layout.before, *layout.after, *layout.head_norms)):
        norm.weight.copy_((uniform(norm.weight.shape) + 0.5) * gain - norm.offset)
    # The input is small, so that the residual hides neither branch.
    x = (uniform(batch, tokens, layout.hidden) - 0.4) / 16
    config = twin.self_attn.config
    share = (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1.0)
    angles = tuple(2 * uniform(2, batch, tokens, int(layout.head_dim * share)) - 1)
    past = 2 * uniform(2, batch, layout.kv_heads, cached, layout.head_dim) - 1
    mask = None
    if cached:
        mask = torch.ones(batch, 1, 1, cached + 1, dtype=torch.bool, device="cpu")
        mask[0, ..., :2] = False
    # A block that reads the positions, and not only their angles, fails on this object.
    arguments = {"attention_mask": mask, "position_embeddings": angles, "position_ids": object()}
    name = cache_keyword(twin.forward)

    theirs = _Past(index, *past)
    ours = DynamicCache()
    ours.update(*past, index)
    try:
        expected = twin.forward(x, **arguments, **{name: theirs})
    except Exception:  # The model's own code wants more than a fused block reads.
        return False
    actual = fused(x, {**arguments, name: ours})
    if actual is None or not isinstance(expected, Tensor) or expected.shape != x.shape:
        return False
    states = ours.layers[index].keys, ours.layers[index].values
    return _agree(actual - x, expected - x) and all(map(_agree, states, theirs.states))


def check_block(block: nn.Module) -> None:
    """Compare the fused version of a block with the block's own `forward`, and raise NotFusable if they differ."""
    twin = _stand_in(block)
    fused = FusedBlock(twin, torch.float32)
    _use_own_code(twin)
    trials = (partial(_passes, twin, fused, *trial) for trial in _TRIALS)
    # Rounding decides a near tie between two keys or experts, so two other inputs may overrule a failure.
    if not all(passes(seed=0) or (passes(seed=1) and passes(seed=2)) for passes in trials):
        raise NotFusable("it computes something else than the fused block")
