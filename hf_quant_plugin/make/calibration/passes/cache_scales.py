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

CACHE_KEY = "kv_cache"
_UNUSED_CACHE = "The cache got a placeholder scale, since calibration never wrote to it"


class CacheObserver:
    """The ranges of one attention module's keys and values: one of each, or one for each head."""

    def __init__(self, args: QuantArgs, attention: nn.Module, model: nn.Module) -> None:
        self.args, self.attention, self.per_head = args, attention, args.strategy == "attn_head"
        self.count = kv_heads(attention, model.config) if self.per_head else 1
        self.ranges = {prefix: [RangeObserver(args) for _ in range(self.count)] for prefix in "kv"}

    def add(self, *states: Tensor) -> None:
        if (run := current_run()) is None or not run.quantized:
            return
        if self.per_head:
            check_heads(self.attention, self.count, *states)
        for observers, state in zip(self.ranges.values(), states, strict=True):
            for observer, part in zip(observers, state.unbind(1) if self.per_head else [state], strict=True):
                observer.add(part)


def watch_cache(session: Session, stack: ExitStack) -> dict[str, CacheObserver]:
    if (args := session.plan.kv_cache_scheme) is None:
        return {}
    model = session.lazy_weights.model
    observers = {name: CacheObserver(args, attention, model) for name, attention in attention_modules(model).items()}
    for observer in observers.values():
        stack.enter_context(observe_kv(observer.attention, observer.add))
    return observers


def record_cache(session: Session, observers: dict[str, CacheObserver]) -> None:
    """Store scales and zero points of `[1]`, or of `[heads, 1, 1]`."""
    tensors: dict[str, Tensor] = {}
    for name, observer in observers.items():
        holder = next(m for m in observer.attention.modules() if m._parameters.get("weight") is not None)
        dtype = session.lazy_weights.slot(holder).original.dtype
        for prefix, ranges in observer.ranges.items():
            bounds = [one.reduce(session.ranks) for one in ranges]
            if None in bounds:
                session.fallbacks.add(name, _UNUSED_CACHE)
            parts = [static_scales(observer.args, pair or (-1.0, 1.0), dtype, f"{name}.{prefix}") for pair in bounds]
            for key in parts[0]:
                values = torch.cat([part[key] for part in parts])
                tensors[key] = values.view(-1, 1, 1) if observer.per_head else values
    if observers:
        session.resume_state.put(CACHE_KEY, ResumeEntry(tensors))
