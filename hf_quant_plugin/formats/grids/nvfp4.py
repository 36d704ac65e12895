"""NVFP4: 4-bit floats with an FP8 scale for each 16, and one global scale that divides those on reading."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids.base import Layout, Scales, TensorSpec
from hf_quant_plugin.formats.grids.floats import FP4_MAX, FP8, FP8_MAX, FloatGrid


class Nvfp4Grid(FloatGrid):
    """The grid of NVFP4."""

    group_size = 16
    has_global_scale = True

    @property
    def range_factors(self) -> list[float]:
        return [1.07**power for power in range(-2, 10)]  # neighbouring FP8 scales are 6% to 12% apart

    def storable_scale(self, scale: Tensor, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
        assert global_scale is not None
        stored = (scale * global_scale).clamp(max=FP8_MAX).to(FP8).float()
        return stored.masked_fill(stored == 0, 0.125) / global_scale

    def scale_specs(self, layout: Layout, dtype: torch.dtype) -> dict[str, TensorSpec]:
        return {"weight_scale": (layout.tiles, FP8), "weight_global_scale": ((1,), torch.float32)}

    def pack_scales(self, scales: Scales, layout: Layout) -> dict[str, Tensor]:
        assert scales.global_scale is not None
        return {"weight_scale": scales.scale * scales.global_scale, "weight_global_scale": scales.global_scale.clone()}

    def unpack_scales(self, tensors: Mapping[str, Tensor], layout: Layout) -> Scales:
        global_scale = tensors["weight_global_scale"]
        return Scales(super().unpack_scales(tensors, layout).scale / global_scale, global_scale=global_scale)


def global_scale_for(absmax: Tensor) -> Tensor:
    """NVFP4's global scale for a tensor with this largest magnitude, as float32 `[1]`.

    It maps the largest group scale to the top of FP8.
    """
    scale = (FP8_MAX * FP4_MAX / absmax.float()).reshape(1)
    return torch.where(scale.isfinite(), scale, 1.0)


NVFP4 = Nvfp4Grid("nvfp4", 4)
