"""Grids of small floats: E2M1, E2M3 and E4M3. With plain scales only E4M3 is used, as FP8."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids.base import Grid, Layout, TensorSpec
from hf_quant_plugin.formats.packing import fp6_width, pack_fp4, pack_fp6, unpack_fp4, unpack_fp6

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP4_MAX = 6.0
#: The floats of each width: the largest value, the smallest normal one, and the mantissa's bits.
_FLOATS = {4: (FP4_MAX, 1.0, 1), 6: (7.5, 1.0, 3), 8: (FP8_MAX, 2.0**-6, 3)}


class FloatGrid(Grid):
    """The floats of 4, 6 or 8 bits. Subclasses restrict the scales."""

    def __init__(self, name: str, bits: int) -> None:
        self.name = name
        self.bits = bits
        top, self._smallest_normal, self._mantissa_bits = _FLOATS[bits]
        self.code_range = -top, top
        self.column_multiple = 2 if bits == 4 else 1

    @property
    def noise_variance(self) -> float:
        return 6e-4 if self.bits == 4 else 0.0

    @property
    def rounding_constants(self) -> tuple[float, float, float, float]:
        return *self.code_range, self._smallest_normal, 1.5 * 2 ** (23 - self._mantissa_bits)

    def round(self, x: Tensor) -> Tensor:
        x = x.clamp(*self.code_range)
        if self.bits == 8:
            return x.to(FP8).to(x.dtype)
        # The spacing is a fixed share of the value's power of two, and stays the same among the subnormal values.
        power = (x.float().view(torch.int32) & 0x7F800000).view(torch.float32)
        spacing = power.clamp(min=self._smallest_normal).mul_(2.0**-self._mantissa_bits).to(x.dtype)
        return x.div_(spacing).round_().mul_(spacing)

    def spacing(self, codes: Tensor) -> Tensor:
        power = codes.abs().clamp_(self._smallest_normal, self.code_range[1]).log2_().floor_().exp2_()
        return power.mul_(2.0**-self._mantissa_bits)

    def code_specs(self, layout: Layout) -> dict[str, TensorSpec]:
        if self.bits == 8:
            return {"weight": ((layout.rows, layout.columns), FP8)}
        width = layout.columns // 2 if self.bits == 4 else fp6_width(layout.columns)
        return {"weight_packed": ((layout.rows, width), torch.uint8)}

    def pack_codes(self, codes: Tensor, layout: Layout) -> dict[str, Tensor]:
        if self.bits == 8:
            return {"weight": codes}
        return {"weight_packed": pack_fp4(codes) if self.bits == 4 else pack_fp6(codes)}

    def unpack_codes(self, tensors: Mapping[str, Tensor], layout: Layout) -> Tensor:
        if self.bits == 8:
            return tensors["weight"].float()
        packed = tensors["weight_packed"]
        return unpack_fp4(packed) if self.bits == 4 else unpack_fp6(packed, layout.columns)


#: FP8 with scales in the model's dtype.
E4M3 = FloatGrid("fp8", 8)
