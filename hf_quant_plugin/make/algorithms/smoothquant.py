"""SmoothQuant (Xiao et al., arXiv 2211.10438): move the outliers of the inputs into the weights.

For `[tokens, K]` inputs X and a `[N, K]` weight W, the layer computes `(X / s) (W s)ᵀ`. The paper's smooth scale for
input channel j is `s_j = max|X_j|^alpha / max|W_j|^(1 - alpha)`.
"""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from hf_quant_plugin.make.algorithms.modifier import BalanceLayers, Modifier, Needs, Smoothing
from hf_quant_plugin.make.algorithms.settings import Mappings


class SmoothQuant(Modifier):
    """The SmoothQuant modifier, whose `smoothing_strength` is the paper's alpha. A later modifier quantizes."""

    name = "SmoothQuantModifier"
    mappings: Mappings = None
    smoothing_strength: float = Field(0.5, ge=0, le=1)
    algorithm: Literal["smoothquant", "log_equalization"] = "smoothquant"
    num_calibration_steps: PositiveInt | None = None

    @property
    def needs(self) -> Needs:
        """What SmoothQuant needs from calibration: each input channel's range, by default at the folds after norms."""
        rows = self.num_calibration_steps
        return Needs(smoothing=Smoothing({"channels"}, self.mappings, "listed", prefer_norms=True, max_rows=rows))

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """The `[K]` smooth scale `input_range^alpha / weight_range^(1 - alpha)`, or that of logarithmic equalization.

        The paper has absolute maxima on both sides. Here the input's range is its maximum less its minimum, and the
        weight's is twice its absolute maximum, as in llm-compressor, to which recipes are tuned.
        """
        input_range = layers.statistics.high - layers.statistics.low
        alpha = self.smoothing_strength
        if self.algorithm == "log_equalization":  # Li et al., arXiv 2308.15987
            return input_range / torch.log2(2 + input_range)
        weight_range = 2 * torch.stack([weight.abs().amax(0) for weight in layers.weights]).amax(0)
        return torch.where(weight_range > 0, input_range**alpha / weight_range ** (1 - alpha), input_range)

    def to_dict(self) -> dict[str, Any]:
        """The settings for a saved recipe, with each mapping as the pair that llm-compressor's SmoothQuant reads."""
        settings = super().to_dict()
        if self.mappings:
            settings["mappings"] = [[mapping.balance_layers, mapping.smooth_layer] for mapping in self.mappings]
        return settings
