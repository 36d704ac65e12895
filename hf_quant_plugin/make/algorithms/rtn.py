"""Round to nearest (RTN): each weight takes the closest code on the grid that the scheme's observer picks."""

from dataclasses import replace
from typing import Any, Self

from pydantic import Field, model_validator

from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.modifier import Layers, Quantizer
from hf_quant_plugin.make.algorithms.observers import DoubleQuant, GridRule, round_to_nearest


class Rtn(Quantizer):
    """The round-to-nearest modifier, with Neural Compressor's options for full-range and doubly quantized scales."""

    name = "QuantizationModifier"
    use_full_range: bool | None = None
    use_double_quant: bool = False
    double_quant_bits: int = Field(8, ge=2, le=8)
    double_quant_use_sym: bool = True
    double_quant_group_size: int = Field(256, ge=1, le=1 << 20)

    @model_validator(mode="after")
    def _check_options_need_integers(self) -> Self:
        floats = any(group.weights.type != "int" for group in self.config_groups.values())
        if floats and (self.use_double_quant or self.use_full_range is not None):
            raise ValueError("use_full_range and use_double_quant are for integer weights")
        return self

    def adjust_rule(self, rule: GridRule) -> GridRule:
        """The scheme's rule for choosing scales, with the full-range and double quantization options."""
        double = DoubleQuant(self.double_quant_bits, self.double_quant_use_sym, self.double_quant_group_size)
        return replace(rule, full_range=self.use_full_range, double_quant=double if self.use_double_quant else None)

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        """The weights rounded to nearest. Only an imatrix observer uses the input statistics."""
        importance = layers.statistics.power if layers.statistics.count else None
        return [round_to_nearest(w, rule, importance) for w, rule in zip(layers.weights, layers.rules, strict=True)]

    def to_dict(self) -> dict[str, Any]:
        """The settings for a saved recipe, without unused double quantization options, which llm-compressor lacks."""
        return {k: v for k, v in super().to_dict().items() if self.use_double_quant or "double_quant" not in k}
