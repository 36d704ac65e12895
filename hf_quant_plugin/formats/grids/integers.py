"""Integer grids of 2 to 8 bits, with or without whole zero points.

Codes are signed. Packed, each is stored plus `2 ** (bits - 1)` in the bit stream of its row, and zero points are packed
in the same way down the rows.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids.base import Grid, Layout, Scales, TensorSpec, divide
from hf_quant_plugin.formats.packing import pack_fields, packed_width, unpack_fields


class IntegerGrid(Grid):
    """The signed integers of `bits` bits."""

    is_uniform = True

    def __init__(self, bits: int, symmetric: bool) -> None:
        self.name = f"int{bits}"
        self.bits = bits
        self.symmetric = symmetric
        self.code_range = -(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1
        self._bias = 2 ** (bits - 1)

    @property
    def noise_variance(self) -> float:
        return 1 / (3 * (2**self.bits - 1) ** 2)

    @property
    def range_factors(self) -> list[float]:
        # The fewer the levels, the more it pays to clip the largest values.
        least = {2: 0.4, 3: 0.55, 4: 0.7, 5: 0.8}.get(self.bits, 0.9)
        most, count = (1.15, 16) if self.bits < 8 else (1.0, 5)
        return [least + (most - least) * index / (count - 1) for index in range(count)]

    def cover(
        self, low: Tensor, high: Tensor, dtype: torch.dtype = torch.float32, global_scale: Tensor | None = None
    ) -> Scales:
        if self.symmetric:
            return super().cover(low, high, dtype)
        low, high = low.float().clamp(max=0), high.float().clamp(min=0)
        bottom, top = self.code_range
        scale = self.storable_scale(divide(high - low, top - bottom), dtype)
        return Scales(scale, (bottom - low / scale).clamp(bottom, top).round())

    def code_specs(self, layout: Layout) -> dict[str, TensorSpec]:
        if not layout.packed:
            return {"weight": ((layout.rows, layout.columns), torch.int8)}
        return packed_code_specs(layout, self.bits)

    def pack_codes(self, codes: Tensor, layout: Layout) -> dict[str, Tensor]:
        return packed_codes(codes + self._bias, self.bits) if layout.packed else {"weight": codes}

    def unpack_codes(self, tensors: Mapping[str, Tensor], layout: Layout) -> Tensor:
        if not layout.packed:
            return tensors["weight"].float()
        return unpack_fields(tensors["weight_packed"], self.bits, layout.columns).float() - self._bias

    def scale_specs(self, layout: Layout, dtype: torch.dtype) -> dict[str, TensorSpec]:
        specs = super().scale_specs(layout, dtype)
        if not self.symmetric:
            packed = (packed_width(layout.rows, self.bits), layout.tiles[1]), torch.int32
            specs["weight_zero_point"] = packed if _packs_zero_points(layout) else (layout.scale_shape, torch.int8)
        return specs

    def pack_scales(self, scales: Scales, layout: Layout) -> dict[str, Tensor]:
        values = super().pack_scales(scales, layout)
        if scales.zero_point is not None and _packs_zero_points(layout):
            values["weight_zero_point"] = pack_fields(scales.zero_point.T + self._bias, self.bits).T
        elif scales.zero_point is not None:
            values["weight_zero_point"] = scales.zero_point
        return values

    def unpack_scales(self, tensors: Mapping[str, Tensor], layout: Layout) -> Scales:
        """The scales and zero points. Zero points that older writers stored as int8 are read too."""
        zero_point = tensors.get("weight_zero_point")
        if zero_point is not None and zero_point.dtype == torch.int32:
            zero_point = unpack_fields(zero_point.T, self.bits, layout.rows).T.float() - self._bias
        elif zero_point is not None:
            zero_point = zero_point.float().reshape(layout.tiles)
        return Scales(super().unpack_scales(tensors, layout).scale, zero_point)


def packed_code_specs(layout: Layout, bits: int) -> dict[str, TensorSpec]:
    """The tensors that hold unsigned codes as a bit stream along each row, and the weight's shape."""
    words = (layout.rows, packed_width(layout.columns, bits))
    return {"weight_packed": (words, torch.int32), "weight_shape": ((2,), torch.int64)}


def packed_codes(fields: Tensor, bits: int) -> dict[str, Tensor]:
    """The tensors of `packed_code_specs`, from `[N, K]` unsigned codes."""
    return {
        "weight_packed": pack_fields(fields, bits),
        "weight_shape": torch.tensor(fields.shape, device=fields.device),
    }


def _packs_zero_points(layout: Layout) -> bool:
    return layout.packed and layout.strategy in ("group", "channel")


#: Each integer grid, by its bits and whether it is symmetric.
INTEGER_GRIDS = {(bits, sym): IntegerGrid(bits, sym) for bits in range(2, 9) for sym in (True, False)}
