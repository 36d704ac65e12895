"""Calibrating the static scales of the key-value cache, during the quantization pass."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.calibration.engine.resume import ResumeEntry
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.passes.ranges import RangeObserver, static_scales
from hf_quant_plugin.make.sequential.sequential_pass import current_run
from hf_quant_plugin.nn.quantized_cache import attention_modules, check_heads, kv_heads, observe_kv

#: The key of the cache's scales in the resume state.
CACHE_KEY = "kv_cache"
_PLACEHOLDER_RANGE = (-1.0, 1.0)
_UNUSED_CACHE = "The cache got a placeholder scale, since calibration never wrote to it"


class CacheObserver:
    """An observer of the ranges of one attention module's keys and values, per tensor or per head."""

    def __init__(self, args: QuantArgs, attention: nn.Module, model: nn.Module) -> None:
        self.args = args
        self.attention = attention
        self.per_head = args.strategy == "attn_head"
        self.count = kv_heads(attention, model.config) if self.per_head else 1
        self.ranges = {prefix: [RangeObserver(args) for _ in range(self.count)] for prefix in "kv"}

    def add(self, *states: Tensor) -> None:
        """Observe one call's keys and values, both `[batch, heads, tokens, head_dim]`, if a quantized run made it."""
        if (run := current_run()) is None or not run.quantized:
            return
        if self.per_head:
            check_heads(self.attention, self.count, *states)
        for observers, state in zip(self.ranges.values(), states, strict=True):
            for observer, part in zip(observers, state.unbind(1) if self.per_head else [state], strict=True):
                observer.add(part)


def watch_cache(session: Session, stack: ExitStack) -> dict[str, CacheObserver]:
    """An observer for each attention module by name, attached until `stack` closes, if the plan quantizes the cache."""
    if (args := session.plan.kv_cache_scheme) is None:
        return {}
    model = session.lazy_weights.model
    observers = {name: CacheObserver(args, attention, model) for name, attention in attention_modules(model).items()}
    for observer in observers.values():
        stack.enter_context(observe_kv(observer.attention, observer.add))
    return observers


def record_cache(session: Session, observers: dict[str, CacheObserver]) -> None:
    """Put the cache's scales and zero points into the resume state. They are `[1]`, or `[heads, 1, 1]` if per head."""
    tensors: dict[str, Tensor] = {}
    for name, observer in observers.items():
        holder = next(m for m in observer.attention.modules() if m._parameters.get("weight") is not None)
        dtype = session.lazy_weights.slot(holder).original.dtype
        for prefix, ranges in observer.ranges.items():
            bounds = [one.reduce(session.ranks) for one in ranges]
            if None in bounds:
                session.fallbacks.add(name, _UNUSED_CACHE)
            pairs = [_PLACEHOLDER_RANGE if pair is None else pair for pair in bounds]
            parts = [static_scales(observer.args, pair, dtype, f"{name}.{prefix}") for pair in pairs]
            for key in parts[0]:
                values = torch.cat([part[key] for part in parts])
                tensors[key] = values.view(-1, 1, 1) if observer.per_head else values
    if observers:
        session.resume_state.put(CACHE_KEY, ResumeEntry(tensors))
