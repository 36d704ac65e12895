"""The microscaling (MX) formats: small floats with a power of two as the scale of each 32, stored as its exponent."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids.base import Layout, Scales, TensorSpec
from hf_quant_plugin.formats.grids.floats import FloatGrid

_EXPONENT_BIAS = 127


class MxGrid(FloatGrid):
    """The grid of MXFP4, MXFP6 or MXFP8."""

    group_size = 32
    has_exponent_scales = True

    @property
    def range_factors(self) -> list[float]:
        return [1.0, 0.5, 2.0] if self.bits == 4 else [1.0]

    def storable_scale(self, scale: Tensor, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
        return torch.exp2(scale.log2().round().clamp(-_EXPONENT_BIAS, _EXPONENT_BIAS))

    def cover(
        self, low: Tensor, high: Tensor, dtype: torch.dtype = torch.float32, global_scale: Tensor | None = None
    ) -> Scales:
        absmax = torch.maximum(-low.float().clamp(max=0), high.float().clamp(min=0))
        # Adding a quarter to the mantissa carries into the exponent from 1.75 upward. MXFP6 adds a sixteenth.
        exponent = ((absmax.view(torch.int32) & 0x7FFFFFFF) + (0x80000 if self.bits == 6 else 0x200000)) >> 23
        top_exponent = 8 if self.bits == 8 else 2
        return Scales(torch.exp2((exponent - top_exponent).clamp(0, 254).float() - _EXPONENT_BIAS))

    def scale_specs(self, layout: Layout, dtype: torch.dtype) -> dict[str, TensorSpec]:
        return {"weight_scale": (layout.tiles, torch.uint8)}

    def pack_scales(self, scales: Scales, layout: Layout) -> dict[str, Tensor]:
        return {"weight_scale": scales.scale.log2().round() + _EXPONENT_BIAS}

    def unpack_scales(self, tensors: Mapping[str, Tensor], layout: Layout) -> Scales:
        return Scales(torch.exp2(super().unpack_scales(tensors, layout).scale - _EXPONENT_BIAS))


MXFP4 = MxGrid("mxfp4", 4)
MXFP6 = MxGrid("mxfp6", 6)
MXFP8 = MxGrid("mxfp8", 8)
