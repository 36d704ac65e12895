"""The session: the state that all passes of one run share."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor, nn

from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.kernels import select_kernel
from hf_quant_plugin.kernels.devices import Precision, device_for
from hf_quant_plugin.make.algorithms.observers import GridRule, observer_headroom
from hf_quant_plugin.make.algorithms.products import FastMatrix, precision_for
from hf_quant_plugin.make.calibration.engine.resume import ResumeState
from hf_quant_plugin.make.calibration.engine.trace import Trace
from hf_quant_plugin.make.data.batches import Batch, call
from hf_quant_plugin.make.recipes.plan import Layer, Plan
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights
from hf_quant_plugin.make.sequential.sequential_pass import PassSettings, SequentialPass
from hf_quant_plugin.make.sequential.spill import Spill
from hf_quant_plugin.nn.linear import is_conv1d
from hf_quant_plugin.nn.ops import dense_weight
from hf_quant_plugin.utils.progress import Progress
from hf_quant_plugin.utils.ranks import Ranks
from hf_quant_plugin.utils.wording import some

#: A function that computes a layer's output from its input and its bias.
Product = Callable[[Tensor, Tensor | None], Tensor]


def key_of(layer: Layer) -> str:
    """The key of a quantized layer's entry in the resume state."""
    return f"layer.{layer.name}"


def _dwarfs_int8(layer: Layer) -> bool:
    """Whether a layer's own rounding error is so large that rounding its weights or inputs to 8 bits adds nothing."""
    return layer.scheme.weights.num_bits <= 4


def _linear(weight: FastMatrix, x: Tensor, bias: Tensor | None) -> Tensor:
    output = weight.multiply(x)
    return output if bias is None else output.add_(bias)


class Fallbacks(dict[str, dict[str, None]]):
    """The fallbacks of a run: each reason why something went another way than asked, with the layers that it hit."""

    def add(self, name: str, *reasons: str) -> None:
        """Note that each of `reasons` applies to the layer or module `name`."""
        for reason in reasons:
            self.setdefault(reason, {})[name] = None

    def lines(self) -> list[str]:
        """One sentence for the report about each reason, naming its first few layers."""
        return [f"{reason}: {some(names, 3)}." for reason, names in self.items()]


@dataclass
class Session:
    """The model, plan, data and results that all passes of one run share."""

    lazy_weights: LazyWeights
    plan: Plan
    trace: Trace
    #: The calibration batches. Every rank has all of them, and runs its own share.
    batches: list[Batch]
    resume_state: ResumeState
    ranks: Ranks
    spill: Spill
    progress: Progress
    seed: int = 0
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    notes: list[str] = field(default_factory=list)
    #: The `[K]` factor on the input of each layer whose smooth scale is not folded, as TEQ allows.
    input_scales: dict[Layer, Tensor] = field(default_factory=dict)

    def module(self, name: str) -> nn.Module:
        """The model's submodule of this name."""
        return self.lazy_weights.model.get_submodule(name)

    def matrix(self, name: str, rows: slice = slice(None)) -> Tensor:
        """A layer's `[N, K]` weight, or some `rows` of it, with the rotations and smooth scales folded in so far."""
        module = self.module(name)
        if is_conv1d(module):
            return self.lazy_weights.get(module).T[rows]
        return self.lazy_weights.get_rows(module, rows)

    def precision(self, layer: Layer) -> Precision:
        """The precision of the products from which a layer is quantized."""
        return device_for(self.lazy_weights.device).fast_precision if layer.modifier.needs.fast_products else "float32"

    def rule(self, layer: Layer) -> GridRule:
        """The rule by which a layer's scales are chosen. Layers that a server fuses share NVFP4's global scale."""
        args = layer.scheme.weights
        global_scale = None
        if args.grid.has_global_scale:
            peak = max(self.matrix(member.name).abs().max() for member in layer.fused)
            room = (max(m.modifier.needs.weight_headroom, observer_headroom(m.scheme.weights)) for m in layer.fused)
            global_scale = global_scale_for(peak * max(room))
        return layer.modifier.adjust_rule(GridRule(args, layer.dtype, global_scale))

    def product(self, layer: Layer, tensors: dict[str, Tensor], quantize_inputs: bool, fast: bool = False) -> Product:
        """A function that runs a quantized layer from its stored `tensors`, by the quickest means on the device.

        With `fast`, the layer's fast precision may be used.
        """
        device = self.lazy_weights.device
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        quantize_inputs &= layer.scheme.input_activations is not None
        precision = precision_for(layer.shape, self.precision(layer)) if fast else "float32"
        if device_for(device).is_host and not device_for(device).missing_kernels:
            backend = "int8" if precision != "float32" and _dwarfs_int8(layer) else "auto"
            return select_kernel(layer.scheme, tensors, layer.shape[1], backend, quantize_inputs)
        if quantize_inputs:
            return select_kernel(layer.scheme, tensors, layer.shape[1], "reference")
        return partial(_linear, FastMatrix(dense_weight(layer.scheme, tensors, layer.shape[1]), precision))

    def dense_product(self, layer: Layer) -> Product | None:
        """A function that runs a layer with its dense weight in its fast precision, or None if it has none."""
        precision = precision_for(layer.shape, self.precision(layer))
        if precision == "float32" or (precision == "int8" and not _dwarfs_int8(layer)):
            return None
        return partial(_linear, FastMatrix(self.matrix(layer.name), precision))

    @contextmanager
    def sequential(
        self, wanted: Collection[nn.Module], batches: Sequence[Batch], settings: PassSettings | None = None
    ) -> Iterator[SequentialPass]:
        """A sequential pass over this rank's share of the batches, which pauses at `wanted` and at each block."""
        lazy_weights, trace = self.lazy_weights, self.trace
        settings = replace(settings or PassSettings(), blocks=trace.blocks, uncopied=trace.uncopied)
        pause_points = trace.pause_points({*wanted, *trace.blocks} if settings.to_end else wanted)

        def forward(batch: Batch) -> None:
            call(lazy_weights.model, batch, lazy_weights.device)

        own = batches[self.ranks.rank :: self.ranks.size]
        with SequentialPass(lazy_weights, pause_points, own, forward, self.spill, settings) as sequential:
            yield sequential
