"""The pass that quantizes: layers are rounded in the order of their calls, each on what the earlier ones put out."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.calibration.engine.resume import Entry
from hf_quant_plugin.calibration.engine.sequential import SequentialPass, current_task
from hf_quant_plugin.calibration.engine.session import Session
from hf_quant_plugin.calibration.passes.moments import Moments, RangeObserver, static_scales, widest
from hf_quant_plugin.calibration.passes.solving import solve
from hf_quant_plugin.calibration.passes.statistics import InputStatistics, collect_statistics, corrects
from hf_quant_plugin.errors import DataError
from hf_quant_plugin.kernels import native, select_kernel
from hf_quant_plugin.modeling.residuals import Residual, find_residuals
from hf_quant_plugin.nn.experts import Expert
from hf_quant_plugin.nn.kv_cache import attention_modules, observe_kv
from hf_quant_plugin.nn.ops import dense_weight
from hf_quant_plugin.recipes.modifiers import Realign
from hf_quant_plugin.recipes.plan import Layer
from hf_quant_plugin.utils.progress import Advance
from hf_quant_plugin.utils.text import some

_IDLE = "Rounded to nearest, since no calibration token reached them"
CACHE_KEY = "kv_cache"
#: Without a sweep, results are committed after this many weights.
_WEIGHTS_PER_COMMIT = 1 << 26


def key_of(layer: Layer) -> str:
    return f"layer.{layer.name}"


def check_reach(session: Session) -> None:
    """A static scale cannot be guessed, so a layer that needs one must be reached by the data."""
    unreached = [
        layer.name
        for layer in session.plan.weights
        if layer.has_static_inputs and ".experts." not in layer.name
        if not any(session.module(name) in session.trace.site for name in layer.names)
    ]
    if unreached:
        raise DataError(
            f"The calibration data never reaches {some(unreached)}, whose inputs need a calibrated scale. "
            "Add them to ignore, or add data that reaches them, such as images."
        )


class QuantizationPass:
    def __init__(self, session: Session) -> None:
        self.session, self.resume_state, self.plan = session, session.resume_state, session.plan
        self.layer_of = {session.module(name): layer for name, layer in self.plan.layers.items()}
        self.idle: list[Layer] = []

    def run(self) -> None:
        session, layers = self.session, self.plan.weights
        with session.progress.stage("Quantizing", sum(map(_size, layers))) as advance:
            todo = [layer for layer in layers if key_of(layer) not in self.resume_state]
            needs_cache = self.plan.kv_cache_scheme is not None and CACHE_KEY not in self.resume_state
            if needs_cache or any(layer.needs_inputs for layer in todo):
                self._sequential(advance)
            self._round_unseen([layer for layer in layers if key_of(layer) not in self.resume_state], advance)

    def _sequential(self, advance: Advance) -> None:
        session, trace = self.session, self.session.trace
        at: dict[nn.Module, list[Layer]] = {}
        placed: set[Layer] = set()
        for module in trace.order:
            if (layer := self.layer_of.get(module)) is not None and layer not in placed:
                at.setdefault(trace.site[module], []).append(layer)
                placed.add(layer)
        residuals = self._residuals()
        options = {
            "paired": any(map(corrects, placed)),
            "watched": {residual.anchor for residual in residuals.values()},
            "to_end": self.plan.kv_cache_scheme is not None,
        }
        with ExitStack() as stack:
            for module, layer in self.layer_of.items():
                session.lazy_weights.override(module, partial(self._forward, module, layer, module.forward), stack)
            observers = self._watch_cache(stack)
            with session.sequential(at, session.batches, **options) as sequential:
                for pause_point in sequential:
                    if pause_point in trace.blocks:
                        self._end_block()
                    self._round_site(sequential, at.get(pause_point, []), residuals)
                    advance(sum(map(_size, at.get(pause_point, []))))
            self._record_cache(observers)
        self._end_block()

    def _residuals(self) -> dict[nn.Module, Residual]:
        trace, found = self.session.trace, dict[nn.Module, Residual]()
        wanted = {module for module, layer in self.layer_of.items() if isinstance(layer.modifier, Realign)}
        for block in trace.order:
            if block in trace.blocks and not wanted.isdisjoint(block.modules()):
                found |= find_residuals(trace.replays[block], wanted)
                self.session.lazy_weights.evict()
        return found

    def _round_site(
        self, sequential: SequentialPass, layers: Iterable[Layer], residuals: dict[nn.Module, Residual]
    ) -> None:
        alike: dict[Any, list[Layer]] = {}
        for layer in layers:
            if key_of(layer) not in self.resume_state:
                link = residuals.get(self.session.module(layer.name))
                alone = link is not None or layer.scheme.has_channel_scale
                alike.setdefault((id(layer.modifier), layer.scheme, link, alone and layer), []).append(layer)
        for (_, _, link, _), group in alike.items():
            statistics = collect_statistics(self.session, sequential, group, link) if group[0].needs_inputs else None
            if statistics is not None and not statistics.moments.count:
                self.idle += group
            else:
                self._record(group, solve(self.session, group, statistics))

    def _record(self, layers: Sequence[Layer], entries: Sequence[Entry], *reasons: str) -> None:
        for layer, entry in zip(layers, entries, strict=True):
            entry.info["fallbacks"] += reasons
            self.resume_state.put(key_of(layer), entry)

    def _end_block(self) -> None:
        for layer in self.idle:
            self._round_blind(layer)
        self.idle.clear()
        self.resume_state.commit()

    def _round_unseen(self, layers: Iterable[Layer], advance: Advance) -> None:
        held = 0
        for layer in layers:
            self._round_blind(layer)
            advance(_size(layer))
            if (held := held + _size(layer)) >= _WEIGHTS_PER_COMMIT:
                self.resume_state.commit()
                held = 0
        self.resume_state.commit()

    def _round_blind(self, layer: Layer) -> None:
        statistics = None
        if layer.has_static_inputs:
            moments = Moments(layer.shape[1], self.session.lazy_weights.device, hessian=False)
            statistics = InputStatistics(moments, self._borrowed_span(layer), 0.0)
        self._record([layer], solve(self.session, [layer], statistics), *[_IDLE] * layer.needs_inputs)
        self.session.lazy_weights.evict()

    def _borrowed_span(self, layer: Layer) -> tuple[float, float]:
        """An expert that got no token takes the widest range among the same projections of the others."""
        parent, _, leaf = layer.name.rpartition(".")
        experts = parent.rpartition(".")[0]
        is_expert = isinstance(self.session.module(parent), Expert) or "experts" in experts
        siblings = (f"{experts}.{name}.{leaf}" for name, _ in self.session.module(experts).named_children())
        keys = [key_of(self.plan.layers[name]) for name in siblings if is_expert and name in self.plan.layers]
        spans = [self.resume_state.info(key)["span"] for key in keys if key in self.resume_state]
        if (span := widest([span for span in spans if span])) is None:
            raise DataError(f"No usable token reached {layer.name}, whose input needs a scale. Add data, or ignore it.")
        return span

    def _forward(self, module: Any, layer: Layer, dense: Any, x: Tensor) -> Tensor:
        session, task = self.session, current_task()
        if task is None or not task.quantized or key_of(layer) not in self.resume_state:
            return dense(x * session.input_scales[layer] if layer in session.input_scales else x)
        products = session.lazy_weights.scratch
        if layer not in products:
            products[layer] = self._product(layer)
        return products[layer](x, None if module.bias is None else session.lazy_weights.get(module, "bias"))

    def _product(self, layer: Layer) -> Callable[[Tensor, Tensor | None], Tensor]:
        device = self.session.lazy_weights.device
        tensors = {name: tensor.to(device) for name, tensor in self.resume_state.get(key_of(layer)).tensors.items()}
        # GPTQ as published does not see the rounding of activations.
        rounds_inputs = layer.scheme.input_activations is not None and isinstance(layer.modifier, Realign)
        if device.type == "cpu" and not native.MISSING:
            return select_kernel(layer.scheme, tensors, layer.shape[1], "auto", rounds_inputs)
        if rounds_inputs:
            return select_kernel(layer.scheme, tensors, layer.shape[1], "reference")
        weight = dense_weight(layer.scheme, tensors, layer.shape[1])
        return lambda x, bias: nn.functional.linear(x, weight, bias)

    def _watch_cache(self, stack: ExitStack) -> dict[str, list[RangeObserver]]:
        if (args := self.plan.kv_cache_scheme) is None:
            return {}

        def observe(pair: list[RangeObserver], *states: Tensor) -> None:
            if (task := current_task()) is not None and task.quantized:
                for observer, state in zip(pair, states, strict=True):
                    observer.add(state)

        observers = {}
        for name, attention in attention_modules(self.session.lazy_weights.model).items():
            observers[name] = [RangeObserver(args), RangeObserver(args)]
            stack.enter_context(observe_kv(attention, partial(observe, observers[name])))
        return observers

    def _record_cache(self, observers: dict[str, list[RangeObserver]]) -> None:
        session, tensors = self.session, dict[str, Tensor]()
        for name, pair in observers.items():
            attention = session.module(name)
            holder = next(m for m in attention.modules() if m._parameters.get("weight") is not None)
            for prefix, observer in zip("kv", pair, strict=True):
                if (span := observer.reduce(session.ranks)) is None:
                    span = (-1.0, 1.0)
                    session.fallbacks.add(
                        name, "The cache got a placeholder scale, since calibration never wrote to it"
                    )
                dtype = session.lazy_weights.slot(holder).original.dtype
                tensors |= static_scales(observer.args, span, dtype, f"{name}.{prefix}")
        if observers:
            self.resume_state.put(CACHE_KEY, Entry(tensors))


def _size(layer: Layer) -> int:
    return layer.shape[0] * layer.shape[1]
