"""What the passes of one run share."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.kernels import native, select_kernel
from hf_quant_plugin.make.algorithms.observers import GridRule, observer_headroom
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

#: A layer's output, from its input and bias.
Product = Callable[[Tensor, Tensor | None], Tensor]


def key_of(layer: Layer) -> str:
    """Of a layer's entry in the resume state."""
    return f"layer.{layer.name}"


class Fallbacks(dict[str, dict[str, None]]):
    """For each sentence about something that went another way than asked, the layers it is true of."""

    def add(self, name: str, *reasons: str) -> None:
        for reason in reasons:
            self.setdefault(reason, {})[name] = None

    def lines(self) -> list[str]:
        return [f"{reason}: {some(names, 3)}." for reason, names in self.items()]


@dataclass
class Session:
    lazy_weights: LazyWeights
    plan: Plan
    trace: Trace
    #: All ranks have all of them.
    batches: list[Batch]
    resume_state: ResumeState
    ranks: Ranks
    spill: Spill
    progress: Progress
    seed: int = 0
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    notes: list[str] = field(default_factory=list)
    #: For unfolded TEQ, the `[K]` factor of each layer's input.
    input_scales: dict[Layer, Tensor] = field(default_factory=dict)

    def module(self, name: str) -> Any:
        return self.lazy_weights.model.get_submodule(name)

    def matrix(self, name: str) -> Tensor:
        """The present `[N, K]` weight of a layer."""
        module = self.module(name)
        weight = self.lazy_weights.get(module)
        return weight.T if is_conv1d(module) else weight

    def rule(self, layer: Layer) -> GridRule:
        args, global_scale = layer.scheme.weights, None
        if args.is_nvfp4:
            peak = max(self.matrix(member.name).abs().max() for member in layer.fused)
            room = (max(m.modifier.needs.weight_headroom, observer_headroom(m.scheme.weights)) for m in layer.fused)
            global_scale = global_scale_for(peak * max(room))
        return layer.modifier.adjust_rule(GridRule(args, layer.dtype, global_scale))

    def product(self, layer: Layer, tensors: dict[str, Tensor], quantize_inputs: bool) -> Product:
        """The quickest way to run a layer from its stored tensors."""
        device = self.lazy_weights.device
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        quantize_inputs &= layer.scheme.input_activations is not None
        if device.type == "cpu" and not native.MISSING:
            return select_kernel(layer.scheme, tensors, layer.shape[1], "auto", quantize_inputs)
        if quantize_inputs:
            return select_kernel(layer.scheme, tensors, layer.shape[1], "reference")
        weight = dense_weight(layer.scheme, tensors, layer.shape[1])
        return lambda x, bias: nn.functional.linear(x, weight, bias)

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
