"""SmoothQuant (Xiao et al., arXiv 2211.10438): move the outliers of the inputs into the weights."""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from hf_quant_plugin.make.algorithms.modifier import BalanceLayers, Modifier, Needs, Smoothing
from hf_quant_plugin.make.algorithms.settings import Mappings


class SmoothQuant(Modifier):
    name = "SmoothQuantModifier"
    mappings: Mappings = None
    smoothing_strength: float = Field(0.5, ge=0, le=1)
    algorithm: Literal["smoothquant", "log_equalization"] = "smoothquant"
    num_calibration_steps: PositiveInt | None = None

    @property
    def needs(self) -> Needs:
        rows = self.num_calibration_steps
        return Needs(smoothing=Smoothing({"channels"}, self.mappings, "listed", prefer_norms=True, max_rows=rows))

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """As in llm-compressor, to which recipes are tuned. The paper has absolute maxima on both sides."""
        input_range, alpha = layers.statistics.high - layers.statistics.low, self.smoothing_strength
        if self.algorithm == "log_equalization":  # Li et al., arXiv 2308.15987
            return input_range / torch.log2(2 + input_range)
        weight_range = 2 * torch.stack([weight.abs().amax(0) for weight in layers.weights]).amax(0)
        return torch.where(weight_range > 0, input_range**alpha / weight_range ** (1 - alpha), input_range)

    def to_dict(self) -> dict[str, Any]:
        pairs = [[mapping.balance_layers, mapping.smooth_layer] for mapping in self.mappings or ()]
        return super().to_dict() | ({"mappings": pairs} if pairs else {})
