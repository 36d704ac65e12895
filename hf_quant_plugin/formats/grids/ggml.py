"""llama.cpp's grids, under their names in GGML: two levels of scales, float offsets, and a table of levels.

A weight is `code * scale - offset`. In most of these grids, a group's scale is `d * s` and its offset is `e * m`, where
s and m are small integers, and the float16 numbers d and e belong to a block of 256 columns. The others have a float16
scale and offset for each group. A scale may be zero, and without an offset it may be negative, which mirrors the codes.

Each kind of number has a tensor of its own, so that a row's last block may be short:

    weight_packed         int32 [N, words]       a bit stream of each code's place among the codes, from 0
    weight_scale          int32 [N, words]       a bit stream of s, plus `2 ** (bits - 1)` if s is signed
    weight_offset         int32 [N, words]       a bit stream of m
    weight_block_scale    float16 [N, blocks]    d
    weight_block_offset   float16 [N, blocks]    e

Without blocks, `weight_scale` and `weight_offset` are float16 `[N, groups]`. `ggml_blocks.py` has the bytes of GGUF.
"""

from collections.abc import Mapping
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_quant_plugin.formats.grids.base import Grid, Layout, Scales, TensorSpec, divide
from hf_quant_plugin.formats.grids.integers import packed_code_specs, packed_codes
from hf_quant_plugin.formats.packing import pack_fields, packed_width, unpack_fields

BLOCK_SIZE = 256
#: The levels of IQ4_NL and IQ4_XS, which lie closer together near zero.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF_MAX = 65504.0
_HALF_TINY = 2.0**-24
#: A scale below this is stored as zero, and any other as at least the smallest float16.
_NEGLIGIBLE = 1e-14


