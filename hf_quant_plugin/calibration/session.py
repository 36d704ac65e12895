"""What the passes of one run share."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.algorithms.observers import GridRule
from hf_quant_plugin.algorithms.realign import NVFP4_HEADROOM
from hf_quant_plugin.calibration.batches import Batch, call
from hf_quant_plugin.calibration.journal import Journal
from hf_quant_plugin.calibration.progress import Progress
from hf_quant_plugin.calibration.ranks import Ranks
from hf_quant_plugin.calibration.spill import Spill
from hf_quant_plugin.calibration.survey import Survey
from hf_quant_plugin.calibration.sweep import Sweep
from hf_quant_plugin.calibration.workspace import Workspace
from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.nn.linear import is_conv1d
from hf_quant_plugin.recipes.messages import some
from hf_quant_plugin.recipes.modifiers import Nearest, Realign
from hf_quant_plugin.recipes.plan import Layer, Plan


class Fallbacks(dict[str, dict[str, None]]):
    """For each sentence about something that went another way than asked, the layers it is true of."""

    def add(self, name: str, *reasons: str) -> None:
        for reason in reasons:
            self.setdefault(reason, {})[name] = None

    def lines(self) -> list[str]:
        return [f"{reason}: {some(names, 3)}." for reason, names in self.items()]


@dataclass
class Session:
    workspace: Workspace
    plan: Plan
    survey: Survey
    #: All ranks have all of them.
    batches: list[Batch]
    journal: Journal
    ranks: Ranks
    spill: Spill
    progress: Progress
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    notes: list[str] = field(default_factory=list)
    #: For unfolded TEQ, the `[K]` factor of each layer's input.
    input_scales: dict[Layer, Tensor] = field(default_factory=dict)

    def module(self, name: str) -> Any:
        return self.workspace.model.get_submodule(name)

    def matrix(self, name: str) -> Tensor:
        """The present `[N, K]` weight of a layer."""
        module = self.module(name)
        weight = self.workspace.get(module)
        return weight.T if is_conv1d(module) else weight

    def rule(self, layer: Layer) -> GridRule:
        args, modifier, global_scale = layer.scheme.weights, layer.modifier, None
        if args.is_nvfp4:
            peak = max(self.matrix(member.name).abs().max() for member in layer.fused)
            searches = any(isinstance(m.modifier, Realign) and m.modifier.search_scales for m in layer.fused)
            global_scale = global_scale_for(peak * (NVFP4_HEADROOM if searches else 1))
        if isinstance(modifier, Nearest):
            return GridRule(args, layer.dtype, global_scale, modifier.use_full_range, modifier.double_quant)
        return GridRule(args, layer.dtype, global_scale)

    def own(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """This rank's share."""
        return batches[self.ranks.rank :: self.ranks.size]

    @contextmanager
    def sweep(self, wanted: Collection[nn.Module], batches: Sequence[Batch], **options: Any) -> Iterator[Sweep]:
        """This rank's share of the batches, stopping at the wanted modules and at each block."""
        workspace, survey = self.workspace, self.survey
        stops = survey.stops({*wanted, *survey.blocks} if options.get("to_end") else wanted)

        def forward(batch: Batch) -> None:
            call(workspace.model, batch, workspace.device)

        with Sweep(workspace, stops, self.own(batches), forward, self.spill, blocks=survey.blocks, **options) as sweep:
            yield sweep
