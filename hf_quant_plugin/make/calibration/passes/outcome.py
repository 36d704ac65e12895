"""The results of a run, for whoever puts them into a model or a folder."""

from typing import Any

from torch import Tensor

from hf_quant_plugin.checkpoint.fold_record import Folds
from hf_quant_plugin.checkpoint.report import LayerReport, Report
from hf_quant_plugin.make.calibration.engine.resume import ResumeState
from hf_quant_plugin.make.calibration.engine.session import key_of
from hf_quant_plugin.make.calibration.passes.cache_scales import CACHE_KEY
from hf_quant_plugin.make.recipes.plan import Layer, Plan
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights


class Outcome:
    def __init__(
        self, plan: Plan, resume_state: ResumeState, lazy_weights: LazyWeights, report: Report, folds: Folds
    ) -> None:
        self.plan, self.report, self.folds, self._resume_state = plan, report, folds, resume_state
        self._slots = {
            f"{prefix}.{leaf}".lstrip("."): lazy_weights.slot(module, leaf)
            for prefix, module in lazy_weights.model.named_modules(remove_duplicate=False)
            for leaf, parameter in module._parameters.items()
            if parameter is not None
        }

    def tensors(self, name: str) -> dict[str, Tensor]:
        """The stored tensors of a layer in `plan.layers`, bias aside, on the CPU."""
        return self._resume_state.get(key_of(self.plan.layers[name])).tensors

    def cache_tensors(self) -> dict[str, dict[str, Tensor]]:
        """For each attention module, its `k_scale` and so on, if the plan has a kv_cache_scheme."""
        found: dict[str, dict[str, Tensor]] = {}
        for key, tensor in (self._resume_state.get(CACHE_KEY).tensors if self.plan.kv_cache_scheme else {}).items():
            name, _, leaf = key.rpartition(".")
            found.setdefault(name, {})[leaf] = tensor
        return found

    def is_edited(self, name: str) -> bool:
        return name in self._slots and bool(self._slots[name].edits)

    def edited(self, name: str, tensor: Tensor) -> Tensor:
        """The Parameter `name` after smoothing, given its original values. Most come back as they are."""
        if not self.is_edited(name):
            return tensor
        value = tensor.detach().float()
        for edit in self._slots[name].edits:
            value = edit(value)
        return value.to(tensor.dtype)

    def info(self, layer: Layer) -> dict[str, Any]:
        return self._resume_state.info(key_of(layer))

    def layer_reports(self) -> list[LayerReport]:
        return [
            LayerReport(
                name=layer.name,
                scheme=str(layer.scheme),
                method=layer.modifier.name,
                error=float(f"{self.info(layer)['error']:.4g}"),
                measured_on=self.info(layer)["measured_on"],
            )
            for layer in self.plan.weights
        ]

    def sizes(self) -> tuple[int, int]:
        """The bytes of all weights, before and after."""
        packed = {f"{name}.weight" for name in self.plan.layers}
        before = {id(slot.original): slot.original.nbytes for slot in self._slots.values()}
        kept = {id(slot): slot.original.nbytes for name, slot in self._slots.items() if name not in packed}
        return sum(before.values()), sum(kept.values()) + sum(layer.nbytes for layer in self.plan.weights)