class GgmlGrid(Grid):
    """One of llama.cpp's grids. `scale_bits` is the width of s and m, or None if the groups have float16 scales."""

    has_signed_scales = True
    is_portable = False
    group_size: int

    def __init__(
        self,
        name: str,
        bits: int,
        group_size: int,
        scale_bits: int | None,
        has_offset: bool = False,
        levels: tuple[int, ...] | None = None,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        self.name = name
        self.bits = bits
        self.group_size = self.column_multiple = group_size
        self.scale_bits = scale_bits
        self.block_size = BLOCK_SIZE if scale_bits else None
        self.has_offset = has_offset
        self.symmetric = not has_offset
        self.levels = levels
        #: The dtype of the floats among the scales and offsets.
        self.dtype = dtype
        self.is_uniform = levels is None
        lowest = 0.0 if has_offset else -(2.0 ** (bits - 1))
        self.code_range = (float(levels[0]), float(levels[-1])) if levels else (lowest, lowest + 2**bits - 1)
        #: The lowest and the highest s and m. They are signed on a grid without offsets.
        self.multiple_range = (0, 0)
        if scale_bits:
            least = 0 if has_offset else -(2 ** (scale_bits - 1))
            self.multiple_range = least, least + 2**scale_bits - 1

    @property
    def noise_variance(self) -> float:
        return 1 / (3 * (2**self.bits - 1) ** 2)

    def round(self, x: Tensor) -> Tensor:
        """The nearest code to each value of `x`. A tie goes to the even code, or in a table to the higher one."""
        if self.levels is None:
            return super().round(x)
        return self._look_up(_tables(self.levels, x.device)[1], x)

    def spacing(self, codes: Tensor) -> Tensor | None:
        return None if self.levels is None else self._look_up(_tables(self.levels, codes.device)[3], codes)

    def _look_up(self, by_halves: Tensor, x: Tensor) -> Tensor:
        """The entry for each value of `x` in a table that has one for every half from the lowest level upward."""
        bottom, top = self.code_range
        index = (x * 2).nan_to_num_().clamp_(2 * bottom, 2 * top).floor_().sub_(2 * bottom).int()
        return by_halves.index_select(0, index.flatten()).view(x.shape)

    def unrounded(self, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        # Where the scale is zero, every code stands for the same value.
        return (x if zero_point is None else x + zero_point) / scale.masked_fill(scale == 0, 1)

    def from_codes(self, codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        return codes * scale if zero_point is None else codes * scale - zero_point

    def storable_scale(self, scale: Tensor, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
        """The nearest float16 of either sign, as which d, e and the scales of grids without blocks are stored."""
        stored = scale.abs().clamp(_HALF_TINY, _HALF_MAX).half().float()
        return stored.copysign(scale).masked_fill(scale.abs() < _NEGLIGIBLE, 0)

    def cover(
        self, low: Tensor, high: Tensor, dtype: torch.dtype = torch.float32, global_scale: Tensor | None = None
    ) -> Scales:
        """The min-max scales for the `[N, groups]` ranges from `low` to `high`, widened to hold 0."""
        low, high = low.float().clamp(max=0), high.float().clamp(min=0)
        bottom, top = self.code_range
        if self.has_offset:
            return self.nearest_scales(divide(high - low, top), -low)
        # The value of largest magnitude goes to the lowest code, which lies farther from zero than the highest.
        return self.nearest_scales(divide(torch.where(high > -low, high, low), bottom), None)

    def nearest_scales(self, scale: Tensor, offset: Tensor | None) -> Scales:
        """The storable scales that are nearest to these `[N, groups]` scales and offsets."""
        scale, block_scale = self._nearest_multiples(scale)
        offset, block_offset = (None, None) if offset is None else self._nearest_multiples(offset)
        return Scales(scale, offset, None, block_scale, block_offset)

    def _nearest_multiples(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """The `[N, groups]` values as whole multiples of their blocks' units, and those units."""
        if self.block_size is None:
            return self.storable_scale(values, torch.float16), None
        unit = self.block_unit(values)
        return self.multiples(values, unit) * self.per_group(unit, values.shape[1]), unit

    def block_unit(self, values: Tensor) -> Tensor:
        """The `[N, blocks]` d or e that takes the largest of each block's `[N, groups]` values to the farthest s."""
        blocks = self.in_blocks(values)
        low, high = blocks.amin(-1), blocks.amax(-1)
        least, most = self.multiple_range
        unit = divide(torch.where(high > -low, high, low), least) if least else divide(high, most)
        return self.storable_scale(unit, torch.float16)

    def multiples(self, values: Tensor, unit: Tensor) -> Tensor:
        """The s or m whose product with its block's `unit` is nearest to each of the `[N, groups]` values."""
        unit = self.per_group(unit, values.shape[1])
        return (values / unit.masked_fill(unit == 0, 1)).round_().clamp_(*self.multiple_range)

    def in_blocks(self, values: Tensor) -> Tensor:
        """`[N, groups]` values as `[N, blocks, groups per block]`. A short last block is filled with zeros."""
        per_block = BLOCK_SIZE // self.group_size
        return pad(values, (0, -values.shape[1] % per_block)).unflatten(1, (-1, per_block))

    def per_group(self, values: Tensor, groups: int) -> Tensor:
        """`[N, blocks]` values repeated to `[N, groups]`."""
        return values.repeat_interleave(BLOCK_SIZE // self.group_size, 1)[:, :groups]

    def code_specs(self, layout: Layout) -> dict[str, TensorSpec]:
        return packed_code_specs(layout, self.bits)

    def pack_codes(self, codes: Tensor, layout: Layout) -> dict[str, Tensor]:
        if self.levels is None:
            return packed_codes(codes - self.code_range[0], self.bits)
        return packed_codes(self._look_up(_tables(self.levels, codes.device)[2], codes), self.bits)

    def unpack_codes(self, tensors: Mapping[str, Tensor], layout: Layout) -> Tensor:
        fields = unpack_fields(tensors["weight_packed"], self.bits, layout.columns, straddle=True)
        if self.levels is None:
            return fields.float().add_(self.code_range[0])
        return _tables(self.levels, fields.device)[0].index_select(0, fields.flatten().int()).view(fields.shape)

    @property
    def _kinds(self) -> tuple[str, ...]:
        """The last words of the names of the tensors that hold one number per group."""
        return ("scale", "offset") if self.has_offset else ("scale",)

    def scale_specs(self, layout: Layout, dtype: torch.dtype) -> dict[str, TensorSpec]:
        if self.scale_bits is None:
            return {f"weight_{kind}": (layout.tiles, self.dtype) for kind in self._kinds}
        specs: dict[str, TensorSpec] = {}
        for kind in self._kinds:
            specs[f"weight_{kind}"] = (layout.rows, packed_width(layout.tiles[1], self.scale_bits)), torch.int32
            specs[f"weight_block_{kind}"] = (layout.rows, -(-layout.columns // BLOCK_SIZE)), self.dtype
        return specs

    def pack_scales(self, scales: Scales, layout: Layout) -> dict[str, Tensor]:
        parts = {"scale": (scales.scale, scales.block_scale), "offset": (scales.zero_point, scales.block_offset)}
        packed = {}
        for kind in self._kinds:
            values, unit = parts[kind]
            assert values is not None
            if self.scale_bits is None:
                packed[f"weight_{kind}"] = values
            else:
                assert unit is not None
                fields = self.multiples(values, unit) - self.multiple_range[0]
                packed |= {f"weight_{kind}": pack_fields(fields, self.scale_bits), f"weight_block_{kind}": unit}
        return packed

    def unpack_scales(self, tensors: Mapping[str, Tensor], layout: Layout) -> Scales:
        def read(kind: str) -> tuple[Tensor, Tensor | None]:
            if self.scale_bits is None:
                return tensors[f"weight_{kind}"].float(), None
            groups = layout.tiles[1]
            unit = tensors[f"weight_block_{kind}"].float()
            fields = unpack_fields(tensors[f"weight_{kind}"], self.scale_bits, groups, straddle=True)
            return fields.float().add_(self.multiple_range[0]).mul_(self.per_group(unit, groups)), unit

        scale, block_scale = read("scale")
        offset, block_offset = read("offset") if self.has_offset else (None, None)
        return Scales(scale, offset, None, block_scale, block_offset)


@cache
def _tables(levels: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The levels, and for every half from the lowest to the highest: the nearest level, its place, and the spacing.

    The middle between two whole levels is a multiple of a half, so all values of one half share their nearest level.
    """
    middles = [low + high for low, high in pairwise(levels)]
    halves = range(2 * levels[0], 2 * levels[-1] + 1)
    places = [sum(half >= middle for middle in middles) for half in halves]
    gaps = [next(high - low for low, high in pairwise(levels) if half <= 2 * high) for half in halves]
    with torch.inference_mode(False):
        return (
            torch.tensor(levels, dtype=torch.float32, device=device),
            torch.tensor([levels[place] for place in places], dtype=torch.float32, device=device),
            torch.tensor(places, dtype=torch.uint8, device=device),
            torch.tensor(gaps, dtype=torch.float32, device=device),
        )


#: Each of these grids by its name. GGML's Q4_0, Q5_0 and Q8_0 are integer grids in groups of 32.
GGML_GRIDS = {
    grid.name: grid
    for grid in (
        GgmlGrid("Q2_K", bits=2, group_size=16, scale_bits=4, has_offset=True),
        GgmlGrid("Q3_K", bits=3, group_size=16, scale_bits=6),
        GgmlGrid("IQ4_XS", bits=4, group_size=32, scale_bits=6, levels=IQ4_LEVELS),
        GgmlGrid("IQ4_NL", bits=4, group_size=32, scale_bits=None, levels=IQ4_LEVELS),
        GgmlGrid("Q4_K", bits=4, group_size=32, scale_bits=6, has_offset=True),
        GgmlGrid("Q4_1", bits=4, group_size=32, scale_bits=None, has_offset=True),
        GgmlGrid("Q5_K", bits=5, group_size=32, scale_bits=6, has_offset=True),
        GgmlGrid("Q5_1", bits=5, group_size=32, scale_bits=None, has_offset=True),
        GgmlGrid("Q6_K", bits=6, group_size=16, scale_bits=8),
    )
}


def _mirrored(*magnitudes: int) -> tuple[int, ...]:
    return (*(-magnitude for magnitude in reversed(magnitudes)), *magnitudes)


#: The grids with float32 scales that hold a GGUF file's tensor exactly where no grid above does. GGUF has none of them.
WIDE_GRIDS = {
    grid.name: grid
    for grid in (
        # These hold the values of the lattice types one by one. IQ2 has 8, 25 and 43, and IQ1 has 1, 7 and 9.
        GgmlGrid("IQ2_WIDE", 4, 16, 6, levels=_mirrored(1, 7, 8, 9, 25, 43, 64, 127), dtype=torch.float32),
        GgmlGrid("IQ3_XXS_WIDE", 4, 32, 6, levels=_mirrored(4, 12, 20, 28, 36, 44, 52, 62), dtype=torch.float32),
        GgmlGrid("IQ3_S_WIDE", 4, 32, 6, levels=_mirrored(*range(1, 16, 2)), dtype=torch.float32),
        # These have no blocks, so that their groups can be reordered.
        GgmlGrid("IQ4_XS_WIDE", 4, 32, None, levels=IQ4_LEVELS, dtype=torch.float32),
        GgmlGrid("Q2_K_WIDE", 2, 16, None, has_offset=True, dtype=torch.float32),
        GgmlGrid("Q4_K_WIDE", 4, 32, None, has_offset=True, dtype=torch.float32),
        GgmlGrid("Q5_K_WIDE", 5, 32, None, has_offset=True, dtype=torch.float32),
    )
}
