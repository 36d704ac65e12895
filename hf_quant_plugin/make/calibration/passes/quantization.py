"""The quantization pass: layers are quantized in call order, each on the outputs of the quantized ones before it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain

from torch import Tensor, nn

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms.statistics import InputStatistics
from hf_quant_plugin.make.calibration.engine.residuals import Residual, find_residuals
from hf_quant_plugin.make.calibration.engine.session import Product, Session, key_of
from hf_quant_plugin.make.calibration.passes.cache_scales import CACHE_KEY, record_cache, watch_cache
from hf_quant_plugin.make.calibration.passes.input_statistics import collect_statistics
from hf_quant_plugin.make.calibration.passes.ranges import widest
from hf_quant_plugin.make.calibration.passes.solving import solve
from hf_quant_plugin.make.calibration.passes.tuning import TuningPass
from hf_quant_plugin.make.recipes.plan import Layer
from hf_quant_plugin.make.sequential.sequential_pass import PassSettings, SequentialPass, current_run
from hf_quant_plugin.modeling.expert_names import is_inside_experts, mentions_experts
from hf_quant_plugin.nn.experts import Expert
from hf_quant_plugin.utils.modules import override_forward
from hf_quant_plugin.utils.progress import Advance
from hf_quant_plugin.utils.wording import some

#: Without a sequential pass, results are committed after this many weights.
_WEIGHTS_PER_COMMIT = 1 << 26
#: The layers to quantize at each pause point.
_Sites = dict[nn.Module, list[Layer]]
#: The link to the residual stream of each layer that writes to it.
_Residuals = dict[nn.Module, Residual]


def check_reach(session: Session) -> None:
    """Raise if the calibration data does not reach a layer whose inputs need a static scale, which cannot be guessed.

    Experts are exempt, since an idle one borrows its range from the others.
    """
    unreached = [
        layer.name
        for layer in session.plan.weights
        if layer.scheme.has_static_inputs and not is_inside_experts(layer.name)
        if not any(session.module(name) in session.trace.site for name in layer.names)
    ]
    if unreached:
        raise DataError(
            f"The calibration data never reaches {some(unreached)}, whose inputs need a calibrated scale. "
            "Leave them dense with --ignore (ignore), or add data that reaches them, such as images."
        )


class QuantizationPass:
    """The pass that quantizes every layer of the plan, and puts the stored tensors into the resume state."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.resume_state = session.resume_state
        self.plan = session.plan
        self.layer_of = {session.module(name): layer for layer in self.plan.weights for name in layer.linears}
        #: The layers of the present block that are to be quantized without statistics, such as idle experts.
        self.idle: list[Layer] = []
        self.tuning = TuningPass(session)
        #: The results of `_borrowed_range` since a range was last measured, by experts module and projection.
        self._borrowed_ranges: dict[tuple[str, str], tuple[float, float] | None] = {}

    def run(self) -> None:
        """Quantize all layers that the resume state lacks, running the data through the model only if one needs it."""
        with self.session.progress.stage("Quantizing", sum(map(_weight_count, self.plan.weights))) as advance:
            todo = [layer for layer in self.plan.weights if not self._is_done(layer)]
            needs_cache = self.plan.kv_cache_scheme is not None and CACHE_KEY not in self.resume_state
            if needs_cache or any(layer.needs_inputs or layer in self.tuning.layers for layer in todo):
                self._quantize_with_data(advance)
            self._quantize_without_data([layer for layer in todo if not self._is_done(layer)], advance)
        self.tuning.report()

    def _quantize_with_data(self, advance: Advance) -> None:
        """Run the batches through the model, and quantize each layer when all of them have reached its input."""
        session, trace = self.session, self.session.trace
        at: _Sites = {}
        placed: set[Layer] = set()
        for module in trace.order:
            if (layer := self.layer_of.get(module)) is not None and layer not in placed:
                at.setdefault(trace.site[module], []).append(layer)
                placed.add(layer)
        residuals = self._find_residuals()
        tuned = self._take_tuned_blocks(at, placed)
        settings = PassSettings(
            to_end=self.plan.kv_cache_scheme is not None,
            paired=self.plan.needs_dense_model,
            watched={residual.anchor for residual in residuals.values()},
            replayed=tuned,
        )
        with ExitStack() as stack:
            for module, layer in self.layer_of.items():
                override_forward(module, partial(self._forward, module, layer, module.forward), stack)
            observers = watch_cache(session, stack)
            with session.sequential({*at, *tuned}, session.batches, settings) as sequential:
                for pause_point in sequential:
                    if pause_point in trace.blocks:
                        self._end_block()
                    if pause_point in tuned:
                        self._tune_block(sequential, pause_point, tuned[pause_point], residuals, advance)
                    self._quantize_at(sequential, at.get(pause_point, []), residuals)
                    advance(sum(map(_weight_count, at.get(pause_point, []))))
            record_cache(session, observers)
        self._end_block()

    def _take_tuned_blocks(self, at: _Sites, placed: set[Layer]) -> dict[nn.Module, _Sites]:
        """The blocks that have layers to tune, each with the layers at its sites. Those sites are removed from `at`.

        Layers that the trace's few tokens missed, such as some experts in a module list, are listed under the block
        itself, and are added to `placed`.
        """
        trace = self.session.trace
        found: dict[nn.Module, _Sites] = {}
        inside: set[nn.Module] = set()
        for module in trace.order:
            if module in trace.blocks:
                inside = set(module.modules())
                members = dict.fromkeys(self.layer_of[m] for m in module.modules() if m in self.layer_of)
                missed = [layer for layer in members if layer not in placed and layer in self.tuning.layers]
                placed.update(missed)
                sites = found[module] = {module: missed}
            elif module in at and module in inside:
                sites[module] = at[module]
        tuned = {b: sites for b, sites in found.items() if not self.tuning.layers.isdisjoint(chain(*sites.values()))}
        for site in chain(*tuned.values()):
            at.pop(site, None)
        return tuned

    def _tune_block(
        self, outer: SequentialPass, block: nn.Module, sites: _Sites, residuals: _Residuals, advance: Advance
    ) -> None:
        """Quantize a block's layers on replays of it, and tune them, while the batches of `outer` wait before it."""
        layers = [layer for layer in chain(*sites.values()) if not self._is_done(layer)]
        missed = set(sites[block])
        self.idle += [layer for layer in layers if layer in missed]
        if any(layer.needs_inputs for layer in layers):
            called = [site for site in sites if site is not block]
            paired = any(layer.modifier.needs.drift for layer in layers)
            anchors = {residuals[module].anchor for module in block.modules() if module in residuals}
            with outer.within(called, paired, anchors) as inner:
                for site in inner:
                    self._quantize_at(inner, sites[site], residuals)
        else:
            self.idle += [layer for layer in layers if layer not in missed]
        self._quantize_idle()
        self.tuning.tune(outer, block, layers)
        self._end_block()
        advance(sum(map(_weight_count, chain(*sites.values()))))

    def _is_done(self, layer: Layer) -> bool:
        return key_of(layer) in self.resume_state

    def _find_residuals(self) -> _Residuals:
        """The links to the residual stream, for the layers whose modifier corrects drift or weights tokens."""
        trace = self.session.trace
        found: _Residuals = {}
        needs = {module: layer.modifier.needs for module, layer in self.layer_of.items()}
        wanted = {module for module in needs if needs[module].drift or needs[module].token_weights}
        for block in trace.order:
            if block in trace.blocks and not wanted.isdisjoint(block.modules()):
                found |= find_residuals(trace.replays[block], wanted)
                self.session.lazy_weights.evict()
        return found

    def _quantize_at(self, sequential: SequentialPass, layers: list[Layer], residuals: _Residuals) -> None:
        """Quantize the layers that read the present pause point's input.

        Layers with the same modifier and the same quantization of inputs share statistics.
        """
        alike: dict[tuple[int, QuantArgs | None, Residual | None, Layer | None], list[Layer]] = {}
        for layer in layers:
            if not self._is_done(layer):
                residual = residuals.get(self.session.module(layer.name))
                is_alone = residual is not None or layer.scheme.has_channel_scale or bool(layer.tables)
                key = (id(layer.modifier), layer.scheme.input_activations, residual, layer if is_alone else None)
                alike.setdefault(key, []).append(layer)
        for (_, _, residual, _), group in alike.items():
            if not any(layer.needs_inputs for layer in group):
                self._quantize(group)
                continue
            statistics = collect_statistics(self.session, sequential, group, residual)
            if statistics.count:
                self._quantize(group, statistics)
            else:
                self.idle += group
            del statistics  # Its Hessian and factor would otherwise be held while the next ones are summed.

    def _quantize(self, layers: Sequence[Layer], statistics: InputStatistics | None = None) -> None:
        """Quantize layers that share an input, with or without its statistics, and put them into the resume state."""
        if statistics is None:
            statistics = InputStatistics(layers[0].shape[1], self.session.lazy_weights.device)
            statistics.input_range = self._borrowed_range(layers[0]) if layers[0].scheme.has_static_inputs else None
        else:
            self._borrowed_ranges.clear()
        for layer, entry in zip(layers, solve(self.session, layers, statistics), strict=True):
            self.resume_state.put(key_of(layer), entry)

    def _quantize_idle(self) -> None:
        for layer in self.idle:
            self._quantize([layer])
            self.session.lazy_weights.evict()
        self.idle.clear()

    def _end_block(self) -> None:
        """Quantize the block's idle layers, and commit all of its results."""
        self._quantize_idle()
        self.resume_state.commit()

    def _quantize_without_data(self, layers: Iterable[Layer], advance: Advance) -> None:
        """Quantize layers one at a time from their weights alone, with a commit every so many weights."""
        uncommitted = 0
        for layer in layers:
            self._quantize([layer])
            self.session.lazy_weights.evict()
            advance(_weight_count(layer))
            uncommitted += _weight_count(layer)
            if uncommitted >= _WEIGHTS_PER_COMMIT:
                self.resume_state.commit()
                uncommitted = 0
        self.resume_state.commit()

    def _borrowed_range(self, layer: Layer) -> tuple[float, float]:
        """The input range for an expert's layer that got no token: the widest of that projection in other experts."""
        parent, _, projection = layer.name.rpartition(".")
        experts = parent.rpartition(".")[0]
        bounds = None
        if isinstance(self.session.module(parent), Expert) or mentions_experts(experts):
            # A borrowed range widens nothing, so all idle experts of a block share one search of their siblings.
            if (experts, projection) not in self._borrowed_ranges:
                self._borrowed_ranges[experts, projection] = self._widest_range(experts, projection)
            bounds = self._borrowed_ranges[experts, projection]
        if bounds is None:
            raise DataError(
                f"No usable token reached {layer.name}, whose input needs a scale. Add data, or use --ignore."
            )
        return bounds

    def _widest_range(self, experts: str, projection: str) -> tuple[float, float] | None:
        """The range that covers the inputs of one projection in all quantized experts, or None if none has one."""
        names = (f"{experts}.{child}.{projection}" for child, _ in self.session.module(experts).named_children())
        layers = (self.plan.layers[name] for name in names if name in self.plan.layers)
        ranges = (self.resume_state.info(key_of(layer))["span"] for layer in layers if self._is_done(layer))
        return widest([bounds for bounds in ranges if bounds])

    def _forward(self, module: nn.Module, layer: Layer, dense: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """A layer's output during the pass: quantized in a quantized run once the layer is done, and else `dense`."""
        session = self.session
        run = current_run(replays=True)
        is_quantized = run is not None and run.quantized and self._is_done(layer)
        if not is_quantized and layer in session.input_scales:
            x = x * session.input_scales[layer]
        if run is None:
            return dense(x)
        products = session.lazy_weights.scratch
        if (layer, is_quantized) not in products:
            products[layer, is_quantized] = self._product(layer, is_quantized)
        if (product := products[layer, is_quantized]) is None:
            return dense(x)
        return product(x, None if module.bias is None else session.lazy_weights.get(module, "bias"))

    def _product(self, layer: Layer, is_quantized: bool) -> Product | None:
        """The function that runs a layer in the quantized or in the dense model. None stands for its own `forward`."""
        # Tuning compares a block's outputs with these, so they must be exact.
        is_tuned = layer in self.tuning.layers
        if not is_quantized:
            return None if is_tuned else self.session.dense_product(layer)
        tensors = self.resume_state.get(key_of(layer)).tensors
        return self.session.product(layer, tensors, layer.modifier.needs.quantized_inputs or is_tuned, not is_tuned)


def _weight_count(layer: Layer) -> int:
    return layer.shape[0] * layer.shape[1]
