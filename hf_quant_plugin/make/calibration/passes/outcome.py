"""The results of a run, for the code that puts them into a model or writes them to a folder."""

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
    """The results of a run: the quantized layers' tensors, the edits of the other weights, the folds and the report."""

    def __init__(
        self, plan: Plan, resume_state: ResumeState, lazy_weights: LazyWeights, report: Report, folds: Folds
    ) -> None:
        self.plan = plan
        self.report = report
        self.folds = folds
        self._resume_state = resume_state
        self._slots = {
            f"{prefix}.{leaf}".lstrip("."): lazy_weights.slot(module, leaf)
            for prefix, module in lazy_weights.model.named_modules(remove_duplicate=False)
            for leaf, parameter in module._parameters.items()
            if parameter is not None
        }

    def tensors(self, name: str) -> dict[str, Tensor]:
        """The tensors that a checkpoint stores for the quantized layer `name`, on the CPU and without its bias."""
        return self._resume_state.get(key_of(self.plan.layers[name])).tensors

    def cache_tensors(self) -> dict[str, dict[str, Tensor]]:
        """The key-value cache's `k_scale` and the like, for each attention module. Empty unless the plan has them."""
        found: dict[str, dict[str, Tensor]] = {}
        if self.plan.kv_cache_scheme is None:
            return found
        for key, tensor in self._resume_state.get(CACHE_KEY).tensors.items():
            name, _, leaf = key.rpartition(".")
            found.setdefault(name, {})[leaf] = tensor
        return found

    def is_edited(self, name: str) -> bool:
        """Whether smoothing or a rotation has changed the Parameter `name`."""
        return name in self._slots and bool(self._slots[name].edits)

    def edited(self, name: str, tensor: Tensor) -> Tensor:
        """The Parameter `name` after smoothing and rotation, given its original values as `tensor`."""
        if not self.is_edited(name):
            return tensor
        value = tensor.detach().float()
        for edit in self._slots[name].edits:
            value = edit(value)
        return value.to(tensor.dtype)

    def info(self, layer: Layer) -> dict[str, Any]:
        """The facts recorded when a layer was quantized: its error, what that was measured on, and its fallbacks."""
        return self._resume_state.info(key_of(layer))

    def layer_reports(self) -> list[LayerReport]:
        """The report's entry for each quantized weight, with its scheme, method and relative error."""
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
        """The bytes that all of the model's weights take before and after quantization."""
        packed = {f"{name}.weight" for name in self.plan.layers}
        before = {id(slot.original): slot.original.nbytes for slot in self._slots.values()}
        kept = {id(slot): slot.original.nbytes for name, slot in self._slots.items() if name not in packed}
        return sum(before.values()), sum(kept.values()) + sum(layer.nbytes for layer in self.plan.weights)
