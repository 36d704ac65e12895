"""Calibrating the static scales of the key-value cache, during the quantization pass."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor

from hf_quant_plugin.calibration.engine.resume import Entry
from hf_quant_plugin.calibration.engine.sequential import current_task
from hf_quant_plugin.calibration.engine.session import Session
from hf_quant_plugin.calibration.passes.ranges import RangeObserver, static_scales
from hf_quant_plugin.nn.kv_cache import attention_modules, observe_kv

CACHE_KEY = "kv_cache"
_UNUSED_CACHE = "The cache got a placeholder scale, since calibration never wrote to it"


def watch_cache(session: Session, stack: ExitStack) -> dict[str, list[RangeObserver]]:
    if (args := session.plan.kv_cache_scheme) is None:
        return {}

    def observe(pair: list[RangeObserver], *states: Tensor) -> None:
        if (task := current_task()) is not None and task.quantized:
            for observer, state in zip(pair, states, strict=True):
                observer.add(state)

    observers = {}
    for name, attention in attention_modules(session.lazy_weights.model).items():
        observers[name] = [RangeObserver(args), RangeObserver(args)]
        stack.enter_context(observe_kv(attention, partial(observe, observers[name])))
    return observers


def record_cache(session: Session, observers: dict[str, list[RangeObserver]]) -> None:
    tensors: dict[str, Tensor] = {}
    for name, pair in observers.items():
        attention = session.module(name)
        holder = next(m for m in attention.modules() if m._parameters.get("weight") is not None)
        for prefix, observer in zip("kv", pair, strict=True):
            if (bounds := observer.reduce(session.ranks)) is None:
                bounds = (-1.0, 1.0)
                session.fallbacks.add(name, _UNUSED_CACHE)
            dtype = session.lazy_weights.slot(holder).original.dtype
            tensors |= static_scales(observer.args, bounds, dtype, f"{name}.{prefix}")
    if observers:
        session.resume_state.put(CACHE_KEY, Entry(tensors))
